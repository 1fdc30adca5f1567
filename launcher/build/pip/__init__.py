"""Solves and installs the pip packages of an environment."""
