"""Reproducible Ray environments and clusters on machines you don't administer."""

import lazy_loader

from launcher.version import __version__ as __version__

# __init__.pyi lists the public names. Each is imported on first use, so `launcher --help` is quick.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
