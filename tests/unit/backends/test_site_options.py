"""The options that only some sites need: a QOS, a model of GPU, directives and the like."""

import re
import shlex
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

import launcher
from launcher import ConfigError, RequestError
from launcher.backends.batch.directives import read_directive
from launcher.backends.registry import backend_for
from launcher.backends.slurm.variables import hidden_from_sbatch
from launcher.config.values import parse_gpus
from launcher.lifecycle.request import resolve_request
from launcher.util.units import show_moment

TYPED = """
extends = "slurm"
[slurm]
directives = ["--qos=profile"]
[partitions.cpu]
queue = ""
qos = "regular"
constraint = "cpu"
directives = "--licenses=scratch"
[partitions.mixed]
gpus = 4
gpu_types = ["nvidia_a100_3g.20gb", "nvidia_a100", "a10"]
[partitions.new]
gpus = 8
gpu_types = ["h100"]
automatic = false
"""


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "typed.toml").write_text(TYPED)


def header(site="slurm", **options):
    return re.findall("^#(?:SBATCH|PBS) (.*)", launcher.dry_run(site=site, **options), re.M)


def resources(site, **options):
    request = resolve_request(site, **options)
    return backend_for(request).resolve_resources(request, dry_run=True)


def test_a_flag_comes_after_the_partitions_key_and_that_after_the_profiles_directive():
    lines = header("typed.toml", constraint="[a|b]&c*2", directives="#SBATCH --mail-type END,FAIL")
    assert not any(line.startswith("--partition") for line in lines)
    assert lines[-5:] == [
        "--qos=profile",
        "--qos=regular",
        "--constraint=[a|b]&c*2",
        "--licenses=scratch",
        "--mail-type END,FAIL",
    ]


def test_the_shells_variables_do_not_override_what_was_asked_for():
    asked = resources("slurm", qos="long", directives=["--time-min=5"])
    names = ["SBATCH_QOS", "SBATCH_TIME_MIN", "SBATCH_CONSTRAINT"]
    assert [name for name in names if re.fullmatch(hidden_from_sbatch(asked), name)] == names[:2]


def test_they_are_settings_that_other_sites_pass_over(tmp_path, monkeypatch):
    text = 'qos = "long"\ngpus = "a100:2"\ndirectives = "--nice"\n[resources]\nlicence = 2'
    (tmp_path / "launcher.toml").write_text(text)
    assert {"--qos=long", "--gres=gpu:a100:2", "--nice"} <= set(header())
    assert resolve_request("slurm").options.custom_resources == {"licence": 2}
    assert resources("kubernetes").gpus == 2
    monkeypatch.setenv("LAUNCHER_DIRECTIVES", "-m abe  -M a@b,c@d")
    assert header("pbs", gpus=0)[-2:] == ["-m abe", "-M a@b,c@d"]


@pytest.mark.parametrize(
    ("site", "options", "said"),
    [
        ("pbs", {"qos": "long"}, "--qos has no meaning on pbs"),
        ("local", {"directives": ["-H"]}, "--directive has no meaning on local"),
        ("kubernetes", {"after": "first"}, "--after has no meaning on kubernetes"),
        ("local", {"gpus": "a100:1"}, "cannot be chosen on this machine"),
        ("kubernetes", {"gpus": "a100:1"}, "nodeSelector"),
        ("pbs", {"gpus": "a100:1"}, "gpu_type = "),
        ("delftblue", {"gpus": "a10:1"}, "knows A100 80 GB, V100S 32 GB"),
        ("delftblue", {"gpus": "a100:1", "partition": "gpu-v100"}, "--partition gpu-a100"),
        ("delftblue", {"gpus": "v100:8"}, "--gpus v100:4 --nodes 2"),
        ("slurm", {"object_store_memory": "1M"}, "at least 80M"),
        ("slurm", {"object_store_memory": "3G"}, "--memory 4608M or more"),
    ],
)
def test_what_a_site_cannot_give_is_refused(site, options, said):
    with pytest.raises(RequestError, match=re.escape(said)):
        launcher.dry_run(site=site, **options)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"qos": "a\ntouch x"}, "cannot be a QOS"),
        ({"constraint": "a --nodes=9"}, "cannot be a constraint"),
        ({"gpus": "a100"}, "2, or a100:2"),
        ({"gpus": "a100:0"}, "2, or a100:2"),
        ({"gpus": "a100:65"}, "from 0 to 64"),
        ({"resources": ["licence"]}, "licence=2"),
        ({"resources": ["GPU=1"]}, "--gpus"),
        ({"resources": {"licence": 0.5}}, "a whole number"),
        ({"after": "../x"}, "cannot name a cluster"),
    ],
)
def test_a_value_that_is_not_valid_is_refused(options, said):
    with pytest.raises(ConfigError, match=re.escape(said)):
        launcher.dry_run(site="slurm", **options)


@pytest.mark.parametrize(
    ("site", "gpus", "partition", "line"),
    [
        ("delftblue", "V100:1", "gpu-v100", "--gpus-per-task=1"),
        ("delftblue", "a100:2", "gpu-a100", "--gpus-per-task=1"),
        ("typed.toml", "a100:2", "mixed", "--gres=gpu:nvidia_a100:2"),
        ("typed.toml", "gpu:A10:1", "mixed", "--gres=gpu:a10:1"),
        ("typed.toml", "h100:8", "new", "--gres=gpu:h100:8"),
        ("typed.toml", 1, "mixed", "--gres=gpu:1"),
    ],
)
def test_a_model_chooses_the_partition_and_the_type(site, gpus, partition, line):
    assert {f"--partition={partition}", line} <= set(header(site, gpus=gpus))


def test_pbs_asks_for_a_model_by_the_profiles_resource(tmp_path):
    (tmp_path / "own.toml").write_text('extends = "pbs"\n[pbs]\ngpu_type = "gpu_model"')
    assert "-l select=1:ncpus=4:mem=8192mb:ngpus=1:gpu_model=a100" in header(
        "own.toml", gpus="a100:1"
    )


@pytest.mark.parametrize(
    ("site", "directive", "hint"),
    [
        ("slurm", "--job-name=x", "--name"),
        ("slurm", "--job-n x", "--name"),
        ("slurm", "-N2", "--nodes"),
        ("slurm", "--mem=1G", "--memory"),
        ("slurm", "--gres=gpu:1", "--gpus"),
        ("slurm", "--signal=USR1@90", "--warn-before"),
        ("slurm", "--sig B:USR1@90", "--warn-before"),
        ("slurm", "--array=1-9", "leave it out"),
        ("slurm", "-HJx", "leave it out"),
        ("slurm", "--exclusive hetjob", "leave it out"),
        ("slurm", "--exclusive -J x", "on one line"),
        ("slurm", "exclusive", "on one line"),
        ("slurm", "--nice\ntouch x", "once for each line"),
        ("slurm", "--nice\N{LINE SEPARATOR}x", "once for each line"),
        ("pbs", "-l site=a,walltime=9:00:00", "--time"),
        ("pbs", "-Wdepend=afterok:1", "--after"),
        ("pbs", "-J 1-9", "leave it out"),
        ("pbs", "--qos=long", "one letter"),
    ],
)
def test_a_directive_that_would_break_ours_is_refused(site, directive, hint):
    with pytest.raises(ConfigError) as refusal:
        header(site, directives=[directive])
    assert hint in refusal.value.hint


@pytest.mark.parametrize(
    "directive",
    ["--mem-bind=local", "--gres=tmp:50G", "--comment='a b; $(c)'", "-x n[1-2]", "--nodelist=n1"],
)
def test_any_other_directive_is_copied(directive):
    assert header(directives=[f" {directive}\r\n"])[-1] == directive


@pytest.mark.parametrize(
    ("table", "directive"),
    [
        ("slurm", "--signal=USR1@90"),
        ("slurm", "--nice --signal B:USR1@90"),
        ("partitions.cpu", "--signal=USR1@90"),
    ],
)
def test_a_signal_is_refused_in_a_profile_too(tmp_path, table, directive):
    (tmp_path / "own.toml").write_text(
        f'extends = "slurm"\n[{table}]\ndirectives = ["{directive}"]'
    )
    with pytest.raises(ConfigError, match=r"(?s)--signal would kill.*try: --warn-before"):
        header("own.toml")


def test_a_profile_that_drops_a_directive_leaves_it_to_the_user(tmp_path):
    (tmp_path / "own.toml").write_text('extends = "slurm"\n[slurm]\ndrop = ["--gres"]')
    assert header("own.toml", gpus=2, directives="--gpus-per-node=2")[-1] == "--gpus-per-node=2"


@given(st.text(" -=x'\"#\\\n\r\t\0;$", max_size=12))
def test_a_directive_stays_one_option_on_one_line(rest):
    try:
        directive = read_directive(f"--x{rest}", "#SBATCH")
    except ConfigError:
        return
    assert len(directive.text.splitlines()) == 1
    words = shlex.split(directive.text, comments=True)
    assert not any(word.startswith("-") for word in words[1:])


@given(st.from_regex(r"[a-f][a-z0-9_.]{0,9}", fullmatch=True), st.integers(1, 64))
def test_a_model_and_its_count_are_read_back(model, count):
    assert parse_gpus(f" {model}:{count} ") == (model, count)
    assert parse_gpus(str(count)) == parse_gpus(f"gpu:{count}") == ("", count)


def test_an_estimate_is_shown_with_the_wait():
    assert re.fullmatch(r"at [\d-]+ [\d:]+ \(in 2h\)", show_moment(time.time() + 7200))
    assert show_moment(time.time() - 5) == "at any moment"
