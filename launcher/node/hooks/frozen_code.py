"""Makes Python read the user's code as it was at `up`, under the paths that it has always had.

The node has a copy of each such file, at its whole path under one folder. Imports, the main script
and `open` read that copy, and so do tracebacks and `inspect`. A file that the job itself has
written is read where it is.
"""

from __future__ import annotations

import _imp
import _io
import builtins
import io
import os
import sys
from importlib import machinery

TYPE_CHECKING = False  # importing `typing` would slow the start of every Python
if TYPE_CHECKING:
    from types import CodeType
    from typing import Any

_LOADERS = (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES)
_plain_open = io.open
_plain_get_code = machinery.SourceFileLoader.get_code
_plain_find_spec = machinery.FileFinder.find_spec


def mark_of(path: str) -> str:
    """Returns the name of the file which says that the job has written the file at `path`."""
    import hashlib

    return hashlib.sha256(os.fsencode(path)).hexdigest()


class FrozenFiles:
    """`marks` are the shared folders for the marks of this job, and then of one that it follows."""

    def __init__(self, top: str, marks: list[str], suffixes: tuple[str, ...]) -> None:
        self.top = top
        self._marks = marks
        self._suffixes = suffixes
        self._folders: dict[str, str] = {}

    def folder_of(self, folder: str) -> str:
        """Returns the copy of a folder, or "" if it has none."""
        if not os.path.isabs(folder):
            folder = os.path.join(os.getcwd(), folder)
        if folder not in self._folders:
            copy = self.top + os.path.realpath(folder)
            self._folders[folder] = copy if os.path.isdir(copy) else ""
        return self._folders[folder]

    def copy_of(self, path: Any) -> str:
        """Returns the copy to read in place of `path`, or "" if the file itself is to be read."""
        copy = self._any_copy_of(path)
        return "" if not copy or self.is_rewritten(copy[len(self.top) :]) else copy

    def is_rewritten(self, path: str) -> bool:
        # NFS remembers that a name was missing, but checks each listing with its server.
        marks = [mark for each in self._marks if os.path.isdir(each) for mark in os.listdir(each)]
        return bool(marks) and mark_of(path) in marks

    def note_writing(self, path: Any) -> None:
        copy = self._any_copy_of(path)
        if copy:
            _plain_open(os.path.join(self._marks[0], mark_of(copy[len(self.top) :])), "wb").close()

    def _any_copy_of(self, path: Any) -> str:
        if not isinstance(path, (str, bytes, os.PathLike)):
            return ""
        folder, name = os.path.split(os.fsdecode(path))
        copy = name.endswith(self._suffixes) and self.folder_of(folder)
        return f"{copy}/{name}" if copy and os.path.isfile(f"{copy}/{name}") else ""


def has_changed(path: str, copy: str) -> bool:
    try:
        with _plain_open(path, "rb") as file, _plain_open(copy, "rb") as frozen:
            return file.read() != frozen.read()
    except OSError:
        return True


class _Open:
    """Takes the place of `open`. Unlike a function, it does not become a method in a class."""

    def __init__(self, files: FrozenFiles) -> None:
        self._files = files
        self._told: set[str] = set()
        self.__wrapped__ = _plain_open
        self.__module__ = "io"
        self.__name__ = self.__qualname__ = "open"
        self.__doc__ = _plain_open.__doc__

    def __reduce__(self) -> str:
        return "open"

    def __call__(self, file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
        if str(mode).strip("rbtU"):
            self._files.note_writing(file)
        elif len(arguments) < 6 and not options.get("opener"):
            copy = self._files.copy_of(file)
            if copy:
                self._tell_if_changed(os.fsdecode(file), copy)
                options["opener"] = lambda _, flags: os.open(copy, flags)
        return _plain_open(file, mode, *arguments, **options)

    def _tell_if_changed(self, path: str, copy: str) -> None:
        """A program other than Python may have written the file for this job."""
        if not path.endswith(".py") and copy not in self._told and has_changed(path, copy):
            self._told.add(copy)
            print(f"launcher: {path} has changed, and is read as it was at `up`", file=sys.stderr)


def _serve_open(files: FrozenFiles) -> None:
    frozen_open = _Open(files)
    for module in (builtins, io, _io):
        vars(module)["open"] = frozen_open
    if "tokenize" in sys.modules:  # `linecache` reads through the name that it has saved
        vars(sys.modules["tokenize"])["_builtin_open"] = frozen_open
    for name in ("rename", "replace"):
        setattr(os, name, _Rename(files, name))


class _Rename:
    """Takes the place of `os.rename` or `os.replace`, with which programs save a file safely."""

    def __init__(self, files: FrozenFiles, name: str) -> None:
        self._files = files
        self.__wrapped__ = getattr(os, name)
        self.__module__ = "os"
        self.__name__ = self.__qualname__ = name
        os.supports_dir_fd.add(self)

    def __reduce__(self) -> str:
        return self.__name__

    def __call__(self, src: Any, dst: Any, **options: Any) -> None:
        self.__wrapped__(src, dst, **options)
        self._files.note_writing(dst)


def _serve_imports(files: FrozenFiles) -> None:
    def get_code(loader: machinery.SourceFileLoader, name: str) -> CodeType | None:
        copy = files.copy_of(loader.path)
        if not copy:
            return _plain_get_code(loader, name)
        # The bytecode is then cached beside the copy, and not in the user's folder.
        loader_of_copy = object.__new__(type(loader))
        vars(loader_of_copy).update(vars(loader), path=copy)
        code = _plain_get_code(loader_of_copy, name)
        assert code
        _imp._fix_co_filename(code, loader.path)  # type: ignore[attr-defined]
        return code

    def find_spec(finder: Any, name: str, target: Any = None) -> machinery.ModuleSpec | None:
        """Also finds a module that has been deleted or renamed."""
        present = _plain_find_spec(finder, name, target)
        folder = files.folder_of(finder.path)
        if not folder or (present and isinstance(present.loader, machinery.ExtensionFileLoader)):
            return present
        frozen = _plain_find_spec(machinery.FileFinder(folder, _LOADERS), name)
        if not frozen or (present and (not frozen.origin or _is_same(present, frozen, folder))):
            return present
        return _moved(frozen, folder, finder.path)

    def find_in_deleted_folder(folder: str) -> machinery.FileFinder:
        if not files.folder_of(folder):
            raise ImportError
        return machinery.FileFinder(folder, _LOADERS)

    machinery.SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]
    machinery.FileFinder.find_spec = find_spec  # type: ignore[method-assign, assignment]
    sys.path_hooks.append(find_in_deleted_folder)


def _is_same(present: machinery.ModuleSpec, frozen: machinery.ModuleSpec, folder: str) -> bool:
    return str(present.origin).endswith(str(frozen.origin)[len(folder) :])


def _moved(frozen: machinery.ModuleSpec, copy: str, folder: str) -> machinery.ModuleSpec:
    """Returns the spec that a module of the copy had in the user's folder."""
    origin = frozen.origin and folder + frozen.origin[len(copy) :]
    loader = machinery.SourceFileLoader(frozen.name, origin) if origin else None
    spec = machinery.ModuleSpec(frozen.name, loader, origin=origin)
    spec.has_location = bool(origin)
    if frozen.submodule_search_locations is not None:
        spec.submodule_search_locations = [os.path.join(folder, frozen.name.rpartition(".")[2])]
    return spec


class _ChangedScript:
    """Python reads its main script in C, unless a path hook takes the script for an archive."""

    def __init__(self, path: str, copy: str) -> None:
        self._path = path
        self._copy = copy

    def claim(self, path: str) -> _ChangedScript:
        if os.path.abspath(path) != self._path:
            raise ImportError
        sys.path_hooks.remove(self.claim)
        return self

    def find_spec(self, name: str, _: object = None) -> machinery.ModuleSpec | None:
        loader: Any = self
        return machinery.ModuleSpec(name, loader) if name == "__main__" else None

    def get_code(self, _: str) -> CodeType:
        return compile("__loader__.run(globals())", "<launcher>", "exec")

    def run(self, namespace: dict[str, Any]) -> None:
        """Runs the copy, with all else as Python would have set it for a script."""
        del sys.path_importer_cache[sys.path.pop(0)]
        if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
            sys.path.insert(0, os.path.dirname(os.path.realpath(self._path)))
        loader = machinery.SourceFileLoader("__main__", self._path)
        namespace.update(__file__=self._path, __loader__=loader, __spec__=None, __package__=None)
        with _plain_open(self._copy, "rb") as file:
            code = compile(file.read(), self._path, "exec", dont_inherit=True)
        exec(code, namespace)


def activate(variable: str, marks: list[str], suffixes: tuple[str, ...]) -> None:
    """Does nothing without the environment variable, which names the folder of the copies."""
    if variable not in os.environ or isinstance(io.open, _Open):
        return
    files = FrozenFiles(os.environ[variable], marks, suffixes)
    _serve_open(files)
    _serve_imports(files)
    script = getattr(sys, "argv", [""])[0]
    copy = files.copy_of(script)
    if copy and has_changed(script, copy):
        sys.path_hooks.insert(0, _ChangedScript(os.path.abspath(script), copy).claim)
