"""A job's life on its nodes, from the start of its script to the delivery of its output."""

import asyncio
import itertools
import os
import pwd
import secrets
import shutil
import signal
import time
from contextlib import suppress

from . import resources
from .daemon import as_user, call, open_output
from .wire import DOMAIN, JOB_TMP, PBS_HOME, SERVER, STATE, USER

SCRIPT_TASK = "1"
SUBMIT_HOST = f"{SERVER}.{DOMAIN}"
EXITING_SECONDS, FAILED_COPY_SECONDS = 0.3, 35
OVER_WALLTIME = -29


def writable(folder):
    with as_user():
        return os.access(folder, os.W_OK, effective_ids=True)


class Job:
    def __init__(self, number, attributes, script, kill_delay):
        self.id, self.script, self.kill_delay = f"{number}.{SERVER}", script, kill_delay
        self.attributes = attributes
        self.chunks = resources.chunks_of(attributes["Resource_List"]["select"])
        self.place = attributes["Resource_List"]["place"]
        self.umask = int(attributes.get("umask", "77"), 8)
        self.home, self.cookie = pwd.getpwnam(USER).pw_dir, secrets.token_hex(16).upper()
        self.hosts, self.started, self.timer, self.ending = [], None, None, None
        self.task_numbers, self.pending = itertools.count(2), set()
        self.released = set()
        self.joined = asyncio.Event()
        self.finished = asyncio.Event()
        self.outputs, self.copies = [], {}
        for letter, key, suffix in (("o", "Output_Path", "OU"), ("e", "Error_Path", "ER")):
            self.plan_output(letter, key, suffix, f"{attributes['Job_Name']}.{letter}{number}")
        if (join := attributes["Join_Path"]) != "n":
            self.outputs = [self.outputs["oe".index(join[0])]] * 2

    def plan_output(self, letter, key, suffix, default_name):
        folder, keep = (
            self.attributes["Variable_List"]["PBS_O_WORKDIR"],
            self.attributes["Keep_Files"],
        )
        target = os.path.join(folder, self.attributes.get(key, default_name))
        self.attributes[key] = f"{SUBMIT_HOST}:{target}"
        if os.path.isdir(target):
            target = f"{target}/{self.id}.{suffix}"
        if letter in keep and "d" not in keep:
            self.outputs.append(f"{self.home}/{default_name}")
        elif letter in keep and writable(os.path.dirname(target)):
            self.outputs.append(target)
        else:
            self.outputs.append(f"{STATE}/spool/{self.id}.{suffix}")
            self.copies[self.outputs[-1]] = target

    @property
    def state(self):
        return self.attributes["job_state"]

    def enter(self, state, substate, **more):
        self.attributes.update(job_state=state, substate=substate, mtime=time.ctime(), **more)

    def elapsed(self):
        return int(time.monotonic() - self.started)

    def in_background(self, work):
        self.pending.add(asyncio.ensure_future(work))

    def start(self, hosts, when_done):
        self.hosts, self.started = hosts, time.monotonic()
        slots, vnodes = [], []
        for index, (host, chunk) in enumerate(zip(hosts, self.chunks, strict=True)):
            cpus = "" if chunk["ncpus"] == "1" else f"*{chunk['ncpus']}"
            slots.append(f"{host}/{hosts[:index].count(host)}{cpus}")
            used = [name for name in resources.CAPACITY if name in chunk]
            sizes = (f"{x}={resources.shown(x, resources.amount(chunk, x))}" for x in used)
            vnodes.append(f"({host}:{':'.join(sizes)})")
        where, when = "+".join(vnodes), time.strftime("%a %b %d at %H:%M")
        self.enter("R", 42, exec_host="+".join(slots), exec_vnode=where, stime=time.ctime())
        self.attributes.update(comment=f"Job run at {when} on {where}", run_count=1)
        self.watch_walltime()
        self.in_background(self.live(when_done))

    def nodefile(self):
        """The index of a chunk for each line."""
        return [i for i, x in enumerate(self.chunks) for _ in range(int(x.get("mpiprocs", 1)))]

    def variables(self, index, task):
        host, chunk = self.hosts[index], self.chunks[index]
        variables = {
            **self.attributes["Variable_List"],
            **dict.fromkeys(("HOME", "PBS_JOBDIR"), self.home),
            **dict.fromkeys(("NCPUS", "OMP_NUM_THREADS"), chunk.get("ompthreads", chunk["ncpus"])),
            "PATH": "/bin:/usr/bin",
            "ENVIRONMENT": "BATCH",
            "PBS_ENVIRONMENT": "PBS_BATCH",
            "PBS_JOBCOOKIE": self.cookie,
            "PBS_JOBID": self.id,
            "PBS_JOBNAME": self.attributes["Job_Name"],
            "PBS_MOMPORT": "15003",
            "PBS_NODENUM": str(list(dict.fromkeys(self.hosts)).index(host)),
            "PBS_QUEUE": self.attributes["queue"],
            "PBS_TASKNUM": task,
            "TMPDIR": f"{JOB_TMP}/pbs.{self.id}",
        }
        if task == SCRIPT_TASK or host != self.hosts[0]:
            variables["PBS_NODEFILE"] = f"{PBS_HOME}/aux/{self.id}"
        if task == SCRIPT_TASK:
            shell = self.attributes.get("Shell_Path_List", "/bin/bash")
            variables.update(USER=USER, LOGNAME=USER, SHELL=shell)
            if account := self.attributes.get("Account_Name"):
                variables["PBS_ACCOUNT"] = account
        return variables

    async def run(self, index, task, argv, program=None, stdin=""):
        settings = self.variables(index, task), self.outputs, self.umask
        return await call(self.hosts[index], "run", self.id, task, argv, program, stdin, *settings)

    async def run_task(self, index, task, argv):
        """Returns the exit status of a task of pbsdsh, unless a release has dropped its notice.

        On a release, the first host rebuilds its list of the job's hosts, and frees the events that
        it awaited from them (`req_modifyjob` in OpenPBS's src/resmom/requests.c).
        """
        released_before = set(self.released)
        status = await self.run(index, task, argv)
        if self.hosts[index] != self.hosts[0] and self.released != released_before:
            await self.finished.wait()
        return status

    def release_hosts(self, hosts):
        self.released.update(hosts)
        for host in hosts:
            self.in_background(call(host, "leave", self.id))

    async def live(self, when_done):
        lines = "".join(f"{self.hosts[index]}.{DOMAIN}\n" for index in self.nodefile())
        files = {f"aux/{self.id}": lines, f"jobs/{self.id}.SC": self.script}
        for host in set(self.hosts):
            await call(host, "join", self.id, files)
        self.joined.set()
        shell = self.variables(0, SCRIPT_TASK)["SHELL"]
        argv, command = [f"-{os.path.basename(shell)}"], f"{PBS_HOME}/jobs/{self.id}.SC\n"
        status = await self.run(0, SCRIPT_TASK, argv, shell, command)
        substate, words = self.ending or ((93, "failed") if status else (92, "finished"))
        self.attributes["resources_used"] = {"walltime": resources.clock(self.elapsed())}
        self.enter("E", 51, Exit_status=OVER_WALLTIME if "walltime" in words else status)
        for host in set(self.hosts):
            await call(host, "leave", self.id)
        await asyncio.sleep(EXITING_SECONDS)
        if not self.deliver_output():
            await asyncio.sleep(FAILED_COPY_SECONDS)
        self.finish(substate, words)
        when_done()

    def finish(self, substate, words):
        self.enter("F", substate, comment=f"{self.attributes.get('comment', '')} and {words}")
        self.finished.set()

    def deliver_output(self):
        try:
            with as_user():
                for spooled in self.copies.keys() & set(self.outputs):
                    shutil.copy(spooled, self.copies[spooled])
                    os.unlink(spooled)
        except OSError:
            return False
        return True

    def watch_walltime(self):
        if self.timer:
            self.timer.cancel()
        if self.started and (walltime := self.attributes["Resource_List"].get("walltime")):
            limit = resources.seconds(walltime)
            left = self.started + limit + 1 - time.monotonic()
            self.timer = asyncio.get_running_loop().call_later(left, self.exceed, limit)

    def exceed(self, limit):
        if self.state == "R" and not self.ending:
            with suppress(OSError), open(open_output(self.outputs[1], self.umask), "a") as errors:
                reason = f"walltime {self.elapsed()} exceeded limit {limit}"
                print(f"=>> PBS: job killed: {reason}", file=errors)
            self.stop(93, "exceeded resource walltime")

    def stop(self, substate, words, force=False):
        if force or not self.ending:
            self.ending = substate, words
            self.in_background(self.signal_script(force))

    async def signal_script(self, force):
        await self.joined.wait()
        await asyncio.sleep(max(0, self.started + 0.2 - time.monotonic()))  # it must have begun
        if not force:
            await call(self.hosts[0], "terminate", self.id, SCRIPT_TASK)
            await asyncio.sleep(self.kill_delay)
        await call(self.hosts[0], "signal", self.id, SCRIPT_TASK, signal.SIGKILL)
