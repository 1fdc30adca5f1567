"""The entry point of agent.pyz."""

from __future__ import annotations

import sys


def main() -> None:
    role = sys.argv.pop(1)
    if role == "agent":
        from .context import NodeContext
        from .head import Head
        from .worker import Worker

        context = NodeContext(sys.argv[1:])
        (Head if context.is_head else Worker)(context).live()
    elif role in ("head-pod", "worker-pod"):
        from . import pod

        pod.live(role.partition("-")[0])
    elif role in ("run", "door"):
        from . import standalone

        {"run": standalone.run, "door": standalone.serve_job_shell}[role]()
    elif role == "ray-start":
        from . import ray_start

        ray_start.start()
    else:
        from . import ray_queries as running

        {
            "activity": running.report_activity,
            "client-server": running.serve_clients,
            "drain": running.drain,
            "timeline": running.save_timeline,
        }[role]()
