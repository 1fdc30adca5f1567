"""Work for three CPUs for so many seconds, and then for one. Prints how long it all took."""

import sys
import time

import ray

TASK_SECONDS = 5
wide, narrow = (int(word) // TASK_SECONDS for word in sys.argv[1:])
ray.init(log_to_driver=False)
print("begun", flush=True)
began = time.monotonic()
task = ray.remote(lambda: time.sleep(TASK_SECONDS))
ray.get([task.remote() for _ in range(3 * wide)])
for _ in range(narrow):
    ray.get(task.remote())
print(f"{time.monotonic() - began:.0f}")
