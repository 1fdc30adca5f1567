"""Gives a running cluster new code, new packages or a new environment, on all nodes alike."""
