"""Runs a cluster on Kubernetes with one fault, while observers poll its status."""
