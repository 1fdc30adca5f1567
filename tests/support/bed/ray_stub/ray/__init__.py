"""A stub of Ray, for counting what launcher itself does on many nodes. Its daemons only sleep."""
