"""The agent in a KubeRay pod, where the nodes share no files."""
