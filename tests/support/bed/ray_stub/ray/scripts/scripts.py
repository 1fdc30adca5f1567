from types import SimpleNamespace

from ray._private import start

cli = SimpleNamespace(main=start)
