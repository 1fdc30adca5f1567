"""Sums squares with Ray, keeping a checkpoint. Its first attempt stalls until it is warned."""

import json
import os
import signal
import threading
from pathlib import Path

import ray

warned = threading.Event()
signal.signal(signal.SIGUSR1, lambda *_: warned.set())
checkpoint = Path(os.environ["LAUNCHER_OUTPUT_DIR"], "checkpoint.json")
done, total = json.loads(checkpoint.read_text()) if checkpoint.exists() else (0, 0)
print(f"attempt {os.environ['LAUNCHER_ATTEMPT']} begins at {done}")
ray.init(logging_level="error")
square = ray.remote(lambda number: number * number)
for number in range(done, 100):
    if number == 50 and not done:
        warned.wait()
        assert Path(os.environ["LAUNCHER_WARNING_FILE"]).exists()
        checkpoint.write_text(json.dumps([number, total]))
        print("saved")
        threading.Event().wait()
    total += ray.get(square.remote(number))
print("total", total)
