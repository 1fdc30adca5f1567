"""Inputs reach pods through a volume: the cluster's own, or one that the user has mounted."""

import shutil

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
    for kept in stubbed.home.glob(f"xdg/state/launcher/kubernetes/{name}-*.tar.gz"):
        kept.unlink()
    assert f"only the machine that started {name}/1" in rerun(code=125)


def test_an_input_without_a_volume_is_refused_before_anything_is_made(stubbed, data_project):
    refused = data_project(stubbed).up("--input", "data", "--results-size", "none", code=125)
    assert "has no volume" in refused.stderr
    stubbed.assert_clean()


def test_a_rerun_resumes_from_all_the_results_of_the_earlier_run(stubbed, data_project, name):
    project = data_project(stubbed)
    shutil.rmtree(project.folder / "sets")
    count = """mkdir -p ~/ray_results
for file in "$LAUNCHER_OUTPUT_DIR/steps" steps ~/ray_results/steps; do
  printf x >>"$file"; cat "$file"; echo
done; head -c 2M /dev/urandom >"$LAUNCHER_OUTPUT_DIR/large"
"""
    assert project.up("--", "bash", "-c", count).stdout == 3 * "x\n"
    assert project.launcher("rerun", "--resume").stdout == 3 * "xx\n"
    for number, steps in ((1, "x"), (2, "xx")):
        project.launcher("pull", f"{name}/{number}", "--output", number)
        for file in ("steps", "workdir/steps", "ray_results/steps"):
            assert (project.folder / str(number) / file).read_text() == steps
    project.launcher("rm", "--yes", f"{name}/1", f"{name}/2")
    stubbed.assert_clean()
