# shellcheck shell=bash
# Source this before assigning anything. Our names are lower case, and so may the user's be:
# assigning to an inherited `rank` or `prefix` would change what their command sees.

_inherited=$(for _name in $(compgen -e); do [[ $_name == [a-z]* ]] && declare -p "$_name"; done)

# Runs its arguments with the user's own values.
with_inherited() {
  eval "$_inherited"
  "$@"
}
