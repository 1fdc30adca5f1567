"""Builds artifacts: reads a spec, locks it, installs it as one tree, and writes each format."""
