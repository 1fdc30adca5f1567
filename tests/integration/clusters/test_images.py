"""Clusters from other people's images, which a registry on the login host serves."""

import json
import shutil
from contextlib import contextmanager

import pytest
from foreign import VENDOR_SETTINGS, vendor_layers, write_image
from helpers import give_to_user
from mirror import VARIABLES, mirror
from registries import registry_command, running_registry

from launcher.build import toolbox

REGISTRY = "127.0.0.1:5000"
REPORT = """
import json, os, more, sys, vendors
names = ("ODD", "ENTERED", "ACTIVATED", "HOME")
print(json.dumps([sys.prefix, os.path.exists("/hidden"), *map(os.environ.get, names)]))
"""
ON_EACH_NODE = """
import os, ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as On
ray.init()
def look():
    import sys, {modules}
    return sys.prefix
for node in ray.nodes():
    print(ray.get(ray.remote(look).options(scheduling_strategy=On(node["NodeID"], False)).remote()))
"""


@contextmanager
def serving_image(place, archive, downloads):
    """Gives the image's name, and the registry's log."""
    folder = place.work / "registry"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    command = registry_command(folder, REGISTRY)
    shutil.copy(archive, folder / "image.tar")
    give_to_user(folder)
    place.share_tools(downloads)
    argv = place.argv(["sh", "-c", 'echo $$ >registry/pid; exec "$@"', "-", *command])

    def stop(_):
        place.run("bash", "-c", "kill $(<registry/pid)")

    with running_registry(argv, folder, stop):
        place.launcher("push", "registry/image.tar", "--image", f"{REGISTRY}/vendor/torch:1")
        yield f"{REGISTRY}/vendor/torch:1", folder / "log"
    shutil.rmtree(folder)


def test_an_image_runs_with_its_variables_and_a_second_run_pulls_nothing(
    slurm, name, apptainer, downloads, tmp_path
):
    write_image(tmp_path / "vendor.tar", vendor_layers(), VENDOR_SETTINGS)
    with serving_image(slurm, tmp_path / "vendor.tar", downloads) as (image, log):
        command = ["--image", image, "--", "python", "-c", REPORT]
        done = slurm.up(name, *command, nodes=2, env=apptainer)
        expected = ["/opt/vendor", False, "a 'b' $c `d`", "yes", "yes", str(slurm.home)]
        assert json.loads(done.stdout) == expected
        assert "Pulling 3 layers" in done.stderr
        fetched = log.read_text().count('"GET /v2/vendor')
        again = slurm.launcher("run", "--site", "delftblue", *command, env=apptainer)
        assert again.stdout == done.stdout
        assert log.read_text().count('"GET /v2/vendor') == fetched
        assert "Writing the SIF" not in again.stderr
    slurm.assert_clean()


@pytest.mark.extended
def test_a_client_that_cannot_build_pulls_and_the_login_node_converts(
    laptop, name, conda_tools, downloads, tmp_path
):
    rack = laptop.rack
    write_image(tmp_path / "vendor.tar", vendor_layers(), VENDOR_SETTINGS)
    settings = rack.folder / "state/profile.d/images.sh"
    exports = {**VARIABLES, "PATH": f"$PATH:{conda_tools}"}
    settings.write_text("".join(f"export {key}={value}\n" for key, value in exports.items()))
    recipes = map(toolbox.recipe, ("builder", "tools"))
    try:
        with (
            mirror(rack, list(recipes), downloads),
            serving_image(laptop, tmp_path / "vendor.tar", downloads) as (image, _),
        ):
            words = ["--image", image, "--build-on", "site", "--", "python", "-c", REPORT]
            first, again = (laptop.up(name, *words, env=VARIABLES) for _ in range(2))
    finally:
        settings.unlink()
    assert json.loads(first.stdout)[:2] == ["/opt/vendor", False]
    assert f"Building {image} on site" in first.stderr
    assert again.stdout == first.stdout
    assert "Uploading a part" not in again.stderr


@pytest.mark.extended
def test_debian_runs_as_an_image_and_as_a_base(
    slurm, name, apptainer, downloads, debian_image, on_debian
):
    with serving_image(slurm, debian_image, downloads) as (image, _):
        command = ["--", "python", "-c", ON_EACH_NODE.format(modules="only_in_base")]
        done = slurm.up(name, "--image", image, *command, nodes=2, env=apptainer)
        assert done.stdout.split() == ["/usr"] * 2
    for kind, modules, prefix in (
        ("pip", "only_in_base, tqdm", "/usr"),
        ("conda", "ray", "/opt/env"),
    ):
        sif = shutil.copy(on_debian[kind]["sif"], slurm.work / f"{name}.sif")
        command = ["--", "python", "-c", ON_EACH_NODE.format(modules=modules)]
        done = slurm.up(name, "--artifact", sif, *command, nodes=2, env=apptainer)
        assert done.stdout.split() == [prefix] * 2
    slurm.assert_clean()
