"""What `submit` does on a cluster of two nodes with a real Ray, on any backend."""

import hashlib
import shutil

from helpers import TESTS, give_to_user

JOB_SECRET = "a job's own $ecret"


def submit_two_jobs(place, name):
    """Each writes the same files. Returns what a pull should then hold under `jobs/`."""
    folder = place.work / f"to-submit-{name}"
    folder.mkdir(exist_ok=True)
    shutil.copy(TESTS / "support/jobs/submitted.py", folder)
    expected = {}
    for job in ("first", "second"):
        (folder / "seed").write_text(job)
        give_to_user(folder)
        words = ["--workdir", folder.name, "--submission-id", job, "--setenv", "KEY", "--detach"]
        env = {"KEY": JOB_SECRET + job}
        place.launcher("submit", name, *words, "--", "python", "submitted.py", job, env=env)
        text = f"{job} {hashlib.sha256(env['KEY'].encode()).hexdigest()}"
        for who in ("driver", "head", "worker"):
            expected |= {f"{job}/{who}.json": text, f"{job}/workdir/outputs/{who}": text}
    shutil.rmtree(folder)
    for job in ("first", "second"):
        said = place.launcher("job", "logs", job, "--name", name, "--follow").stdout
        assert f"the task's own {job}\n" in said, said
    return expected


def check_pulled_jobs(place, name, expected):
    pulled = place.work / f"pulled-{name}"
    place.launcher("pull", name, "--output", pulled.name, "--path", "jobs")
    files = (path for path in (pulled / "jobs").glob("*/**/*") if path.is_file())
    assert {str(f.relative_to(pulled / "jobs")): f.read_text() for f in files} == expected
    assert "the task's own second\n" in (pulled / "jobs/second.log").read_text()
    shutil.rmtree(pulled)
