"""Starts Ray on a node, and asks it questions."""
