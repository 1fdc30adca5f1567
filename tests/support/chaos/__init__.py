"""Runs a cluster with one random fault, and compares what launcher says with what happened."""
