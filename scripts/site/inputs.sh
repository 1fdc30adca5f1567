# shellcheck shell=bash
# Functions for the inputs at a site. launcher/inputs/site_store.py calls them in the site's folder.
# Each may be repeated, and may find its input cut short by a broken connection.
# The caller defines `hash_input`.

# remove FOLDER...
remove() { find "$@" -type d ! -perm -200 -exec chmod u+w {} + 2>/dev/null; rm -rf "$@"; }

# is_untouched FOLDER. A deleted file shows in the time of its folder.
is_untouched() { [[ -e $1/seal && -d $1/files && -z $(find "$1/files" -newer "$1/seal" -print -quit) ]]; }

# is_whole FOLDER. It first tells `gc` that the input is in use.
is_whole() {
  local piece
  touch -c "$1/parts.json" && [[ -s $1/parts.json && -e $1/pieces ]] && is_untouched "$1" || return
  while read -r piece; do
    [[ -e pieces/$piece && ! pieces/$piece -nt $1/seal ]] || return
  done <"$1/pieces"
}

# begin_draft DRAFT. It removes the drafts that the same sender has abandoned.
begin_draft() {
  remove "${1%-*}"-*
  (umask 077 && mkdir -p pieces "$1") && mkdir "$1/files"
}

# name_piece DRAFT PIECE. `gc` keeps the pieces that a draft names.
name_piece() { echo "$2" >>"$1/pieces"; }

# unpack DRAFT PIECE TAR_OPTION... tar fails if another makes a folder at the same moment, and
# after one pass all the folders are there.
unpack() {
  local words=(tar -f "pieces/$2" -C "$1/files" "${@:3}")
  "${words[@]}" 2>/dev/null || "${words[@]}"
}

# put_tar DRAFT PIECE SIZE TAR_OPTION...
put_tar() {
  local partial=pieces/.$2.$BASHPID.partial
  name_piece "$1" "$2" || return
  if ! { cat >"$partial" && [ "$(stat -c %s "$partial")" = "$3" ] && mv -f "$partial" "pieces/$2"; }; then
    rm -f "$partial"
    return 1
  fi
  unpack "$1" "$2" "${@:4}"
}

# reuse_tar DRAFT PIECE TAR_OPTION... Prints `damaged` if the piece cannot be used.
reuse_tar() {
  name_piece "$1" "$2" || return
  if [[ $(hash_input <"pieces/$2") == "$2 "* ]]; then
    unpack "$@"
  else
    rm -f "pieces/$2" && echo damaged
  fi
}

# slice_hashes SIZE. Prints the hash of each slice of its input.
slice_hashes() { SHELL=$BASH split -b "$1" --filter="$(declare -f hash_input); hash_input"; }

# begin_large UPLOAD BASE SIZE. Prints the hashes of the slices that the upload starts with: those
# of an interrupted one, or else of the piece BASE.
begin_large() {
  if [ -e "$1" ]; then
    chmod u+w "$1" && slice_hashes "$3" <"$1"
  else
    tee "$1" <"pieces/$2" | slice_hashes "$3"
  fi
}

# put_slice UPLOAD OFFSET
put_slice() { dd of="$1" bs=1M seek="$2" oflag=seek_bytes conv=notrunc status=none; }

# finish_large DRAFT PIECE FILE UPLOAD SIZE MODE
finish_large() {
  name_piece "$1" "$2" || return
  if [ -e "$4" ]; then
    chmod u+w "$4" && truncate -s "$5" "$4" && chmod "$6" "$4" && mv -f "$4" "pieces/$2" || return
  fi
  link_large "$@"
}

# link_large DRAFT PIECE FILE. BeeGFS has no hard links between folders.
link_large() {
  local file=$1/files/$3
  name_piece "$1" "$2" && mkdir -p "${file%/*}" && rm -f "$file" || return
  ln "pieces/$2" "$file" 2>/dev/null || cp "pieces/$2" "$file"
}

# seal DRAFT FOLDER SIZE, with parts.json as its input
seal() {
  [ -d "$1" ] || return 0
  cat >"$1/parts.json" && [ "$(stat -c %s "$1/parts.json")" = "$3" ] || return
  if is_untouched "$2"; then # a job may be reading these files, so they stay
    mv "$1"/{parts.json,pieces} "$2" && touch "$2/seal" && remove "$1"
    return
  fi
  find "$1/files" -type d -exec chmod a-w {} + && : >"$1/seal" || return
  [ ! -e "$2" ] || mv -T "$2" "$1.old" || return
  # Another machine may have sent the same input just now.
  mv -T "$1" "$2" 2>/dev/null || is_untouched "$2" || return
  remove "$1" "$1.old"
}
