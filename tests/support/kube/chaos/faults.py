"""Brings a scenario's fault about. Each function returns the names of the pods that it harmed."""

import time

from helpers import eventually


def inject(run):
    return _FAULTS[run.scenario.fault](run)


def _names(*pods):
    return [pod["metadata"]["name"] for pod in pods if pod]


def _victim(run, rank):
    """Waits for the pod. Returns None if the cluster ends first, or that node has been drained."""
    role = "worker" if rank else "head"
    eventually(lambda: run.user.pods(run.name, role) or run.has_finished())
    pods = run.user.pods(run.name, role)
    return pods[rank % len(pods)] if pods else None


def _delete_pod(run):
    names = _names(_victim(run, run.scenario.rank))
    for name in names:
        run.bed.kubectl("delete", "pod", name, "--wait=false", "--ignore-not-found")
    return names


def _kill_node(run):
    pod = _victim(run, run.scenario.rank)
    if pod:
        run.kill_node_of(pod)
    return _names(pod)


def _lose_pod(run):
    """The node dies, and is at once taken out of Kubernetes with its pod."""
    names = _kill_node(run)
    run.remove_dead_pods()
    return names


def _kill(run, sign, rank):
    pod = _victim(run, rank)
    return _names(pod) if pod and run.bed.kill_in_pods(sign, pod) else []


def _kill_agent(run):
    role = "worker" if run.scenario.rank else "head"
    return _kill(run, f"agent.pyz {role}-pod", run.scenario.rank)


def _kill_raylet(run):
    return _kill(run, "/src/ray/raylet", run.scenario.rank)


def _suspend(run):
    """Does what Kueue does when it preempts a cluster, and admits it again."""
    patch = ["patch", f"raycluster/{run.name}", "--type=merge", "--patch"]
    names = set()

    def are_pods_gone():
        present = _names(*run.pods())
        names.update(present)
        return not present

    are_pods_gone()
    run.bed.kubectl(*patch, '{"spec": {"suspend": true}}', code=None)
    eventually(are_pods_gone)
    time.sleep(run.scenario.seconds)
    run.bed.kubectl(*patch, '{"spec": {"suspend": false}}', code=None)
    return sorted(names)


def _cut_off_head(run):
    head = _victim(run, 0)
    if head:
        with run.bed.cut_off_from_api(head):
            run.let_command_end()
            time.sleep(run.scenario.seconds)
    return []


def _kill_client(run):
    script = f"kill -KILL {int(run.client.note.read_text())}"
    run.user.run("bash", "-c", script, code=None)  # it may have ended
    return []


def _down(run):
    run.down(*(["--force"] if run.scenario.seed % 2 else []))
    return []


def _scale(run):
    scenario = run.scenario
    nodes = 1 + (scenario.nodes + scenario.seed % 2) % 3
    words = ["--nodes", nodes]
    if scenario.has_group:
        words = ["--workers", "other", "--nodes", nodes - 1]
    done = run.launcher("scale", *words, code=None)
    assert "Traceback" not in done.stderr, done.stderr
    assert scenario.races or not done.returncode, done.stderr
    return []


def _scale_and_kill(run):
    _scale(run)
    return _kill(run, "/src/ray/raylet", rank=0)


_FAULTS = {
    "delete pod": _delete_pod,
    "lose pod": _lose_pod,
    "kill node": _kill_node,
    "kill agent": _kill_agent,
    "kill raylet": _kill_raylet,
    "suspend": _suspend,
    "cut off head": _cut_off_head,
    "kill client": _kill_client,
    "down": _down,
    "scale": _scale,
    "scale and kill": _scale_and_kill,
}
