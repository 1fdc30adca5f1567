"""Gives a shell the environment variables that a command under `docker run` would have.

Neither Apptainer's `exec` nor a pod with a command of its own runs an image's entry point.
"""

from __future__ import annotations

import re
import shlex

from launcher.oci.image import RunSettings

# These are extended regular expressions, for grep.
_ARGUMENTS = r'"?\$([@*]|\{[@*][^}]*\})"?'
_COMMAND_START = r"(^|;|&&|\|\||then|else|exec|eval)\s*((\S*/)?env( +--| +\w+=\S*)* +)?"
_COMMAND_END = r"\s*($|[;#]|[0-9&]?[<>])"
_RUNS_ARGUMENTS = _COMMAND_START + _ARGUMENTS + _COMMAND_END
_KEEPS_ARGUMENTS = rf"=\( *{_ARGUMENTS} *\)"
_RUNS_AN_ARRAY = _COMMAND_START + r'"?\$\{\w+\[@\]\}"?' + _COMMAND_END
# An init or a bare shell sets no variable.
_HARMLESS = re.compile(r"(\S*/)?(tini|dumb-init|catatonit|bash|sh)|-[-cgs]")

# An entry point may be a server, so only one that goes on to run its arguments is used. It runs
# once, for its variables alone, so that it never stands between a node and its agent. Its arguments
# are plain words, since `eval` and `$*` would split any others.
_FUNCTIONS = rf"""
word_or_file_has() {{
  {{ printf '%s\n' "$_word"; head -c 65536 "$_file"; }} 2>/dev/null | grep -qIE "$1"
}}
runs_its_arguments() {{
  case "${{1##*/}} $2" in "conda run" | "mamba run" | "micromamba run" | "pixi run") return ;; esac
  for _word; do
    _file=$(command -v -- "$_word" 2>/dev/null) || _file=$_word
    word_or_file_has '{_RUNS_ARGUMENTS}' && return
    word_or_file_has '{_KEEPS_ARGUMENTS}' && word_or_file_has '{_RUNS_AN_ARRAY}' && return
  done
  return 1
}}
take_variables_from() {{
  _saved=$(mktemp) && _saver=$(mktemp) || return
  echo 'exec sh -c "export -p" >"$1"' >"$_saver"
  "$@" "$(command -v bash || echo sh)" "$_saver" "$_saved" </dev/null >&2
  if [ -s "$_saved" ]; then
    . "$_saved"
  else
    export LAUNCHER_IMAGE_NOTICE="the image's entry point failed, so its variables are missing"
  fi
  rm -f "$_saved" "$_saver"
}}
"""


def has_activation(settings: RunSettings) -> bool:
    """Returns whether starting the image may change its variables."""
    return bool(settings.entrypoint or settings.variables.get("BASH_ENV"))


def activation(settings: RunSettings) -> str:
    """Returns POSIX shell code that applies the image's entry point and its BASH_ENV."""
    if not has_activation(settings):
        return ""
    entry_point = shlex.join(settings.entrypoint or ["sh"])
    notice = (
        f"the image's entry point ({entry_point:.80}) is not run, as it may be a server; "
        "--setenv gives any variable that it would set"
    )
    is_harmless = all(map(_HARMLESS.fullmatch, settings.entrypoint or ()))
    lines = [
        f"if runs_its_arguments {entry_point}; then",
        f"  take_variables_from {entry_point}",
        "else",
        '  [ -z "$BASH_ENV" ] || take_variables_from',
        *([] if is_harmless else [f"  export LAUNCHER_IMAGE_NOTICE={shlex.quote(notice)}"]),
        "fi",
    ]
    return _FUNCTIONS.lstrip() + "".join(f"{line}\n" for line in lines)
