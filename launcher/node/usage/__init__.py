"""Samples what a node uses."""
