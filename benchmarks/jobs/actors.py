"""actors.py COUNT holds that many actors, each in a process of its own."""

import sys
import time

import ray


@ray.remote(num_cpus=0)
class Sleeper:
    def is_up(self):
        return True


ray.init()
actors = [Sleeper.remote() for _ in range(int(sys.argv[1]))]
ray.get([actor.is_up.remote() for actor in actors])
print("holding", flush=True)
time.sleep(3600)
