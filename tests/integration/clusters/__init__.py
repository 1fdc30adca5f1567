"""A package, so that its beds are removed once a worker has run its last test here."""
