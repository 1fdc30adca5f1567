"""Turns a spec into a lock."""
