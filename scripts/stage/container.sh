# shellcheck shell=bash
# Stages a SIF and runs programs in it. stage.sh has the parts that are the same for a tarball.
# shellcheck disable=SC2154 # the settings come from node.env, the folders from node.sh

copy_image() {
  if can_stage_in_parallel; then stage_pieces; else verified tee "$prefix"; fi
}

# bind SOURCE TARGET [ro]. Only --mount can carry commas and colons, but Singularity lacks it before 3.9.
bind() {
  if [[ $1$2 =~ ^[A-Za-z0-9_./@+-]*$ ]]; then
    container+=(--bind "$1:$2${3:+:ro}")
  else
    container+=(--mount "type=bind,\"src=${1//\"/\"\"}\",\"dst=${2//\"/\"\"}\"${3:+,ro}")
  fi
}

# The caller's settings for other containers would cut Ray off from the job's variables and processes.
drop_isolation() {
  unset {APPTAINER,SINGULARITY}_{CLEANENV,COMPAT,CONTAIN,CONTAINALL,FAKEROOT,NO_MOUNT,WRITABLE}
  unset {APPTAINER,SINGULARITY}_{,UNSHARE_}{IPC,NET,PID,UTS}
}

# Copies the host's files of certificates to a folder that the image can see.
carry_certificates() {
  local variable
  for variable in SSL_CERT_FILE REQUESTS_CA_BUNDLE CURL_CA_BUNDLE AWS_CA_BUNDLE; do
    [ -f "${!variable}" ] && cp "${!variable}" "$temp/$variable.pem" && export "$variable=$temp/$variable.pem"
  done
}

# Sets `container` to the command prefix that runs a program inside the staged image.
prepare_container() {
  local program candidate path index probe
  program=$(command -v apptainer || command -v singularity) || fail "this node has no Apptainer
try: --format pack, or load it through \`modules\` in the site profile"
  drop_isolation
  carry_certificates
  # Apptainer would otherwise keep these in the home and in a TMPDIR that may be shared.
  export APPTAINER_CONFIGDIR=$temp/apptainer APPTAINER_TMPDIR=$temp SINGULARITY_TMPDIR=$temp
  container=("$program" --quiet exec --pwd /)
  ((gpus)) && container+=("$gpu_flag")
  # An installation that is not setuid mounts the image through FUSE.
  if [[ $program == */apptainer && ! (-r /dev/fuse && -w /dev/fuse) ]] &&
    ! probe=$("${container[@]}" "$prefix" true 2>&1); then
    say "$probe"
    notice "Apptainer cannot use /dev/fuse, so it unpacks the image to ${temp%/*}"
    container+=(--unsquash)
  fi
  for candidate in "$HOME" "${binds[@]}"; do
    path=$(expanded "$candidate") && [[ -e $path && $path == /?* ]] && bind "$path" "$path"
  done
  for path in "${shared[@]}" "${input_paths[@]}" "${claimed_folders[@]}" "${input_folders[@]}" "${library_folders[@]}"; do
    [[ -e $path && $path != / ]] && bind "$path" "$path"
  done
  for ((index = 0; index < ${#mounts[@]}; index += 3)); do
    [ -e "${mounts[index]}" ] || fail "there is no ${mounts[index]} on this node to mount"
    bind "${mounts[@]:index:3}"
  done
  container+=("$prefix")
}

# Replaces this shell with the image's Python. HOME is passed on, as Apptainer would reset it.
exec_container_python() {
  # shellcheck disable=SC2016 # for the shell inside
  with_inherited exec "${container[@]}" env "HOME=$HOME" sh -c '
    [ ! -r /etc/profile.d/ray-env.sh ] || . /etc/profile.d/ray-env.sh
    exec "$(command -v python || command -v python3 || echo python)" "$@"' sh "$@"
}
