"""Handles SIGUSR1 itself, and then runs a stand-in for Ray Tune, which takes the signal over."""

import signal
import time

calls = []


def tunes_handler(*_):
    calls.append("tune")


tunes_handler.__module__ = "ray.tune.tune"
# No signal may arrive until both handlers are in place.
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
signal.signal(signal.SIGUSR1, lambda *_: calls.append("own"))
signal.signal(signal.SIGUSR1, tunes_handler)
signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR1])
while not calls:
    time.sleep(0.05)
print(*calls)
