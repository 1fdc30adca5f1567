# shellcheck shell=bash
# resume.sh OLD NEW
# Copies the results in the cluster folder OLD to NEW, whose job is yet to be submitted.

old=$1 new=$2

list_results() {
  find output -print0
  [ ! -d workdir ] || find workdir -mindepth 1 -name __pycache__ -prune -o -cnewer workdir.taken -print0
}

# A file counts as a result only if it is newer than the mark, and some clocks tick in seconds.
if [ -e "$new/workdir.taken" ]; then
  until touch "$new/output" && [ "$new/output" -nt "$new/workdir.taken" ]; do sleep 0.02; done
fi

# The dates stay, since programs look for their latest checkpoint by them. A purge may go by them
# too, so the names join those that the job checks before it starts.
cd "$old" || exit
list_results | tee -a "$new/workdir.names" |
  tar -c --format=posix --sparse --null --no-recursion -T - |
  tar -x --no-same-owner --warning=no-timestamp -C "$new"

# Through a link with a whole path, the new run would write to the old one's files.
real_old=$(pwd -P)
find "$new" -type l -print0 | while IFS= read -rd '' link; do
  target=$(readlink "$link")
  for top in "$old" "$real_old"; do
    [[ $target != "$top"/* ]] || ln -sfn "$new/${target#"$top"/}" "$link"
  done
done
