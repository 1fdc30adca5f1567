"""Results outlive the pods, from every node and at every ending. What is lost is named."""

import hashlib
import json
import shutil

import pytest
from helpers import eventually

PLACES = {"$LAUNCHER_OUTPUT_DIR": "", "$PWD": "workdir/", "$HOME/ray_results": "ray_results/"}
WRITE = """
import hashlib, os, sys
for path in sys.argv[2:]:
    path = os.path.expandvars(path)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    data = os.urandom(int(sys.argv[1]))
    with open(path, "wb") as file:
        file.write(data)
    print(hashlib.sha256(data).hexdigest())
"""
UNTIL_TOLD = ["--", "sh", "-c", "until [ -e /tmp/go ]; do sleep .1; done"]


class Run:
    """A cluster of two pods, whose files are written with `exec`."""

    def __init__(self, client, name):
        self.client, self.name = client, name
        self.folder = client.work / "results" / name
        self.written = {}

    def start(self, *words):
        done = self.client.up(self.name, "--detach", *words, nodes=2)
        self.exec("sh", "-c", ":")
        self.head, self.worker = (node["name"] for node in self.client.status(self.name)["nodes"])
        return done

    def exec(self, *words, node=None):
        where = ["--node", node] if node else []
        return self.client.launcher("exec", self.name, *where, "--", *words).stdout

    def write(self, node, size, file, places=PLACES):
        paths = [f"{place}/{file}" for place in places]
        hashes = self.exec("python", "-c", WRITE, size, *paths, node=node).split()
        self.written |= {PLACES[p] + file: each for p, each in zip(places, hashes, strict=True)}

    def write_everywhere(self, size):
        self.write(self.head, size, "it's the head's")
        self.write(self.worker, size, "deep/the worker's")

    def let_command_exit(self):
        self.client.launcher("exec", self.name, "--", "sh", "-c", ": >/tmp/go", code=None)

    def pulled(self):
        files = (f for f in self.folder.rglob("[!.]*") if f.is_file())
        return {
            str(f.relative_to(self.folder)): hashlib.sha256(f.read_bytes()).hexdigest()
            for f in files
        }

    def launcher(self, command, *words, **options):
        return self.client.launcher(command, self.name, *words, **options)


@pytest.fixture
def run(stubbed, name):
    yield Run(stubbed, name)
    shutil.rmtree(stubbed.work / "results", ignore_errors=True)


def test_a_detached_jobs_files_stay_on_a_claim_until_all_are_pulled(run, stubbed, name):
    run.start(*UNTIL_TOLD)
    run.write_everywhere(10)
    for node in (run.head, run.worker):
        run.write(node, 200_000_000, f"model-{node}", ["$LAUNCHER_OUTPUT_DIR"])
        run.write(node, 10, "metrics.json", ["$LAUNCHER_OUTPUT_DIR"])
        run.written.setdefault("nodes/head/output/metrics.json", run.written["metrics.json"])
    run.let_command_exit()
    stubbed.await_no_pods()
    run.launcher("wait")
    (claim,) = stubbed.claims()

    assert claim in run.launcher("down").stderr
    stubbed.launcher(
        "gc", "--site", "openshift", "--older-than", "1s", env={"XDG_CACHE_HOME": "/tmp/c"}
    )
    stubbed.up(name, "--detach", "--gpus", 8)  # its name is used again, by one that never starts
    run.launcher("down")
    elsewhere = {"XDG_STATE_HOME": f"/tmp/elsewhere-{name}", "LAUNCHER_SITE": "openshift"}
    assert f"pvc:{claim} is held until `launcher pull {name}/1`" in stubbed.launcher("ls").stdout
    assert claim in stubbed.launcher("ls", env=elsewhere).stdout

    pull = ["pull", f"{name}/1", "--output", run.folder]
    stubbed.launcher(*pull, "--path", "metrics.json", env=elsewhere)
    (run.folder / "metrics.json").write_text("edited")
    assert "kept 1 file here" in stubbed.launcher(*pull, code=125).stderr
    assert stubbed.claims() == [claim]
    stubbed.launcher(*pull, "--overwrite")
    assert run.pulled() == run.written
    assert stubbed.claims() == []
    assert "have been pulled" in stubbed.launcher(*pull).stderr
    assert "has been deleted" in stubbed.launcher("pull", f"{name}/1", code=125).stderr
    assert claim not in stubbed.launcher("ls").stdout
    stubbed.launcher("down", f"{name}/1")
    eventually(lambda: not stubbed.leftovers())


def test_rm_deletes_a_runs_own_claim_and_record_and_its_number_stays_taken(run, stubbed, name):
    stubbed.up(name, "--", "sh", "-c", "head -c 2M /dev/urandom >large")
    (claim,) = stubbed.claims()
    assert f"all that is on pvc:{claim}" in run.launcher("rm", "--yes").stderr
    assert name not in stubbed.launcher("ls", "--all", "--site", "openshift").stdout
    eventually(lambda: not stubbed.leftovers())

    stubbed.up(name, "--", "sh", "-c", "echo >small")
    run.launcher("down")
    (removed,) = json.loads(run.launcher("rm", "--yes", "--json").stdout)
    assert (removed["reference"], removed["results"]) == (f"{name}/2", ["workdir/small"])
    stubbed.assert_clean()


def test_a_running_clusters_files_are_pulled_from_every_node_and_outlive_down(run, stubbed):
    run.start()
    run.write_everywhere(10)
    run.launcher("pull")
    assert run.pulled() == run.written
    shutil.rmtree(run.folder)

    run.exec("rm", "deep/the worker's", node=run.worker)
    del run.written["workdir/deep/the worker's"]
    run.write(run.worker, 3_000_000, "notebook.ipynb", ["$PWD"])
    run.launcher("down")
    run.launcher("pull")
    assert run.pulled() == run.written
    assert stubbed.claims() == []


def test_without_a_default_class_down_pulls_before_the_pods_go(run, stubbed):
    with stubbed.bed.without_default_storage_class():
        said = stubbed.up(run.name, "--results-size", "1G", code=125).stderr
        assert "has no default storage class" in said
        assert "has no default storage class" in run.start().stderr
    run.write(run.head, 10, "checkpoint", ["$PWD"])
    run.launcher("pull")
    earlier = dict(run.written)
    run.write(run.head, 20, "checkpoint", ["$PWD"])
    run.written = earlier | {"workdir/checkpoint.final": run.written["workdir/checkpoint"]}
    run.write_everywhere(2_000_000)
    run.launcher("down")
    assert run.pulled() == run.written
    stubbed.assert_clean()
    ending = stubbed.status(run.name)["ending"]
    assert (ending["exit_code"], str(run.folder) in ending["note"]) == (0, True)


def test_what_a_full_claim_cannot_take_is_named_and_the_exit_code_is_125(run, stubbed):
    run.start("--results-size", "8M", *UNTIL_TOLD)
    run.write_everywhere(1_000_000)
    kept = dict(run.written)
    run.write(run.worker, 5_000_000, "large", ["$PWD"])
    run.let_command_exit()
    stubbed.await_no_pods()
    said = run.launcher("wait", code=125).stderr
    assert "lost results after its command exited 0\n  lost: workdir/large\n  try: a larger" in said
    assert "lost: workdir/large" in run.launcher("status").stdout
    assert "lost: workdir/large" in run.launcher("pull").stderr
    assert run.pulled() == kept


@pytest.mark.extended
def test_with_no_claim_and_no_client_the_small_files_are_kept(run, stubbed):
    run.start("--results-size", "none", *UNTIL_TOLD)
    run.write_everywhere(10)
    kept = dict(run.written)
    run.write(run.head, 20_000_000, "model", ["$LAUNCHER_OUTPUT_DIR"])
    run.let_command_exit()
    stubbed.await_no_pods()
    assert "lost: model\n" in run.launcher("wait", code=125).stderr
    run.launcher("pull")
    assert run.pulled() == kept


@pytest.mark.extended
def test_with_no_claim_a_waiting_client_pulls_before_the_pods_go(run):
    run.start("--results-size", "none", *UNTIL_TOLD)
    run.write_everywhere(20_000_000)
    run.let_command_exit()
    assert f"the results were pulled to {run.folder}" in run.launcher("wait").stderr
    assert run.pulled() == run.written


@pytest.mark.parametrize("ending", ["walltime", "down", "down --force", "evicted worker"])
@pytest.mark.extended
def test_large_files_of_every_node_outlive_each_ending(run, stubbed, ending):
    run.start(*["--time", "35s"] * (ending == "walltime"), *UNTIL_TOLD)
    for node in (run.head, run.worker):
        run.write(node, 200_000_000, f"model-{node}", ["$PWD"])
    if ending.startswith("down"):
        run.launcher(*ending.split())
    elif ending == "evicted worker":
        stubbed.bed.kubectl("delete", "pod", run.worker, "--wait=false")
    stubbed.await_no_pods()
    assert "lost:" not in run.launcher("wait", code=125).stderr.replace("was lost:", "")
    run.launcher("pull")
    assert run.pulled() == run.written


@pytest.mark.extended
def test_a_users_pvc_takes_the_working_folders_too_and_is_never_deleted(run, stubbed):
    volume = stubbed.bed.make_claim(run.name)
    run.start("--mount", f"pvc:{run.name}:/data", *UNTIL_TOLD)
    assert stubbed.claims() == []
    run.write_everywhere(10)
    run.let_command_exit()
    run.launcher("wait")
    run.launcher("down")
    run.launcher("pull")
    assert run.pulled() == run.written
    assert list(volume.glob("launcher/*/output/deep/*"))
    assert stubbed.bed.get("pvc", run.name)


@pytest.mark.extended
def test_a_new_head_finds_the_files_of_the_one_that_was_lost(run, stubbed):
    script = '[ "$LAUNCHER_ATTEMPT" = 2 ] && exec cat step "$LAUNCHER_OUTPUT_DIR/step"; sleep 600'
    run.start("--max-restarts", 1, "--", "sh", "-c", script)
    run.exec("sh", "-c", 'echo 1 >step; echo 2 >"$LAUNCHER_OUTPUT_DIR/step"')
    stubbed.bed.kubectl("delete", "pod", run.head, "--wait=false")
    assert run.launcher("wait").stdout == "1\n2\n"
    (status,) = json.loads(run.launcher("ls", "--json").stdout)
    assert (status["claim"], stubbed.claims()) == ("", [])  # so little moves into the record
    run.launcher("pull")
    assert sorted(run.pulled()) == ["step", "workdir/step"]


@pytest.mark.extended
def test_no_fsgroup_is_set_that_would_change_a_volume_of_the_users(run, stubbed):
    stubbed.bed.make_claim(run.name)
    volume = {"name": "own", "persistentVolumeClaim": {"claimName": run.name}}
    patch = stubbed.write("volume.yaml", json.dumps({"spec": {"volumes": [volume]}}))
    assert f"would change the files on {run.name}" in run.start("--pod-patch", patch).stderr
    assert (
        "securityContext"
        not in stubbed.bed.get("raycluster", run.name)["spec"]["headGroupSpec"]["template"]["spec"]
    )
