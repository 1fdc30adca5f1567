"""Kubernetes: its API, the objects that make a cluster, and the record that outlives them."""
