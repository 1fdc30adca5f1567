"""Checks the directives that a user adds to a Slurm job."""

from __future__ import annotations

from launcher.backends.batch.directives import Directive, read_directive, refusal
from launcher.backends.slurm.rules import SlurmRules
from launcher.config.plan import Resources
from launcher.errors import ConfigError

# The options of sbatch that launcher relies on, by what a user can give in their place.
_OURS = {
    "--name": "job-name",
    "--partition": "partition",
    "--account": "account",
    "--qos": "qos",
    "--constraint": "constraint",
    "--reservation": "reservation",
    "--time": "time",
    "--nodes": "nodes ntasks ntasks-per-node ntasks-per-gpu",
    "--cpus": "cpus-per-task cpus-per-gpu tres-per-task",
    "--memory": "mem mem-per-cpu mem-per-gpu",
    "--gpus": "gres gpus gpus-per-node gpus-per-socket gpus-per-task",
    "--after": "dependency",
    "--max-restarts": "requeue",
    "--workdir": "chdir",
    "--setenv": "export export-file",
    "`launcher logs`": "output error",
    "--dry-run": "test-only",
    "`directives` under [slurm] in the site profile": "clusters",
    "": "array wait wrap quiet help usage version",
}
_FLAG_INSTEAD = {f"--{name}": flag for flag, names in _OURS.items() for name in names.split()}
_LONG_NAMES = {
    "-A": "--account",
    "-C": "--constraint",
    "-D": "--chdir",
    "-G": "--gpus",
    "-J": "--job-name",
    "-M": "--clusters",
    "-N": "--nodes",
    "-Q": "--quiet",
    "-V": "--version",
    "-W": "--wait",
    "-a": "--array",
    "-c": "--cpus-per-task",
    "-d": "--dependency",
    "-e": "--error",
    "-h": "--help",
    "-n": "--ntasks",
    "-o": "--output",
    "-p": "--partition",
    "-q": "--qos",
    "-t": "--time",
    "-x": "--exclude",
}
# Another option can follow these within the same word.
_SHORT_SWITCHES = ("-H", "-k", "-O", "-s", "-v")


def checked(asked: Resources, rules: SlurmRules) -> tuple[str, ...]:
    """Returns the text of each added directive. Raises ConfigError if one would break the job."""
    # A profile that drops one of our directives leaves that amount to the user.
    left_to_user = {_FLAG_INSTEAD.get(option) for option in rules.drop}
    directives = _read(asked)
    # A profile's lines are copied as they are, so one may hold several options.
    profile_options = [word.partition("=")[0] for word in " ".join(rules.directives).split()]
    _refuse_signal([*profile_options, *(directive.option for directive in directives)])
    for directive in directives:
        hides_option = directive.option in _SHORT_SWITCHES and directive.value
        if hides_option or directive.value.lower() in ("hetjob", "packjob"):
            raise refusal(directive, "")
        if directive.option == "--gres" and not asked.gpus and "gpu" not in directive.value:
            continue  # the job has no other --gres that this would replace
        # sbatch also takes the beginning of a long option.
        meant = [option for option in _FLAG_INSTEAD if option.startswith(directive.option)]
        flag = _FLAG_INSTEAD[min(meant, key=len)] if meant else None
        if flag is not None and flag not in left_to_user:
            raise refusal(directive, flag)
    return tuple(directive.text for directive in directives)


def excluded_nodes(asked: Resources) -> list[str]:
    """Returns the value of the --exclude that counts, which is the last, in a list."""
    return [each.value for each in _read(asked) if each.option == "--exclude"][-1:]


def added_options(asked: Resources) -> list[str]:
    """Returns the long name of each added directive, such as `mail-type`."""
    return [directive.option.lstrip("-") for directive in _read(asked)]


def _refuse_signal(options: list[str]) -> None:
    # sbatch also takes the beginning of a long option, and no other begins with --si.
    if any(option.startswith("--si") and "--signal".startswith(option) for option in options):
        raise ConfigError(
            "the directive --signal would kill launcher's own scripts, and the cluster with them",
            hint="--warn-before, which sends SIGUSR1 to your command before the walltime ends",
        )


def _read(asked: Resources) -> list[Directive]:
    directives = (read_directive(text, "#SBATCH") for text in asked.directives)
    return [each._replace(option=_LONG_NAMES.get(each.option, each.option)) for each in directives]
