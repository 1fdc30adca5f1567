"""Unpacked images, by digest. Only the bed's own registry is ever asked."""

import hashlib
import json
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from kube.layout import REGISTRY


class PullError(Exception):
    pass


def run(*argv):
    done = subprocess.run(argv, capture_output=True)
    if done.returncode:
        raise PullError(done.stderr.decode().strip())
    return done.stdout


def unpack(store, source):
    manifest = run("skopeo", "inspect", "--raw", "--tls-verify=false", source)
    image = store / hashlib.sha256(manifest).hexdigest()
    if not image.exists():
        with tempfile.TemporaryDirectory(dir=store) as scratch:
            layout, bundle = f"{scratch}/layout:it", Path(scratch, "bundle")
            options = ["--src-tls-verify=false", "--dest-compress-format=gzip"]  # umoci lacks zstd
            run("skopeo", "copy", *options, source, f"oci:{layout}")
            run("umoci", "unpack", "--image", layout, bundle)
            config = json.loads(run("skopeo", "inspect", "--config", f"oci:{layout}"))["config"]
            (bundle / "image.json").write_text(json.dumps(config))
            shutil.move(bundle, image)
    return image


def pull(store, reference):
    if not reference.startswith(f"{REGISTRY}/"):
        raise PullError(f"dial tcp: lookup {reference.split('/')[0]}: no such host")
    digest = reference.partition("@sha256:")[2]
    if digest and (store / digest).exists():  # a node does not pull what it has, either
        return store / digest
    return unpack(store, "docker://" + re.sub(r":[^:/]+@", "@", reference))  # a digest beats a tag
