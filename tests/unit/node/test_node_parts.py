"""The pieces that travel with a job, each tried alone."""

import ast
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import output_of
from hypothesis import given
from hypothesis import strategies as st

from launcher.backends.kuberay.placement import Placement
from launcher.config import plan
from launcher.node.protocol import pod_layout, schema
from launcher.node.protocol.files import LocalFiles
from launcher.node.protocol.outcome import STOPPED, Outcome, parse_outcome, read_outcome
from launcher.node.protocol.wire import Link
from launcher.node.ray.log_copy import LogCopy
from launcher.staging.shell_code import shell_settings
from launcher.util import paths

any_text = st.binary(max_size=20).map(lambda data: os.fsdecode(data.replace(b"\0", b"'")))
shell_text = any_text | st.text("a'\"$`\\()!; \n*~#", max_size=12)


def bash(script, *arguments):
    scripts = paths.shipped("scripts")
    argv = ["bash", "-c", script, "-", *arguments]
    return subprocess.run(argv, cwd=scripts, capture_output=True, check=True).stdout


@given(shell_text, st.lists(shell_text, max_size=3))
def test_text_stays_text_in_the_nodes_settings(word, words):
    shown = bash(shell_settings(one=word, many=words) + 'printf "%s\\0" "$one" "${many[@]}"')
    assert shown.split(b"\0")[:-1] == [os.fsencode(each) for each in (word, *words)]


def test_a_folder_candidate_is_expanded_and_never_run(tmp_path):
    (tmp_path / "a1").mkdir()
    script = (
        "source stage/folders.sh; HERE=$1 N=1; shift;"
        'for c; do usable_base "$c" && echo "$base" || echo no; done'
    )
    candidates = ["$HERE/a${N}/", "$HERE/$UNSET", f"$(touch {tmp_path}/ran)", "relative"]
    shown = bash(script, tmp_path, *candidates).decode().split()
    assert shown == [f"{tmp_path}/a1", "no", "no", "no"]
    assert not (tmp_path / "ran").exists()


def test_only_marked_and_unlocked_folders_are_cleared(tmp_path):
    (tmp_path / "launcher-theirs").mkdir(mode=0o755)
    script = """
source stage/folders.sh
(claim_folder "$1"; mkdir "$folder/env"; touch "$folder/env/x"; chmod 500 "$folder/env")
claim_folder "$1"; clear_abandoned "$1" >/dev/null; echo "${folder##*/}"
"""
    live = bash(script, tmp_path).decode().strip()
    assert {path.name for path in tmp_path.iterdir()} == {live, "launcher-theirs"}


def test_a_folder_whose_job_was_killed_before_it_could_mark_it_is_cleared(tmp_path):
    for name in ("killed", "making", "theirs"):
        (tmp_path / f"launcher-{name}").mkdir(mode=0o700)
    (tmp_path / "launcher-theirs/work").touch()
    for name in ("killed", "theirs"):
        os.utime(tmp_path / f"launcher-{name}", (0, 0))
    os.utime(tmp_path / "launcher-making", (2**32, 2**32))
    bash('source stage/folders.sh; clear_abandoned "$1"', tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"launcher-making", "launcher-theirs"}


def test_a_job_whose_new_folder_was_cleared_makes_another(tmp_path):
    script = """
source stage/folders.sh
flock() { unset -f flock; rmdir "$folder"; }
claim_folder "$1" && echo "${claimed_folders[*]}"
"""
    claimed = bash(script, tmp_path).decode().strip()
    assert [str(path.parent) for path in tmp_path.glob("*/owner")] == [claimed]


def test_the_first_outcome_stands_whichever_language_wrote_it(tmp_path):
    claim = 'source lib/outcome.sh; claim_outcome "$1" failed staging 2 "$2"'
    bash(claim, tmp_path, "100%s\nfull")
    assert not LocalFiles().create_file(tmp_path / "outcome", STOPPED.encode())
    bash(claim, tmp_path, "later")
    first = read_outcome(LocalFiles(), tmp_path / "outcome")
    assert first == Outcome("failed", 125, "staging", 2, "100%s\nfull")
    assert [path.name for path in tmp_path.iterdir()] == ["outcome"]


def test_an_unknown_kind_of_outcome_is_kept_and_a_damaged_one_is_a_failure():
    assert parse_outcome(b"evicted 3 running 1\nwhy\n") == (
        "evicted",
        3,
        "running",
        1,
        "why",
    )
    damaged = parse_outcome(b"exi")
    assert (damaged.kind, damaged.code) == ("failed", 125)
    assert damaged.message.endswith("is damaged")


@pytest.mark.parametrize(
    ("read", "written"),
    [
        (schema.Plan, plan.Plan),
        (schema.Resources, plan.Resources),
        (pod_layout.KubeSettings, Placement),
    ],
)
def test_the_client_writes_every_key_of_the_plan_that_the_agent_reads(read, written):
    assert read.__required_keys__ <= set(written.__struct_encode_fields__)


@pytest.mark.parametrize(("key", "role"), [("wrong", b"caller"), ("key", b"head")])
def test_the_head_refuses_a_wrong_key_and_its_own_proof(key, role):
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor() as pool:
        caller = Link(socket.create_connection(server.getsockname()))
        head = Link(server.accept()[0])
        pool.submit(caller.authenticate, key, role, b"head")
        with pytest.raises(ConnectionError, match="does not hold"):
            head.authenticate("key", b"head", b"caller")
    caller.close()
    head.close()


def test_logs_are_copied_as_they_grow_and_rotate(tmp_path):
    log, copy = tmp_path / "from/events/a.log", tmp_path / "to/events/a.log"
    log.parent.mkdir(parents=True)
    copier = LogCopy(tmp_path / "from", tmp_path / "to")
    for text in ("one", "one two"):
        log.write_text(text)
        copier.copy_new()
        assert copy.read_text() == text
    log.rename(f"{log}.1")
    log.write_text("three and more")
    copier.copy_new()
    assert (copy.read_text(), copy.with_name("a.log.1").read_text()) == (
        "three and more",
        "one two",
    )


def test_the_agent_needs_only_the_standard_library_of_python_3_8():
    for path in (paths.PACKAGE / "node").rglob("*.py"):
        allowed = sys.stdlib_module_names | ({"ray"} if path.stem == "ray_queries" else set())
        for node in ast.walk(ast.parse(path.read_text(), feature_version=(3, 8))):
            if isinstance(node, ast.Import):
                assert {alias.name.split(".")[0] for alias in node.names} <= allowed
            elif isinstance(node, ast.ImportFrom) and not node.level:
                assert node.module.split(".")[0] in allowed


@pytest.mark.parametrize("role", ["head", "worker"])
def test_an_agent_loads_no_http_library_which_would_take_it_over_30_mb(role):
    program = f"import sys, launcher.node.agent.{role}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"http.client", "ssl", "asyncio"} & set(loaded)


def test_help_loads_no_heavy_library():
    program = "import sys, launcher.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"rattler", "rich", "msgspec", "yaml", "conda_pack"} & set(loaded)


def test_a_jobs_processes_are_ended_even_if_finding_them_outlasts_the_deadline(tmp_path):
    script = """
source stage/folders.sh
LAUNCHER_NODE_DIR=$1 sleep 20 >/dev/null & stray=$!
until grep -qa NODE_DIR /proc/$stray/environ; do sleep .05; done
mapfile() { builtin mapfile "$@"; SECONDS=$((SECONDS + 60)); }
end_processes_of "$1"; wait $stray; echo $?
"""
    assert bash(script, tmp_path) == b"137\n"


def test_a_process_that_is_being_ended_may_not_dump_core():
    child = "ulimit -Sc hard; trap 'ulimit -Hc; exit' TERM; echo >&2; while :; do sleep .05; done"
    agent = """import subprocess, sys
from launcher.node.host.children import Children
children = Children()
children.spawn(["bash", "-c", sys.argv[1]], stderr=subprocess.PIPE).popen.stderr.readline()
children.end_all(grace=60)"""
    assert output_of(sys.executable, "-c", agent, child) == "0\n"
