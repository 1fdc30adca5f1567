"""The environment variables that Slurm's commands, or the user's programs, must not see."""

from __future__ import annotations

from launcher.backends.slurm.own_directives import added_options
from launcher.config.plan import Resources

# srun and sbatch would take the variables of the caller's own job for options.
JOB_VARIABLES = r"SRUN_.*|SLURMD?_.*"
# These are among them, but say how to reach Slurm.
COMMAND_VARIABLES = r"SLURM_(CONF|CONF_SERVER|JWT|CLUSTER_NAME)"
# A user's SQUEUE_PARTITION or SCANCEL_STATE would hide the job from us, and SLURM_CLUSTERS would
# send the question to another cluster than the one that sbatch was sent to.
FILTER_VARIABLES = r"(?:SQUEUE|SCANCEL|SACCT|SINFO|SCONTROL)_.*|SLURM_CLUSTERS"
# Libraries such as Lightning would take the rank of launcher's srun for their own.
STEP_VARIABLES = (
    r"SRUN_.*|SLURM_(PROCID|LOCALID|NODEID|GTIDS|TASK_PID|NPROCS|NTASKS.*|TASKS_PER_NODE"
    r"|STEP.*|SRUN_.*|PTY_.*|LAUNCH_NODE_IPADDR|(CPU|MEM)_BIND.*|DISTRIBUTION|MPI_TYPE"
    r"|EXPORT_ENV|OVERLAP|OOM_KILL_STEP)"
)
# Without those, `mpirun` must not look for Slurm. It then works as it does on a workstation.
MPI_DEFAULTS = {
    **dict.fromkeys(("OMPI_MCA_ras", "OMPI_MCA_plm"), "^slurm"),  # Open MPI 4
    **dict.fromkeys(("PRTE_MCA_ras", "PRTE_MCA_plm"), "^slurm"),  # Open MPI 5
    "HYDRA_RMK": "user",  # MPICH
    "HYDRA_LAUNCHER": "ssh",
}
# sbatch lets these SBATCH_* variables override the script's own directives.
_OVERRIDES = (
    "JOB_NAME|TIMELIMIT|MEM_PER_.*|GRES|GPUS.*|CPUS_PER_GPU|TRES_PER_TASK|REQUEUE|ARRAY_INX|WAIT"
    "|OUTPUT|ERROR|CLUSTERS|EXPORT|SIGNAL"
)


def changing_the_header(asked: Resources) -> str:
    """A pattern for the environment variables that sbatch would take for options."""
    names = [_OVERRIDES]
    for option in ("account", "partition", "qos", "constraint", "reservation"):
        if getattr(asked, option):
            names.append(option.upper())
    names += [option.upper().replace("-", "_") for option in added_options(asked)]
    return f"{JOB_VARIABLES}|SBATCH_({'|'.join(names)})"


def but_for_commands(pattern: str) -> str:
    """Narrows a pattern to the variables that Slurm's commands can do without."""
    return f"(?!(?:{COMMAND_VARIABLES})$)(?:{pattern})"


def hidden_from_sbatch(asked: Resources) -> str:
    return but_for_commands(changing_the_header(asked))
