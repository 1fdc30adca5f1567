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
        (Head if setting.is_head else Worker)(setting).live()
    elif role in ("head-pod", "worker-pod"):
        from . import pod

        pod.live(role.partition("-")[0])
    elif role in ("run", "door"):
        from . import alone

        {"run": alone.run, "door": alone.keep_door}[role]()
    elif role == "ray-start":
        from . import in_ray

        in_ray.start()
    else:
        from . import in_ray_running as running

        {
            "activity": running.report_activity,
            "client-server": running.serve_clients,
            "drain": running.drain,
            "timeline": running.save_timeline,
        }[role]()
