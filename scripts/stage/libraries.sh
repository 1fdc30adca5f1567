# shellcheck shell=bash
# Brings the host's libraries that a site's fabric needs within reach of the environment.
# shellcheck disable=SC2154 # the settings come from node.env

# Sets `library_folders` from the profile's list. Single files are copied to a new folder in $1,
# because their neighbours, such as the host's glibc, would shadow the environment's.
gather_libraries() {
  local candidate path copies=$1/libraries
  library_folders=()
  for candidate in "${libraries[@]}"; do
    path=$(expanded "$candidate")
    if [ -d "$path" ]; then
      library_folders+=("$path")
    elif [ -f "$path" ]; then
      { mkdir -p "$copies" && cp -L "$path" "$copies/"; } || fail "cannot copy $path to $copies"
    else
      notice "the fabric needs $candidate, which is not on this node"
    fi
  done
  [ ! -d "$copies" ] || library_folders+=("$copies")
}
