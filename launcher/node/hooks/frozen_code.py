"""Makes Python read the user's code as it was when its command was given, under its usual paths.

The node has a copy of each such file, and an index of them. Imports, the main script and `open`
read the copy, and so do tracebacks and `inspect`. A file that the job itself has written is read
where it is.
"""

from __future__ import annotations

import _imp
import _io
import builtins
import io
import marshal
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


class FrozenFiles:
    """Reads an index, which host/frozen_code.py has written."""

    def __init__(self, index: str, suffixes: tuple[str, ...]) -> None:
        with _plain_open(index, "rb") as file:
            self._copies, self._marks, self._salt = marshal.loads(file.read())
        self._suffixes = suffixes
        self._real_folders: dict[str, str] = {}

    def copies_in(self, folder: str) -> dict[str, str] | None:
        """Returns the copy of each file of a folder by its name, or None if it had no code."""
        copies: dict[str, str] | None = self._copies.get(self._real(folder))
        return copies

    def copy_of(self, path: Any) -> str:
        """Returns the copy to read in place of `path`, or "" if the file itself is to be read."""
        copy = self._any_copy_of(path)
        return "" if not copy or self.is_rewritten(path) else copy

    def is_rewritten(self, path: Any) -> bool:
        # NFS remembers that a name was missing, but checks each listing with its server.
        marks = [mark for each in self._marks if os.path.isdir(each) for mark in os.listdir(each)]
        return bool(marks) and self._mark_of(path) in marks

    def note_writing(self, path: Any) -> None:
        if self._any_copy_of(path):
            os.makedirs(self._marks[0], exist_ok=True)
            _plain_open(os.path.join(self._marks[0], self._mark_of(path)), "wb").close()

    def _mark_of(self, path: Any) -> str:
        """Returns the name of the file which says that the job has written the file at `path`."""
        import hashlib

        folder, name = os.path.split(os.fsdecode(path))
        real = os.path.join(self._real(folder), name)
        return hashlib.sha256(os.fsencode(self._salt + real)).hexdigest()

    def _any_copy_of(self, path: Any) -> str:
        if not isinstance(path, (str, bytes, os.PathLike)):
            return ""
        folder, name = os.path.split(os.fsdecode(path))
        copies = self.copies_in(folder) if name.endswith(self._suffixes) else None
        return copies.get(name, "") if copies else ""

    def _real(self, folder: str) -> str:
        """Every import comes here, so each part of a path is looked at only once."""
        if folder in self._real_folders:
            return self._real_folders[folder]
        if not os.path.isabs(folder):
            return self._real(os.path.join(os.getcwd(), folder))
        parent, name = os.path.split(folder)
        if name in ("", ".", "..") or os.path.islink(folder):
            real = os.path.realpath(folder)
        else:
            real = os.path.join(self._real(parent), name)
        self._real_folders[folder] = real
        return real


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
            remark = "has changed, and is read as it was when the command was given"
            print(f"launcher: {path} {remark}", file=sys.stderr)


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
        if present and isinstance(present.loader, machinery.ExtensionFileLoader):
            return present
        frozen = _spec_among_copies(files, finder.path, name)
        if not frozen or (present and frozen.origin in (None, present.origin)):
            return present
        return frozen

    def find_in_deleted_folder(folder: str) -> machinery.FileFinder:
        if files.copies_in(folder) is None:
            raise ImportError
        return machinery.FileFinder(folder, _LOADERS)

    machinery.SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]
    machinery.FileFinder.find_spec = find_spec  # type: ignore[method-assign, assignment]
    sys.path_hooks.append(find_in_deleted_folder)


def _spec_among_copies(files: FrozenFiles, folder: str, name: str) -> machinery.ModuleSpec | None:
    """Returns the spec that a module had in the user's folder."""
    copies = files.copies_in(folder)
    if copies is None:
        return None
    path = os.path.join(folder, name.rpartition(".")[2])
    inside = files.copies_in(path)
    is_module = f"{os.path.basename(path)}.py" in copies
    if inside and "__init__.py" in inside:
        origin = f"{path}/__init__.py"
    elif is_module or inside is not None:
        origin = f"{path}.py" if is_module else ""
    else:
        return None
    loader = machinery.SourceFileLoader(name, origin) if origin else None
    spec = machinery.ModuleSpec(name, loader, origin=origin or None)
    spec.has_location = bool(origin)
    if origin != f"{path}.py":
        spec.submodule_search_locations = [path]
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


def activate(variable: str, suffixes: tuple[str, ...]) -> None:
    """Does nothing without the environment variable, which names the index."""
    if variable not in os.environ or isinstance(io.open, _Open):
        return
    files = FrozenFiles(os.environ[variable], suffixes)
    _serve_open(files)
    _serve_imports(files)
    script = getattr(sys, "argv", [""])[0]
    copy = files.copy_of(script)
    if copy and has_changed(script, copy):
        sys.path_hooks.insert(0, _ChangedScript(os.path.abspath(script), copy).claim)
