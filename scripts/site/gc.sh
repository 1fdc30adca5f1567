# shellcheck shell=bash
# gc.sh ROOT SECONDS DRY_RUN
# Clears a site's folder of what crashes left, and of artifacts unused for SECONDS.
# Prints KIND KIB PATH for each, ended by NUL. Results and logs are never touched.

root=$1 seconds=$2 dry_run=$3
DAY=86400 would_go=()
shopt -s nullglob
cd "$root" 2>/dev/null || exit 0

# Whether nothing at or under the paths $2... has changed for $1 seconds.
is_older() { [ -z "$(find "${@:2}" -newermt "@$(($(date +%s) - $1))" -print -quit 2>/dev/null)" ]; }
has_ended() { compgen -G "$1/attempts/*/ended.json" >/dev/null; }

# clear KIND PATH [SHOWN]
clear() {
  local size
  [ -e "$2" ] || return 0
  read -r size _ < <(du -sk "$2")
  [ -n "$dry_run" ] || rm -rf "$2" || return
  printf '%s %s %s\0' "$1" "${size:-0}" "$root/${3:-$2}"
}

# Prints the hashes of the artifacts that a live job needs or that a recent one used.
wanted_artifacts() {
  local folder
  for folder in clusters/*/[0-9]* clusters/*/.draft-* runs/* runs/.draft-* staging/*; do
    case $folder in
    clusters/*/[0-9]*) has_ended "$folder" && is_older "$seconds" "$folder/plan.json" && continue ;;
    runs/*) [ -e "$folder/code" ] && is_older "$seconds" "$folder/code" && continue ;;
    staging/*) is_older "$seconds" "$folder" && continue ;;
    esac
    sed -n 's/^sha256=//p' "$folder/runtime/node.env" 2>/dev/null
  done
}

for folder in clusters/*/[0-9]*; do
  has_ended "$folder" || continue
  for path in "$folder"/{secrets.json,{,attempts/*/,added/*/}variables.sh} "$folder"/{allocations,added/*}/*.variables; do
    clear variables "$path"
  done
  for path in "$folder"/{attempts,added}/*/nodes/*/spill; do clear spill "$path"; done
done

for path in clusters/*/.draft-* clusters/*/*/added/.draft-* {runs,staging,builder}/.draft-* \
  {artifacts,pieces}/.*.{partial,upload} incoming/* incoming/.*.upload builder/order-*; do
  is_older $((seconds < DAY ? seconds + 600 : DAY)) "$path" && clear unfinished "$path"
done
for folder in runs/*; do
  # A run with no exit code may still be running, unless it has been unchanged for a month.
  [ -e "$folder/code" ] || is_older $((30 * DAY)) "$folder" || continue
  [ -n "$(find "$folder/workdir" -type f -cnewer "$folder/workdir.taken" -print -quit 2>/dev/null)" ] ||
    { is_older 600 "$folder" && clear unfinished "$folder"; }
done

# Restore any artifact that an earlier `gc` had renamed for deletion when it was killed.
for path in artifacts/.*.going; do
  name=${path#artifacts/.}
  [ -n "$dry_run" ] || mv -n "$path" "artifacts/${name%.going}"
  clear unfinished "$path"
done

wanted=$(wanted_artifacts)
for path in artifacts/*; do
  file=${path##*/} name=${path##*/}
  # An artifact that is kept in pieces has only its manifest here.
  [ -e "${path%.json}" ] || name=${file%.json}
  [[ -e $path && $name =~ ^[0-9a-f]{64}$ && $wanted != *"$name"* ]] || continue
  is_older "$seconds" "$path" "artifacts/$name.json" || continue
  if [ -n "$dry_run" ]; then
    clear artifact "$path" "artifacts/$name"
    would_go+=("artifacts/$name.json")
    continue
  fi
  # Rename, then check again. A concurrent `up` writes its folder before it looks for the artifact,
  # so either it finds the artifact missing or this finds its folder.
  mv "$path" "artifacts/.$file.going" || continue
  if [[ $(wanted_artifacts) == *"$name"* ]]; then
    mv "artifacts/.$file.going" "$path"
  else
    clear artifact "artifacts/.$file.going" "artifacts/$name" && rm -f "artifacts/$name.json"
    for folder in staging/*; do
      grep -qsxF "sha256=$name" "$folder/runtime/node.env" && clear staging "$folder"
    done
  fi
done

# Prints the hashes that the manifests of artifacts and the lists of snapshots name, in order.
named_pieces() {
  local file lists=()
  for file in artifacts/*.json artifacts/.*.json.going incoming/*.pieces; do
    [[ " ${would_go[*]} " == *" $file "* ]] || lists+=("$file")
  done
  cat /dev/null "${lists[@]}" 2>/dev/null | grep -oE '[0-9a-f]{64}' | sort -u
}

# The same two steps as for an artifact: `up` names its pieces before it looks for them.
clear_pieces() {
  local unused size going=pieces/.going
  [ -n "$dry_run" ] || { find "$going" -type f -exec mv -nt pieces {} + && rm -rf "$going"; } 2>/dev/null
  mapfile -t unused < <(find pieces -maxdepth 1 -name '[0-9a-f]*' ! -newermt "@$(($(date +%s) - seconds + 1))" -printf '%f\n' |
    sort | comm -23 - <(named_pieces))
  ((${#unused[@]})) || return 0
  if [ -n "$dry_run" ]; then
    size=$(printf 'pieces/%s\0' "${unused[@]}" | du -ck --files0-from=- | tail -n 1)
    printf 'pieces %s %s\0' "${size%%[!0-9]*}" "$root/pieces"
    return
  fi
  mkdir "$going" || return
  printf 'pieces/%s\n' "${unused[@]}" | xargs mv -t "$going"
  find "$going" -type f -printf '%f\n' | sort | comm -12 - <(named_pieces) | sed "s|^|$going/|" | xargs -r mv -t pieces
  clear pieces "$going" pieces
}
[ ! -d pieces ] || clear_pieces

builds=(builder/order-*)
if ((!${#builds[@]})) && is_older "$seconds" builder; then clear builder builder; fi
exit 0
