"""Turns a lock into one installed tree."""
