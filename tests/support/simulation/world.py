"""A clock that only jumps, and processes that take turns on it."""

import heapq
import itertools
import math
import random
import time
from types import SimpleNamespace

from greenlet import GreenletExit, getcurrent, greenlet

START = 1_800_000_000.0
_LONGEST_RUN = 20_000


class Violation(AssertionError):
    """A promise of launcher's has been broken."""


class Process(greenlet):
    def __init__(self, name, function, latency, only_looks):
        super().__init__(function)
        self.name = name
        self.latency = latency  # the mean delay of each message that it sends or gets
        self.only_looks = only_looks
        self.was_killed = False
        self.turn = 0  # tells its present wait from those that are over

    @property
    def is_over(self):
        return self.dead or self.was_killed


class World:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.now = START
        self.trace = []
        self.events = set()
        own = {"time": self.read_clock, "monotonic": self.read_clock, "sleep": self.sleep}
        self.clock = SimpleNamespace(**vars(time) | own)  # it stands in for the module
        self._loop = getcurrent()
        self._due = []
        self._order = itertools.count()
        self._waiting = {}
        self._processes = []
        self._has_changed = False
        self._is_over = False

    @property
    def process(self):
        return getcurrent()

    def read_clock(self):
        return self.now

    def chance(self, probability):
        return self.random.random() < probability

    def note(self, text, event=None):
        """Adds a line to the trace. Clients and faults can wait for an `event`."""
        self.trace.append(f"{self.now - START:8.2f} {self.process.name}: {text}")
        self.events.add(event)
        self.changed()

    def changed(self):
        """Has the conditions of `wait_for` looked at again."""
        self._has_changed = True

    def spawn(self, name, function, latency=0.002, only_looks=False):
        process = Process(name, function, latency, only_looks)
        process.parent = self._loop
        self._processes.append(process)
        self._wake_at(process, self.now)
        return process

    def kill(self, process):
        """It never runs again, as after SIGKILL."""
        process.was_killed = True
        self._waiting.pop(process, None)
        self.changed()

    def sleep(self, seconds):
        if self._is_over:
            raise GreenletExit
        if seconds < math.inf:
            self._wake_at(self.process, self.now + seconds)
        self._loop.switch()

    def pause(self, shortest, longest):
        self.sleep(self.random.uniform(shortest, longest))

    def lag(self):
        """Delays one message of this process. Now and then, that takes very long."""
        latency = self.process.latency
        stall = 30 if self.chance(0.02) else 1
        self.sleep(self.random.expovariate(1) * latency * stall)

    def wait_for(self, condition, seconds=math.inf):
        if not condition():
            self._waiting[self.process] = condition
            self.sleep(seconds)
            self._waiting.pop(self.process, None)
        return condition()

    def run(self, main):
        """Runs every process until `main` has returned."""
        first = self.spawn("the test", main)
        try:
            while not first.dead:
                if not self._due or self.now > START + _LONGEST_RUN:
                    raise Violation("it hangs")
                self._step()
        finally:
            self._is_over = True
            for process in self._processes:
                process.throw()

    def _step(self):
        moment, _, process, turn = heapq.heappop(self._due)
        if process.is_over or turn != process.turn:
            return
        self.now = moment
        process.turn += 1
        process.switch()
        if self._has_changed or process.dead:
            self._has_changed = False
            for waiter, condition in list(self._waiting.items()):
                if condition():
                    del self._waiting[waiter]
                    self._wake_at(waiter, self.now)

    def _wake_at(self, process, moment):
        heapq.heappush(self._due, (moment, next(self._order), process, process.turn))
