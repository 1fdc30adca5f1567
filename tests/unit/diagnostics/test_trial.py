"""What the trial clusters of `doctor --deep` share."""

from types import SimpleNamespace

import pytest
from helpers import output_of

from launcher import ClusterError
from launcher.diagnostics.context import CheckContext
from launcher.diagnostics.trial import probe_cluster, probe_report
from launcher.lifecycle.request import resolve_request
from launcher.lifecycle.submit import plan_cluster
from launcher.state.folder_store import FolderStore

SUCCEEDED = SimpleNamespace(error=lambda: None)


def test_a_trial_runs_its_probe_once_whatever_is_set_for_the_users_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "launcher.toml").write_text('max_restarts = 3\nwarn_before = "1h"')
    probe = tmp_path / "probe.py"
    probe.write_text("import sys; print(sys.argv[1:])")
    context = CheckContext(resolve_request("local"), True, plan_cluster, lambda draft: draft.plan)
    plan = probe_cluster(context, probe, "a b", time="10m")
    assert (plan.resources.time, plan.max_restarts) == (600, 0)
    assert output_of(*plan.command) == "['a b']\n"


def test_the_report_is_the_last_line_and_without_one_the_drivers_error_is_quoted(tmp_path):
    store = FolderStore(tmp_path)
    store.attempt.path.mkdir(parents=True)
    store.attempt.stdout.write_text('a banner\n["n1"]\n')
    assert probe_report(store, SUCCEEDED, list[str], "the fix") == ["n1"]

    store.attempt.stdout.write_text("a banner\n")
    store.attempt.stderr.write_text("Traceback\nImportError: torch\n")
    with pytest.raises(ClusterError, match="its driver failed") as raised:
        probe_report(store, SUCCEEDED, list[str], "the fix")
    assert (raised.value.detail, raised.value.hint) == ("ImportError: torch", "the fix")
