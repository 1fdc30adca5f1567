#!/bin/bash
# once.sh FOLDER COMMAND...
# Runs COMMAND at most once. Its output and exit code are saved in FOLDER, and replayed on a retry.
set +eu
# shellcheck source=scripts/lib/surroundings.sh
source "${BASH_SOURCE[0]%/*/*}/lib/surroundings.sh"
leave_enclosing_cluster
if mkdir -p "${1%/*}" && mkdir "$1" 2>/dev/null; then
  # The command keeps running if the caller is interrupted or its connection drops.
  (
    trap '' HUP INT
    timeout 120 "${@:2}" >"$1/stdout" 2>"$1/stderr" </dev/null
    _code=$?
    [ $_code = 124 ] && echo "$2 timed out" >>"$1/stderr"
    echo $_code >"$1/.code" && mv "$1/.code" "$1/code"
  )
elif [ -d "$1" ]; then
  until [ -e "$1/code" ] || ((SECONDS > 130)); do sleep 0.2; done
else
  echo "cannot make $1" >&2
  exit 1
fi
cat "$1/stdout" && cat "$1/stderr" >&2
read -r _code <"$1/code" 2>/dev/null || echo "$2 timed out, or its answer could not be kept" >&2
exit "${_code:-1}"
