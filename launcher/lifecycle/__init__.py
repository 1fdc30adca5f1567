"""What is done to a cluster, from planning it to pulling its results, on any backend."""
