"""Solves and installs the conda packages of an environment."""
