"""Container images in a registry: their names, the distribution API, and pulling."""
