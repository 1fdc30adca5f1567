"""Renders the job scripts that an autoscaling head may need, since it has no launcher to ask."""

from __future__ import annotations

import secrets
from collections.abc import Callable

from launcher.backends.batch.worker_job import WorkerJob, WorkerRequest, size_settings
from launcher.node.protocol.schema import JobTemplates
from launcher.sites import Partition, Site
from launcher.state.folder_store import FolderStore
from launcher.util.files import encode_json

_MOST_NODES_IN_A_JOB = 64


def job_templates(
    store: FolderStore, site: Site, job_script: Callable[[FolderStore, Site], str]
) -> bytes:
    """Returns templates.json. A header can depend on the node count in any way, so each has one."""
    plan = store.plan
    # These stand for values that are known later. No path or directive holds them by chance.
    number = 10**17 + secrets.randbelow(10**17)
    slot = number + 1
    templates: JobTemplates = {"number": str(number), "slot": str(slot), "scripts": {}, "sizes": {}}
    for group in plan.resources.worker_groups:
        asked = plan.resources.of_group(group.name)
        partition = site.partitions.get(asked.partition, Partition())
        # With no queue to spare, each node is a job, and so can take any free slot.
        limit = (partition.max_nodes or _MOST_NODES_IN_A_JOB) if plan.queued else 1
        scripts = []
        for nodes in range(1, min(group.max_count, limit, _MOST_NODES_IN_A_JOB) + 1):
            request = WorkerRequest(1, nodes, slot, asked.time or 0, group.name)
            scripts.append(job_script(WorkerJob(store, number, request), site))
        templates["scripts"][group.name] = scripts
        templates["sizes"][group.name] = size_settings(asked)
    return encode_json(templates)
