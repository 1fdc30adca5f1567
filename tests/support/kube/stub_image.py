"""A small image with this machine's Python and the stub of Ray."""

from foreign import host_python, layer, package, system_layer, write_image
from helpers import TESTS

from launcher.node.protocol.pod_layout import PORTS

# KubeRay holds a worker back until `ray health-check --address HOST:PORT` passes. The stub's GCS
# has no port, so this tries the agent's. It keeps trying, as KubeRay would pause for five seconds.
HEALTH_CHECK = f"""#!/bin/bash
for _ in {{1..25}}; do
  (: <>"/dev/tcp/${{3%:*}}/{PORTS.agent}") && exit
  sleep .2
done
exit 1
"""


def write_stub_image(path):
    python = host_python()
    site = f"usr/local/lib/{python}/dist-packages"
    stub = TESTS / "support/bed/ray_stub"
    files = {f"{site}/{file.relative_to(stub)}": file.read_text() for file in stub.rglob("*.py")}
    files |= package(site, "ray", "99.0")
    files |= {"bin": ("link", "usr/bin"), "usr/bin/sh": ("link", "dash")}
    files |= {"usr/bin/python": ("link", python), "usr/bin/ray": HEALTH_CHECK}
    files |= {"etc/nsswitch.conf": "hosts: files dns\n"}
    settings = {"Env": ["PATH=/usr/bin"], "User": "1000"}
    write_image(path, [system_layer(), layer(files, mode=0o755)], settings)
