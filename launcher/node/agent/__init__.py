"""The main loops of the head's agent and of a worker's."""
