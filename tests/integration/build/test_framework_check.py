"""A build checks that vLLM imports. A few lines stand in for it here."""

import socket
import sys

import pytest

from launcher import BuildError
from launcher.build.tree import check

WORKS = "LLM = SamplingParams = object\n"


@pytest.fixture
def tree(tmp_path):
    """Makes a tree whose Python is the tests' own, with one package that has this code."""

    def make(code, distribution="vllm"):
        root = tmp_path / "env"
        (root / "bin").mkdir(parents=True)
        (root / "bin/python").symlink_to(sys._base_executable)
        (root / "pyvenv.cfg").write_text(f"home = {sys.base_prefix}/bin\n")
        library = root / "lib/python{}.{}/site-packages".format(*sys.version_info)
        (library / f"{distribution}-1.0.dist-info").mkdir(parents=True)
        (library / "vllm.py").write_text(code)
        return root

    return make


def test_a_working_import_leaves_no_file_behind(tree, tmp_path):
    code = "import os, pathlib\n"
    code += "for name in 'HOME', 'NUMBA_CACHE_DIR': pathlib.Path(os.environ[name], name).touch()\n"
    code += f"open('log', 'w'); open({str(tmp_path / 'ran')!r}, 'w')\n"
    root = tree(code + WORKS)
    before = set(tmp_path.rglob("*"))
    check.check_frameworks(root)
    assert set(tmp_path.rglob("*")) - before == {tmp_path / "ran"}


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("import tokenizers_of_old", "No module named 'tokenizers_of_old'"),
        ("def __getattr__(name): raise ValueError('loaded late')", "loaded late"),
        ("import ctypes; ctypes.CDLL('libcudart.so.99')", "libcudart.so.99: cannot open"),
    ],
)
def test_a_failed_import_is_reported_with_its_cause(tree, code, cause):
    with pytest.raises(BuildError, match=f"(?s)its check: vllm cannot be imported.*{cause}"):
        check.check_frameworks(tree(code))


def test_a_missing_driver_is_no_failure(tree, tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w'); import ctypes; ctypes.CDLL('libcuda.so.99')"
    check.check_frameworks(tree(code))
    assert (tmp_path / "ran").exists()


def test_a_package_with_a_similar_name_is_not_imported(tree, tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    check.check_frameworks(tree(code, distribution="vllm_router"))
    assert not (tmp_path / "ran").exists()


def test_the_import_reaches_no_server(tree):
    with socket.create_server(("127.0.0.1", 0)) as server:
        code = f"import socket; socket.socket().connect({server.getsockname()})\n"
        with pytest.raises(BuildError, match="may not use the network"):
            check.check_frameworks(tree(code + WORKS))
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.extended
def test_a_vllm_that_does_not_import_fails_the_build(cli, project, wheel, tmp_path):
    wheel("vllm", "99", {"vllm/__init__.py": "import tokenizers_of_old"})
    project(pip=["ray[default]", "--find-links wheels", "vllm==99"])
    said = cli("build", code=125).stderr
    assert "vllm cannot be imported" in said
    assert "tokenizers_of_old" in said
    assert list((tmp_path / "dist").iterdir()) == []
