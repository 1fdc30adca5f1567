"""A test that pytest does not collect fails silently, so the settings that choose are tested."""

from fnmatch import fnmatch

import yaml
from helpers import TESTS

RUN_APART = {*TESTS.glob("gpu/test_*.py"), *TESTS.glob("integration/vm/test_*.py")}


def test_a_plain_run_collects_every_test_file_but_those_for_a_gpu_or_a_virtual_machine(
    pytestconfig,
):
    roots = [pytestconfig.rootpath / path for path in pytestconfig.getini("testpaths")]
    patterns = pytestconfig.getini("norecursedirs")

    def is_collected(file):
        folders = file.relative_to(TESTS).parent.parts
        is_passed_over = any(fnmatch(name, pattern) for name in folders for pattern in patterns)
        return any(file.is_relative_to(root) for root in roots) and not is_passed_over

    left_out = {file for file in TESTS.rglob("test_*.py") if not is_collected(file)}
    assert left_out == RUN_APART


def test_the_parts_of_the_github_workflow_cover_the_same_files():
    workflow = yaml.safe_load((TESTS.parent / ".github/workflows/test.yml").read_text())
    words = " ".join(workflow["jobs"]["test"]["strategy"]["matrix"]["part"]).split()
    named = [path for word in words for path in TESTS.parent.glob(word)]
    covered = {*named, *(file for path in named for file in path.rglob("test_*.py"))}
    assert set(TESTS.rglob("test_*.py")) - covered == RUN_APART
