"""Replays recordings of OpenPBS on the PBS bed. With OpenPBS on PATH, it checks the checks."""

import json
import re
import subprocess
import time

import pytest
from helpers import TESTS, eventually, give_to_user, needs

VERSIONS = {"stand-in": "v23.06.06", "real": "master"}
KILL_DELAY = 5
OUTCOME = ("job_state", "substate", "Exit_status", "comment")
# What differs between the recorded site and the bed, and between one run and the next.
INCIDENTALS = {
    r"\.cluster\.example": ".bed",
    r"pbs01|login01": "login",
    r"node0(\d)": r"n\1",
    r"user@": "alice@",
    r"\b\d+\.login\b": "ID",
    r"run at .* on \(.*\)": "run",
    r"\(R: .*\)": "",
    r"TASKNUM=\w+": "",
    r"killing task \w+": "killing task",
    r"walltime \d+ exceeded limit \d+": "walltime exceeded",
}


def general(text):
    for pattern, replacement in INCIDENTALS.items():
        text = re.sub(pattern, replacement, text)
    return text


def outcome(attributes):
    return {key: general(str(attributes[key])) for key in OUTCOME if key in attributes}


def unordered(text):
    return sorted(general(text).splitlines())


def jobs_in(stdout):
    """None if the JSON is invalid."""
    try:
        return list(json.loads(stdout).get("Jobs", {}).values())
    except ValueError:
        return None


def answer(argv, code, stdout, stderr):
    if argv[0] == "qstat":
        jobs = jobs_in(stdout)
        stdout = jobs and [outcome(job) for job in jobs]
    return code, general(stdout) if isinstance(stdout, str) else stdout, general(stderr)


class Bed:
    def __init__(self, folder):
        self.folder, self.home, self.ids = folder, folder / "home", {}
        self.command = ["env", f"BED={folder}", f"BED_KILL_DELAY={KILL_DELAY}"]
        self.command.append(TESTS / "support/bed/pbs-bed")
        file = TESTS / f"support/pbs_recordings/{VERSIONS[self.control('kind').strip()]}.json"
        self.recorded = {entry["name"]: entry for entry in json.loads(file.read_text())}

    def control(self, *words):
        return subprocess.check_output([*self.command, *words], text=True)

    def run(self, *words, stdin=""):
        argv = [*self.command, "run", "login", *words]
        return subprocess.run(argv, input=stdin, capture_output=True, text=True, timeout=120)

    def write(self, name, text):
        path = self.home / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)
        give_to_user(path.parent)

    def read(self, name):
        return (self.home / name).read_text(errors="replace")

    def local(self, text):
        text = self.ids.get(text, text).replace("/home/user", str(self.home))
        return "alice" if text == "user" else text.replace(".pbs01", ".login")

    def replay(self, name, *more):
        entry = self.recorded[name]
        if "script" in entry:
            self.write(entry["argv"][-1], entry["script"])
        # pbs_tmrsh is the one command of these scripts that the stand-in lacks.
        script = re.sub(r"(?m)^pbs_tmrsh .*\n", "", self.local(entry.get("stdin") or ""))
        script = script.replace("$(seq 30)", "$(seq 5)")  # a cleanup well within KILL_DELAY
        return self.run(*map(self.local, entry["argv"]), *more, stdin=script)

    def submit(self, name, *more):
        done = self.replay(name, *more)
        assert done.returncode == 0, done.stderr
        self.ids[self.recorded[name]["stdout"].strip()] = done.stdout.strip()
        return done.stdout.strip()

    def attributes(self, job):
        return jobs_in(self.run("qstat", "-xf", "-F", "json", job).stdout)[0]

    def finished(self, job):
        return eventually(lambda: (found := self.attributes(job))["job_state"] == "F" and found)

    def check(self, name, patience=0):
        """Asks again for up to `patience` seconds, where a job has yet to reach its state."""
        entry, deadline = self.recorded[name], time.monotonic() + patience
        expected = answer(entry["argv"], entry["exit"], entry["stdout"], entry["stderr"])
        while True:
            done = self.replay(name)
            got = answer(entry["argv"], done.returncode, done.stdout, done.stderr)
            if got == expected or time.monotonic() > deadline:
                break
            time.sleep(0.3)
        assert got == expected, name
        return done


@pytest.fixture(scope="module")
def bed(workspace):
    needs("ip", root=True)
    bed = Bed(workspace / "pbs-replay")
    bed.control("up")
    bed.write("project/empty", "")
    yield bed
    bed.control("down")


@pytest.mark.parametrize("history", ["nohistory", "history"])
def test_answers_through_the_life_of_jobs(bed, history):
    def check(*names):
        for name in names:
            bed.check(f"{history}/{name}")

    def reaches(*situations):
        for situation in situations:
            bed.check(f"{history}/{situation}/qstat-json", patience=60)
            check(f"{situation}/qstat-x-json")

    bed.control("history", "on" if history == "history" else "off")
    for name in ("walltime", "running", "held", "exit0", "exit7", "forced", "terminating"):
        bed.submit(f"{history}/{name}/qsub")
    reaches("running", "held", "exit0", "exit7", "unknown", "mixed")
    bed.submit(f"{history}/queued/qsub", "-l", "select=3:ncpus=48")
    reaches("queued")
    check("qselect/name", "qselect/nomatch", "qselect/prefix", "qselect/xname")
    check("qdel/queued", "qdel/queued-twice", "qdel/held", "qdel/finished", "qdel/unknown")
    check("qdel/term-ignored", "qdel/while-terminating")
    reaches("terminating")
    check("qdel/running", "qdel/force")
    reaches("deleted-queued", "deleted-running", "deleted-killed", "walltime")
    bed.check(f"{history}/deleted-force/qstat-x-json", patience=60)
    check("qdel/running-twice", "qdel/force-finished")


def test_a_job_that_cannot_deliver_its_output_stays_in_state_e(bed):
    bed.submit("history/exiting/qsub")
    bed.check("history/exiting/qstat-json", patience=60)
    bed.check("history/qdel/while-exiting")


def test_qsub_refuses_and_accepts_the_same_requests(bed):
    beyond_the_standin = ("torque-nodes", "crlf", "walltime-inside-select")
    for name, entry in bed.recorded.items():
        if not name.startswith("validate/") or name.endswith(beyond_the_standin):
            continue
        done = bed.replay(name)
        assert done.returncode == entry["exit"], name
        if entry["stderr"].startswith("qsub: "):
            assert done.stderr.splitlines()[0] == entry["stderr"].splitlines()[0], name
        if "Resource_List.select" in entry.get("observed", {}):
            listed = bed.attributes(done.stdout.strip())["Resource_List"]
            for key, value in entry["observed"].items():
                if key.startswith("Resource_List."):
                    assert str(listed[key.partition(".")[2]]) == value, name


@pytest.mark.parametrize("lack", ["nodes", "ncpus", "type"])
def test_an_impossible_job_stays_queued(bed, lack):
    bed.control("history", "on")
    # The bed has more CPUs than the recorded site.
    job = bed.submit(f"impossible/{lack}", *(["-l", "select=999"] if lack == "nodes" else []))
    bed.check(f"impossible/{lack}/qstat", patience=60)
    assert bed.run("qdel", job).returncode == 0


def test_values_like_numbers_spoil_the_json(bed):
    bed.control("history", "on")
    for name, entry in bed.recorded.items():
        if name.startswith(("json/name-", "json/account-")):
            job = bed.run(*entry["submitted"]["argv"], stdin="true\n").stdout.strip()
            got = jobs_in(bed.run("qstat", "-f", "-F", "json", job).stdout)
            assert (got is not None) == entry["json_valid"], name
            for key in ("Job_Name", "Account_Name") if got else ():
                assert got[0].get(key) == jobs_in(entry["stdout"])[0].get(key), name


def test_the_command_line_beats_directives(bed):
    got = bed.attributes(bed.submit("qsub/directives"))
    [expected] = jobs_in(bed.recorded["qsub/directives/qstat"]["stdout"])
    for key in ("Job_Name", "Account_Name", "Resource_List"):
        assert got.get(key) == expected.get(key)
    assert got["Output_Path"].split("$", 1)[1] == expected["Output_Path"].split("$", 1)[1]


def test_a_released_job_runs_and_outlasts_the_server(bed):
    bed.control("history", "on")
    script = "touch began; until [ -e go ]; do sleep .1; done; pbsdsh -- touch went\n"
    job = bed.run("qsub", "-h", stdin=script).stdout.strip()
    assert bed.run("qrls", job).returncode == 0
    eventually((bed.home / "began").exists)
    bed.control("server", "stop")
    try:
        for command in ("qstat", "qstat-x", "qsub", "qdel", "qselect"):
            bed.check(f"server-down/{command}")
        bed.write("go", "")
        eventually((bed.home / "went").exists)
    finally:
        bed.control("server", "start")
    assert outcome(bed.finished(job)) == outcome(bed.recorded["qsub/umask-default"]["job"])


def test_a_shortened_walltime_ends_a_job(bed):
    bed.control("history", "on")
    job = bed.submit("history/walltime/qsub", "-l", "walltime=600")
    eventually(lambda: bed.attributes(job)["substate"] == 42)
    bed.control("root", "login", "qalter", "-l", "walltime=1", job)
    bed.check("history/walltime/qstat-x-json", patience=60)
    [message] = bed.recorded["history/walltime/qstat-x-json"]["files"].values()
    assert general(bed.read(f"walltime.e{job.partition('.')[0]}")) == general(message)


# One chunk of 4 CPUs filled a recorded node.
SCATTER = ("-l", "place=scatter")
SCRIPTS = {
    "nodefile/default-place": (),
    "nodefile/scatter": (),
    "nodefile/two-chunks": (),
    "nodefile/mpiprocs2": SCATTER,
    "nodefile/mpiprocs0": SCATTER,
    "pbsdsh/index-mpiprocs": SCATTER,
    "pbsdsh/output": (),
    "pbsdsh/single-node": (),
    "qsub/umask-default": (),
    "qsub/umask-u022": (),
}
SIGNALS = [
    "signals/qdel-script-traps-3s",
    "signals/qdel-script-ignores",
    "signals/qdel-force",
    "signals/normal-exit",
]
TASK_EXITS = "signals/task-exits-leaving-children"


@pytest.fixture(scope="module")
def started(bed):
    """The jobs that take seconds, side by side."""
    bed.control("history", "on")
    jobs = {name: bed.submit(name, *more) for name, more in SCRIPTS.items()}
    jobs["pbsdsh/failure"] = bed.submit("pbsdsh/failure")
    for name in ("job/environment", "pbsdsh/task-environment"):
        argv = [bed.local(word) for word in bed.recorded[name]["argv"]]
        del argv[argv.index("-v") : argv.index("-v") + 2]
        script = bed.local(bed.recorded[name]["stdin"])
        jobs[name] = bed.run(*argv, stdin=script).stdout.strip()

    watcher = bed.recorded[SIGNALS[0]]["helpers"]["watch.py"]
    bed.write("watch.py", watcher.replace("/usr/bin/python3", f"{bed.folder}/state/python -IS"))
    for name in SIGNALS:
        bed.write(f"{folder_of(name)}/empty", "")
        jobs[name] = bed.submit(name)
    bed.write(f"{folder_of(TASK_EXITS)}/empty", "")
    entry = bed.recorded[TASK_EXITS]
    script = re.sub(r"(?m)^sleep \d+$", "touch task-ended; sleep 600", bed.local(entry["stdin"]))
    jobs[TASK_EXITS] = bed.run(*entry["argv"], stdin=script).stdout.strip()
    for name in SIGNALS:
        if action := bed.recorded[name]["timeline"].get("action"):
            logs = [bed.home / folder_of(name) / f"{x}.log" for x in watched(bed, name)]
            eventually(lambda logs=logs: all(x.exists() for x in logs if x.stem != "script"))
            time.sleep(0.5)  # from opening a log to catching signals
            assert bed.run(*map(bed.local, action["argv"])).returncode == action["exit"]
    return jobs


def folder_of(name):
    return name.replace("signals/", "sig-")


def watched(bed, name):
    timeline = bed.recorded[name]["timeline"]
    return {x: timeline[x] for x in timeline.keys() - {"action", "t0", "states", "tmrsh-task"}}


@pytest.mark.parametrize("name", [*SCRIPTS, "pbsdsh/failure"])
def test_a_script_prints_the_same(bed, started, name):
    entry, got = bed.recorded[name], bed.finished(started[name])
    assert outcome(got) == outcome(entry["job"])
    hosts = (re.sub(r"/\d+", "", general(job["exec_host"])) for job in (got, entry["job"]))
    assert len(set(hosts)) == 1
    for file, text in entry["files"].items():
        if name != "pbsdsh/failure":
            assert unordered(bed.read(file)) == unordered(text)
        elif file.endswith(".out"):
            # Its last two commands time themselves and use -v.
            ours, theirs = (x.partition("one-fails-early")[0] for x in (bed.read(file), text))
            assert unordered(ours) == unordered(theirs)
        if mode := entry.get("observed", {}).get("output_mode"):
            assert oct((bed.home / file).stat().st_mode & 0o777) == mode


@pytest.mark.parametrize("name", ["job/environment", "pbsdsh/task-environment"])
def test_scripts_and_tasks_get_the_same_environment(bed, started, name):
    def variables(text):
        found = dict(re.findall(r"(?m)^([A-Z_]+)=(.*)", text))
        return {x: found[x] for x in found if not x.startswith(("FROM_V", "PBS_O_"))}

    def surroundings(text):
        return re.findall(r"cwd=\S+|umask=\d+|EXPORTED=\S*|(?<= )PATH=\S+| NODEFILE=/?|\.SC ", text)

    bed.finished(started[name])
    file, text = next(iter(bed.recorded[name]["files"].items()))
    got, expected = variables(bed.read(file)), variables(bed.local(text))
    assert got.keys() == expected.keys()
    for key in ("HOME", "NCPUS", "OMP_NUM_THREADS", "PBS_JOBNAME", "PBS_NODENUM", "PBS_QUEUE"):
        assert got[key] == expected[key]
    assert sorted(surroundings(bed.read(file))) == sorted(surroundings(bed.local(text)))


def assert_same_fates(bed, name):
    folder, expected = folder_of(name), watched(bed, name)

    def logs():
        return {label: bed.read(f"{folder}/{label}.log") for label in expected}

    def beating_since(before):
        return {label for label, text in logs().items() if text != before[label]}

    survivors = {label for label, seen in expected.items() if seen["last_seen"] == "SURVIVED"}

    def only_survivors_beat():
        before = logs()
        time.sleep(0.3)
        return beating_since(before) == survivors

    eventually(only_survivors_beat, 30)
    bed.write(f"{folder}/stop", "")
    for label, text in logs().items():
        # This one is killed along with its parent, so whether it notes the TERM is a race.
        if label != "task-child":
            caught = {signal for _, signal in expected[label]["signals"]}
            assert set(re.findall(r"[A-Z]\w+", text)) == caught, label


@pytest.mark.parametrize("name", SIGNALS)
def test_the_same_processes_get_signals_and_survive(bed, started, name):
    entry = bed.recorded[name]
    assert outcome(bed.finished(started[name])) == outcome(entry["job"])
    assert_same_fates(bed, name)
    for file, text in entry["files"].items():
        assert unordered(bed.read(file)) == unordered(text)


def test_a_task_takes_its_session_with_it_while_the_job_goes_on(bed, started):
    eventually((bed.home / "task-ended").exists)
    assert_same_fates(bed, TASK_EXITS)
    assert bed.attributes(started[TASK_EXITS])["job_state"] == "R"


@pytest.mark.parametrize("name", ["output/o", "output/k-oed"])
def test_output_appears_at_the_end_unless_kept(bed, name):
    bed.control("history", "on")
    entry, flag = bed.recorded[name], name.replace("/", "-")
    pause = f"touch {flag}.early; until [ -e {flag}.go ]; do sleep .1; done"
    job = bed.run(*entry["argv"], stdin=re.sub(r"sleep \d+", pause, entry["stdin"])).stdout.strip()
    log = entry["argv"][entry["argv"].index("-o") + 1]

    def seen():
        return {f"project/{log}": bed.read(log)} if (bed.home / log).exists() else {}

    eventually((bed.home / f"{flag}.early").exists)
    assert seen() == entry["observed"]["while_running"]
    bed.write(f"{flag}.go", "")
    bed.finished(job)
    assert seen() == entry["observed"]["after"]


def test_a_workspace_is_made_found_listed_and_extended(bed):
    assert bed.run("ws_find", "data").returncode == 255
    made = bed.run("ws_allocate", "data", "2")
    assert made.stdout == bed.run("ws_find", "data").stdout == "/scratch/ws/alice-data\n"
    assert "reusing" in bed.run("ws_allocate", "data", "9").stderr
    assert "remaining time       : 1 days 23 hours" in bed.run("ws_list", "da*").stdout
    assert "remaining extensions  : 2" in bed.run("ws_allocate", "-x", "data", "9").stderr
    assert bed.run("ws_list", "other").stdout == ""


def test_the_laptop_shares_nothing_with_the_site(bed):
    def on(host, shell):
        return bed.control("run", host, "bash", "-lc", f"{shell}; true").split()

    assert on("laptop", "id -un; ls -A .. /scratch") == ["bob", "..:", "laptop", "/scratch:"]
    assert on("laptop", "command -v qsub sbatch; getent hosts n1; ip route get 10.77.0.11") == []
    assert on("laptop", "getent hosts login")[1:] == ["login"]
    assert on("login", "command -v sbatch; ls ../laptop && echo readable") == []
