# shellcheck shell=bash
# With RemoveIPC, systemd-logind deletes a user's files in /dev/shm when their last login session
# on the host ends. A job is no session, so a logout from ssh takes its staged files away.
# shellcheck disable=SC2154 # the watch runs in node.sh, and uses its variables

logout_watch=''

# Succeeds if this host's logind would do so to this user. It spares system and lingering users.
logout_clears_shm() {
  local name folder line setting='' default=yes files=()
  [[ -d /run/systemd/seats && ! -e /var/lib/systemd/linger/$USER ]] && ((UID >= 1000)) || return
  # The main file comes first, and then the drop-ins by name. Of each, the first copy found counts.
  while read -r name; do
    for folder in /etc /run /usr/local/lib /usr/lib; do
      [ -e "$folder/systemd/$name" ] && files+=("$folder/systemd/$name") && break
    done
  done < <(
    echo logind.conf
    find {/etc,/run,/usr/local/lib,/usr/lib}/systemd/logind.conf.d -name '*.conf' \
      -printf 'logind.conf.d/%f\n' 2>/dev/null | LC_ALL=C sort -u
  )
  while read -r line; do
    line=${line//[[:space:]]/}
    case $line in
    RemoveIPC=*) setting=${line#*=} ;;
    '#RemoveIPC='*) default=${line#*=} ;; # the main file shows the distribution's default so
    esac
  done < <(grep -hs RemoveIPC "${files[@]}" /dev/null)
  setting=${setting:-$default}
  [[ ${setting,,} =~ ^(1|y|yes|t|true|on)$ ]]
}

# Ends the node, naming the cause, if its files in /dev/shm go. Ray would only fail to start workers.
start_logout_watch() {
  local own
  for own in "${claimed_folders[@]}"; do
    [[ $own == /dev/shm/* ]] || continue
    logout_clears_shm || return
    (drop_locks && watch_for_logout "$own") &
    logout_watch=$!
    disown
    return
  done
}

watch_for_logout() {
  local message="the node was lost: its files in /dev/shm were deleted
systemd's RemoveIPC is on here, which does that when you log out of the node
try: avoid ssh to the job's nodes, or name another folder under \`ramdisk\` in the site profile"
  while [ -e "$1/owner" ]; do
    pause 1
    kill -0 $$ 2>/dev/null || return
  done
  exists "$attempt/ready.json" && phase=running
  say "$message"
  claim lost "$phase" "$rank" "$message"
  kill -ALRM $$
}

end_logout_watch() { [ -z "$logout_watch" ] || kill -KILL "$logout_watch" 2>/dev/null; }
