"""From environment.yaml to an artifact: spec, lock, one installed tree, then a writer a format."""
