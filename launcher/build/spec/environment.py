"""Finds and reads a conda environment.yaml."""

from __future__ import annotations

import hashlib
import json
import re
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from launcher import paths
from launcher.build.spec.requirements import PipSection
from launcher.errors import ConfigError, suggest
from launcher.files import invisible_hint, read_text
from launcher.tools import without_credentials

FILE_NAMES = ("environment.yaml", "environment.yml")
_KEYS = ("name", "channels", "dependencies", "variables", "prefix", "platforms", "category")


@dataclass(frozen=True)
class Line:
    """A piece of the user's text, with the `file:line` that it came from."""

    text: str
    where: str


@dataclass(frozen=True)
class Spec:
    path: Path
    name: str
    channels: tuple[str, ...]
    conda: tuple[Line, ...]
    pip: PipSection
    variables: dict[str, str]
    channel_places: dict[str, str] = field(default_factory=dict, compare=False)

    @property
    def lock_path(self) -> Path:
        return self.path.with_suffix(".lock")

    @property
    def fingerprint(self) -> str:
        """Changes with what is asked of the solvers, not with comments, order or passwords."""
        return self._digest(sorted({without_credentials(line.text) for line in self.conda}))

    def has_fingerprint(self, digest: str) -> bool:
        # In older locks, the password in a `URL::name` line counts.
        return digest in (self.fingerprint, self._digest(sorted({x.text for x in self.conda})))

    def _digest(self, conda: list[str]) -> str:
        asked: list[object] = [
            [without_credentials(channel) for channel in self.channels],
            conda,
            sorted(set(self.pip.requirements)),
            sorted(set(self.pip.constraints)),
            [without_credentials(word) for word in self.pip.options],
        ]
        asked += sorted({(each.identity, each.extras, each.marker) for each in self.pip.direct})
        return hashlib.sha256(json.dumps(asked).encode()).hexdigest()


def shipped_names() -> list[str]:
    return sorted(folder.name for folder in paths.shipped("envs").iterdir() if folder.is_dir())


def find_spec(env: str | Path | None, default: str | None = "ray-cpu") -> Path:
    """ENV is a shipped name, a folder or a file. None is the file here, or else `default`."""
    if env is None:
        return _file_in(Path.cwd()) or find_spec(default or Path.cwd())
    if env in shipped_names():
        return paths.shipped("envs") / env / FILE_NAMES[0]
    path = paths.typed(env).absolute()
    if path.is_file():
        return path
    if not path.is_dir():
        raise ConfigError(
            f"there is no environment {str(env)!r}",
            hint=f"{suggest(str(env), shipped_names())}, or the path to an environment.yaml",
        )
    if found := _file_in(path):
        return found
    raise ConfigError(f"{path} holds no environment.yaml")


def _file_in(folder: Path) -> Path | None:
    found = [folder / name for name in FILE_NAMES if (folder / name).is_file()]
    if len(found) > 1:
        raise ConfigError(
            f"{folder} holds both {' and '.join(FILE_NAMES)}, which would share one lock",
            hint="remove or rename one",
        )
    return found[0] if found else None


def read_spec(path: Path) -> Spec:
    reader = _Reader(path)
    top = reader.mapping(reader.document(), "the file", _KEYS)
    conda: list[Line] = []
    pip = PipSection(path.parent)
    for entry in reader.items(top.get("dependencies"), "dependencies"):
        if isinstance(entry, yaml.MappingNode):
            section = reader.mapping(entry, "a dependency", ("pip",))
            for item in reader.items(section.get("pip"), "pip"):
                line = reader.line(item)
                pip.add(line.text, line.where, path.parent)
        else:
            conda.append(reader.line(entry))
    if not conda and not pip.requirements and not pip.direct:
        raise ConfigError(f"{path} lists no dependencies")

    listed = [reader.line(item) for item in reader.items(top.get("channels"), "channels")]
    channels = {line.text: line.where for line in listed if line.text != "nodefaults"}
    variables = {}
    for name, node in reader.mapping(top.get("variables"), "variables").items():
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise ConfigError(f"{reader.where(node)}: {name!r} cannot name a variable")
        variables[name] = reader.scalar(node)
    name = "" if _is_empty(top.get("name")) else reader.scalar(top["name"])
    return Spec(
        path=path,
        name=file_safe(name) or file_safe(path.parent.name) or "env",
        channels=tuple(channels) or ("conda-forge",),
        conda=tuple(conda),
        pip=pip,
        variables=variables,
        channel_places=channels,
    )


def file_safe(name: str) -> str:
    # `conda env export --prefix` puts a whole path in `name`. A Mac stores accents apart.
    name = unicodedata.normalize("NFC", Path(name).name)
    return re.sub(r"[^A-Za-z0-9_.]+", "-", name).strip("-.")[:64]


def _is_empty(node: yaml.Node | None) -> bool:
    return node is None or node.tag.endswith(":null")


class _Reader:
    """Walks YAML's nodes rather than its values: they know their lines, and 3.10 stays 3.10."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def where(self, node: yaml.Node) -> str:
        return f"{self.path}:{node.start_mark.line + 1}"

    def document(self) -> yaml.Node | None:
        text = re.sub(r"[ \t]+$", "", read_text(self.path), flags=re.MULTILINE)
        try:
            roots: list[yaml.Node] = list(yaml.compose_all(text, yaml.SafeLoader))
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            message = f"{self.path}:{line}: not valid YAML: {error.problem}"
            raise ConfigError(message, hint=invisible_hint(text)) from None
        except (yaml.YAMLError, RecursionError) as error:
            raise ConfigError(f"{self.path}: not valid YAML", detail=str(error)) from None
        roots = [root for root in roots if not _is_empty(root)]
        if len(roots) > 1:
            hint = "remove the `---` above it"
            raise ConfigError(f"{self.where(roots[1])}: a second YAML document begins", hint=hint)
        return roots[0] if roots else None

    def mapping(
        self, node: yaml.Node | None, what: str, keys: tuple[str, ...] = ()
    ) -> dict[str, yaml.Node]:
        if node is None or _is_empty(node):
            return {}
        if not isinstance(node, yaml.MappingNode):
            raise ConfigError(f"{self.where(node)}: {what} must be made of `key: value` lines")
        found: dict[str, yaml.Node] = {}
        for key_node, value in node.value:
            key = self.line(key_node)
            if keys and key.text not in keys:
                hint = suggest(key.text, keys)
                raise ConfigError(f"{key.where}: unknown key {key.text!r}", hint=hint)
            if key.text in found:
                raise ConfigError(f"{key.where}: {key.text!r} is given twice", hint="merge the two")
            found[key.text] = value
        return found

    def items(self, node: yaml.Node | None, what: str) -> list[yaml.Node]:
        if node is None or _is_empty(node):
            return []
        if not isinstance(node, yaml.SequenceNode):
            raise ConfigError(f"{self.where(node)}: {what} must be a list of `- item` lines")
        return [item for item in node.value if not _is_empty(item)]

    def scalar(self, node: yaml.Node) -> str:
        if not isinstance(node, yaml.ScalarNode):
            raise ConfigError(f"{self.where(node)}: expected one value", hint="put it in quotes")
        return str(node.value)

    def line(self, node: yaml.Node) -> Line:
        return Line(" ".join(self.scalar(node).split()), self.where(node))
