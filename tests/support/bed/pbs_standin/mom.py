"""The daemon of a compute node. Like PBS without cgroups, it knows processes by session only."""

import asyncio
import os
import pwd
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from .daemon import as_user, open_output, serve
from .wire import JOB_TMP, PBS_HOME, USER, USER_ID

CANNOT_EXECUTE = 254


def members(session):
    found = []
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            state, _, _, its_session = (path / "stat").read_bytes().rpartition(b")")[2].split()[:4]
            if int(its_session) == session and state != b"Z":
                found.append(int(path.name))
    return found


def signal_session(session, number):
    for pid in members(session):
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def kill_session(session):
    while members(session):
        signal_session(session, signal.SIGKILL)


class Mom:
    def __init__(self):
        self.sessions = {}  # by job, then by task
        self.terminating = set()

    def join(self, job, files):
        self.sessions[job] = {}
        with as_user():
            os.makedirs(f"{JOB_TMP}/pbs.{job}", 0o700, exist_ok=True)
        for name, text in files.items():
            path = Path(PBS_HOME, name)
            path.parent.mkdir(0o755, exist_ok=True)
            path.write_text(text, errors="surrogateescape")
            path.chmod(0o755)

    async def run(self, job, task, argv, program, stdin, variables, outputs, umask):
        if job not in self.sessions:
            return CANNOT_EXECUTE
        out, err = (open_output(path, umask) for path in outputs)
        try:
            process = subprocess.Popen(
                argv,
                executable=program,
                stdin=subprocess.PIPE,
                stdout=out,
                stderr=err,
                cwd=pwd.getpwnam(USER).pw_dir,
                env=variables,
                user=USER_ID,
                group=USER_ID,
                extra_groups=[USER_ID],
                umask=umask,
                start_new_session=True,
            )
        except OSError as error:
            os.write(err, b"\x80\xc7: %s\n" % error.strerror.encode())  # PBS garbles the name
            return CANNOT_EXECUTE
        finally:
            os.close(out)
            os.close(err)
        self.sessions[job][task] = process.pid
        with suppress(BrokenPipeError), process.stdin:
            process.stdin.write(stdin.encode())
        code = await asyncio.to_thread(process.wait)
        while (job, task) in self.terminating and members(process.pid):
            await asyncio.sleep(0.1)
        kill_session(process.pid)
        self.sessions.get(job, {}).pop(task, None)
        return code if code >= 0 else 256 - code

    def signal(self, job, task, number):
        if session := self.sessions.get(job, {}).get(task):
            signal_session(session, number)

    def terminate(self, job, task):
        """From now on the session may outlive its top process, until it is killed."""
        self.terminating.add((job, task))
        self.signal(job, task, signal.SIGTERM)

    def leave(self, job):
        for session in self.sessions.pop(job, {}).values():
            kill_session(session)
        shutil.rmtree(f"{JOB_TMP}/pbs.{job}", ignore_errors=True)
        for path in Path(PBS_HOME).glob(f"*/{job}*"):
            path.unlink()


async def main():
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(max_workers=1000))
    await serve(Mom())


if __name__ == "__main__":
    # The shell that starts a daemon makes it ignore these, and jobs would inherit that.
    for inherited in (signal.SIGINT, signal.SIGQUIT):
        signal.signal(inherited, signal.SIG_DFL)
    asyncio.run(main())
