"""On a login node, a command keeps the code of its `up`, and its data stays where it is."""

import pytest

TRAIN = """
import pathlib, time, ray

@ray.remote(num_cpus=0)
class Late:
    def version(self):
        import model
        return model.VERSION

ray.init(logging_level="error")
print("begun", flush=True)
while not pathlib.Path("go").exists():
    time.sleep(0.1)
places = [{f"node:{node['NodeManagerAddress']}": 0.01} for node in ray.nodes()]
versions = ray.get([Late.options(resources=place).remote().version.remote() for place in places])
pathlib.Path(__file__).with_name("result").write_text(" ".join(["old", *versions]))
"""


@pytest.fixture
def folder(slurm, name):
    slurm.run("mkdir", name)
    return slurm.work / name


def test_a_queued_job_and_its_later_actors_run_the_code_of_their_up(slurm, name, folder):
    slurm.write(f"{name}/train.py", TRAIN)
    slurm.write(f"{name}/model.py", "VERSION = 'old'")
    site = slurm.profile('[slurm]\ndirectives = ["--hold"]')
    slurm.up(name, "--workdir", folder, "--detach", "--", "python", "train.py", site=site, nodes=2)
    slurm.write(f"{name}/train.py", TRAIN.replace("old", "new"))
    slurm.run("scontrol", "release", slurm.status(name)["job"])
    slurm.await_output(name, "begun")
    slurm.write(f"{name}/model.py", "VERSION = 'new'")
    shows = "import model; print(model.VERSION)"
    assert slurm.launcher("exec", name, "--", "python", "-Bc", shows).stdout == "new\n"
    (folder / "go").touch()
    slurm.launcher("wait", name)
    assert (folder / "result").read_text() == "old old old"
    assert not (folder / "__pycache__").exists()


@pytest.mark.stub_ray
@pytest.mark.parametrize(("words", "code"), [([], 125), (["--no-snapshot"], 7)])
def test_an_edited_shell_script_runs_only_with_no_snapshot(slurm, name, folder, words, code):
    slurm.write(f"{name}/run.sh", "exit 0")
    site = slurm.profile('[slurm]\ndirectives = ["--hold"]')
    slurm.up(name, *words, "--workdir", folder, "--detach", "--", "bash", "run.sh", site=site)
    slurm.write(f"{name}/run.sh", "exit 7")
    slurm.run("scontrol", "release", slurm.status(name)["job"])
    said = slurm.launcher("wait", name, code=code).stderr
    assert ("run.sh has changed since `up`" in said) == (code == 125)
