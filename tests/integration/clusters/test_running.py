"""A command runs on a cluster, and sees what it should."""

import json
import re

import pytest
from places import also_local

GIB = 1 << 30
AWKWARD = [
    "two words",
    "",
    "$HOME",
    "`id`",
    "a'b\"c",
    "--nodes",
    "--",
    "*",
    "\n",
    "é",
    "%j\\",
]


@also_local
@pytest.mark.extended("local")
def test_pi_runs_on_every_node_from_the_ramdisk(place):
    words = ["--site", place.site, "--nodes", 3, "--cpus", 2, "--", "python", "examples/pi.py"]
    done = place.launcher("up", *words)
    ran = re.findall(r"(\S+) ran \d+ tasks from (/dev/shm/launcher-\w+)/env", done.stdout)
    assert [node for node, _ in ran] == place.node_names(3)
    assert len({folder for _, folder in ran}) == 3
    assert float(done.stdout.split()[-1]) == pytest.approx(3.1416, abs=0.01)
    assert "3 nodes with 2 CPUs" in done.stderr
    assert "6 CPUs" in done.stderr
    place.assert_clean()


@pytest.mark.extended
def test_what_the_command_and_its_tasks_see(place, name):
    caller = {"PASSED": "a $b 'c'", "RAY_ADDRESS": "127.0.0.1:1", "TMPDIR": "relative"}
    own_names = dict.fromkeys(["name", "rank", "prefix", "attempt", "disk", "folder"], "a 'b'")
    caller |= {**own_names, "PYTHONPATH": "/my/src:/module/lib/site-packages"}
    words = ["--setenv", "PASSED", "--setenv", "GIVEN=x=\n`y`", "--timeline"]
    words += ["--", "python", "jobs/report.py", *AWKWARD]
    hook = place.on_node(1, "ulimit -Sn 100")
    done = place.up(name, *words, nodes=2, env=caller | hook)
    seen = json.loads(done.stdout)
    status = place.status(name)
    head, worker = (seen["nodes"][node["name"]] for node in status["nodes"])

    assert seen["argv"] == AWKWARD
    for process in (seen, head, worker):
        assert process["cwd"] == str(place.work)
        assert process["env"]["HOME"] == str(place.home)
        assert process["env"]["PASSED"] == "a $b 'c'"
        assert process["env"].items() >= own_names.items()
        assert process["env"]["PYTHONPATH"] == "/my/src"
        assert process["env"]["GIVEN"] == "x=\n`y`"
        assert process["env"]["LAUNCHER_OUTPUT_DIR"] == status["output"]
        assert process["env"]["TMPDIR"].startswith(place.node_tmp)
    assert worker["open_files"][0] == worker["open_files"][1]

    assert (head["resources"]["CPU"], worker["resources"]["CPU"]) == (1, 2)
    staged = json.loads(place.artifact.with_suffix(".zst.json").read_text())["unpacked_size"]
    for node in (head, worker):
        given = node["resources"]["memory"] + node["resources"]["object_store_memory"]
        assert 2 * GIB < given <= 4 * GIB - staged
        assert "GPU" not in node["resources"]

    timeline = json.loads((place.outside(status["output"]) / "timeline.json").read_text())
    assert sum("task::" in e["cat"] and "surroundings" in e["cat"] for e in timeline) == 2
    assert "timeline.json" in done.stderr
    for rank in "01":
        saved = place.outside(status["folder"]) / "attempts/1/nodes" / rank / "ray/raylet.out"
        assert saved.stat().st_size


@pytest.mark.stub_ray
def test_the_commands_code_is_kept_though_its_child_ignores_term(place, name):
    script = "(trap '' TERM; sleep 600) & setsid sleep 601 & echo out; echo err >&2; exit 7"
    done = place.up(name, "--", "sh", "-c", script, code=7)
    assert done.stdout == "out\n"
    assert "\nerr\nUsed " in done.stderr
    place.assert_clean()

    status = place.status(name)
    assert (status["state"], status["ending"]["exit_code"]) == ("failed", 7)
    assert place.launcher("wait", name, code=7).stdout == "out\n"
    logs = place.launcher("logs", name, "-f")
    assert (logs.stdout, logs.stderr) == ("out\n", "err\n")
    assert "has ended" in place.launcher("exec", name, "--", "true", code=125).stderr
    if status["job"]:
        assert place.recorded_code(status["job"]) == 7


@pytest.mark.extended
def test_three_clusters_share_the_nodes_and_stop_one_by_one(place, name):
    names = [f"{name}-{letter}" for letter in "abc"]
    sizes = zip(names, (1, 2, 2), strict=True)
    starting = [place.start(*place.up_words(each, nodes=nodes)) for each, nodes in sizes]
    for each, process in zip(names, starting, strict=True):
        done = process.finish()
        assert (done.returncode, done.stdout) == (0, f"{each}\n"), done.stderr
    statuses = [place.status(each) for each in names]
    hosts = [{node["name"] for node in status["nodes"]} for status in statuses]
    assert hosts[0] < hosts[1] == hosts[2]
    assert "several clusters" in place.launcher("down", code=125).stderr

    place.launcher("down", names[0])
    for status in statuses[1:]:
        done = place.launcher("exec", status["name"], "--", "python", "jobs/report.py")
        prefixes = {node["prefix"] for node in json.loads(done.stdout)["nodes"].values()}
        assert prefixes == {node["prefix"] for node in status["nodes"]}
    place.launcher("down", names[1], "--force")
    place.launcher("down")
    place.assert_clean()
    assert [place.status(each)["state"] for each in names] == ["stopped"] * 3
    place.launcher("wait", names[0])
    if statuses[0]["job"]:
        assert place.recorded_code(statuses[0]["job"]) == 0


@pytest.mark.stub_ray
def test_a_python_programs_cluster_ends_with_it_and_the_name_can_be_used_again(local, name):
    program = f"""
import launcher
cluster = launcher.up(name={name!r}, memory="4G")
assert [c.name for c in launcher.ls() if not c.status().ending] == [{name!r}]
assert cluster.exec(["sh", "-c", 'echo kept > "$LAUNCHER_OUTPUT_DIR/result"']) == 0
print(launcher.get({name!r}).nodes()[0].name)
"""
    assert local.run("python", "-c", program).stdout == "local-0\n"
    local.assert_clean()
    first = local.status(name)
    assert first["state"] == "stopped"

    assert "nosuch: command not found" in local.up(name, "--", "nosuch", code=127).stderr
    assert local.status(name)["output"] != first["output"]
    assert (local.outside(first["output"]) / "result").read_text() == "kept\n"
