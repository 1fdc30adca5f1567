"""Holds an actor on each node until it is stopped."""

import time

import ray


@ray.remote(num_cpus=0)
class Held:
    def ping(self):
        return True


ray.init()
places = [{f"node:{node['NodeManagerAddress']}": 0.01} for node in ray.nodes()]
actors = [Held.options(resources=place).remote() for place in places]
ray.get([actor.ping.remote() for actor in actors])
print("held")
time.sleep(600)
