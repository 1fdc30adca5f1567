# shellcheck shell=bash
# The probes that `launcher doctor --deep` runs on both batch nodes and pods.
# A note is one line: a key and its values, with tabs between them.

note() { local IFS=$'\t' && printf '%s\n' "$*"; }
note_lines() { local line && while IFS= read -r line; do note "$1" "$line"; done <<<"$2"; }

probe_limits() {
  note ulimit-n "$(ulimit -Hn)"
  note ulimit-u "$(ulimit -Hu)"
  note ulimit-l "$(ulimit -Hl)"
}

# AMD's tools are often behind a module, and ROCm needs only these devices.
probe_amd_devices() {
  local device
  if (: <>/dev/kfd) 2>/dev/null; then note kfd usable; else note kfd denied; fi
  for device in /dev/dri/renderD*; do
    [ -c "$device" ] && (: <>"$device") 2>/dev/null && note render-device "$device"
  done
}

probe_gpus() {
  local said
  [ ! -e /dev/kfd ] || probe_amd_devices
  type -P nvidia-smi >/dev/null || { note smi-error "there is no nvidia-smi" && return; }
  said=$(timeout 15 nvidia-smi 2>&1) || { note_lines smi-error "nvidia-smi exited $?: ${said:0:300}" && return; }
  note_lines smi "$said"
  [[ $CUDA_VISIBLE_DEVICES == *MIG* ]] && note mig
  said=$(timeout 10 nvidia-smi --query-gpu=name,compute_cap --format=csv,noheader) && note_lines gpu "$said"
}
