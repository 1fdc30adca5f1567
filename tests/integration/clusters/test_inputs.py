"""--input and --local-input on whole clusters. tests/unit/inputs has the ways of a single input."""

import json
import re
import shutil

import pytest
from helpers import TESTS, eventually, give_to_user, output_of
from input_suite import data_project, follow_a_running_cluster, repeat_a_run  # noqa: F401

from launcher.build import builder
from launcher.build.lock.locking import checked_lock
from launcher.build.spec.finding import Search

# ruff: noqa: F811
# A stand-in for the Hub, which names a model's commit. The files are in the laptop's cache.
HUB = """
import http.server, json, sys
class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if self.headers["Authorization"] == "Bearer hf_secret" else 401)
        self.end_headers()
        self.wfile.write(json.dumps({"id": sys.argv[1], "sha": sys.argv[2]}).encode())
with http.server.HTTPServer(("127.0.0.1", 8931), Hub) as server:
    open(sys.argv[3], "w").close()
    server.serve_forever()
"""
TOPICS = ["The cat sleeps on the sofa", "Interest rates have risen", "The striker scored twice"]


@pytest.mark.stub_ray
def test_inputs_follow_a_running_cluster_from_a_laptop(slurm, laptop, data_project):
    seen = follow_a_running_cluster(data_project(laptop))
    assert seen["data"]["real"].startswith("/scratch/alice/launcher/inputs/")
    assert seen["more"]["real"].startswith("/tmp/launcher-")


@pytest.mark.stub_ray
def test_a_rerun_has_the_same_input_or_says_why_not(slurm, laptop, data_project):
    project = data_project(laptop)
    rerun = repeat_a_run(project)
    assert rerun() == "a1"
    assert rerun("--input", "data") == "a2"
    output_of("rm", "-rf", slurm.outside("/scratch/alice/launcher/inputs"))
    assert "no longer has the input data" in rerun(code=125)


@pytest.mark.stub_ray
def test_a_queued_job_takes_new_data_and_does_not_start_with_purged_data(slurm, data_project):
    project = data_project(slurm)
    words = ["--detach", "--snapshot", "--input", "data", "--", "python", "read.py", "data/a"]
    with slurm.holding_jobs():
        project.up(*words)
        project.write({"data/a": "a2"})
        project.launcher("update", project.name)
    seen = json.loads(project.launcher("wait", project.name).stdout)
    assert seen["relative"] == "a2"
    with slurm.holding_jobs():
        project.up(*words)
        (slurm.outside(seen["data"]["real"]) / "deep/b").unlink()
    assert "deep has changed, or has lost a file" in project.launcher("wait", code=125).stderr


@pytest.mark.stub_ray
def test_two_nodes_on_one_host_share_a_copy_of_a_folder_at_the_site(local, data_project):
    project = data_project(local)
    project.up("--local-input", "site:data", "--input", "site:sets", nodes=2)
    seen = project.seen()
    assert seen["sets"]["real"] == str(project.folder / "sets")
    assert (seen["data"]["text"], seen["data"]["is_writable"]) == ("a1 b1", False)
    project.launcher("scale", project.name, "--nodes", 1)
    eventually(lambda: local.nodes_held(project.name) == 1)  # the last `exec` holds it for a moment
    eventually(lambda: len(local.status(project.name)["nodes"]) == 1)
    assert project.seen() == seen
    assert "there is no input" in project.launcher("update", "--input", "site:no", code=125).stderr


@pytest.mark.stub_ray
def test_a_node_without_room_is_named_and_another_disk_is_reached_by_the_same_path(
    slurm, data_project
):
    project = data_project(slurm)
    words = ["--local-input", "sets", "--", "python", "read.py"]
    hook = slurm.on_node(0, "export DISK=/var/tmp")
    seen = project.up(*words, site=slurm.profile('disk = ["$DISK", "/tmp"]'), env=hook).stdout
    assert json.loads(seen)["sets"]["real"].startswith("/var/tmp/launcher-")
    slurm.assert_clean()
    (project.folder / "huge").touch()
    output_of("truncate", "--size=15T", project.folder / "huge")
    huge = ["--local-input", "site:huge", "--", "true"]
    assert re.search(
        "on n1\n +/tmp has .* the input huge needs", project.up(*huge, code=125).stderr
    )
    diskless = slurm.profile('disk = ["/dev/shm"]')
    assert "this node has no disk" in project.up(*huge, site=diskless, code=125).stderr


def test_a_sif_and_a_submitted_job_see_the_inputs(slurm, data_project, apptainer):
    project = data_project(slurm)
    inputs = ["--input", "data", "--local-input", "sets"]
    project.up("--format", "sif", "--snapshot", *inputs, env=apptainer)
    job = project.launcher("submit", "--", "python", "read.py", "data/a").stdout
    seen = json.loads(next(line for line in job.splitlines() if line.startswith("{")))
    assert (seen["relative"], seen["sets"]["text"]) == ("a1", "large-----")


def test_the_manuals_example_embeds_3000_files_on_two_offline_nodes(
    slurm, laptop, data_project, hub_model, downloads
):
    project = data_project(laptop)
    project.write({f"texts/{n:04}.txt": f"{TOPICS[n % 3]}, on day {n}." for n in range(3000)})
    project.write({"embed.py": (TESTS.parent / "examples/embed.py").read_text()})
    spec = Search().find(TESTS / "envs/embedding").spec
    artifact = builder.build(spec, checked_lock(spec), downloads)
    file = artifact.copy_to(slurm.work / artifact.path.name, downloads).path
    cache = shutil.copytree(hub_model.cache, project.folder.with_suffix(".hub"), symlinks=True)
    give_to_user(cache)
    listens = cache / "listens"
    hub = laptop.background("python", "-c", HUB, hub_model.id, hub_model.commit, listens)
    eventually(listens.exists)
    env = {"HF_ENDPOINT": "http://127.0.0.1:8931", "HF_HUB_CACHE": cache, "HF_TOKEN": "hf_secret"}
    env["HF_HUB_DISABLE_TELEMETRY"] = "1"

    inputs = ["--local-input", "texts", "--local-input", f"hf://{hub_model.id}"]
    command = ["--", "python", "embed.py"]
    assert " ".join([*inputs, *command]) in (TESTS.parent / "docs/data.md").read_text()
    words = ["--artifact", f"site:{file}", "--memory", "7G", *inputs, *command]
    done = project.up(*words, nodes=2, env=env)
    hub.abandon()
    assert "embedded 3000 texts on n1, n2" in done.stdout
    file.unlink()
    shutil.rmtree(cache)
    status = laptop.status(project.name)
    assert status["record"]["inputs"][1]["commit"] == hub_model.commit
    at_site = [each for each in slurm.outside(status["folder"]).rglob("*") if each.is_file()]
    assert not any(b"hf_secret" in each.read_bytes() for each in at_site)

    project.launcher("pull", project.name)
    parts = project.folder.glob(f"results/{project.name}/embeddings/*.json")
    rows = [json.loads(line) for part in parts for line in part.read_text().splitlines()]
    vectors = {int(row["file"][:4]): row["embedding"] for row in rows}
    assert len(rows) == len(vectors) == 3000

    def nearest_topic(vector):
        return max(range(3), key=lambda n: sum(map(float.__mul__, vector, vectors[n])))

    assert all(nearest_topic(vector) == n % 3 for n, vector in vectors.items())
