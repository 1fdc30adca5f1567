# shellcheck shell=bash
# gc.sh ROOT SECONDS DRY_RUN
# Clears a site's folder of what crashes left, and of artifacts and inputs unused for SECONDS.
# Prints KIND KIB PATH for each, ended by NUL. Results and logs are never touched.
# It needs inputs.sh, snapshot.sh and thinning.sh.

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
  [ -n "$dry_run" ] || rm -rf "$2" 2>/dev/null || remove "$2" || return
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
    sed -n 's/^sha256=//p' "$folder"/{,updates/*/}runtime/node.env 2>/dev/null
  done
}

for folder in clusters/*/[0-9]*; do
  has_ended "$folder" || continue
  for path in "$folder"/{secrets.json,{,attempts/*/,added/*/}variables.sh} "$folder"/{allocations,added/*}/*.variables; do
    clear variables "$path"
  done
  for path in "$folder"/{attempts,added}/*/nodes/*/spill; do clear spill "$path"; done
done

# A live run may come --after an ended one, work in its folder or mount that.
live_plans=()
for plan in clusters/*/[0-9]*/plan.json; do has_ended "${plan%/*}" || live_plans+=("$plan"); done
is_in_use() { grep -qsF -e "/$1\"" -e "/$1/" /dev/null "${live_plans[@]}"; }

for list in clusters/*/[0-9]*/workdir.pieces; do
  folder=${list%/*}
  [[ ! -e $folder/workdir.thinned && ! -L $folder && ! -L ${folder%/*} ]] || continue
  if has_ended "$folder" && ! is_in_use "$folder"; then
    size=$(cd "$folder" && thin_copy "$dry_run")
    [ -z "$size" ] || printf 'copy %s %s\0' "$size" "$root/$folder/workdir"
  fi
done
for path in clusters/*/[0-9]*/workdir.restored; do is_older 3600 "$path" && clear copy "$path"; done

for mark in clusters/*/[0-9]*/removed; do
  [[ ! -L ${mark%/*} && ! -L ${mark%/*/*} ]] || continue
  for path in "${mark%/*}"/{*,.token}; do [ "$path" = "$mark" ] || clear unfinished "$path"; done
done

for path in clusters/*/.draft-* clusters/*/*/{,added/,updates/}.draft-* {runs,staging,builder,inputs}/.draft-* \
  {artifacts,pieces}/.*.partial pieces/.going incoming/* builder/order-*; do
  is_older $((seconds < DAY ? seconds + 600 : DAY)) "$path" && clear unfinished "$path"
done
# An upload that is going on keeps changing, and these may be what has filled the disk.
for path in {artifacts,pieces,incoming}/.*.upload; do
  is_older $((seconds < DAY ? seconds : DAY)) "$path" && clear unfinished "$path"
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

# Prints the hashes that the revisions of live and of recent runs name, with those of their inputs.
wanted_inputs() {
  local folder
  for folder in clusters/*/[0-9]* clusters/*/.draft-*; do
    has_ended "$folder" && is_older "$seconds" "$folder/plan.json" && continue
    grep -sh '"sha256"' /dev/null "$folder"/{plan.json,revision.json,updates/*/revision.json}
  done
}

# The same two steps as for an artifact. What a killed `gc` has renamed counts as a draft.
wanted=$(wanted_inputs)
for path in inputs/*; do
  name=${path##*/} aside=inputs/.draft-going-$$
  [[ ! -L $path && $name =~ ^[0-9a-f]{64}$ && $wanted != *"$name"* ]] || continue
  is_older "$seconds" "$path"/{parts.json,seal} || continue
  if [ -n "$dry_run" ]; then
    clear input "$path"
    would_go+=("$path/pieces")
  elif mv -T "$path" "$aside"; then
    if [[ $(wanted_inputs) == *"$name"* ]]; then mv -T "$aside" "$path"; else clear input "$aside" "$path"; fi
  fi
done

# Prints the hashes that the lists of artifacts, inputs and snapshots name, in order.
named_pieces() {
  local file lists=()
  for file in artifacts/*.json artifacts/.*.json.going incoming/*.pieces inputs/{.draft-*,*}/pieces; do
    [[ " ${would_go[*]} " == *" $file "* ]] || lists+=("$file")
  done
  # A list moves on from incoming/ to an update, and from there to its cluster. So it is read in that
  # order, and each place is looked at only after the one before it.
  {
    cat /dev/null "${lists[@]}"
    printf '%s\0' /dev/null clusters/*/[0-9]*/updates/*/workdir.pieces | xargs -0 cat
    printf '%s\0' /dev/null clusters/*/[0-9]*/workdir.pieces | xargs -0 cat
  } 2>/dev/null | grep -oE '[0-9a-f]{64}' | sort -u
}

# Prints the names of the pieces that lie set aside in the site's folder itself.
set_aside() { find . -maxdepth 1 -type f -regextype posix-extended -regex '\./[0-9a-f]{64}' -printf '%f\n' | sort; }

unused_pieces() {
  find pieces -maxdepth 1 -name '[0-9a-f]*' ! -newermt "@$(($(date +%s) - seconds + 1))" -printf '%f\n' |
    sort | comm -23 - <(named_pieces)
}

kibibytes_of() { printf '%s\0' "$@" | du -ck --files0-from=- | tail -n 1 | cut -f1; }

# The same two steps as for an artifact: `up` names its pieces before it looks for them.
# It makes no folder to set them aside in, since a site at its quota has no inode for one.
clear_pieces() {
  local going size=0
  if [ -n "$dry_run" ]; then
    mapfile -t going < <(unused_pieces)
    ((!${#going[@]})) || printf 'pieces %s %s\0' "$(kibibytes_of "${going[@]/#/pieces/}")" "$root/pieces"
    return
  fi
  # On a full disk only a few may fit at first, so this goes on until none is left.
  while :; do
    unused_pieces | (cd pieces && xargs -r mv -t ..) 2>/dev/null
    set_aside | comm -12 - <(named_pieces) | xargs -r mv -t pieces
    mapfile -t going < <(set_aside | comm -23 - <(named_pieces))
    ((${#going[@]})) || break
    size=$((size + $(kibibytes_of "${going[@]}")))
    printf '%s\n' "${going[@]}" | xargs rm -f || break
  done
  ((!size)) || printf 'pieces %s %s\0' "$size" "$root/pieces"
  [ -z "$(unused_pieces)" ] || echo "unused pieces are left in $root/pieces" >&2
}
[ ! -d pieces ] || clear_pieces

builds=(builder/order-*)
if ((!${#builds[@]})) && is_older "$seconds" builder; then clear builder builder; fi
exit 0
