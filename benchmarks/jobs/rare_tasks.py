"""Again and again, submits a task that needs a new node. Prints when each was submitted."""

import json
import sys
import time

import ray

ray.init(log_to_driver=False)
task = ray.remote(lambda: None).options(resources={"rare": 1})
times = []
for _ in range(int(sys.argv[1])):
    times.append(time.time())
    ray.get(task.remote())
    while "rare" in ray.cluster_resources():
        time.sleep(0.5)
    time.sleep(5)  # the autoscaler counts the node until its agent has gone too
print(json.dumps(times))
