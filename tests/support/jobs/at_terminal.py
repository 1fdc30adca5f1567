"""at_terminal.py ANSWER COMMAND... runs it on a terminal, and answers each prompt."""

import contextlib
import os
import pty
import sys

pid, terminal = pty.fork()
if not pid:
    os.execvp(sys.argv[2], sys.argv[2:])
with contextlib.suppress(OSError):
    while shown := os.read(terminal, 4096):
        os.write(1, shown)
        if shown.rstrip().endswith((b"password:", b"[y/N]:")):
            os.write(terminal, f"{sys.argv[1]}\n".encode())
sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
