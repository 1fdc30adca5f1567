"""The generated pages under docs/reference."""

import os
import subprocess
import sys

from helpers import TESTS


def test_the_references_match_the_code_whatever_the_terminal(tmp_path):
    script = TESTS.parent / "tools/generate_reference.py"
    subprocess.run(
        [sys.executable, script, tmp_path], check=True, env={**os.environ, "COLUMNS": "40"}
    )
    for name in ("commands.md", "api.md"):
        committed = (TESTS.parent / "docs/reference" / name).read_text()
        assert committed == (tmp_path / name).read_text(), f"{name} is stale: run `make reference`"
