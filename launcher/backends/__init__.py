"""The ways to start a cluster. base.py has the interface, and registry.py finds one by name."""
