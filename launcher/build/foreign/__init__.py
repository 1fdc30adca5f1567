"""Builds from other people's images: a SIF of one, or an environment on top of one."""
