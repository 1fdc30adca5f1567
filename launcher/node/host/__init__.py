"""What one node knows of its host: processes, memory, network, GPUs and variables."""
