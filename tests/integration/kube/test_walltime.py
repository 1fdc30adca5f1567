"""Ray Tune goes on from MinIO after each walltime, in pods that share no files."""

import pytest
from helpers import TESTS, give_to_user

from launcher.build import builder
from launcher.build.lock.locking import checked_lock
from launcher.build.spec.finding import Search

pytestmark = pytest.mark.extended
WALLTIME = 45


@pytest.fixture(scope="module")
def tune(client, downloads):
    """Gives a function that runs the example. A step takes a second."""
    spec = Search().find(TESTS / "envs/data-tune").spec
    built = builder.build(spec, checked_lock(spec), downloads, "oci")
    archive = built.copy_to(client.home / "tune.oci.tar", downloads).path
    give_to_user(archive)
    image = f"{client.registry}/tune:1"
    client.launcher("push", archive, "--image", image)
    archive.unlink()
    keys = zip(("MINIO_ACCESS_KEY", "MINIO_SECRET_ACCESS_KEY"), client.bed.minio_keys, strict=True)
    env = {**dict(keys), "MINIO_URL": client.bed.start_minio("tune")}

    def run(name, *words, code=0):
        words = [
            "--image",
            image,
            "--storage",
            f"s3://tune/{name}",
            "--time",
            f"{WALLTIME}s",
            *words,
        ]
        command = ["python", "examples/resume_tune.py", "--steps", 2 * WALLTIME]
        return client.up(name, *words, "--", *command, nodes=2, env=env, code=code)

    return run


def test_tune_finishes_its_steps_across_three_walltimes_or_more(openshift, name, tune):
    steps = 2 * WALLTIME
    assert f"reached the steps [{steps}, {steps}]" in tune(name, "--max-restarts", 7).stdout
    assert openshift.status(name)["attempt"] >= 3


def test_without_restarts_it_exits_125(openshift, name, tune):
    done = tune(name, code=125)
    assert "reached its walltime" in done.stderr
    assert "reached the steps" not in done.stdout
