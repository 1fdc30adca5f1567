"""Conda's channels, mirrors and passwords, against channels that the tests make."""

from pathlib import Path

import pytest

from launcher import BuildError, ConfigError, LauncherError
from launcher.build.conda import solve as conda
from launcher.build.conda.channels import Channels
from launcher.build.lock.lockfile import DEFAULT_EXTRA
from launcher.build.lock.locking import checked_lock, ensure_lock
from launcher.build.lock.ray_needs import warn_if_unsupported
from launcher.build.spec.reading import read_spec
from launcher.build.tree import install as tree

REAL_FILES = Path(__file__).parents[4] / "shared/envfiles"
EXTRA = sorted(DEFAULT_EXTRA)
FORGE = ["python 3.12.1", *(f"{name} 1 python" for name in EXTRA), "ray-core 2.52.1 python"]
FORGE += ["ray 2.52.1 python", f"ray-default 2.52.1 ray {' '.join(EXTRA)}"]


@pytest.fixture
def locked(project, server, tmp_path):
    def lock(*conda, pip=(), channels=("conda-forge",)):
        path = project(conda=conda, pip=pip, more=f"channels: {list(channels)}")
        spec = read_spec(path.with_suffix(".yaml"))
        return spec, ensure_lock(spec, tmp_path / "cache")

    return lock


@pytest.mark.parametrize("way", ["url", "variable", "netrc", "condarc", "token"])
def test_a_private_channel_leaves_no_password(locked, channel, server, tmp_path, monkeypatch, way):
    channel("conda-forge", *FORGE, "tool 2")
    channel("private/lab", "tool 1 python")
    login = {"variable": "me:${SECRET}@", "netrc": ""}.get(way, "me:hunter2@")
    name = f"http://{login}{server.address}/private/lab"
    monkeypatch.setenv("SECRET", "hunter2")
    if way == "token":
        channel("t/hunter2/lab", "tool 1 python")
        name = f"{server.url}/t/hunter2/lab"
    if way == "netrc":
        (tmp_path / "home/.netrc").write_text("machine 127.0.0.1 login me password hunter2\n")
    if way == "condarc":
        with (tmp_path / "home/.condarc").open("a") as file:
            file.write(f"custom_channels:\n  lab: {name.removesuffix('lab')}\n")
        name = "lab"
    spec, lock = locked("conda-forge::ray-default", f"{name}::tool")
    tool = next(package for package in lock.conda if package.name == "tool")
    assert (tool.version, tool.channel) == ("1", "lab" if way == "condarc" else "channel-2")
    assert (lock.ray, lock.version) == ("2.52.1", 1)

    conda.install(spec, lock.conda, root := tmp_path / "env", tree.PREFIX, tmp_path / "cache")
    tree.clean_conda_meta(root, lock)
    kept = "".join(path.read_text() for path in [spec.lock_path, *root.glob("conda-meta/*")])
    assert "tool-1-0" in kept
    for secret in ("hunter2", server.address):
        assert secret not in kept
    spec.path.write_text(spec.path.read_text().replace("hunter2", "renewed"))
    assert checked_lock(read_spec(spec.path)) == lock


@pytest.mark.parametrize(
    ("settings", "name", "url"),
    [
        ("channel_alias: http://a.invalid/c/", "lab/label/dev", "c/lab/label/dev"),
        ("channel_alias: http://a.invalid", "defaults", "main"),
        ("default_channels: [http://a.invalid/r, http://a.invalid/p/main]", "defaults", "p/main"),
        ("custom_multichannels: {defaults: [http://a.invalid/all]}", "defaults", "all"),
        ("\ufeffchannels:\r\ncustom_channels: {lab: http://a.invalid/c}\r\n", "lab/x", "c/lab/x"),
        ("mirrored_channels: {lab: [http://a.invalid/copy]}", "lab", "copy"),
    ],
)
def test_condarc_says_where_a_channel_is(project, server, tmp_path, settings, name, url):
    (tmp_path / "home/.condarc").write_text(settings)
    spec = read_spec(project(more=f"channels: [{name}]").with_suffix(".yaml"))
    assert [c.base_url for c in Channels(spec).by_alias.values()] == [f"http://a.invalid/{url}/"]


@pytest.mark.parametrize(
    ("settings", "complaint"), [("a: b\n c: d", ":2: not valid"), ("channel_alias: [a]", "_alias")]
)
def test_a_bad_condarc_is_named(locked, tmp_path, settings, complaint):
    (tmp_path / "home/.condarc").write_text(settings)
    with pytest.raises(ConfigError, match=rf"\.condarc.*{complaint}"):
        locked("python")


def test_what_conda_brings_along_takes_pips_pin(locked, channel):
    channel("conda-forge", *FORGE, "app 1 tool", "tool 1 python", "tool 2 python")
    _, lock = locked("ray-default", "app", pip=["tool<2"])
    assert (lock.version_of("tool"), lock.pip) == ("1", ())


def test_bare_ray_from_conda_gets_its_default_extra_at_the_same_version(locked, channel, caplog):
    caplog.set_level("INFO")
    channel("conda-forge", *FORGE, "ray-core 2.53.0 python", "ray-default 2.53.0 ray-core")
    _, lock = locked("ray", "ray-core=2.52")
    assert (lock.version_of("ray-default"), lock.pip) == ("2.52.1", ())
    assert "Added the `default` extra of Ray 2.52.1" in caplog.text


def test_pip_never_stands_in_for_condas_ray_default(locked, channel, caplog):
    default = f"ray-default 2.52.1 ray ray-core==2.52.1 {' '.join(EXTRA)}"
    channel("conda-forge", *FORGE[:-1], default, "ray-core 2.53.0 python")
    _, lock = locked("ray-core")
    assert (lock.version_of("ray-core"), lock.version_of("ray-default")) == ("2.52.1", "2.52.1")
    assert "Ray is 2.52.1 and not 2.53.0" in caplog.text
    with pytest.raises(BuildError, match=r"yaml:3: conda's ray-core 2\.53\.0 starts only with"):
        locked("ray-core=2.53")


def test_a_full_export_locks(locked, channel):
    channel("main", *FORGE, "_libgcc_mutex 0.1")
    _, lock = locked("_libgcc_mutex=0.1=0", "ray-default=2.52.1=0", channels=["defaults"])
    assert (lock.conda[0].name, lock.conda[0].channel) == ("_libgcc_mutex", "main")


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("gone::tool", r":4: cannot read the channel gone.*channel_alias"),
        ("tool=1=h5eee18b_6", r":4: no channel has tool=1=h5eee18b_6.*drop the build strings"),
        ("libblas=3.9.0=15_osxarm64_openblas", r":4: .* is a build for macOS.*--from-history"),
        ("old", r"cannot be installed together.*:3: python=3.12.*:4: old"),
        ("-e .", r":4: '-e .' is not a conda package.*under `- pip:`"),
    ],
)
def test_the_line_to_blame_is_named(locked, channel, line, complaint):
    channel("conda-forge", *FORGE, "tool 1", "old 1 python<3", "python 2.7")
    with pytest.raises(LauncherError, match=f"(?s){complaint}"):
        locked("python=3.12", line)


def test_a_ray_older_than_the_oldest_is_warned_of_and_ray_1_refused(locked, project, caplog):
    spec = read_spec(project(pip=["ray[default]<2.47"]).with_suffix(".yaml"))
    warn_if_unsupported("2.47.0", spec)
    assert not caplog.text
    warn_if_unsupported("2.9.3", spec)
    assert "environment.yaml:5: Ray 2.9.3 is older than 2.47" in caplog.text
    with pytest.raises(BuildError, match=r":5: ray<2 asks for Ray 1"):
        locked("python", pip=["ray<2"])


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("difusco", r":[34]: cannot read the channel (pytorch|defaults)"),
        ("mate", r":24: .* asks for Ray 1"),
        ("modin", r":5: no channel has pip"),
        ("neuralforecast", r":[34]: cannot read the channel (pytorch|nvidia)"),
        ("ray-tune-tutorial", r":172: .* asks for Ray 1"),
        ("rtfm", r":\d+: (cannot read the channel|no channel has)"),
        ("verl", r":3: cannot read the channel defaults"),
    ],
)
def test_a_real_users_file_gets_its_line_and_a_fix(server, channel, tmp_path, name, complaint):
    """The only channel is an empty conda-forge, so that no file gets as far as another host."""
    if not REAL_FILES.is_dir():
        pytest.skip("needs ../shared/envfiles")
    channel("conda-forge")
    (path,) = (REAL_FILES / name).glob("*.y*ml")
    with pytest.raises(LauncherError, match=f"^{path}{complaint}") as error:
        ensure_lock(read_spec(path), tmp_path / "cache")
    assert error.value.hint
