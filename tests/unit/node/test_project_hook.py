"""Which copy of a package runs, where the environment has one and an editable project another."""

import sys

from helpers import output_of

from launcher.node.protocol import projects

SHOW = """
import site, sys
sys.path.append(sys.argv[1])
site.addsitedir(sys.argv[2])
import importlib.metadata, my_lib, other
print(my_lib.OWNER, importlib.metadata.version("my-lib"), other.OWNER)
"""


def owners(tmp_path, installed):
    files = {f"project/{name}.py": "OWNER = 'project'" for name in ("my_lib", "other")}
    files |= {f"image/{name}.py": "OWNER = 'image'" for name in installed}
    files |= {f"image/{name.title()}-1.dist-info/METADATA": "Version: 1" for name in installed}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    metadata = {"my_lib-2.dist-info/METADATA": "Name: my-lib\nVersion: 2"}
    live = {"roots": ["."], "marker": "my_lib.py", "files": metadata, "scripts": {}}
    project = {"name": "my-lib", "relative": "project", "live": live}
    projects.install([project], str(tmp_path), tmp_path / "hooks", {})
    return output_of(sys.executable, "-ISc", SHOW, tmp_path / "image", tmp_path / "hooks").split()


def test_a_project_comes_before_an_images_copy_of_it(tmp_path):
    assert owners(tmp_path, ["my_lib"]) == ["project", "2", "project"]


def test_otherwise_it_shadows_nothing(tmp_path):
    assert owners(tmp_path, ["other"]) == ["project", "2", "image"]
