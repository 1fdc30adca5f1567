"""Where artifacts go once they are built: an engine, a registry, a release; and back from one."""
