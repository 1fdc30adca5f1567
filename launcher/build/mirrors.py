"""Reads this machine's conda and pip settings, to find the mirrors that they download from."""

from __future__ import annotations

import configparser
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec
import yaml

from launcher.errors import ConfigError
from launcher.util import paths
from launcher.util.files import read_text


class CondaSettings(msgspec.Struct, frozen=True):
    """The keys of .condarc that say where a channel is. The spec decides which ones are used."""

    channel_alias: str = ""
    default_channels: list[str] = []
    custom_channels: dict[str, str] = {}
    custom_multichannels: dict[str, list[str]] = {}
    mirrored_channels: dict[str, list[str]] = {}

    def locate(self, name: str) -> str:
        """Returns the URL of a named channel, or only a name if it is on conda's default server."""
        if name == "main":
            listed = self.custom_multichannels.get("defaults") or self.default_channels
            mains = [each for each in listed if each.rstrip("/").endswith("main")]
            name = next(iter(mains or listed), name)
        name = next(iter(self.mirrored_channels.get(name, [])), name)
        if name.startswith("/") or "://" in name:
            return os.path.expandvars(name)
        prefixes = [key for key in self.custom_channels if f"{name}/".startswith(f"{key}/")]
        server = self.custom_channels[max(prefixes, key=len)] if prefixes else self.channel_alias
        return f"{os.path.expandvars(server).rstrip('/')}/{name}" if server else name


def conda_settings() -> CondaSettings:
    """Merges the .condarc files and conda's environment variables, in conda's order."""
    merged: dict[str, object] = {}
    for path in filter(_readable, _condarc_files()):
        try:
            document = yaml.safe_load(read_text(path)) or {}
            given = msgspec.convert(document, dict[str, object])
            given = {key: value for key, value in given.items() if value is not None}
            msgspec.convert(given, CondaSettings)
        except yaml.YAMLError as error:
            mark = getattr(error, "problem_mark", None)
            raise ConfigError(f"{path}:{mark.line + 1 if mark else 1}: not valid YAML") from None
        except msgspec.ValidationError as error:
            raise ConfigError(f"{path}: {str(error).replace('$.', '')}") from None
        for key, value in given.items():
            old = merged.get(key)
            if isinstance(old, dict) and isinstance(value, dict):
                merged[key] = old | value
            else:
                merged[key] = value
    if alias := os.environ.get("CONDA_CHANNEL_ALIAS"):
        merged["channel_alias"] = alias
    if defaults := os.environ.get("CONDA_DEFAULT_CHANNELS"):
        merged["default_channels"] = [each.strip() for each in defaults.split(",")]
    return msgspec.convert(merged, CondaSettings)


def pip_settings() -> dict[str, str]:
    """Returns the options of `pip install` from pip.conf, overridden by the PIP_* variables."""
    parser = configparser.RawConfigParser()
    for path in filter(_readable, _pip_conf_files()):
        try:
            parser.read_string(read_text(path))
        except configparser.Error as error:
            # The library's own message quotes the line, which may hold a password.
            line = getattr(error, "lineno", None) or getattr(error, "errors", [[1]])[0][0]
            hint = "`key = value` lines, each key once, under [global]"
            raise ConfigError(f"{path}:{line}: pip cannot read this line", hint=hint) from None
    found = [
        item for name in ("global", "install") if name in parser for item in parser.items(name)
    ]
    found += [(key[4:], value) for key, value in os.environ.items() if key.startswith("PIP_")]
    return {key.lower().replace("_", "-"): value.strip() for key, value in found if value.strip()}


def _condarc_files() -> Iterator[Path]:
    """Yields the possible paths of conda's settings, from the lowest priority to the highest."""
    environ = os.environ
    home = paths.home()
    installation = Path(environ["CONDA_EXE"]).parent.parent if environ.get("CONDA_EXE") else None
    places = [
        "/etc/conda",
        "/var/lib/conda",
        environ.get("CONDA_ROOT") or installation,
        environ.get("MAMBA_ROOT_PREFIX"),
        _config_home() / "conda",
        home / ".conda",
    ]
    for place in filter(None, places):
        yield from _condarc_in(Path(place))
    yield from (home / ".condarc", home / ".mambarc")
    if prefix := environ.get("CONDA_PREFIX"):
        yield from _condarc_in(Path(prefix))
    for variable in ("CONDARC", "MAMBARC"):
        if environ.get(variable):
            yield paths.expand_user(environ[variable])


def _condarc_in(folder: Path) -> list[Path]:
    parts = sorted(folder.glob("condarc.d/*.y*ml")) if os.access(folder, os.X_OK) else []
    return [folder / ".condarc", folder / "condarc", *parts]


def _pip_conf_files() -> Iterator[Path]:
    """Yields the possible paths of pip's settings, from the lowest priority to the highest."""
    explicit_file = os.environ.get("PIP_CONFIG_FILE", "")
    home = paths.home()
    if explicit_file == os.devnull:
        return
    for folder in (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":"):
        yield Path(folder, "pip/pip.conf")
    yield Path("/etc/pip.conf")
    if not os.path.exists(explicit_file):
        for user_folder in (
            home / ".pip",
            _config_home() / "pip",
            home / "Library/Application Support/pip",
        ):
            yield user_folder / "pip.conf"
    yield from (Path(sys.prefix, "pip.conf"), Path(explicit_file))


def _config_home() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or paths.home() / ".config")


def _readable(path: Path) -> bool:
    return os.path.isfile(path) and os.access(path, os.R_OK)
