"""--storage against a real MinIO on the bed's login host."""

import re
import shutil

import pytest
from helpers import TESTS, eventually, from_conda_forge, give_to_user, output_of

from launcher.build import builder
from launcher.build.lock.locking import checked_lock
from launcher.build.spec.finding import Search

KEY, SECRET = "bed-access-key", "bed/secret+key-never-shown"
URL = "https://login:9000"
MINIO = {"MINIO_ACCESS_KEY": KEY, "MINIO_SECRET_ACCESS_KEY": SECRET, "MINIO_URL": URL}
AWS = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": f"{SECRET}\r", "AWS_ENDPOINT_URL": URL}


@pytest.fixture(scope="module")
def minio(slurm_host, workspace):
    """Gives its folder. It serves TLS under a private CA, which is its own certificate."""
    program = from_conda_forge(workspace / "minio", "minio-server") / "bin/minio"
    folder = slurm_host.work / "minio"
    (folder / "data/training").mkdir(parents=True)
    request = "req -x509 -nodes -days 2 -newkey rsa:2048 -subj /CN=login"
    request += " -addext subjectAltName=DNS:login -keyout private.key -out public.crt"
    output_of("openssl", *request.split(), cwd=folder)
    give_to_user(folder)
    env = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "HOME": folder}
    env |= {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
    words = ["server", "--address=:9000", f"--certs-dir={folder}", folder / "data"]
    server = slurm_host.background(program, *words, env=env, quiet=True)
    listens = ["bash", "-c", ": </dev/tcp/login/9000"]
    eventually(lambda: not slurm_host.run(*listens, code=None).returncode)
    yield folder
    server.signal("TERM")
    server.finish()
    shutil.rmtree(folder)


def storage(minio, bucket="training"):
    return ["--storage", f"s3://{bucket}/my-runs/", "--storage-ca", minio / "public.crt"]


@pytest.mark.extended
def test_a_new_cluster_resumes_from_the_checkpoints_of_two_nodes(slurm, name, minio, downloads):
    spec = Search().find(TESTS / "envs/torch-cpu").spec
    built = builder.build(spec, checked_lock(spec), downloads)
    artifact = built.copy_to(slurm.work / "torch.tar.zst", downloads).path
    words = [*storage(minio), "--artifact", f"site:{artifact}", "--memory", "7G", "--"]
    train = ["python", "examples/train.py", "--epochs"]
    first = slurm.up(name, *words, *train, 2, nodes=2, env=MINIO)
    assert "epochs 1 to 2 gave" in first.stdout
    assert set(re.findall(r"ip=(\S+), pid=\d+\) world_rank", first.stdout + first.stderr)) == {
        "10.77.0.11",
        "10.77.0.12",
    }
    assert len(list(minio.glob("data/training/my-runs/line/checkpoint_*/state.pt"))) == 2

    script = "python examples/train.py --epochs 3 --s3fs && python examples/tune.py"
    second = slurm.up(name, *words, "sh", "-c", script, env=AWS)
    slope = re.search(r"epochs 3 to 3 gave a slope of (\S+)", second.stdout)[1]
    assert float(slope) == pytest.approx(3, abs=0.05)
    assert "the best step is 0.4" in second.stdout
    assert len(list(minio.glob("data/training/my-runs/descend*/*/result.json"))) == 3
    assert not list(minio.rglob(".launcher-check-*"))
    folder = slurm.outside(slurm.status(name)["folder"])
    kept = [p for p in folder.rglob("*") if p.is_file() and p.name != "secrets.json"]
    assert not any(SECRET.encode() in path.read_bytes() for path in kept)
    artifact.unlink()
    assert not any(found["files"] for found in slurm.leftovers().values())


@pytest.mark.parametrize(
    ("bucket", "change", "complaint"),
    [
        ("nosuch", {}, "there is no such bucket"),
        ("training", {"MINIO_ACCESS_KEY": "other"}, "the access key is not known there"),
        ("training", {"MINIO_SECRET_ACCESS_KEY": "other"}, "the secret key is wrong"),
        ("training", {"MINIO_SECRET_ACCESS_KEY": ""}, "there are no keys"),
    ],
)
@pytest.mark.stub_ray
def test_what_the_storage_refuses_is_named_before_the_queue(
    slurm, name, minio, bucket, change, complaint
):
    done = slurm.up(name, *storage(minio, bucket), env=MINIO | change, code=125)
    assert complaint in done.stderr
    assert "Submitted" not in done.stderr


@pytest.mark.stub_ray
def test_a_node_with_no_route_is_named_and_the_command_does_not_start(slurm, name, minio):
    rule = ["to", "10.77.0.10", "ipproto", "tcp", "dport", "9000", "unreachable"]
    slurm.as_root("n2", "ip", "rule", "add", *rule)
    try:
        done = slurm.up(name, *storage(minio), "--", "touch", name, nodes=2, env=MINIO, code=125)
    finally:
        slurm.as_root("n2", "ip", "rule", "delete", *rule)
    assert "failed while starting on n2" in done.stderr
    assert "cannot reach s3://training/my-runs at login:9000: Network is unreachable" in done.stderr
    assert not (slurm.work / name).exists()


@pytest.mark.parametrize(
    ("url", "complaint"),
    [(URL, "not trusted\n  try: --storage-ca"), ("nosuch", "name is not known")],
)
@pytest.mark.stub_ray
def test_a_wrong_endpoint_is_named_by_the_node(slurm, name, minio, url, complaint):
    env = MINIO | {"MINIO_URL": url}
    assert complaint in slurm.up(name, *storage(minio)[:2], env=env, code=125).stderr
