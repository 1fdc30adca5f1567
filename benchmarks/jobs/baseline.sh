#!/bin/bash
# baseline.sh WAY SOURCE FOLDER
# The ways of starting Ray that launcher is compared with, as a job of three nodes with three CPUs.
way=$1 source=$2 folder=$3 here=$PWD/bench
head=10.77.0.11:6379
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN=benchmark RAY_USAGE_STATS_ENABLED=0
export RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=0

# Ray would size these by the whole machine.
sizes=(--object-store-memory=500000000 --memory=2000000000)
lean=()
[ "$way" != lean ] || lean=(--no-monitor)
await() { until [ -e "$1" ]; do read -rt 0.05 <> <(:); done; }

# Head, workers and driver start at once, with no sleep. Then the workers stop, and then the head.
bare_node() {
  local address=10.77.0.1$((SLURM_PROCID + 1)) ray
  if ((SLURM_PROCID)); then
    ray start --address=$head --node-ip-address="$address" --num-cpus=3 "${sizes[@]}" --block &
    ray=$!
    await "$folder/driver.left"
    kill $ray && wait $ray
    : >"$folder/$SLURM_PROCID.left"
  else
    ray start --head --include-dashboard=true --node-ip-address="$address" --num-cpus=2 "${sizes[@]}" "${lean[@]}" --block &
    ray=$!
    await /tmp/ray/ray_current_cluster
    RAY_ADDRESS=$head python "$here/probe.py" "$folder"
    : >"$folder/driver.left"
    await "$folder/1.left" && await "$folder/2.left"
    kill $ray && wait $ray
  fi
}

if [ -z "$SLURM_STEP_ID" ] && [ "$way" != guide ]; then
  exec srun --cpus-per-task=3 bash "$here/baseline.sh" "$@"
fi
if [ "$way" = tar.gz ]; then
  mkdir /dev/shm/env && tar -xzf "$source" -C /dev/shm/env && source=/dev/shm/env
  "$source/bin/python" "$source/bin/conda-unpack"
fi
# shellcheck source=/dev/null
source "$source/bin/activate"

case $way in
bare | lean | tar.gz)
  bare_node
  rm -rf /dev/shm/env
  ;;
symmetric-run)
  # It ends with `ray stop`, which kills by name. The job is cancelled first, and this makes sure.
  mkdir -p /tmp/guard && printf '#!/bin/sh\n[ "$%s" = stop ] || exec %s "$@"\n' 1 "$source/bin/ray" >/tmp/guard/ray
  chmod +x /tmp/guard/ray
  PATH=/tmp/guard:$PATH ray symmetric-run --address=$head --min-nodes=3 --num-cpus=3 "${sizes[@]}" \
    -- python "$here/probe.py" "$folder" stay
  ;;
guide)
  # DelftBlue's guide: a step for each node with fixed sleeps between, and no dashboard.
  step=(srun --nodes=1 --ntasks=1 --overlap)
  "${step[@]}" -w n1 ray start --head --include-dashboard=false --node-ip-address=${head%:*} \
    --num-cpus=2 "${sizes[@]}" --block &
  sleep 10
  for node in 2 3; do
    "${step[@]}" -w n$node ray start --address=$head --node-ip-address=10.77.0.1$node \
      --num-cpus=3 "${sizes[@]}" --block &
    sleep 5
  done
  export RAY_ADDRESS=$head
  "${step[@]}" -w n1 ray status
  "${step[@]}" -w n1 python "$here/probe.py" "$folder" stay
  ;;
esac
