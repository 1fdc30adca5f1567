"""Runs launcher on a pseudo-terminal, as a person would."""

import fcntl
import os
import re
import select
import struct
import subprocess
import termios
import time

_ESCAPES = re.compile(r"\x1b(\[[0-9;?]*[ -/]*[@-~]|\][^\a]*\a|[=>])|\r")


class Terminal:
    def __init__(self, place, *words, size=(24, 100)):
        self._master, self._slave = os.openpty()
        self.resize(*size)
        self.modes_at_first = self.modes()
        self._note = place.work / f"pid-{os.urandom(3).hex()}"
        self._place = place
        noting = ["sh", "-c", 'echo $$ >"$0"; exec "$@"', self._note, "launcher", *words]
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], self._slave)
        self._process = subprocess.Popen(place.argv(noting, env={"TERM": "xterm"}), **streams)
        self._unread = b""

    def modes(self):
        return termios.tcgetattr(self._slave)

    def resize(self, rows, columns):
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def type(self, text):
        os.write(self._master, text.encode())

    def expect(self, pattern):
        """Reads until the pattern appears, and forgets all up to its end."""
        deadline = time.monotonic() + 180
        while True:
            text = _ESCAPES.sub("", self._unread.decode(errors="surrogateescape"))
            if found := re.search(pattern, text):
                self._unread = text[found.end() :].encode(errors="surrogateescape")
                return found
            if select.select([self._master], [], [], 0.2)[0]:
                self._unread += os.read(self._master, 1 << 16)
            else:
                assert time.monotonic() < deadline and self._process.poll() is None, text

    def kill(self):
        self._place.run("bash", "-c", f"kill -KILL {int(self._note.read_text())}", code=None)

    def exit_code(self):
        deadline = time.monotonic() + 180
        while self._process.poll() is None:
            assert time.monotonic() < deadline, self._unread
            if select.select([self._master], [], [], 0.1)[0]:
                self._unread += os.read(self._master, 1 << 16)
        return self._process.returncode

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._process.poll() is None:
            self.kill()
        self._process.wait()
        os.close(self._master)
        os.close(self._slave)
