"""Serves one model with vLLM on all the GPUs of a cluster, until the cluster is stopped.

    launcher up --env ray-vllm --nodes 2 --gpus 4 -- python examples/serve_vllm.py MODEL

Each node holds some of the model's layers (pipeline parallelism), and its GPUs share each of those
layers (tensor parallelism). Options after MODEL go to `vllm serve`, and override this script's.
The server listens on the head's loopback address, and asks for an API key.
This has never run on a GPU: see docs/frameworks.md.
"""

import argparse
import os
import secrets
import socket
import sys
import tempfile
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import ray

LOOPBACK = "127.0.0.1"


class RequireKey:
    """An ASGI middleware. vLLM's own check leaves some paths open, such as /invocations."""

    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self.app = app
        self.expected = f"Bearer {os.environ['VLLM_API_KEY']}".encode()

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        given = dict(scope.get("headers", ())).get(b"authorization", b"")
        if scope["type"] == "lifespan" or secrets.compare_digest(given, self.expected):
            await self.app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await send({"type": "http.response.start", "status": 401})
            await send({"type": "http.response.body", "body": b"the API key is missing or wrong"})


def parallel_sizes(gpus_by_node: Mapping[str, int], head: str) -> tuple[int, int]:
    """Returns the tensor parallel size and the pipeline parallel size that use every GPU."""
    if not gpus_by_node[head]:
        sys.exit("vLLM's server needs a GPU on the head\n  try: --gpus N, and no --head-gpus 0")
    counts = [count for count in gpus_by_node.values() if count]
    if len(set(counts)) > 1:
        sys.exit(f"each node needs the same number of GPUs, or none, and they have {counts}")
    return counts[0], len(counts)


def serve_command(
    model: str, tensor: int, pipeline: int, port: int, options: Sequence[str]
) -> list[str]:
    return [
        "vllm",
        "serve",
        model,
        "--distributed-executor-backend=ray",
        f"--tensor-parallel-size={tensor}",
        f"--pipeline-parallel-size={pipeline}",
        f"--host={LOOPBACK}",
        f"--port={port}",
        f"--middleware={Path(__file__).stem}.{RequireKey.__name__}",
        *options,
    ]


def free_port() -> int:
    """Another job on the node may already use vLLM's usual port."""
    with socket.create_server((LOOPBACK, 0)) as listener:
        return listener.getsockname()[1]


def save_key(key: str) -> str:
    """Returns the path of a file that only you can read. It is deleted when the cluster ends."""
    descriptor, path = tempfile.mkstemp(prefix="vllm-api-key-")
    with open(descriptor, "w") as file:
        print(key, file=file)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", help="a name on Hugging Face, or a folder that all nodes share")
    parser.add_argument("--port", type=int, help="the port on the head; by default a free one")
    args, options = parser.parse_known_args()
    if any(option.replace("_", "-").startswith("--api-key") for option in options):
        sys.exit("other users can read a command line\n  try: launcher up --setenv VLLM_API_KEY")

    ray.init()
    nodes = [node for node in ray.nodes() if node["Alive"]]
    gpus_by_node = {node["NodeID"]: int(node["Resources"].get("GPU", 0)) for node in nodes}
    tensor, pipeline = parallel_sizes(gpus_by_node, ray.get_runtime_context().get_node_id())
    # vLLM connects to the cluster by itself, through RAY_ADDRESS.
    ray.shutdown()

    name = os.environ["LAUNCHER_CLUSTER"]
    port = args.port or free_port()
    print(f"To reach the server at localhost:8000: launcher forward {name} {port}:8000")
    # The node's other users share its loopback address, and can read any command line.
    if not os.environ.get("VLLM_API_KEY"):
        os.environ["VLLM_API_KEY"] = secrets.token_urlsafe(32)
        path = save_key(os.environ["VLLM_API_KEY"])
        print(f"To get its API key: launcher exec {name} -- cat {path}")

    # vLLM imports RequireKey from this file.
    folders = [os.environ.get("PYTHONPATH"), str(Path(__file__).resolve().parent)]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    command = serve_command(args.model, tensor, pipeline, port, options)
    print("Running", *command[: len(command) - len(options)], flush=True)
    os.execvp(command[0], command)


if __name__ == "__main__":
    main()
