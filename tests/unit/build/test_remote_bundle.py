import sys
from importlib.metadata import packages_distributions

from helpers import output_of
from packaging.utils import canonicalize_name

from launcher.build import remote_bundle, toolbox

LIST_IMPORTS = """
import sys
before = set(sys.modules)
import launcher.build.remote_main
print(launcher.__file__, *set(sys.modules) - before, sep="\\n")
"""


def test_a_login_nodes_builder_has_the_files_and_the_libraries_that_it_imports(tmp_path):
    for name, data in remote_bundle.own_files().items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(data)
    file, *modules = output_of(sys.executable, "-c", LIST_IMPORTS, cwd=tmp_path).splitlines()
    assert file == str(tmp_path / "launcher/__init__.py")
    owners = packages_distributions()
    imported = {canonicalize_name(name) for module in modules for name in owners.get(module, ())}
    locked = {package.name for package in toolbox.recipe("builder")[1].pip}
    # The builder's Python is new enough to do without these two.
    assert imported - {"ray-site-launcher", "tomli", "typing-extensions"} <= locked
    assert "lazy-loader" in imported
