"""Gives a node the data and the models of --input and --local-input."""
