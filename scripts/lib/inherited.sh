# shellcheck shell=bash
# Saves the user's lower-case environment variables. Source this before assigning anything:
# these scripts use names such as `rank` and `prefix`, and would overwrite the user's values.

_inherited=$(for _name in $(compgen -e); do [[ $_name == [a-z]* ]] && declare -p "$_name"; done)

# Restores the saved variables, and runs its arguments as a command.
with_inherited() {
  eval "$_inherited"
  "$@"
}
