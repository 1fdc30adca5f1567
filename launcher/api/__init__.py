"""The public API. `launcher/__init__.py` exports it, and the command line only calls it."""
