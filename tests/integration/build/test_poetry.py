"""A Poetry project, locked by the real Poetry against the tests' own indexes."""

import shutil

import pytest
from tiny import BUILD_SYSTEM, MINOR, commit, found, locked, versions, write_project

from launcher import BuildError, ConfigError
from launcher.build.lock.locking import checked_lock
from launcher.build.spec import poetry_tool


@pytest.fixture
def poetry(folder, index, poetry_folder):
    """Writes a project, and runs `poetry lock` as its author would."""
    poetry_tool.installed_at().parent.mkdir(parents=True)
    poetry_tool.installed_at().symlink_to(poetry_folder)

    def lock(needs="", more="", head="package-mode = false"):
        source = f'[[tool.poetry.source]]\nname = "main"\nurl = "{index.url}"'
        dependencies = f'[tool.poetry.dependencies]\npython = "~{MINOR}"\nray = "*"\n{needs}'
        lines = [BUILD_SYSTEM, "[tool.poetry]", head, dependencies, source, more]
        (folder / "pyproject.toml").write_text("\n".join(lines))
        poetry_tool._run(folder, poetry_tool._COMMAND_LINE, "lock", "--no-cache")

    return lock


def test_its_versions_sources_and_hashes_hold(
    poetry, folder, index, server, wheel, installed_files, tmp_path
):
    index.add("six", "1.0")
    index.add("numpy", "1.0")
    own = wheel("six", "1.0", {"six.py": "patched"}, folder="www/own/six")
    source = f'[[tool.poetry.source]]\nname = "own"\nurl = "{server.url}/own"\n'
    needs = 'numpy = "*"\nsix = {version = "1.0", source = "own"}'
    poetry(needs, source + 'priority = "explicit"')
    theirs = (folder / "poetry.lock").read_bytes()
    index.add("numpy", "2.0")

    assert found(default="ray-cpu").description == "pyproject.toml with poetry.lock"
    spec, lock = locked()
    assert versions(lock) == {"base": "1.0", "numpy": "1.0", "ray": "2.60", "six": "1.0"}
    assert installed_files(spec, lock.pip)["six.py"] == "patched"
    assert checked_lock(found().spec) == lock
    assert (folder / "poetry.lock").read_bytes() == theirs

    wheel("six", "1.0", {"six.py": "swapped"}, folder="www/own/six")
    spec.lock_path.unlink()
    shutil.rmtree(tmp_path / "xdg-cache/uv", ignore_errors=True)
    with pytest.raises(BuildError, match=f"(?is)hash.*six|{own.name}"):
        spec, lock = locked()
        installed_files(spec, lock.pip, name="second")


def test_groups_extras_and_the_project_itself(poetry, folder, index):
    for name in ("turbo", "linter", "sphinx"):
        index.add(name, "1.0")
    write_project(folder)
    more = '[tool.poetry.extras]\nfast = ["turbo"]\n'
    more += '[tool.poetry.group.dev.dependencies]\nlinter = "*"\n'
    more += '[tool.poetry.group.docs]\noptional = true\ndependencies = {sphinx = "*"}'
    more += '\n[project]\nname = "mine"\nversion = "1.0"\ndynamic = ["dependencies"]'
    poetry('turbo = {version = "*", optional = true}', more, head="")
    always = {"base", "ray", "mine"}
    assert versions(locked()[1]).keys() == {*always, "linter"}
    chosen = locked(extras=["fast"], groups=["docs"], default_groups=False)[1]
    assert versions(chosen).keys() == {*always, "turbo", "sphinx"}
    with pytest.raises(ConfigError, match="nope"):
        locked(extras=["nope"])


def test_folders_files_and_repositories(poetry, folder, server, wheel, installed_files, tmp_path):
    write_project(folder / "lib", "lib", needs=())
    wheel("vendored", "1.0", {"vendored.py": "wheel"}, folder="mine/wheels")
    repository = write_project(tmp_path / "far", "far", needs=())
    revision = commit(repository)
    needs = 'lib = {path = "lib", develop = true}\n'
    needs += 'vendored = {path = "wheels/vendored-1.0-py3-none-any.whl"}\n'
    poetry(needs + f'far = {{git = "{repository.as_uri()}"}}')
    (repository / "far.py").write_text("later")
    commit(repository)

    spec, lock = locked()
    assert next(each.commit for each in lock.pip if each.name == "far") == revision
    files = installed_files(spec, lock.pip)
    assert (files["far.py"], files["vendored.py"]) == ("first", "wheel")
    assert "lib" in versions(lock)


def test_a_stale_or_missing_lock_names_poetrys_command(poetry, folder):
    poetry()
    project = folder / "pyproject.toml"
    project.write_text(project.read_text().replace('ray = "*"', 'ray = "*"\nbase = "*"'))
    with pytest.raises(ConfigError, match=r"(?s)changed significantly.*try: poetry lock"):
        locked()
    (folder / "poetry.lock").unlink()
    with pytest.raises(ConfigError, match=r"(?s)tool\.poetry\.source.*try: poetry lock"):
        locked()


def test_a_lock_that_was_solved_without_poetrys_is_made_again(poetry, folder, index, caplog):
    caplog.set_level("INFO")
    poetry()
    index.add("base", "2.0")
    (folder / "requirements.txt").write_text("ray")
    locked("requirements.txt")[0].lock_path.rename(found().spec.lock_path)
    assert versions(locked()[1])["base"] == "1.0"
    assert "is made again: poetry.lock does not have base-2.0-py3-none-any.whl" in caplog.text


def test_a_project_that_poetry_refuses_gets_the_cause_without_a_traceback(poetry, folder):
    poetry()
    project = folder / "pyproject.toml"
    project.write_text(project.read_text().replace("package-mode = false", ""))

    with pytest.raises(ConfigError, match=r"project\.name.* is required") as refusal:
        locked()
    assert "Traceback" not in str(refusal.value)
