"""Reproducible Ray environments and clusters on machines you don't administer."""

__version__ = "0.1.0"
