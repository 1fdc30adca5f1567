# shellcheck shell=bash
# What staging needs outside a cluster, where there is no plan to keep to and no log to write.
# shellcheck disable=SC2034 # for stage.sh

runtime=${BASH_SOURCE[0]%/*}
# shellcheck source=scripts/folders.sh
source "$runtime/folders.sh"
# shellcheck source=scripts/stage.sh
source "$runtime/stage.sh"
unpacker=$runtime/unpacker.tar shared_folder='' gpus=0 mounts=()
memory_kb=$((1 << 40)) ray_needs_kb=0 store_needs_kb=0

say() { echo "$1" >&2; }
notice() { say "warning: $1"; }
fail() {
  say "error: ${1//$'\n'/$'\n'  }"
  exit 125
}
