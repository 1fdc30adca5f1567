"""Each fault in each phase ends in a true status, with logs, and nothing left for long.

By default a few of the pairs run, on the stub. `--all-faults` runs them all on a real Ray, and
thirty starts.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from helpers import eventually

PHASES = ("queued", "staging", "starting", "running", "stopping")
HARMLESS = ("client", "slurmctld", "ramdisk")
OF_A_NODE = ("head", "worker", "agent", "cut")  # a queued job has none
QUICK = {("queued", "disk"), ("staging", "worker"), ("starting", "head")}
QUICK |= {("running", "disk"), ("running", "slurmctld")}
DEADLINE = 150  # seconds from the fault to the job's end, on a busy machine
# The child keeps the cluster stopping for the four seconds that it has to obey.
COMMAND = '(trap "" TERM; sleep 600) & echo begun; until [ -e "$0.go" ]; do sleep .1; done; exit 3'


def pytest_generate_tests(metafunc):
    everything = metafunc.config.getoption("--all-faults")
    if "fault" in metafunc.fixturenames:
        pairs = [(phase, fault) for phase in PHASES for fault in (*HARMLESS, "disk", *OF_A_NODE)]
        pairs = [pair for pair in pairs if pair[0] != "queued" or pair[1] not in OF_A_NODE]
        quick = [pytest.param(*pair, marks=pytest.mark.stub_ray) for pair in pairs if pair in QUICK]
        metafunc.parametrize(("phase", "fault"), pairs if everything else quick)


def inject(slurm, fault, client, undo):
    def fill(host, file):
        slurm.run("sh", "-c", f"cat /dev/zero >{file}", host=host, code=1)
        undo.callback(slurm.run, "rm", file, host=host)

    if fault == "client":
        client.signal("KILL")
    elif fault in ("head", "worker"):
        slurm.kill({"name": "n1" if fault == "head" else "n2"}, "")
    elif fault == "agent":  # or, before there is one, the script that would start it
        has_one = any("agent.pyz agent" in p for p in slurm.survey("n2")["processes"].values())
        slurm.kill({"name": "n2"}, "agent.pyz agent" if has_one else "/runtime/node/node.sh")
    elif fault == "ramdisk":
        fill("n2", "/dev/shm/filler")
    elif fault == "disk":
        fill("login", "/scratch/small/filler")
    elif fault == "cut":
        slurm.as_root("n2", "ip", "link", "set", "eth0", "down")
        undo.callback(slurm.as_root, "n2", "ip", "link", "set", "eth0", "up")
    elif fault == "slurmctld":
        slurm.bed("restart")


def test_fault(slurm, name, phase, fault):
    site = slurm.profile(
        'scratch = ["/scratch/small/launcher"]\nlost_timeout = "10s"\nstart_timeout = "60s"\n'
        '[slurm]\ndirectives = ["--hold"]'
    )
    gate = f"{slurm.work}/{name}.gate"
    # Staging calls `tee` for the stub, and `nproc` first for an artifact that has pieces.
    wait = f": >{gate}.$rank; until [ -e {gate} ]; do sleep .1; done"
    held = "; ".join(f'{tool}() {{ {wait}; command {tool} "$@"; }}' for tool in ("tee", "nproc"))
    env = {**slurm.on_node("*", held), "RAY_STUB_GATE": f"{gate}.ray"}
    artifact = slurm.stub if slurm.on_stub else f"site:{slurm.artifact}"
    words = ["--artifact", artifact, "--", "sh", "-c", COMMAND, name]
    client = slurm.start(*slurm.up_words(name, *words, site=site, nodes=2), env=env)
    job = eventually(lambda: slurm.status(name).get("job"))
    attempt = slurm.status(name)["folder"] + "/attempts/1"

    def wait_until(condition, host="login"):
        slurm.run("timeout", 180, "sh", "-c", f"until {condition}; do sleep .1; done", host=host)

    steps = {
        "staging": (
            lambda: slurm.run("scontrol", "release", job),
            f"[ -e {gate}.0 -a -e {gate}.1 ]",
        ),
        "starting": (
            lambda: slurm.write(gate, ""),
            f"[ -e {attempt}/head.json ] && grep -qs 'staged to' {attempt}/nodes/1/log",
        ),
        "running": (lambda: slurm.write(f"{gate}.ray", ""), f"grep -qs begun {attempt}/stdout"),
        "stopping": (lambda: slurm.write(f"{name}.go", ""), f"[ -e {attempt}/outcome ]"),
    }
    before = PHASES[1 : PHASES.index(phase) + 1]
    with ExitStack() as undo:
        for step in before:
            steps[step][0]()
            wait_until(steps[step][1])
        inject(slurm, fault, client, undo)
        # Without the head's or the worker's end, the command would wait for ever, as it should.
        for step in steps.keys() - before - ({"stopping"} if fault in OF_A_NODE else set()):
            steps[step][0]()
        if fault == "cut":  # Slurm itself cannot end a job while one of its nodes is silent
            eventually(lambda: slurm.status(name)["state"] in ("stopping", "failed"), DEADLINE)
            undo.close()
        ending = eventually(lambda: slurm.status(name)["ending"], DEADLINE)
        eventually(lambda: not slurm.nodes_held(name), DEADLINE)

    done = client.finish()
    if fault in HARMLESS or phase == "stopping" or (fault, phase) == ("disk", "running"):
        assert (ending["cause"], ending["exit_code"]) == ("command", 3), ending
    elif fault == "disk":
        assert "is full" in ending["message"], ending
    else:
        assert (ending["cause"], ending["exit_code"]) == ("failure", 125), ending
        assert ending["node"] == ("n1" if fault == "head" else "n2"), ending
    assert fault == "client" or done.returncode == ending["exit_code"], done.stderr
    assert "Traceback" not in done.stderr
    if (fault, phase) != ("disk", "queued"):
        assert "staging" in slurm.launcher("logs", name, "--node", "n1").stdout
    if phase in ("running", "stopping"):
        assert slurm.launcher("logs", name).stdout == "begun\n"

    # The next job on these nodes clears them before it does anything else, such as fail.
    slurm.up(f"{name}-next", nodes=3, env=slurm.on_node("*", "mktemp() { false; }"), code=125)
    slurm.launcher("gc", "--site", site)
    assert not slurm.run("find", attempt, "-name", "variables.sh", "-o", "-name", "spill").stdout
    slurm.assert_clean()
    slurm.run("rm", "-r", "/scratch/small/launcher")


def test_thirty_starts_three_at_a_time(slurm, name):
    def start(number):
        return slurm.up(f"{name}-{number}", "--", "python", "jobs/report.py", nodes=2).stdout

    with ThreadPoolExecutor(3) as pool:
        assert all('"n2"' in said or '"n3"' in said for said in pool.map(start, range(30)))
    slurm.assert_clean()
