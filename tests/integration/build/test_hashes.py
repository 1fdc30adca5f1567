"""A file that does not match the hash in a project's own lock is refused, whatever the format."""

import hashlib

import pytest
from tiny import MINOR, locked, run_uv, write_project

from launcher import BuildError


def requirements(folder, index, url, file, algorithm, digest):
    lines = [f"--find-links {url}", "ray", f"six==1.0 --hash={algorithm}:{digest}"]
    (folder / "requirements.txt").write_text("\n".join(lines))


def direct_url(folder, index, url, file, algorithm, digest):
    (folder / "requirements.txt").write_text(f"ray\nsix @ {url}/{file}#{algorithm}={digest}")


def uv_lock(folder, index, url, file, algorithm, digest):
    page = folder.parent / "www/own/six/index.html"
    page.write_text(f'<a href="{file}#{algorithm}={digest}">{file}</a>')
    own = f'[[tool.uv.index]]\nname = "own"\nurl = "{url.removesuffix("/six")}"\nexplicit = true\n'
    own += '[tool.uv.sources]\nsix = {index = "own"}'
    write_project(folder, needs=["ray", "six"], more=own, package=False)
    run_uv(index, "lock")


def pylock(folder, index, url, file, algorithm, digest):
    uv_lock(folder, index, url, file, algorithm, digest)
    run_uv(index, "export", "--frozen", "--output-file", "pylock.toml")
    for name in ("uv.lock", "pyproject.toml"):
        (folder / name).unlink()
    assert digest in (folder / "pylock.toml").read_text()


@pytest.mark.parametrize("algorithm", ["md5", "sha256", "sha512"])
@pytest.mark.parametrize("write", [requirements, direct_url, uv_lock, pylock])
@pytest.mark.parametrize("text", ["true", "swapped"])
def test_only_the_true_file_is_installed(
    folder, index, server, wheel, installed_files, write, algorithm, text
):
    file = wheel("six", "1.0", {"six.py": "true"}, folder="www/own/six")
    digest = hashlib.new(algorithm, file.read_bytes()).hexdigest()
    write(folder, index, f"{server.url}/own/six", file.name, algorithm, digest)

    def installed():
        spec, lock = locked(python=MINOR)
        return installed_files(spec, lock.pip)["six.py"]

    if text == "true":
        assert installed() == "true"
        return
    wheel("six", "1.0", {"six.py": text}, folder="www/own/six")
    with pytest.raises(BuildError, match=r"(?is)six.*hash|hash.*six"):
        installed()
