import os
import signal
from pathlib import Path


class GcsClient:
    def __init__(self, address):
        pass

    def drain_node(self, *_):
        """No node of the stub has work, so its raylet ends at once."""
        os.kill(int(Path(os.environ["RAY_TMPDIR"], "ray/raylet.pid").read_text()), signal.SIGTERM)
        return True, ""
