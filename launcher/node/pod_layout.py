"""Where things are in a pod. The manifests and the agent both go by this."""

from pathlib import Path

from .context import Ports

INPUTS = Path("/var/run/launcher")
HOME = Path("/launcher")
CLUSTER, WORKDIR = HOME / "cluster", HOME / "workdir"
# A pod has a network of its own, and KubeRay's Service and probes expect Ray's usual ports.
PORTS = Ports(agent=6378, gcs=6379, dashboard=8265, health=52365, metrics=8080)
