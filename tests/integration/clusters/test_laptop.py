"""Every command from a laptop, over the system's OpenSSH."""

import json
import re
import shutil

import pytest
from helpers import eventually
from laptop import PASSWORD
from mirror import VARIABLES, mirror

from launcher.build import toolbox
from launcher.build.lock.locking import checked_lock
from launcher.build.spec.finding import Search

TENS_OF_MEGABYTES_IN = "[[ $1 == of=* && $3 == seek=???????? ]]"  # of an upload's dd
PI = ["--", "python", "examples/pi.py"]


def at_delftblue(laptop, path):
    return laptop.rack.outside(f"/scratch/alice/launcher/{path}")


def clear_artifacts(laptop):
    for folder in ("artifacts", "pieces"):
        shutil.rmtree(at_delftblue(laptop, folder), ignore_errors=True)


def jobs_named(laptop, name):
    names = laptop.rack.run("squeue", "--states=all", "-ho", "%j").stdout.split()
    return [found for found in names if found.startswith(f"{name}.")]


def test_from_nothing_through_three_cuts_and_then_with_no_upload(laptop, name):
    clear_artifacts(laptop)
    once = 'if mkdir "/tmp/cut-${0##*/}" 2>/dev/null; then'
    halfway = f'{TENS_OF_MEGABYTES_IN} && {once} head -c 99999 | $real "$@"; cut-ssh; exit; fi'
    script = f"python examples/pi.py; until [ -e {laptop.rack.work}/{name} ]; do sleep .1; done"
    words = ["up", "--site", "delftblue", "--ssh", "site", "--name", name]
    with (
        laptop.wrapping("dd", f'{halfway}\nexec $real "$@"'),
        laptop.wrapping("sbatch", f'$real "$@"; {once} cut-ssh; sleep 1; fi'),
    ):
        client = laptop.start(*words, "--", "sh", "-c", f"{script}; seq 200000")
        laptop.await_output(name, "pi is about")
    follower = laptop.start("logs", name, "-f")
    first = follower.process.stdout.readline()
    laptop.cut()
    laptop.rack.write(name, "")
    rest, done = follower.process.stdout.read(), client.finish()
    assert done.returncode == follower.finish().returncode == 0, done.stderr
    assert done.stdout == first + rest == laptop.launcher("logs", name).stdout
    assert done.stdout.endswith("199999\n200000\n")
    assert done.stderr.count("lost the connection to site; trying again") == 3
    assert done.stderr.count("Uploading ray-cpu.tar.zst") == len(jobs_named(laptop, name)) == 1
    laptop.rack.run("rmdir", "/tmp/cut-dd", "/tmp/cut-sbatch")

    again = laptop.launcher(*words, "--detach", *PI)
    laptop.launcher("down", name, "--force")
    assert "ray-cpu.tar.zst" not in again.stderr
    laptop.rack.assert_clean()
    assert list(laptop.rack.home.iterdir()) == []


@pytest.mark.extended
def test_a_killed_upload_is_resumed_by_the_next_command(laptop):
    clear_artifacts(laptop)
    push = ["push", laptop.artifact, "--site", "delftblue", "--ssh", "site"]
    with laptop.wrapping("dd", f'{TENS_OF_MEGABYTES_IN} && exec sleep 600; exec $real "$@"'):
        client = laptop.start(*push)
        eventually(lambda: "sleep 600" in laptop.rack.survey("login")["processes"].values())
        client.signal("KILL")
        client.finish()
        laptop.rack.kill({"name": "login"}, "sleep 600")
    done = laptop.launcher(*push)
    assert re.search(r"Resuming after the \d\dM that site has", done.stderr)
    pushed = done.stdout.strip()
    assert "Uploading" not in laptop.launcher(*push).stderr

    look = ["inspect", pushed, "--site", "delftblue", "--ssh", "site", "--json"]
    with_manifest = json.loads(laptop.launcher(*look).stdout)
    laptop.rack.run("rm", f"{pushed[5:]}.json")
    read_through = json.loads(laptop.launcher(*look).stdout)
    for fact in ("sha256", "ray", "python", "unpacked_size", "compression"):
        assert read_through[fact] == with_manifest[fact]
    laptop.rack.run("shred", "-n1", "-x", "-s64", pushed[5:])
    piece = at_delftblue(laptop, f"pieces/{with_manifest['pieces'][5]['sha256']}")
    piece.write_bytes(piece.read_bytes()[::-1])
    assert "replacing 1 damaged piece" in laptop.launcher(*push).stderr
    assert laptop.rack.run("sha256sum", pushed[5:]).stdout[:64] == with_manifest["sha256"]


@pytest.mark.extended
def test_a_client_that_cannot_build_has_the_login_node_do_it(laptop, name, downloads):
    rack, spec = laptop.rack, Search().find("ray-cpu").spec
    recipes = [(spec, checked_lock(spec)), toolbox.recipe("zstd"), toolbox.recipe("builder")]
    clear_artifacts(laptop)
    settings = rack.folder / "state/profile.d/mirror.sh"
    told = {**VARIABLES, "LAUNCHER_BUILD_ON": "site"}
    try:
        settings.write_text("export CONDA_CHANNEL_ALIAS=http://login:8001")
        with mirror(rack, recipes, downloads):
            said = laptop.up(name, *PI, env=told, code=125).stderr
        assert "reaches no package index" in said
        assert "try: --artifact" in said

        settings.write_text("".join(f"export {key}={value}\n" for key, value in VARIABLES.items()))
        with mirror(rack, recipes, downloads):
            done = laptop.up(name, *PI, env=told)
    finally:
        settings.unlink()
    assert "pi is about 3.1" in done.stdout
    assert not re.search("Uploading .*(tar.zst|builder)", done.stderr)
    fetch = ["build", "--site", "delftblue", "--ssh", "site", "--output", "../dist"]
    assert "Building" not in laptop.launcher(*fetch, env=told).stderr
    assert (laptop.home / "dist/ray-cpu.tar.zst").read_bytes() == laptop.artifact.read_bytes()


@pytest.mark.stub_ray
def test_a_password_is_asked_once_and_without_a_terminal_the_job_goes_on(laptop, name):
    held = laptop.profile('[slurm]\ndirectives = ["--hold"]')
    up = f"launcher up --site {held} --ssh strict --name {name} --detach"
    said = laptop.run("sh", "-c", up, code=125).stderr
    assert "there is no terminal here to ask for a password" in said

    script = f"{up} && launcher ls && launcher status {name}"
    shown = laptop.run("python", "jobs/at_terminal.py", PASSWORD, "sh", "-c", script).stdout
    assert shown.count("password:") == 1
    assert "JobHeldUser" in shown
    client = laptop.start("wait", name)
    assert "Waiting in the queue: JobHeldUser\n" in iter(client.process.stderr.readline, "")
    laptop.cut()
    done = client.finish()
    assert done.returncode == 125
    assert f"the job goes on: `launcher wait {name}`" in done.stderr
    assert re.search(rf"^{name} .* unknown .* cannot log in", laptop.launcher("ls").stdout, re.M)
    assert "queued" in laptop.rack.launcher("status", name, "--site", "delftblue").stdout

    laptop.run("python", "jobs/at_terminal.py", PASSWORD, "launcher", "down", name)
    laptop.cut()
    assert re.search(rf"^{name} .* stopped ", laptop.launcher("ls").stdout, re.M)


@pytest.mark.stub_ray
def test_ctrl_c_during_a_slow_submission_leaves_no_job(laptop, name):
    held = laptop.profile('[slurm]\ndirectives = ["--hold"]')
    with laptop.wrapping("sbatch", 'sleep 2; exec $real "$@"'):
        client = laptop.start(*laptop.up_words(name, site=held))
        eventually(lambda: "sleep 2" in laptop.rack.survey("login")["processes"].values())
        client.signal("INT")
        assert client.finish().returncode == 130
    assert laptop.rack.accounting(laptop.status(name)["job"])["JobState"] == "CANCELLED"

    # The name is used again at the site, where this laptop's bookmark knows nothing of it.
    laptop.rack.up(name, "--detach", site=laptop.rack.profile(held.read_text().partition("\n")[2]))
    laptop.launcher("down", name, "--site", held, "--ssh", "site")
    assert laptop.rack.status(name)["state"] == "stopped"


def test_more_commands_at_once_than_one_login_has_sessions(laptop):
    program = """
from launcher.hosts import host_at
shells = [host_at("jump").bash("echo $1; cat", number) for number in range(12)]
print(*(shell.recv(9).decode().strip() for shell in shells))
"""
    assert laptop.run("python", "-c", program).stdout.split() == [str(n) for n in range(12)]


@pytest.mark.parametrize(
    ("host", "complaint"),
    [("impostor", "host key of impostor is not trusted"), ("nowhere", "cannot reach nowhere")],
)
def test_a_host_that_is_not_to_be_had(laptop, host, complaint):
    config, keys = laptop.home / ".ssh/config", laptop.home / ".ssh/other_keys"
    keys.write_text(f"login {(laptop.home / '.ssh/id_ed25519.pub').read_text()}")
    entry = f"Host impostor\n  HostName login\n  UserKnownHostsFile {keys}\n"
    config.write_text(entry + config.read_text())
    assert complaint in laptop.launcher("ls", "--site", "slurm", "--ssh", host, code=125).stderr


@pytest.mark.extended
def test_hawk_snapshot_exec_dashboard_and_pull(hawk_laptop, name):
    laptop, rack = hawk_laptop, hawk_laptop.rack
    # A command that named the ignored file outright would be refused.
    job = 'cat version "$(echo ignored)"; '
    job += 'echo 1 >"$LAUNCHER_OUTPUT_DIR/a b"; echo 2 >jobs/new; sleep 600'
    for file, text in {"version": "first\n", "ignored": "x", ".gitignore": "ignored"}.items():
        laptop.write(file, text)
    held = laptop.profile('[pbs]\ndirectives = ["-h"]\n[workspace]\nname = "far"\ndays = 1')
    words = ["--time", "24h", "--detach", "--setenv", "A=b c", "--", "sh", "-c", job]
    said = laptop.up(name, *words, site=held, nodes=2).stderr
    assert "the workspace expires before a job of 24h would end" in said
    laptop.write("version", "second\n")
    status = laptop.status(name)
    assert status["folder"].startswith("/scratch/ws/alice-far/launcher/")
    assert "far, which expires in 23 hours" in laptop.launcher("status").stdout
    rack.run("qrls", status["job"])
    laptop.await_output(name, "first\n")
    assert "ignored: No such file" in laptop.launcher("logs").stderr
    done = laptop.launcher("exec", "--", "sh", "-c", 'cat; echo "$A"; exit 3', stdin="in ", code=3)
    assert done.stdout == "in b c\n"

    tunnel = laptop.start("dashboard")
    link = tunnel.process.stdout.readline().strip()
    page = eventually(lambda: "n2" in (dom := laptop.browse(f"{link}#/cluster")) and dom)
    assert re.findall(r">(n\d)<", page)[:2] in (["n1", "n2"], ["n2", "n1"])
    assert "Token" not in page

    # Where the login host cannot reach the nodes' ports, and their sshd wants PBS_JOBID.
    gate = f'[ "$PBS_JOBID" = {status["job"]} ] && eval "$SSH_ORIGINAL_COMMAND"'
    laptop.start_sshd("n1", "AcceptEnv=PBS_JOBID", f"ForceCommand={gate}")
    rule = ["to", "10.77.0.11", "ipproto", "tcp", "dport", "20000-65000", "prohibit"]
    rack.as_root("login", "ip", "rule", "add", *rule)
    try:
        assert laptop.launcher("exec", "--", "hostname").stdout == "n1\n"
    finally:
        rack.as_root("login", "ip", "rule", "delete", *rule)
    laptop.launcher("down")
    assert tunnel.finish().returncode == 0
    laptop.cut()
    rack.assert_clean()

    results = laptop.work / "results" / name
    assert laptop.launcher("pull").stdout.split("\n")[:-1] == [
        f"results/{name}/a b",
        f"results/{name}/workdir/jobs/new",
    ]
    assert "2 were there already" in laptop.launcher("pull").stderr
    (results / "a b").write_text("3\n")
    assert "kept 1 file here with other contents" in laptop.launcher("pull", code=125).stderr
    assert (results / "a b").read_text() == "3\n"
    laptop.launcher("pull", "--overwrite")
    assert (results / "a b").read_text() == "1\n"
    laptop.launcher("pull", "--path", "version", "--output", "../elsewhere")
    assert (laptop.home / "elsewhere/version").read_text() == "first\n"
    assert "no files at 'nosuch'" in laptop.launcher("pull", "--path", "nosuch", code=125).stderr


@pytest.mark.stub_ray
def test_run_on_the_login_node(hawk_laptop):
    run = ["run", "--site", "hawk", "--ssh", "site"]
    script = 'hostname; cat; python -c "import ray"; echo $HF_HUB_OFFLINE$HF_HOME; : >made; exit 4'
    done = hawk_laptop.launcher(*run, "--", "sh", "-c", script, stdin="in\n", code=4)
    assert done.stdout == "login\nin\n/scratch/ws/alice-launcher/launcher/data/huggingface\n"
    assert "it wrote 1 file to its own copy" in done.stderr

    client = hawk_laptop.start(*run, "--workdir", "site:~", "--", "sh", "-c", "pwd; sleep 603")
    assert client.process.stdout.readline() == f"{hawk_laptop.rack.home}\n"
    client.signal("TERM")
    assert client.finish().returncode == 143
    eventually(lambda: not hawk_laptop.rack.survey("login")["files"])
    assert "sleep 603" not in hawk_laptop.rack.survey("login")["processes"].values()

    there = ["--env", "ray-cpu", "--build-on", "site"]
    said = hawk_laptop.launcher(*run, *there, "--", "true", code=125).stderr
    assert "reaches no package index" in said
