# shellcheck shell=bash
# exists PATH. Succeeds if a file that another host creates is there yet.
# NFS remembers for up to a minute that a name was missing. A pattern makes bash list the folder
# instead, and a listing is always checked with the server.
exists() {
  local name=${1##*/} found
  found=("${1%/*}"/["${name:0:1}"]"${name:1}")
  [ "${found[0]}" = "$1" ]
}
