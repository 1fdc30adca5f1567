"""`rerun`, on the stub of Ray: the same code, environment and options, whatever has changed."""

import json
import shutil

import pytest
from stubbed import stub_artifact, stub_claiming

# Each run goes on from the steps that it finds, in both places that hold results.
COUNT = """
import os, pathlib, helper
output = pathlib.Path(os.environ["LAUNCHER_OUTPUT_DIR"])
if not (output / "last").exists():
    (output / "last").symlink_to(output / "steps")
for file in (output / "last", pathlib.Path("steps")):
    with file.open("a") as steps:
        steps.write("x")
print(helper.TEXT, os.environ["KEY"], (output / "steps").read_text(), open("steps").read())
"""
GIT = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]


def test_another_machine_repeats_and_resumes_a_run_whose_folder_is_gone(
    demo_at, slurm, laptop, name
):
    demo = demo_at("laptop")
    demo.write({"count.py": COUNT, ".launcherignore": ""})  # its wheels are a part of the project
    for words in (["init"], ["add", "."], ["commit", "-m", "first"]):
        demo.run(*GIT, *words)
    words = ["--time", "20m", "--setenv", "KEY=secret", "--", "python", "count.py"]
    assert demo.up(*words, nodes=1).stdout == "first secret x x\n"
    first = demo.status()
    record = first["record"]
    assert record["commit"] == demo.run("git", "rev-parse", "HEAD").stdout.strip()
    assert (record["variables"], record["options"]["time"]) == (["KEY"], "20m")
    assert record["is_dirty"]  # `up` has written the lock
    shutil.rmtree(demo.folder)
    at_site = slurm.outside(first["folder"])
    (at_site.parents[2] / f"artifacts/{record['artifact']}.json").unlink()

    other = demo.variables | {"XDG_STATE_HOME": laptop.home / name, "LAUNCHER_TIME": "1m"}
    rerun = ["rerun", name, "--site", laptop.site, "--ssh", "site"]
    assert "were not kept: KEY" in laptop.launcher(*rerun, env=other, code=125).stderr
    other["KEY"] = "new"
    again = laptop.launcher(*rerun, env=other)
    assert again.stdout == "first new x x\n"
    assert f"Fetching the project of {name}/1" in again.stderr
    assert laptop.status(name)["record"] == record | {"repeats": f"{name}/1"}

    resumed = laptop.launcher(*rerun, "--resume", "--time", "30m", env=other)
    assert resumed.stdout == "first new xx xx\n"
    assert "Fetching" not in resumed.stderr
    assert "--time 30m" in laptop.launcher("status", name).stdout
    for number, steps in (("2", "x"), ("3", "xx")):
        laptop.launcher("pull", f"{name}/{number}", "--output", demo.folder / number)
        for file in ("steps", "workdir/steps"):
            assert (demo.folder / number / file).read_text() == steps


@pytest.mark.stub_ray
def test_a_run_in_the_users_own_folder_is_repeated_with_the_code_that_it_had(local, name):
    script = local.write(f"{name}.py", "import os; print('first', os.environ['KEY'])")
    secrets = local.write(f"{name}.env", "KEY=old")
    words = ["--artifact", stub_claiming(local, name), "--env-file", secrets.name]
    local.up(name, *words, "--", "python", script.name)
    script.write_text("print('edited')")
    secrets.write_text("KEY=new")
    assert local.launcher("rerun", name).stdout == "first new\n"
    today = ["--workdir", ".", "--no-snapshot"]
    assert local.launcher("rerun", name, *today).stdout == "edited\n"
    assert "kept no code" in local.launcher("rerun", name, code=125).stderr
    padded = stub_artifact(local, padding=512).removeprefix("site:")
    for ending in ("", ".json"):
        shutil.copy(padded + ending, local.work / f"{name}.tar{ending}")
    assert "gives other bytes now" in local.launcher("rerun", f"{name}/1", code=125).stderr
    (local.outside(local.status(f"{name}/1")["folder"]) / "code.marshal").unlink()
    assert "has lost the code" in local.launcher("rerun", f"{name}/1", code=125).stderr


@pytest.mark.extended
def test_a_rerun_has_the_update_of_the_queue_and_sends_again_what_is_lost(demo_at, slurm, laptop):
    demo = demo_at("laptop")
    with slurm.holding_jobs():
        demo.up("--detach", "--", "python", "look.py", nodes=1)
        demo.edit("queued")
        demo.set_package("tiny", "1")
        demo.launcher("update", demo.name)
        demo.launcher("down", demo.name)
    expected = demo.expected()
    demo.edit("later")
    assert json.loads(demo.launcher("rerun", demo.name).stdout) == expected

    folder = slurm.outside(demo.status()["folder"])
    for piece in (folder / "workdir.pieces").read_text().split():
        (folder.parents[2] / "pieces" / piece).unlink(missing_ok=True)
    assert "has lost some of the code" in demo.launcher("rerun", demo.name, code=125).stderr
    demo.edit("queued")
    assert json.loads(demo.launcher("rerun", demo.name).stdout) == expected

    demo.set_package("tiny", "2")
    manifest = folder.parents[2] / f"artifacts/{demo.status()['record']['artifact']}.json"
    manifest.unlink()
    assert json.loads(demo.launcher("rerun", demo.name).stdout) == expected
    manifest.unlink()
    (slurm.outside(demo.status()["folder"]) / "environment.lock").unlink()
    assert "has lost the lock too" in demo.launcher("rerun", demo.name, code=125).stderr
    changed = demo.launcher("rerun", demo.name, "--env", ".")
    assert json.loads(changed.stdout) == expected | {"packages": ["tiny 2"]}
