import zipfile

import pytest


@pytest.fixture
def project(tmp_path):
    """Writes an environment.yaml into the folder that `cli` runs in."""

    def write(conda=("python=3.12",), pip=("ray[default]",), more=""):
        lines = ["name: mine", "dependencies:", *(f"  - {line}" for line in conda)]
        lines += ["  - pip:", *(f"    - {line}" for line in pip), more]
        (tmp_path / "environment.yaml").write_text("\n".join(lines))
        return tmp_path / "environment.lock"

    return write


@pytest.fixture
def wheel(tmp_path):
    """Writes a tiny wheel into ./wheels."""

    def write(name, version, files=None, requires=()):
        info = f"{name}-{version}.dist-info"
        metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
        contents = {
            f"{info}/METADATA": "\n".join(metadata + [f"Requires-Dist: {r}" for r in requires]),
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            **(files or {}),
        }
        path = tmp_path / "wheels" / f"{name}-{version}-py3-none-any.whl"
        path.parent.mkdir(exist_ok=True)
        with zipfile.ZipFile(path, "w") as archive:
            for member, text in contents.items():
                archive.writestr(member, text)
            archive.writestr(f"{info}/RECORD", "".join(f"{member},,\n" for member in contents))
        return path

    return write
