"""What `submit --pip` hands to the cluster's pip."""

import os
from pathlib import Path

import pytest

from launcher.errors import ConfigError
from launcher.jobs.pip_file import requirements


def test_lines_are_kept_as_written_even_where_a_build_would_refuse_them(tmp_path):
    lines = [
        "--no-binary :all:",
        "--require-hashes",
        "-c https://example.invalid/constraints.txt",
        "Torch >= 2 --hash=sha256:00",
        "-e git+https://example.invalid/tool#egg=tool",
        "${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}/tool.whl",
    ]
    (tmp_path / "pip.txt").write_text("\n".join(lines))
    assert requirements(tmp_path / "pip.txt") == lines


def test_includes_comments_and_continued_lines(tmp_path):
    (tmp_path / "more").mkdir()
    (tmp_path / "pip.txt").write_text("# note\na  # why\n-r 'more/b c.txt'\n\nd \\\n>=1\n")
    (tmp_path / "more/b c.txt").write_text("b\n--requirement=../pip.txt\n")
    assert requirements(tmp_path / "pip.txt") == ["a", "b", "d >=1"]


def test_a_pipe_is_read():
    reading, writing = os.pipe()
    os.write(writing, b"a==1\n")
    os.close(writing)
    with open(reading):
        assert requirements(Path(f"/dev/fd/{reading}")) == ["a==1"]


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"cannot read .*pip\.txt"):
        requirements(tmp_path / "pip.txt")
    (tmp_path / "pip.txt").write_text("a\n-r other.txt\n")
    with pytest.raises(ConfigError, match=r"pip\.txt:2: there is no file .*other\.txt"):
        requirements(tmp_path / "pip.txt")
