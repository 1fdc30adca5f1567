"""The entry point of agent.pyz."""

from __future__ import annotations

import sys
import zipimport


class _SourceImporter(zipimport.zipimporter):
    """Halves the cost of an import. Python's own compiles a module once more to find its name."""

    def get_filename(self, fullname: str) -> str:
        ending = "/__init__.py" if self.is_package(fullname) else ".py"
        return f"{self.archive}/{self.prefix}{fullname.rpartition('.')[2]}{ending}"


def main() -> None:
    """Runs the role that the first argument names, and imports only what that role needs."""
    sys.path_hooks.insert(0, _SourceImporter)
    role = sys.argv.pop(1)
    if role == "agent":
        from .host.context import NodeContext

        context = NodeContext(sys.argv[1:])
        if context.is_head:
            from .agent.head import Head
            from .scaling.job_supply import JobSupply

            Head(context, JobSupply.of(context)).main()
        else:
            from .agent.worker import Worker

            Worker(context).main()
    elif role in ("head-pod", "worker-pod"):
        from .pod import entry

        entry.main(role.partition("-")[0])
    elif role == "reader-pod":
        from .pod import reader

        reader.main()
    elif role == "run":
        from .access import standalone

        standalone.run()
    elif role == "door":
        from .access import standalone

        standalone.serve_job_shell()
    elif role == "ray-start":
        from .ray import ray_start

        ray_start.start()
    elif role == "demand":
        from .ray import ray_demand

        ray_demand.report_demand()
    else:
        from .ray import ray_queries

        queries = {
            "activity": ray_queries.report_activity,
            "client-server": ray_queries.serve_clients,
            "drain": ray_queries.drain,
            "drain-if-idle": ray_queries.drain_if_idle,
            "jobs": ray_queries.report_jobs,
            "timeline": ray_queries.save_timeline,
        }
        queries[role]()
