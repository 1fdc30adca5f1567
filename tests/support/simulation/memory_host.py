"""A site's shared file system in memory, on which every access takes its time."""

import re
from pathlib import Path

from launcher.hosts import CommandResult, Host
from launcher.hosts.base import FileFacts


class MemoryHost(Host):
    """`run_program` plays the host's programs, and `on_claim` hears of each file that is won."""

    poll_factor = 30.0
    user_id = 1000
    environ = output = dials = bash = attach = None

    def __init__(self, world, run_program, on_claim):
        self._world = world
        self._run_program = run_program
        self._on_claim = on_claim
        self.files = {}
        self.fails_lookers = False  # whether some of their writes fail, as on a full disk
        self._modified = {}
        self._folders = set()

    def has(self, path):
        return str(path) in self.files

    def put(self, path, data=b""):
        """Writes at once. The files of a cluster that has been removed stay away."""
        if not self._has_cluster(path):
            raise FileNotFoundError(path)
        self.files[str(path)] = data
        self._modified[str(path)] = self._world.now
        self._world.changed()

    def read(self, *paths, awaited_in=None):
        world = self._world
        world.lag()
        # They are read one after the other, so something may happen between any two.
        split = world.random.randrange(len(paths) + 1)
        found = [self.files.get(str(path)) for path in paths[:split]]
        world.lag()
        return found + [self.files.get(str(path)) for path in paths[split:]]

    def read_from(self, path, offset, limit):
        return (self.read(path)[0] or b"")[offset:][:limit]

    def write(self, path, data):
        self._world.lag()
        self.put(path, data)

    def create(self, path, data):
        world = self._world
        world.lag()
        if self.fails_lookers and world.process.only_looks and world.chance(0.3):
            raise OSError("the disk is full")
        if self.has(path):
            return False
        self._on_claim(path, data)
        self.put(path, data)
        world.lag()
        return True

    def install(self, folder, files):
        self._world.lag()
        if str(folder) in self._folders:
            return False
        self._folders.add(str(folder))
        for name, data in files.items():
            self.put(f"{folder}/{name}", data)
        return True

    def remove(self, *paths):
        self._world.lag()
        for path in map(str, paths):
            self._folders.discard(path)
            for name in [each for each in self.files if f"{each}/".startswith(f"{path}/")]:
                del self.files[name]

    def glob(self, folder, pattern, awaited_in=None):
        self._world.lag()
        wanted = re.compile(f"{folder}/{pattern}(?=/|$)".replace("*", "[^/]+"))
        return sorted({Path(match[0]) for match in map(wanted.match, self.files) if match})

    def stat(self, *paths, awaited_in=None):
        self._world.lag()
        return {path: FileFacts(0, self._modified[str(path)]) for path in paths if self.has(path)}

    def shell(self, script, *arguments, data=b""):
        if script.startswith("rm -rf"):
            self.remove(arguments[0])
        return CommandResult(0, b"", "")

    def has_program(self, *names):
        return True

    def run(self, argv, *, without="", timeout=120):
        return self._run_program([str(word) for word in argv])

    def _has_cluster(self, path):
        return re.match(r".*?/clusters/[^/]+/\d+", str(path))[0] in self._folders
