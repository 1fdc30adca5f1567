# shellcheck shell=bash
# Creates a job's private folders on a node, and removes them however the job ends.
# A "base" is a folder such as /dev/shm in which they are created.
# A job holds a lock on each of its folders, which the kernel releases even after SIGKILL.

claimed_bases=() claimed_names=() claimed_folders=() claimed_locks=() newest_folder=''
input_locks=() # see node/inputs.sh

# Prints a candidate with $NAME and ${NAME} filled in. It fails if one of them is not set.
expanded() {
  local rest=$1 path='' name
  while [[ $rest =~ ^([^$]*)\$(\{([A-Za-z_][A-Za-z0-9_]*)\}|([A-Za-z_][A-Za-z0-9_]*))(.*)$ ]]; do
    name=${BASH_REMATCH[3]}${BASH_REMATCH[4]}
    [ -n "${!name}" ] || return
    path+=${BASH_REMATCH[1]}${!name} rest=${BASH_REMATCH[5]}
  done
  printf '%s\n' "$path$rest"
}

# Succeeds if the candidate is a folder of this node that we can write to. Sets `base` to its
# expanded path, and measures it.
usable_base() {
  base=$1
  [[ $base != *'$'* ]] || base=$(expanded "$1") || return
  # conda-unpack pastes the path into scripts unquoted, so it must be a plain one.
  [[ $base =~ ^/[A-Za-z0-9_./@+=-]*$ && -d $base && -w $base && -x $base ]] || return
  measure "$base"
  case $fs_type in nfs* | lustre | beegfs | fhgfs | gpfs | cifs | smb* | ceph | panfs | wekafs | fuse.*) return 1 ;; esac
  base=${base%/}
}

# Sets fs_type, fs_free (KiB) and fs_mount for the file system that holds $1.
measure() {
  # shellcheck disable=SC2034 # for the callers
  { read -r _ && read -r _ fs_type _ _ fs_free _ fs_mount; } < <(df -PTk "$1" 2>/dev/null)
}

was_measured_ram() { [[ $fs_type == tmpfs || $fs_type == ramfs ]]; }
is_ram() { measure "$1" && was_measured_ram; }

# claim_folder BASE [NAME]. Sets `folder` to this job's folder under BASE, which is made on first
# use. With NAME it is another one, which gets a random name only if NAME is taken.
claim_folder() {
  local index lock
  for index in "${!claimed_bases[@]}"; do
    [[ ${claimed_bases[index]} == "$1" && (-z $2 || ${claimed_names[index]} == "$2") ]] && folder=${claimed_folders[index]} && return
  done
  # Assign a global at once, so that a signal's trap can always find the folder and remove it.
  newest_folder=$(make_folder "$@") || return
  folder=$newest_folder
  exec {lock}<"$folder" && flock -w 20 -E 75 "$lock"
  local locking=$?
  # If this job stalled before it had the lock, another has taken the folder for abandoned.
  if ((locking == 75)) || [ ! -d "$folder" ] || has_changed_hands "$folder" "$lock"; then
    claim_folder "$1"
    return
  fi
  claimed_bases+=("$1") claimed_names+=("$2") claimed_folders+=("$folder") claimed_locks+=("$lock") newest_folder=''
  # Other jobs clear a folder with an `owner` file, so create that only once the lock is held.
  ((locking)) || : >"$folder/owner"
  [ -w "$folder" ]
}

make_folder() {
  [ -n "$2" ] && mkdir -m 700 "$1/$2" 2>/dev/null && echo "$1/$2" && return
  mktemp -d "$1/launcher-XXXXXX"
}

# has_changed_hands FOLDER DESCRIPTOR. Succeeds if the name has passed to another job's folder since
# it was opened.
has_changed_hands() { [[ -n $2 && -e $1 && -e /proc/self/fd/$2 && ! $1 -ef /proc/self/fd/$2 ]]; }

# Closes the locks in a subshell, so that its stray processes do not keep the folders locked.
drop_locks() {
  local lock
  for lock in "${claimed_locks[@]}" "${input_locks[@]}"; do exec {lock}<&-; done
}

# Prints the ids of the processes that were started from folder $1. Ray's workers overwrite their
# environment, so they are found by the files they map. The process that mounts a SIF is found by
# its open file. A user's own driver also maps the object store, and must not be listed.
processes_of() {
  local maps
  {
    grep -lszxF "LAUNCHER_NODE_DIR=$1" /proc/[0-9]*/environ
    grep -lsF " $1/env" /proc/[0-9]*/maps
    grep -lsF " $1/" /proc/[0-9]*/maps | while read -r maps; do grep -ls '^ray::' "${maps%/*}/cmdline"; done
    find /proc/[0-9]*/fd -maxdepth 1 -lname "$1/image*.sif"
  } 2>/dev/null | cut -d/ -f3 | sort -u | sharing_our_view "$1"
}

# Filters a list of process ids. Where each job has its own /dev/shm, another job's folder can have
# the same path as folder $1.
sharing_our_view() {
  local pid real
  real=$(readlink -m "$1")
  while read -r pid; do
    [[ -e /proc/$pid/root$real && ! /proc/$pid/root$real -ef $real ]] || echo "$pid"
  done
}

end_processes_of() {
  local pids deadline=$((SECONDS + 5))
  while mapfile -t pids < <(processes_of "$1") && ((${#pids[@]})); do
    kill -KILL "${pids[@]}" 2>/dev/null
    ((SECONDS <= deadline)) || break # after the kill, since one scan of a busy node can take longer
  done
  return 0
}

# A job's processes write to all of its folders, so end them all before you remove any.
remove_folder() {
  # Remove `owner` last, so that the next job finishes a cleanup that was interrupted.
  empty_folder "$1" || { chmod -R u+rwX "$1" && empty_folder "$1"; } && rm -rf "$1"
}

empty_folder() { find "$1" -mindepth 1 -maxdepth 1 ! -name owner -exec rm -rf {} + 2>/dev/null; }

# The OpenMP runtime in PyTorch and MKL leaves a file in /dev/shm for each worker that Ray kills.
clear_openmp_marks() {
  local mark dead=()
  for mark in /dev/shm/__KMP_REGISTERED_LIB_*_"$UID"; do
    [[ -O $mark && $mark =~ _([0-9]+)_[0-9]+$ ]] || continue
    read -rn1 _ 2>/dev/null <"/proc/${BASH_REMATCH[1]}/cmdline" || dead+=("$mark")
  done
  ((!${#dead[@]})) || printf '%s\0' "${dead[@]}" | xargs -0 rm -f
}

clear_own_folders() {
  local index own lock folders=()
  for index in "${!claimed_folders[@]}"; do
    own=${claimed_folders[index]} lock=${claimed_locks[index]}
    has_changed_hands "$own" "$lock" || folders+=("$own")
  done
  for own in "${folders[@]}"; do end_processes_of "$own"; done
  for own in "${folders[@]}"; do remove_folder "$own"; done
  clear_openmp_marks
  [ ! -d "$newest_folder" ] || rmdir "$newest_folder"
}

# A job that is killed as it makes or removes a folder leaves it empty, with no `owner` file.
was_left_empty() { [ -n "$(find "$1" -maxdepth 0 -type d -perm 700 -empty ! -newermt '2 seconds ago')" ]; }
is_ours_to_clear() { [[ -O $1 && ! -L $1 ]] && { [ -f "$1/owner" ] || was_left_empty "$1"; }; }
is_abandoned() { is_ours_to_clear "$1" && flock -n "$1" true; }

# if_abandoned FUNCTION FOLDER. Holds the folder's lock meanwhile, so that no new job gets its name.
if_abandoned() {
  # shellcheck disable=SC2094 # the folder is opened only to lock it
  is_ours_to_clear "$2" && { flock -n 9 && [ -d "$2" ] && ! has_changed_hands "$2" 9 && "$1" "$2"; } 9<"$2"
}

# Clears what this user's killed jobs left under each base given.
clear_abandoned() {
  local base old abandoned=()
  for base; do
    for old in "$base"/launcher-??????; do
      if_abandoned end_processes_of "$old" && abandoned+=("$old")
    done
  done 2>/dev/null
  for old in "${abandoned[@]}"; do
    if_abandoned remove_folder "$old" && echo "cleared $old, which a killed job left"
  done 2>/dev/null
}
