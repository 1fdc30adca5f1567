"""Gives a shell the environment variables that a command under `docker run` would have.

Neither Apptainer's `exec` nor a pod with a command of its own runs an image's entry point.
"""

from __future__ import annotations

import shlex

from launcher.oci.image import RunSettings

# An entry point may be a server, so only one that goes on to run its arguments is used. It runs
# once, for its variables alone, so that it never stands between a node and its agent.
_FUNCTIONS = r"""
runs_its_arguments() {
  case "${1##*/} $2" in "conda run" | "mamba run" | "micromamba run" | "pixi run") return ;; esac
  for _word; do
    _file=$(command -v -- "$_word" 2>/dev/null) || _file=$_word
    { printf '%s\n' "$_word"; head -c 65536 "$_file"; } 2>/dev/null |
      grep -qIE '(^|;|&&|exec) *"?\$(@|\{@[^}]*\})"? *($|;|#)' && return
  done
  return 1
}
take_variables_from() {
  _saved=$(mktemp) || return
  "$@" "$(command -v bash || echo sh)" -c 'exec sh -c "export -p" >"$0"' "$_saved" </dev/null >&2
  if [ -s "$_saved" ]; then
    . "$_saved"
  else
    export LAUNCHER_IMAGE_NOTICE="the image's entry point failed, so its variables are missing"
  fi
  rm -f "$_saved"
}
"""


def has_activation(settings: RunSettings) -> bool:
    """Returns whether starting the image may change its variables."""
    return bool(settings.entrypoint or settings.variables.get("BASH_ENV"))


def activation(settings: RunSettings) -> str:
    """Returns POSIX shell code that applies the image's entry point and its BASH_ENV."""
    if not has_activation(settings):
        return ""
    entry_point = shlex.join(settings.entrypoint or ["true"])
    lines = [
        f"if runs_its_arguments {entry_point}; then",
        f"  take_variables_from {entry_point}",
        'elif [ -n "$BASH_ENV" ]; then',
        "  take_variables_from",
        "fi",
    ]
    return _FUNCTIONS.lstrip() + "".join(f"{line}\n" for line in lines)
