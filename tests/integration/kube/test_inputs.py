"""Inputs reach pods through a volume: the cluster's own, or one that the user has mounted."""

from input_suite import data_project, follow_a_running_cluster, repeat_a_run  # noqa: F401

# ruff: noqa: F811


def test_inputs_follow_a_running_cluster_and_leave_no_volume(stubbed, data_project):
    follow_a_running_cluster(data_project(stubbed))
    assert stubbed.claims() == []


def test_a_users_pvc_keeps_an_input_for_a_rerun(stubbed, data_project, name):
    stubbed.bed.make_claim(name)
    rerun = repeat_a_run(data_project(stubbed), "--mount", f"pvc:{name}:/data")
    stubbed.launcher("down", name)
    assert rerun() == "a1"
    assert "cannot begin with a copy" in rerun("--resume", code=125)
    for kept in stubbed.home.glob(f"xdg/state/launcher/kubernetes/{name}-*.tar.gz"):
        kept.unlink()
    assert f"only the machine that started {name}/1" in rerun(code=125)


def test_an_input_without_a_volume_is_refused_before_anything_is_made(stubbed, data_project):
    refused = data_project(stubbed).up("--input", "data", "--results-size", "none", code=125)
    assert "has no volume" in refused.stderr
    stubbed.assert_clean()
