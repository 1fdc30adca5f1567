# shellcheck shell=bash
# find-dashboard.sh JOB
# Prints the port and the token of the Ray dashboard that this user's job runs on this node.
# The default port may belong to another user, who must not be sent the token.
# The scheduler's hooks must be loaded first.

variable() { grep -z "^$1=" "$process/environ" | tr -d '\0' | cut -d= -f2-; }

# Prints the job id of $process, by running the scheduler's hook in that process's environment.
job_of_process() (
  for name in $(compgen -e); do unset "$name"; done 2>/dev/null
  while IFS= read -rd '' pair; do export "${pair?}"; done 2>/dev/null <"$process/environ"
  enclosing_job_id
)

for process in /proc/[0-9]*; do
  if ! { [ -O "$process" ] && grep -qsa 'dashboard/dashboard\.py' "$process/cmdline" &&
    [[ $(job_of_process). == "${1%%.*}".* ]]; }; then
    continue
  fi
  sockets=$(find "$process/fd" -lname 'socket:*' -printf ' %l ')
  asked=$(tr '\0' '\n' <"$process/cmdline" | sed -n 's/^--port=//p')
  metrics=$(variable DASHBOARD_METRIC_PORT)
  # Take its lowest listening port from the requested one up, as Ray moves up when a port is taken.
  port=$(
    while read -r _ address _ state _ _ _ _ _ inode _; do
      [[ $state == 0A && $sockets == *" socket:[$inode] "* ]] || continue
      found=$((16#${address#*:}))
      ((found >= asked && found != ${metrics:-44227})) && echo "$found"
    done < <(cat /proc/net/tcp /proc/net/tcp6 2>/dev/null) | sort -n | head -n 1
  )
  [ -n "$port" ] || continue
  token=$(variable RAY_AUTH_TOKEN) file=$(variable RAY_AUTH_TOKEN_PATH)
  [ -n "$token" ] || token=$(cat "${file:-$(variable HOME)/.ray/auth_token}" 2>/dev/null)
  echo "dashboard $port $token"
  exit
done
echo "dashboard none"
