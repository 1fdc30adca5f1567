# shellcheck shell=bash
# Stages another environment beside the running one, and takes the node from one to the other.
# launcher/node/updates/environments.py is the agent's side, which asks through files in `updates`.
# shellcheck disable=SC2154,SC2034 # this runs in node.sh, and uses its variables

earlier='' stager='' restarted=''

# Saves where the environment is, for `switch_to`.
note_staged() {
  local kilobytes=0
  is_ram "$folder" && kilobytes=$needs_kb
  printf 'prefix=%q staged=%q staged_kb=%q\n' "$prefix" "$folder" "$kilobytes" >"$updates/${update_id:-first}.staged"
}

# claim_all_bases ID. This shell must hold a folder's lock, and not the one that stages in it.
claim_all_bases() {
  local base same_path
  same_path=$(use_update "$1" && echo "$same_path")
  for base in "${ram_bases[@]}" "${disk_bases[@]}"; do claim_staging_folder "$base"; done
}

# stage_beside ID. Runs in a subshell. It answers the agent, and never ends the node.
stage_beside() {
  # shellcheck disable=SC2329 # by `stage`
  fail() { answer "$1" && exit; }
  use_update "$1"
  ((memory_kb -= staged_kb))
  say "staging $artifact"
  stage
  note_staged || fail "cannot write to $updates"
  answer ''
}

answer() { printf %s "$1" >"$updates/draft" && mv "$updates/draft" "$updates/answer"; }

drop_other_environments() {
  local own other
  [ -z "$stager" ] || kill -KILL "$stager" 2>/dev/null
  for own in "${claimed_folders[@]}"; do
    for other in "$own"/{env,env-*,image.sif,image-*.sif,pieces,bad-piece}; do
      [[ $other == "$prefix" || ! -e $other ]] || rm -rf "$other"
    done
  done
  find "$updates" -maxdepth 1 -name '*.staged' ! -name "$environment.staged" -delete
  earlier='' stager=''
}

serve_request() {
  local action wanted
  [ -e "$updates/request" ] || return
  read -r action wanted <"$updates/request"
  rm -f "$updates/request"
  if [ "$action" = stage ]; then
    claim_all_bases "$wanted"
    stage_beside "$wanted" &
    stager=$!
  else
    drop_other_environments
    answer ''
  fi
}

# has_failed ID. Succeeds if that environment has failed its trial.
has_failed() { exists "$updates_folder/$1/verdict" && [ "$(<"$updates_folder/$1/verdict")" != kept ]; }

# Sets `wanted` to the environment in which another agent is to follow the one that has exited.
choose_next_environment() {
  wanted=''
  [[ -z $is_signalled && (-n $earlier || -e $updates/next) ]] && ! exists "$attempt/outcome" || return
  if [ -e "$updates/next" ]; then
    wanted=$(<"$updates/next")
    rm -f "$updates/next"
    has_failed "$wanted" && wanted=$environment
  else
    ((status == 0)) ||
      claim_file "$updates_folder/$environment/verdict" "$name: its agent ended with code $status
$(tail -n 5 "$here/log")"
    has_failed "$environment" && wanted=$earlier
  fi
  [ -n "$wanted" ]
}

# switch_to ID. A node that has joined late has yet to stage it.
switch_to() {
  local own
  agent='' phase=starting
  if ((status)); then
    for own in "${claimed_folders[@]}"; do end_processes_of "$own"; done
  fi
  rm -rf "$short"/{ray,ray-timed-out-*,jobs,jupyter,heartbeat,*.json} "$temp"/{projects,code,jupyter.json} "$spill"
  [ "$1" = first ] || use_update "$1"
  if [ ! -e "$updates/$1.staged" ]; then
    prefix='' environment=''
    drop_other_environments
    begin staging "copying and unpacking $artifact"
    stage
    note_staged
  fi
  [ "$1" = "$environment" ] || earlier=$environment
  environment=$1 restarted=1 stager=''
  # shellcheck source=/dev/null
  source "$updates/$1.staged"
  say "starting again, from $prefix"
}
