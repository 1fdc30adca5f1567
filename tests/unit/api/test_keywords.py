"""The API's keywords, which are derived from the one declaration of each option."""

import inspect
import pkgutil
import re
import typing
from collections.abc import Sequence
from pathlib import Path

import pytest

import launcher
from launcher.config.keywords import UpOptions
from launcher.config.options import LISTS, OPTIONS, PATHS, Options
from launcher.lifecycle.request import resolve_request

WITH_OPTIONS = [
    name for name in launcher.__all__ if hasattr(getattr(launcher, name), "__wrapped__")
]


def members(union):
    return set(typing.get_args(union))


def test_the_typed_dictionaries_match_the_struct():
    keywords = typing.get_type_hints(UpOptions)
    fields = typing.get_type_hints(Options)
    assert keywords.keys() == fields.keys()
    assert not UpOptions.__required_keys__
    for name, kind in fields.items():
        option = OPTIONS[name]
        expected = members(kind)
        if option.choices or option.parse:
            expected = members(str | None)
        if option.is_list:
            tables = {each for each in expected if typing.get_origin(each) is dict}
            expected = members(Sequence[str] | None) | tables
        if option.is_path:
            expected = members(Sequence[str | Path] | None) if option.is_list else {*expected, Path}
        assert members(keywords[name]) == expected, name


def test_no_public_name_is_also_a_module():
    modules = {module.name for module in pkgutil.iter_modules(launcher.__path__)}
    assert not modules & set(launcher.__all__)
    assert set(dir(launcher)) >= set(launcher.__all__)


@pytest.mark.parametrize("name", WITH_OPTIONS)
def test_the_signature_and_the_docstring_name_the_same_keywords(name):
    function = getattr(launcher, name)
    parameters = list(inspect.signature(function).parameters)
    arguments = function.__doc__.partition("Args:\n")[2].partition("\n\n")[0]
    assert re.findall(r"^    (\S+):", arguments, re.MULTILINE) == parameters
    assert "--" not in arguments
    assert typing.get_type_hints(function).keys() == {*parameters, "return"}


@pytest.mark.parametrize("name", WITH_OPTIONS)
def test_type_checkers_see_the_keywords_that_are_accepted(name):
    function = getattr(launcher, name)
    written = inspect.signature(function.__wrapped__).parameters
    unpacked = re.fullmatch(r"Unpack\[(\w+)\]", written["options"].annotation)[1]
    keywords = function.__wrapped__.__globals__[unpacked].__annotations__
    assert inspect.signature(function).parameters.keys() == {*written, *keywords} - {"options"}


@pytest.mark.parametrize(
    ("name", "keyword", "hint"),
    [("dry_run", "node", "nodes"), ("stage", "nodes", "one of"), ("ls", "options", "one of")],
)
def test_an_unknown_keyword_is_a_type_error(name, keyword, hint):
    with pytest.raises(
        TypeError, match=rf"{name}\(\) got an unexpected .* '{keyword}'; try: {hint}"
    ):
        getattr(launcher, name)(**{keyword: 1})


def test_a_dry_run_takes_paths_and_returns_the_script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.toml").write_text('extends = "slurm"')
    (tmp_path / "environment.yaml").write_text("dependencies: [ray-default]")
    script = launcher.dry_run(
        ["true"], site=tmp_path / "own.toml", env=tmp_path, nodes=3, setenv={"KEY": "hunter2"}
    )
    assert "#SBATCH --nodes=3\n" in script
    assert "hunter2" not in script
    with pytest.raises(launcher.ConfigError, match="nodes must be from 1"):
        launcher.dry_run(nodes=0)


def test_quantities_have_typed_accessors():
    names = ["memory_bytes", "head_memory_bytes", "seconds"]
    names += ["warn_before_seconds", "idle_timeout_seconds"]
    given = Options(memory="2G", head_memory="1G", time="1h", warn_before="2m", idle_timeout="5m")
    assert [getattr(given, name) for name in names] == [2 << 30, 1 << 30, 3600, 120, 300]
    assert {getattr(Options(), name) for name in names} == {None}
    assert Options(idle_timeout="Never").idle_timeout_seconds == 0


@pytest.mark.parametrize("name", sorted({*LISTS} - {*PATHS, "resources", "directives", "workers"}))
def test_a_list_may_be_one_word_in_a_file_and_several_in_a_variable(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "launcher.toml").write_text(f'{name} = "a"')
    assert getattr(resolve_request("kubernetes").options, name) == ("a",)
    monkeypatch.setenv(f"LAUNCHER_{name.upper()}", "b, c")
    assert getattr(resolve_request("kubernetes").options, name) == ("b", "c")
