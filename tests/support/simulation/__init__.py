"""Finds races in a cluster's life cycle without starting a process.

The client, the head's supervisor and the autoscaler are launcher's own code. They run against a
Slurm or a Kubernetes that is kept in memory, on a simulated clock. docs/testing.md says more.
"""
