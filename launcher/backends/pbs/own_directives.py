"""Checks the directives that a user adds to a PBS job."""

from __future__ import annotations

from launcher.backends.batch.directives import read_directive, refusal

# The options of qsub that launcher relies on, and what a user can give in their place.
_FLAG_INSTEAD = {
    "-N": "--name",
    "-q": "--queue",
    "-A": "--account",
    "-r": "--max-restarts",
    "-v": "--setenv",
    "-l walltime": "--time",
    "-l nodes": "--nodes",
    "-l ncpus": "--cpus",
    "-l mem": "--memory",
    "-l ngpus": "--gpus",
    "-l select": "`select` in the site profile's partition",
    "-l place": "`place` under [pbs] in the site profile",
    "-W depend": "--after",
    **dict.fromkeys(("-o", "-e", "-j", "-k", "-R"), "`launcher logs`"),
    **dict.fromkeys(("-C", "-I", "-J", "-S", "-X", "-z", "-W block", "-W sandbox"), ""),
}
# Another option can follow these within the same word.
_SWITCHES = ("-f", "-h", "-V")


def checked(text: str) -> str:
    """Returns the text of an added directive. Raises ConfigError if it would break the job."""
    directive = read_directive(text, "#PBS")
    if directive.option.startswith("--"):
        raise refusal(directive, "one of qsub's options, which have one letter")
    if directive.option in _SWITCHES and directive.value:
        raise refusal(directive, "")
    keys = [item.partition("=")[0].strip().lower() for item in directive.value.split(",")]
    for option in (directive.option, *(f"{directive.option} {key}" for key in keys)):
        if option in _FLAG_INSTEAD:
            raise refusal(directive, _FLAG_INSTEAD[option])
    return directive.text
