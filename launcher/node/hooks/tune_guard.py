"""Keeps the warning of the walltime from Ray Tune, which takes SIGUSR1 for an order to stop.

`fit()` would return early, and the command would exit 0 with its work unfinished. Ray Train 1 and
RLlib run on Tune too.
"""

import _signal  # type: ignore[import-not-found]
import time


def activate(warning_time: float) -> None:
    """From `warning_time` on, SIGUSR1 goes to the handler that Tune's has replaced, if any."""
    set_handler = _signal.signal  # `signal.signal` looks this up at each call

    def set_guarded_handler(number: int, handler: object) -> object:
        is_tunes = str(getattr(handler, "__module__", "")).startswith("ray.tune.")
        if number != _signal.SIGUSR1 or not is_tunes:
            return set_handler(number, handler)
        replaced = _signal.getsignal(number)

        def guarded(*arguments: object) -> None:
            chosen = handler if time.time() < warning_time else replaced
            if callable(chosen):
                chosen(*arguments)

        return set_handler(number, guarded)

    _signal.signal = set_guarded_handler
