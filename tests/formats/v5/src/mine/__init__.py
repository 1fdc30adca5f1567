"""An edit here leaves the lock fresh."""
