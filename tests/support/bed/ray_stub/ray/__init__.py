"""A stub of Ray, for tests of what launcher itself does. Its daemons only sleep: no task runs."""
