# shellcheck shell=bash
# Sets up stage.sh for use outside a cluster, with no memory limit and with messages on stderr.
# shellcheck disable=SC2034 # for stage.sh

runtime=${BASH_SOURCE[0]%/*/*}
# shellcheck source=scripts/stage/folders.sh
source "$runtime/stage/folders.sh"
# shellcheck source=scripts/stage/stage.sh
source "$runtime/stage/stage.sh"
unpacker=$runtime/unpacker.tar shared_folder='' gpus=0 mounts=()
memory_kb=$((1 << 40)) ray_needs_kb=0 store_needs_kb=0

say() { echo "$1" >&2; }
notice() { say "warning: $1"; }
fail() {
  say "error: ${1//$'\n'/$'\n'  }"
  exit 125
}
