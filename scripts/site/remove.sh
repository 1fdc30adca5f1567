# shellcheck shell=bash
# remove.sh FOLDER
# Empties an ended cluster's folder. The file `removed` stays, so its number is not used again.

refuse() { echo "$folder $1" >&2; exit 1; }

folder=$1
[[ ! -L $folder && ! -L ${folder%/*} ]] || refuse "is behind a link, which is never followed"
[ -O "$folder" ] || refuse "belongs to another user"
cd "$folder" || exit
# A renaming hides the run in one step, and works at a quota. `gc` finishes a killed removal.
[ -e removed ] || mv plan.json removed || [ -e removed ] || exit
find . -xdev -type d ! -perm -700 -exec chmod u+rwx {} ';'
find . -xdev -depth -mindepth 1 -ignore_readdir_race ! -path ./removed -delete && : >removed
