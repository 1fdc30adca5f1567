"""One run: start the cluster, bring the fault about, and collect what happened."""

import json
import shutil
import subprocess
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

from helpers import eventually, give_to_user

from kube.chaos import faults
from kube.chaos.scenario import MOMENTS
from kube.client import KINDS

DEADLINE = 240  # seconds from the fault to the cluster's end, on a busy machine
# The files `begun` and `done` are the truth about the command, which launcher has no part in.
COMMAND = """echo begun; echo "$LAUNCHER_ATTEMPT" >>"$0/begun"
[ "$LAUNCHER_ATTEMPT" != 1 ] || until [ -e "$0/go" ]; do sleep .2; done
echo "$LAUNCHER_ATTEMPT" >>"$0/done"; exit "$1"
"""
# A patch mounts the claim, since with --mount launcher would keep its results there too.
PROFILE = """lost_timeout = "20s"
start_timeout = "{start_timeout}s"
[kubernetes.patch.spec]
securityContext = {{fsGroup = 1000}}
volumes = [{{name = "truth", persistentVolumeClaim = {{claimName = "truth"}}}}]
containers = [{{name = "ray", volumeMounts = [{{name = "truth", mountPath = "/truth"}}]}}]
"""


class Stage:
    """What all runs share: a folder that their commands write to, a slow link, and the observer."""

    def __init__(self, user):
        self.user = user
        self.claim = user.bed.make_claim("truth")
        self.far_kubeconfig = user.bed.start_slow_link()
        self.observed = user.home / "observed"
        self.observed.mkdir()
        self.image = user.stub_image
        self.program = shutil.copy(Path(__file__).with_name("observer.py"), user.home)

    def machine(self, name, is_far_away):
        """The variables of one of the user's machines, which knows nothing of the others."""
        env = {"XDG_STATE_HOME": f"/tmp/state-of-{name}"}
        return env | {"KUBECONFIG": self.far_kubeconfig} if is_far_away else env

    @contextmanager
    def observing(self):
        env = self.machine(f"observer-{uuid.uuid4().hex[:6]}", is_far_away=True)
        observer = self.user.background("python", self.program, self.observed, env=env)
        try:
            assert observer.process.stdout.readline() == "polling\n", observer.finish().stderr
            yield
            assert observer.process.poll() is None, observer.finish().stderr
        finally:
            observer.abandon()


class Run:
    """As a context manager, it starts the cluster and in the end leaves the bed as it was."""

    def __init__(self, scenario, stage, start_timeout=120):
        self.scenario, self.stage, self.start_timeout = scenario, stage, start_timeout
        self.user, self.bed = stage.user, stage.user.bed
        self.name = f"c{scenario.seed}-{uuid.uuid4().hex[:6]}"
        self.folder = stage.claim / self.name
        self.answers_file = stage.observed / self.name
        self.env = stage.machine(self.name, scenario.is_far_away)
        self.site = self.user.profile(PROFILE.format(start_timeout=start_timeout))
        self.harmed = []  # the names of the pods that the fault has hit
        self.dead_pods = []  # those of them that no node will remove
        self.before_fault = {}  # the cluster's record
        self.last_record = {}
        self.answers_before_down = None  # how many the observer had by then
        self.was_abandoned = False  # whether `up` was killed before it had submitted the cluster
        self.client_result = None

    def __enter__(self):
        scenario = self.scenario
        self.folder.mkdir()
        self.folder.chmod(0o777)
        self.answers_file.touch()
        give_to_user(self.answers_file)
        if scenario.moment == "stopping":
            self.let_command_end()
        words = ["up", "--site", self.site, "--name", self.name, "--image", self.stage.image]
        words += ["--cpus", 1, "--memory", "2G", "--workdir", "site:/tmp"]
        words += ["--max-restarts", scenario.restarts]
        if scenario.has_group:
            words += ["--workers", f"other:nodes={scenario.nodes - 1},cpus=1,memory=2G"]
        else:
            words += ["--nodes", scenario.nodes]
        words += ["--", "sh", "-c", COMMAND, f"/truth/{self.name}", scenario.exit_code]
        self.client = self.user.start(*words, env=self.env)
        return self

    def __exit__(self, kind, error, traceback):
        if error:
            print(self.account())
        self.client.abandon()
        self.answers_file.unlink()
        self.remove_dead_pods()
        if error:
            self.bed.kubectl("delete", KINDS, f"-llauncher/cluster={self.name}", "--wait=false")

    def play(self):
        scenario = self.scenario
        self.await_moment()
        time.sleep(scenario.delay)
        self.before_fault = self.record()
        if scenario.races:
            self.let_command_end()
        self.harmed = faults.inject(self)
        # A pod that is hit before it has joined is just replaced. Any other loss must be noticed.
        if not (self.harmed and MOMENTS["running"] in self.before_fault):
            self.let_command_end()
        self.finish()

    def await_moment(self):
        deadline = time.monotonic() + DEADLINE
        while True:
            has_client_ended = self.client.process.poll() is not None
            if MOMENTS[self.scenario.moment] in self.record():
                return
            assert not has_client_ended, self.client.finish().stderr
            assert time.monotonic() < deadline, "hang: the moment never came"
            time.sleep(0.1)

    def finish(self):
        """Waits for the end, and then for all but the ConfigMaps to go. Sets `status`."""
        try:
            out, err = self.client.process.communicate(timeout=DEADLINE)
        except subprocess.TimeoutExpired:
            raise AssertionError("hang: the client has not ended") from None
        code = self.client.process.returncode
        self.client_result = subprocess.CompletedProcess([], code, out, err)
        has_had_down = self.answers_before_down is not None
        if self.scenario.fault == "kill client":
            self.was_abandoned = MOMENTS["submitted"] not in self.record()
        if self.was_abandoned:  # it waits for its `up` to come back, so only `down` ends it
            time.sleep(self.scenario.seconds)
        elif not has_had_down:
            eventually(self.observed_endings, DEADLINE)
            self.remove_dead_pods()
            eventually(lambda: not self.pods() and not self.bed.items("secrets", self._own))
        if not has_had_down:
            self.down()
        self.status = json.loads(self.launcher("status", "--json").stdout)
        if self.status["claim"]:  # a head that was lost could not say that it is empty
            assert "has left no files" in self.launcher("pull").stderr
            self.down()

    def launcher(self, command, *words, **options):
        words = [command, self.name, "--site", self.site, *words]
        return self.user.launcher(*words, env=self.env, **options)

    def down(self, *words):
        self.record()
        self.answers_before_down = len(self.answers())
        self.launcher("down", *words)

    def let_command_end(self):
        (self.folder / "go").touch()

    def attempts_that(self, event):
        """The attempts in which the command has `begun`, or is `done`."""
        with suppress(FileNotFoundError):
            return list(map(int, (self.folder / event).read_text().split()))
        return []

    def record(self):
        found = self.user.record(self.name)
        self.last_record = found or self.last_record
        return found

    def has_finished(self):
        return "attempts.1.finished" in self.record()

    def pods(self):
        return self.bed.items("pods", self._own)

    def kill_node_of(self, pod):
        self.dead_pods.append(pod["metadata"]["name"])
        self.bed.kill_node_of(pod)

    def remove_dead_pods(self):
        """Kubernetes does this once a dead node is taken out of its cluster."""
        while self.dead_pods:
            self.bed.kubectl("delete", "pod", self.dead_pods.pop(), "--force", "--ignore-not-found")

    def answers(self):
        """What `status` and `ls` have told the observer so far."""
        whole_lines = self.answers_file.read_text().split("\n")[:-1]
        return list(map(json.loads, whole_lines))

    def observed_endings(self):
        statuses = [answer["status"] for answer in self.answers() if "status" in answer]
        return [status["ending"] for status in statuses if status["ending"]]

    def leftovers(self):
        return [name for name in self.user.objects() if self.name in name]

    def account(self):
        """All that helps to understand a failure."""
        self.record()
        lines = [f"--- {self.name}: {self.scenario}", f"harmed: {self.harmed}"]
        lines += [f"{event}: {self.attempts_that(event)}" for event in ("begun", "done")]
        lines += [
            f"{key}: {' '.join(text.split())[:200]}" for key, text in self.last_record.items()
        ]
        seen = []
        for answer in self.answers():
            status = answer.get("status")
            keys = ("attempt", "state", "reason", "ending")
            seen.append(f"observed: {[status[key] for key in keys] if status else answer}")
        lines += dict.fromkeys(seen)
        for pod in self.pods():
            name = pod["metadata"]["name"]
            lines += [f"log of {name}:", self.bed.kubectl("logs", name, code=None).stdout[-2000:]]
        if self.client_result:
            lines += [f"`up` exited {self.client_result.returncode}:", self.client_result.stderr]
        return "\n".join(lines)

    @property
    def _own(self):
        return f"launcher/cluster={self.name}"
