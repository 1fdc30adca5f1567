"""Reads a project that has only a setup.py or a setup.cfg, as `pip install -e .` would."""

from __future__ import annotations

import ast
import configparser
import re
from contextlib import suppress
from pathlib import Path

from launcher.build.spec.direct import Direct
from launcher.build.spec.environment import Line, Selection, Spec, artifact_name
from launcher.build.spec.own_table import own_table_beside
from launcher.build.spec.python_version import choose_python
from launcher.build.spec.requirements import PipSection
from launcher.errors import ConfigError
from launcher.util.files import read_text

SETUP_FILES = ("setup.py", "setup.cfg")


def read_setup_project(path: Path, selection: Selection) -> Spec:
    """Only its build knows its requirements. The files are read for a first idea, and never run."""
    if selection.groups:
        raise ConfigError(f"{path} has no groups", hint="leave out --group")
    section = PipSection(path.parent)
    section.direct.append(Direct("folder", ".", str(path), extras=selection.extras, editable=True))
    script = path.with_name("setup.py")
    nodes = _nodes_of(script) if script.is_file() else []
    python = next(iter(_stated(path.parent, nodes, "python_requires")), "")
    required = Line(python if re.match(r"[<>=~!]", python) else "", str(path))
    needs = _stated(path.parent, nodes, "install_requires")
    has_ray = any(re.match(r"(?i)ray(?![\w.-])", each) for each in needs)
    own = own_table_beside(path)
    return Spec(
        path=path,
        name=artifact_name("", path),
        channels=own.channels,
        conda=(choose_python(selection, required, [path.parent]), *own.conda),
        pip=section,
        variables={},
        kind="setup",
        selection=selection,
        glibc=own.glibc,
        listed=(Line("ray", str(path)),) if has_ray else (),
    )


def _stated(folder: Path, nodes: list[ast.AST], option: str) -> list[str]:
    """Returns the texts that the files give for an option, directly or through a variable."""
    texts = []
    with suppress(ConfigError, configparser.Error):
        parser = configparser.ConfigParser(interpolation=None)
        parser.read_string(read_text(folder / "setup.cfg"))
        texts += parser.get("options", option).split("\n")
    values = [node.value for node in nodes if isinstance(node, ast.keyword) and node.arg == option]
    names = {ast.unparse(n) for value in values for n in ast.walk(value) if type(n) is ast.Name}
    for node in nodes:
        if isinstance(node, ast.Assign) and names & set(map(ast.unparse, node.targets)):
            values.append(node.value)
    constants = (n for value in values for n in ast.walk(value) if isinstance(n, ast.Constant))
    texts += [str(each.value) for each in constants]
    return [text.strip() for text in texts if text.strip()]


def _nodes_of(script: Path) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse(read_text(script, "replace"))))
    except (SyntaxError, ValueError, RecursionError) as error:
        message = f"{script}:{getattr(error, 'lineno', None) or 1}: not valid Python"
        raise ConfigError(message, detail=str(error), hint="correct it there") from None
