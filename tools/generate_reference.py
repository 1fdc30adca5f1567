"""Writes docs/reference from the commands and the public API. `make reference` runs it.

It formats everything itself, because what Click and `inspect` print depends on their versions.
"""

from __future__ import annotations

import ast
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click

import launcher
from launcher import ray_common
from launcher.cli import root
from launcher.cli.command import Command, TakesCommand, by_topic

FOLDER = Path(__file__).resolve().parents[1] / "docs/reference"
NOTICE = "<!-- Generated from the code by `make reference`. Do not edit. -->"
# Methods of exported types that only launcher itself has a use for.
INTERNAL_METHODS = {"Artifact.copy_to", "Manifest.stamped"}
SECTION_HEADERS = {
    "Args": ("parameter", "meaning"),
    "Attributes": ("attribute", "meaning"),
    "Raises": ("raises", "when"),
}
LINE_LENGTH = 100


def commands_page() -> Iterator[str]:
    yield "# Command reference"
    yield from paragraphs(root.cli.help)
    yield "Every command takes `-h` or `--help`, and `launcher --version` prints the version."
    for topic, entries in root.TOPICS.items():
        rows = [(f"[`{name}`](#launcher-{name})", each.summary) for name, each in entries.items()]
        yield table((topic, ""), rows)
    for name, command in root.cli.commands.items():
        yield from describe_command(f"launcher {name}", command)


def describe_command(name: str, command: click.Command) -> Iterator[str]:
    yield f"## `{name}`"
    yield code("text", [f"{name} {usage(command)}"])
    yield from paragraphs(command.help)
    for topic, options in by_topic(command.params).items():
        yield table((topic, ""), map(option_row, options))
    if isinstance(command, Command):
        yield code("sh", command.examples)
    if isinstance(command, click.Group):
        for word, subcommand in command.commands.items():
            yield from describe_command(f"{name} {word}", subcommand)


def usage(command: click.Command) -> str:
    if isinstance(command, click.Group):
        return "COMMAND"
    words = ["[OPTIONS]"]
    for argument in command.params:
        if isinstance(argument, click.Argument):
            name = str(argument.name).upper()
            words.append(argument.metavar or (name if argument.required else f"[{name}]"))
    if isinstance(command, TakesCommand):
        words.append("[-- COMMAND...]")
    return " ".join(words)


def option_row(option: click.Option) -> tuple[str, str]:
    value = f" {option.metavar}" if option.metavar else ""
    flags = ", ".join(f"`{flag}{value}`" for flag in option.opts)
    text = " ".join(paragraphs(option.help))
    return flags, f"{text} Required." if option.required else text


def api_page() -> Iterator[str]:
    yield "# Python API reference"
    yield "Only the names on this page are public. Use them as `launcher.NAME`."
    exported = {name: getattr(launcher, name) for name in dir(launcher)}
    classes = {name: value for name, value in exported.items() if inspect.isclass(value)}
    errors = {name: value for name, value in classes.items() if issubclass(value, Exception)}
    functions = {name: value for name, value in exported.items() if inspect.isfunction(value)}
    if others := exported.keys() - classes.keys() - functions.keys():
        raise TypeError(f"cannot describe {sorted(others)}, as they are not classes or functions")
    types = {name: value for name, value in classes.items() if name not in errors}

    yield "## Functions"
    yield index(functions)
    for name, function in functions.items():
        yield from describe_function(f"### `{name}`", name, function)
    yield "## Types"
    yield "The functions return these. Do not construct them yourself."
    yield index(types)
    for name, cls in types.items():
        yield from describe_class(name, cls)
    yield "## Errors"
    yield table(
        ("error", "base class", "meaning"),
        [(f"`{n}`", f"`{cls.__bases__[0].__name__}`", summary(cls)) for n, cls in errors.items()],
    )
    yield "## `launcher.ray_common`"
    yield from paragraphs(ray_common.__doc__)
    for name in ray_common.__all__:
        yield from describe_function(f"### `ray_common.{name}`", name, getattr(ray_common, name))


def index(values: dict[str, Any]) -> str:
    rows = [(f"[`{name}`](#{name.lower()})", summary(value)) for name, value in values.items()]
    return table(("name", "summary"), rows)


def summary(value: Any) -> str:
    text = class_docstring(value) if inspect.isclass(value) else value.__doc__
    return next(iter(paragraphs(text)), "")


def describe_function(heading: str, name: str, function: Callable[..., Any]) -> Iterator[str]:
    yield heading
    yield code("python", [signature(name, function)])
    yield from describe_docstring(function.__doc__)


def describe_docstring(docstring: str | None) -> Iterator[str]:
    """Turns the sections of Google's style into tables."""
    for block in inspect.cleandoc(docstring or "").split("\n\n"):
        title, _, body = block.partition(":\n")
        if title in SECTION_HEADERS:
            entries = re.findall(r"^    ([*\w]+): (.*(?:\n {8}.*)*)", body, re.MULTILINE)
            rows = [(f"`{key}`", " ".join(paragraphs(text))) for key, text in entries]
            yield table(SECTION_HEADERS[title], rows)
        elif title == "Returns":
            yield "**Returns:** " + " ".join(paragraphs(body))
        else:
            yield from paragraphs(block)


def signature(name: str, function: Callable[..., Any]) -> str:
    """Annotations are shown as they are written, since every module postpones them."""
    found = inspect.signature(function)
    words: list[str] = []
    for parameter in found.parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(w[0] == "*" for w in words):
            words.append("*")
        if parameter.name == "self":
            continue
        stars = {"VAR_POSITIONAL": "*", "VAR_KEYWORD": "**"}.get(parameter.kind.name, "")
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        words.append(f"{stars}{parameter.name}: {parameter.annotation}{default}".replace("'", '"'))
    ending = f") -> {found.return_annotation}"
    if len(line := f"{name}({', '.join(words)}{ending}") <= LINE_LENGTH:
        return line
    return "\n".join([f"{name}(", *(f"    {word}," for word in words), ending])


def describe_class(name: str, cls: type) -> Iterator[str]:
    yield f"### `{name}`"
    yield from describe_docstring(class_docstring(cls))
    bases = [base for base in reversed(cls.__mro__) if base.__module__.startswith("launcher.")]
    members = {
        key: value
        for base in bases
        for key, value in vars(base).items()
        if not key.startswith("_") and f"{name}.{key}" not in INTERNAL_METHODS
    }
    rows = [row for base in bases for row in field_rows(base)]
    for key, value in members.items():
        if isinstance(value, property) and value.fget:
            kind = inspect.signature(value.fget).return_annotation
            rows.append((f"`{key}`", f"`{kind}`", summary(value)))
    if rows:
        yield table(("attribute", "type", "notes"), rows)
    for key, value in members.items():
        if inspect.isfunction(value):
            yield from describe_function(f"#### `{name}.{key}`", key, value)


def class_docstring(cls: type) -> str | None:
    """Reads the source, because a dataclass without a docstring makes one up."""
    return ast.get_docstring(parse_class(inspect.getsource(cls)))


def field_rows(cls: type) -> Iterator[tuple[str, str, str]]:
    """Lists the fields or an enum's members, each with the comment above it or after it."""
    source = inspect.getsource(cls)
    lines = source.splitlines()
    for node in parse_class(source).body:
        if isinstance(node, ast.AnnAssign):
            target: ast.expr = node.target
            kind = node.annotation
        elif isinstance(node, ast.Assign):
            target = node.targets[0]
            kind = node.value
        else:
            continue
        if isinstance(target, ast.Name) and not target.id.startswith("_"):
            above = lines[node.lineno - 2].strip()
            after = lines[(node.end_lineno or node.lineno) - 1].partition("  # ")[2]
            note = above.removeprefix("# ") if above.startswith("# ") else after
            yield f"`{target.id}`", f"`{ast.get_source_segment(source, kind)}`", note


def parse_class(source: str) -> ast.ClassDef:
    (definition,) = ast.parse(source).body
    assert isinstance(definition, ast.ClassDef)
    return definition


def paragraphs(text: str | None) -> list[str]:
    """Unwraps each paragraph, and sets the flags in it as code."""
    unwrapped = [" ".join(block.split()) for block in re.split(r"\n\s*\n", text or "")]
    code_or_flag = r"`[^`]*`|(--[a-z][a-z-]*)"
    return [
        re.sub(code_or_flag, lambda found: f"`{found[1]}`" if found[1] else found[0], block)
        for block in unwrapped
        if block
    ]


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return (
            "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in cells) + " |"
        )

    return "\n".join([line(header), "|" + "---|" * len(header), *map(line, rows)])


def code(language: str, lines: Iterable[str]) -> str:
    return "\n".join([f"```{language}", *lines, "```"])


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, blocks in {"commands.md": commands_page(), "api.md": api_page()}.items():
        (folder / name).write_text("\n\n".join([NOTICE, *blocks]) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else FOLDER)
