"""The entry point of agent.pyz."""

from __future__ import annotations

import sys


def main() -> None:
    role = sys.argv.pop(1)
    if role == "agent":
        from .head import Head
        from .setting import Setting
        from .worker import Worker

        setting = Setting(sys.argv[1:])
        (Worker if setting.rank else Head)(setting).live()
    elif role in ("head-pod", "worker-pod"):
        from . import pod

        pod.live(role.partition("-")[0])
    elif role in ("run", "door"):
        from . import alone

        {"run": alone.run, "door": alone.keep_door}[role]()
    else:
        from . import in_ray

        {"ray-start": in_ray.start, "timeline": in_ray.save_timeline}[role]()
