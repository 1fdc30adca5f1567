import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

flags = {}
PROGRAMS = Path(__file__).parents[1] / "core/src/ray"  # where Ray has its own
# What the raylet logs, by the fault that makes a start time out.
RAYLET_LOGS = {
    "": "Raylet of id 00 started\n",
    "slow": "Starting the object store\n",
    "slow-agent": "Check failed: Timed out waiting for file\n",
    "slow-gcs": "Raylet of id 00 started\n",
    "crash": "Check failed: bad luck\n" + "raylet(+0x1) [0x2] main\n" * 9,
}


class Node:
    gcs_address, node_id = "127.0.0.1:1", os.urandom(8).hex()

    def get_logs_dir_path(self):
        return Path(flags["--temp-dir"], "session_latest/logs")

    def __init__(self, fault=""):
        self.fault = fault

    def start_api_server(self, **options):
        pass

    def start_ray_processes(self):
        self.get_logs_dir_path().mkdir(parents=True)
        for name in ["raylet", *["gcs_server"] * ("--head" in flags)]:
            program = Path(flags["--temp-dir"], name)
            program.symlink_to(shutil.which("sleep"))
            daemon = subprocess.Popen([PROGRAMS / name / name, "3600"], executable=program)
            program.with_suffix(".pid").write_text(str(daemon.pid))
            (self.get_logs_dir_path() / f"{name}.out").write_text(RAYLET_LOGS[self.fault])
            if name == "raylet" and self.fault in ("crash", "slow-agent"):
                daemon.kill()
                daemon.wait()
        if "RAY_STUB_STATE" in os.environ:  # a shared folder, which stands in for the GCS
            draft = Path(os.environ["RAY_STUB_STATE"], self.node_id)
            draft.write_text(json.dumps(flags))
            draft.rename(draft.with_suffix(".node"))


def start(words, *_, **__):
    flags.update(word.partition("=")[::2] for word in words)
    os.environ.pop("RAY_START_HOOK")
    int(os.environ.get("RAY_ROTATION_MAX_BYTES", 0))  # Ray, too, fails if this is no number
    # A test holds the cluster in its start by naming a file that is not there yet.
    while not os.path.exists(os.environ.get("RAY_STUB_GATE", "/")):
        time.sleep(0.1)
    fault = next_fault()
    Node.gcs_address = flags["--node-ip-address"] + (":2" if fault else ":1")
    Node(fault).start_ray_processes()
    if fault:
        raise Exception("The current node timed out during startup.")
    sys.stdout.flush()


def next_fault():
    """RAY_STUB_FAULTS names the fault of each node's first start, that of its second, and so on."""
    faults = os.environ.get("RAY_STUB_FAULTS", "").split()
    starts = Path(flags["--temp-dir"]).with_name("stub-starts")
    earlier = int(starts.read_text()) if starts.exists() else 0
    starts.write_text(str(earlier + 1))
    return faults[earlier] if earlier < len(faults) else ""


node = SimpleNamespace(Node=Node)
ray_constants = SimpleNamespace(ENABLE_RAY_CLUSTER=False, RAY_START_HOOK="RAY_START_HOOK")
services = SimpleNamespace(
    get_node_ip_address=None,
    start_api_server=None,
    get_webui_url_from_internal_kv=lambda: "127.0.0.1:1",
)
