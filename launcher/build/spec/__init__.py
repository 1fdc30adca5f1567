"""Reads what the user asks for."""
