"""The entry point of agent.pyz."""

from __future__ import annotations

import sys


def main() -> None:
    """Runs the role that the first argument names, and imports only what that role needs."""
    role = sys.argv.pop(1)
    if role == "agent":
        from .context import NodeContext

        context = NodeContext(sys.argv[1:])
        if context.is_head:
            from .head import Head

            Head(context).main()
        else:
            from .worker import Worker

            Worker(context).main()
    elif role in ("head-pod", "worker-pod"):
        from . import pod

        pod.main(role.partition("-")[0])
    elif role == "run":
        from . import standalone

        standalone.run()
    elif role == "door":
        from . import standalone

        standalone.serve_job_shell()
    elif role == "ray-start":
        from . import ray_start

        ray_start.start()
    elif role == "demand":
        from . import ray_demand

        ray_demand.report_demand()
    else:
        from . import ray_queries

        queries = {
            "activity": ray_queries.report_activity,
            "client-server": ray_queries.serve_clients,
            "drain": ray_queries.drain,
            "drain-if-idle": ray_queries.drain_if_idle,
            "timeline": ray_queries.save_timeline,
        }
        queries[role]()
