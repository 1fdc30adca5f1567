"""Brings a cluster up to date with the folder that started it. node/updates is the other side."""
