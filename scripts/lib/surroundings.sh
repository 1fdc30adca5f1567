# shellcheck shell=bash
# Keeps the caller's surroundings from changing a job. launcher/node/host/variables.py does the rest.

# A cluster's command can queue another job, which must not depend on that cluster or die with it.
# The agent lists its own variables in LAUNCHER_VARIABLES. Activation adds paths into its folders.
leave_enclosing_cluster() {
  local _name
  [ -n "$LAUNCHER_NODE_DIR" ] || return 0
  # shellcheck disable=SC2086 # a list of names
  unset LAUNCHER_NODE_DIR $LAUNCHER_VARIABLES
  for _name in $(compgen -e); do
    [[ $_name != PWD && ${!_name} == */launcher-??????* ]] && drop_node_folders "$_name"
  done
}

# Removes the entries of a list such as PATH that lie in a node's private folder.
drop_node_folders() {
  local _entry _entries _kept=() IFS=:
  read -rd '' -a _entries < <(printf %s "${!1}")
  for _entry in "${_entries[@]}"; do
    if ! [[ $_entry =~ (/[A-Za-z0-9_./@+=-]*/launcher-[A-Za-z0-9]{6}) && -e ${BASH_REMATCH[1]}/owner ]]; then
      _kept+=("$_entry")
    elif [ -L "$_entry/launcher" ]; then # this stood in for the folder that launcher is installed in
      _kept+=("$(dirname "$(readlink "$_entry/launcher")")")
    fi
  done
  if ((${#_kept[@]})); then export "$1=${_kept[*]}"; else unset "$1"; fi
}

# A scheduler may pass on the login node's soft limits on CPU time and memory. RDMA needs
# locked memory.
lift_soft_limits() {
  local _flag
  for _flag in t v d m l; do ulimit "-S$_flag" hard; done
}
