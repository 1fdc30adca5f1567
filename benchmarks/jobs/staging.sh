#!/bin/bash
# staging.sh WAY ARTIFACT RUNTIME
# Prints the nanoseconds that one node takes to put ARTIFACT on its ramdisk, or only to hash it.
# shellcheck source=/dev/null
source "$3/stage/standalone.sh" && source "$3/stage/container.sh" && source "$3/node.env"
trap 'clear_own_folders; rm -rf /dev/shm/env' EXIT
began=$(date +%s%N)
case $1 in
tar.gz)
  mkdir /dev/shm/env && tar -xzf "$2" -C /dev/shm/env && /dev/shm/env/bin/python /dev/shm/env/bin/conda-unpack
  ;;
hash) hash_input <"$2" >/dev/null ;;
*) find_bases && stage ;;
esac || exit
echo $(($(date +%s%N) - began))
