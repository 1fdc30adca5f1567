"""What can be asked of a cluster that is up. The tests share one on the stub for each backend."""

import re

import pytest
from helpers import eventually
from inside_suite import check_forward, check_terminal

NAME = "live"


@pytest.fixture(scope="module", params=["local_host", "slurm_host", "pbs_host"])
def live(request):
    place = request.getfixturevalue(request.param)
    place.up(NAME, "--artifact", place.stub, nodes=2)
    yield place
    place.launcher("down", NAME)
    place.assert_clean()


def test_ls_and_status_find_it_without_a_site_or_a_name(live):
    assert re.search(rf"^{NAME} +{live.site} +running +2 ", live.launcher("ls").stdout, re.M)
    shown = live.launcher("status").stdout
    for node in live.node_names(2):
        assert re.search(rf"^{node} +[\d.]+ +2 +0 ", shown, re.M)


def test_its_name_is_taken_and_a_mistyped_one_is_corrected(live):
    assert "named live already (running)" in live.up(NAME, code=125).stderr
    assert "try: live" in live.launcher("status", "liev", code=125).stderr


def test_logs_of_one_node(live):
    worker = live.node_names(2)[1]
    assert f"--node-name={worker}" in live.launcher("logs", "--node", worker).stdout
    assert "no node 'n9'" in live.launcher("logs", "--node", "n9", code=125).stderr


def test_exec_carries_streams_and_the_code(live):
    text = "0123456789\udcff\n" * 200_000
    done = live.launcher("exec", "--", "sh", "-c", "cat; echo err >&2; exit 3", stdin=text, code=3)
    assert (done.stdout == text, done.stderr) == (True, "err\n")
    assert live.launcher("exec", "--", "head", "-c2", stdin=text).stdout == "01"
    assert "command not found" in live.launcher("exec", NAME, "--", "nosuch", code=127).stderr


def test_exec_ends_with_its_client(live):
    def sleeping():
        processes = live.survey(live.host_of(live.node_names(1)[0]))["processes"]
        return "sleep 602" in processes.values()

    client = live.start("exec", "--", "sleep", "602")
    eventually(sleeping)
    client.signal("INT")
    assert client.finish().returncode == 130
    eventually(lambda: not sleeping())
    assert live.status(NAME)["state"] == "running"


def test_a_worker_gives_a_terminal(live):
    check_terminal(live, NAME, live.node_names(2)[1])


def test_a_workers_ports_can_be_forwarded(live):
    check_forward(live, NAME, live.node_names(2)[1])


def test_a_terminal_for_input_that_is_none(live):
    script = 'test -t 0 && cat >/dev/null; echo "$LAUNCHER_NODE_NAME"; kill -TERM $$'
    done = live.launcher("exec", "-t", "--", "sh", "-c", script, stdin="typed", code=143)
    assert done.stdout == f"typed{live.node_names(1)[0]}\n"
    assert "command not found" in live.launcher("exec", "-t", "--", "nosuch", code=127).stdout


def test_what_is_not_there_is_named(live):
    worker = live.node_names(2)[1]
    assert f"try: {worker}" in live.launcher("shell", "--node", f"{worker}x", code=125).stderr
    assert "has no JupyterLab" in live.launcher("jupyter", code=125).stderr


def test_the_heads_port_needs_the_key(live):
    caller = f"""
import json, socket
from launcher.node.protocol.wire import Link
head = json.load(open({live.status(NAME)["folder"]!r} + "/attempts/1/head.json"))
for request in (
    dict(do="exec", argv=["touch", "intruded"]),
    dict(do="node", name={live.node_names(2)[1]!r}),
    dict(do="call-back", ticket=""),
    dict(do="jupyter"),
):
    link = Link(socket.create_connection((head["addresses"][0], head["port"])))
    try:
        link.authenticate("a guess", b"caller", b"head")
    except ConnectionError:
        pass
    try:
        link.send_message(**request)
        print(link.receive())
    except ConnectionError:
        print("closed")
"""
    assert live.run("python", "-c", caller).stdout.split() == ["closed"] * 4
    assert not (live.work / "intruded").exists()
