"""Renders a plan for Slurm. Every function here is pure."""

from __future__ import annotations

from pathlib import Path

from launcher.config.plan import Plan
from launcher.sites.model import SlurmRules
from launcher.state.folder_store import FolderStore
from launcher.util.units import MIB


def header(plan: Plan, rules: SlurmRules) -> list[str]:
    asked = plan.resources
    per_task = rules.gpus == "one-per-task" and asked.gpus > 0
    tasks = asked.gpus if per_task else 1
    minutes = -(-(asked.time or 0) // 60)
    # One task is on one node anyway, and some filters refuse --nodes=1.
    spread = asked.nodes * tasks > 1
    directives = {
        "job-name": plan.job_name,
        "partition": asked.partition,
        "account": asked.account,
        "time": f"{minutes // 60:02}:{minutes % 60:02}:00",
        "nodes": spread and asked.nodes,
        "ntasks": asked.nodes * tasks,
        "ntasks-per-node": spread and tasks,
        "cpus-per-task": asked.cpus // tasks,
        "mem-per-cpu": rules.memory == "per-cpu" and f"{-(-asked.memory // MIB // asked.cpus)}M",
        "mem": rules.memory == "per-node" and f"{-(-asked.memory // MIB)}M",
        "gpus-per-task": per_task and 1,
        "gres": asked.gpus and not per_task and f"gpu:{asked.gpus}",
    }
    lines = [f"--{name}={value}" for name, value in directives.items() if value] + ["--no-requeue"]
    kept = [line for line in lines if line.partition("=")[0] not in rules.drop]
    return [f"#SBATCH {line}" for line in [*kept, *rules.directives]]


def fan_out(plan: Plan, record: FolderStore, *options: str) -> list[str]:
    """One task on each node, with all of that node's GPUs however the header asked for them."""
    asked = plan.resources
    # sbatch exports these for --gpus-per-task, and they would tie the task to one GPU.
    inherited = ("GPUS_PER_TASK", "TRES_PER_TASK", "TRES_BIND", "GPU_BIND", "NTASKS_PER_NODE")
    return [
        "env",
        *(f"--unset=SLURM_{name}" for name in inherited),
        "srun",
        *options,
        f"--job-name={plan.job_name}",
        f"--nodes={asked.nodes}",
        f"--ntasks={asked.nodes}",
        "--ntasks-per-node=1",
        f"--cpus-per-task={asked.cpus}",
        *([f"--gres=gpu:{asked.gpus}"] if asked.gpus else []),
        # Slurm would answer one node's failure with SIGKILL to the rest, before they clean up.
        "--kill-on-bad-exit=0",
        "--wait=0",
        "--no-kill",  # or giving back a drained node would end the others
        "--mpi=none",
        "--export=ALL",
        "bash",
        "-c",
        'exec bash "$0" "$1" "$SLURM_PROCID" "$SLURMD_NODENAME"',
        str(record.runtime / "node.sh"),
        str(record.attempt.folder),
    ]


def literal_pattern(path: Path) -> str:
    """A path for --output, where % starts a pattern unless the name has a backslash."""
    text = str(path)
    return text.replace("\\", "\\\\") if "\\" in text else text.replace("%", "%%")
