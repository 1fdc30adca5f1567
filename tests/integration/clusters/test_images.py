"""Clusters from other people's images, which a registry on the login host serves."""

import json
import shutil
from contextlib import contextmanager

import pytest
from foreign import (
    VENDOR_SETTINGS,
    host_python,
    layer,
    package,
    system_layer,
    vendor_layers,
    write_image,
)
from helpers import TESTS, give_to_user
from mirror import VARIABLES, mirror
from msgspec.structs import replace
from registries import free_address, registry_command, running_registry

import launcher
from launcher.build import toolbox
from launcher.build.lock.lockfile import DEFAULT_EXTRA
from launcher.build.lock.locking import ensure_lock
from launcher.build.spec.environment import Selection
from launcher.build.spec.reading import read_spec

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


@pytest.mark.extended
def test_an_editable_project_comes_before_the_bases_own_copy(
    slurm, name, apptainer, downloads, tmp_path
):
    write_image(tmp_path / "vendor.tar", vendor_layers(), VENDOR_SETTINGS)
    folder = slurm.work / name
    (folder / "src/idna").mkdir(parents=True)
    (folder / "src/idna/__init__.py").write_text("__version__ = 'patched'")
    lines = ["[project]", 'name = "idna"', 'version = "9"', 'dependencies = ["ray"]']
    lines += ["[build-system]", 'requires = ["uv_build"]', 'build-backend = "uv_build"']
    (folder / "pyproject.toml").write_text("\n".join(lines))
    address = free_address()
    with running_registry(registry_command(tmp_path, address), tmp_path):
        launcher.push_artifact(tmp_path / "vendor.tar", image=f"{address}/vendor/torch:1")
        spec = read_spec(folder / "pyproject.toml", Selection(base=f"{address}/vendor/torch:1"))
        lock = ensure_lock(spec, downloads)
    give_to_user(folder)
    with (
        mirror(slurm, [(spec, replace(lock, conda=lock.conda_for_building))], downloads),
        serving_image(slurm, tmp_path / "vendor.tar", downloads) as (image, _),
    ):
        command = ["--", "python", "-c", "import idna; print(idna.__version__)"]
        up = slurm.up_words(name, "--base", image, *command)
        done = slurm.run("env", "--chdir", folder, "launcher", *up, env=apptainer | VARIABLES)
    assert "idna runs from ." in done.stderr
    assert done.stdout == "patched\n"


@pytest.mark.extended
def test_an_images_ray_may_be_in_its_users_own_site_folder(
    slurm, name, apptainer, downloads, tmp_path
):
    site = f"home/vendor/.local/lib/{host_python()}/site-packages"
    stub = TESTS / "support/bed/ray_stub"
    files = {f"{site}/{path.relative_to(stub)}": path.read_text() for path in stub.rglob("*.py")}
    files |= {f"{site}/ray/dashboard/optional_deps.py": ""}
    for each in ("ray", *DEFAULT_EXTRA):
        files |= package(site, each, "99.0")
    files |= {"etc/passwd": "vendor:x:1001:1001::/home/vendor:/bin/sh\n"}
    files |= {"bin": ("link", "usr/bin"), "usr/bin/sh": ("link", "dash")}
    files |= {"usr/bin/python": ("link", host_python())}
    settings = {"Env": ["PATH=/usr/bin:/bin", "HOME=/home/vendor"], "User": "vendor"}
    write_image(tmp_path / "vendor.tar", [system_layer(), layer(files)], settings)
    with serving_image(slurm, tmp_path / "vendor.tar", downloads) as (image, _):
        command = ["--", "python", "-c", "import ray; print(ray.__file__)"]
        done = slurm.up(name, "--image", image, *command, env=apptainer)
    assert done.stdout == f"/{site}/ray/__init__.py\n"
