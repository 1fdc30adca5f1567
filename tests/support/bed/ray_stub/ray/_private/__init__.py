import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

flags = {}


class Node:
    gcs_address, node_id = "127.0.0.1:1", "00"

    def get_logs_dir_path(self):
        return Path(flags["--temp-dir"], "session_latest/logs")

    def start_api_server(self, **options):
        pass

    def start_ray_processes(self):
        self.get_logs_dir_path().mkdir(parents=True)
        for name in ["raylet", *["gcs_server"] * ("--head" in flags)]:
            program = Path(flags["--temp-dir"], name)
            program.symlink_to(shutil.which("sleep"))
            subprocess.Popen([program, "3600"])
            (self.get_logs_dir_path() / f"{name}.out").write_text("Raylet of id 00 started\n")


def start(words, *_, **__):
    flags.update(word.partition("=")[::2] for word in words)
    os.environ.pop("RAY_START_HOOK")
    Node.gcs_address = flags["--node-ip-address"] + ":1"
    Node().start_ray_processes()
    sys.stdout.flush()


node, ray_constants = SimpleNamespace(Node=Node), SimpleNamespace()
services = SimpleNamespace(
    start_api_server=None, get_webui_url_from_internal_kv=lambda: "127.0.0.1:1"
)
