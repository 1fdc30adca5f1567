"""The agent's record of a node's use, and the advice and the page that come of it."""

import json
import os
import random
import shutil
import subprocess
from html.parser import HTMLParser

import click
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from launcher.cli.inside import parse_ports
from launcher.config.plan import Resources
from launcher.node.host import gpus
from launcher.node.host.children import Process, descendants, read_processes
from launcher.node.usage import gpu_meter, meters
from launcher.node.usage.recorder import MOST_INTERVALS, History
from launcher.state.model import Ending, Status
from launcher.usage.advice import advise
from launcher.usage.nodes import parse_node_usage
from launcher.usage.report import Usage
from launcher.usage.terminal import node_rows
from launcher.util.units import GIB

ASKED = Resources(nodes=2, cpus=16, gpus=0, memory=64 * GIB, time=4 * 3600)
STATUS = Status(
    name="a",
    site="slurm",
    state="succeeded",
    created="",
    environment="",
    resources=ASKED,
    command=("python",),
    folder="",
    output="",
    time_used=3 * 3600,
)
WELL_USED = {"cpus": 14, "peak_cpus": 16, "memory_mb": 40_000, "total_memory_mb": 45_000}


def file_of(history, name="n1", group="head"):
    end = history.intervals[-1]["end"]
    times = {"began": 0, "staged": 1, "ready": 2, "updated": end}
    summary = {
        "node": name,
        "group": group,
        "object_store": GIB,
        "gpu_samples": int(end / 10),
        **times,
    }
    return "\n".join([*history.lines(), json.dumps(summary), ""]).encode()


def node(name="n1", group="head", asked=ASKED, seconds=600, **values):
    history = History()
    history.add({"end": 2 + seconds, "seconds": seconds, "objects_mb": 0, **WELL_USED, **values})
    return parse_node_usage(file_of(history, name, group), 1, asked)


def test_a_weeks_file_is_small_and_keeps_the_mean_and_a_peak_of_one_sample():
    draw = random.Random(0)
    history = History()
    samples = 7 * 86400 // 2
    usual = {"seconds": 2, "memory_mb": 123456, "objects_mb": 123456, "gpu_memory_mb": 654321}
    usual |= {"gpu": 0.333, "peak_gpu": 0.333, "gpu_idle": 0.333, "peak_cpus": 128.125}
    total = 0
    for number in range(samples):
        cpus = 128 * draw.random()
        total += cpus
        peak = 999_999 if number == 1234 else 123_456
        history.add({**usual, "end": 1.8e9 + 2 * number, "cpus": cpus, "total_memory_mb": peak})
    data = file_of(history)
    assert len(data) < 64_000
    found = parse_node_usage(data, 1, ASKED)
    assert MOST_INTERVALS / 2 <= len(found.intervals) <= MOST_INTERVALS
    assert found.overall.seconds == 7 * 86400
    assert found.overall.cpus == pytest.approx(total / samples, abs=0.01)
    assert found.overall.total_memory == 999_999 << 20


@given(st.integers(0, 400), st.binary(max_size=20))
def test_a_damaged_file_gives_what_is_left_of_it(cut, junk):
    history = History()
    for end in (4, 6):
        history.add({"end": end, "seconds": 2, "objects_mb": 0, **WELL_USED})
    data = file_of(history)
    found = parse_node_usage(junk + b"\n" + data[cut:], 1, ASKED)
    assert (found is None) == (cut > data.index(b'{"node"'))


def test_cpu_time_of_ended_processes_counts_once():
    before = {1: Process(0, "", 10, 0), 2: Process(1, "", 30, 5), 3: Process(2, "", 20, 0)}
    # Both have ended and been waited for, after 7 more ticks. A new one has run for 4.
    waited = {1: Process(0, "", 11, 62), 4: Process(1, "", 4, 0)}
    assert meters._ticks_between(before, waited) == 12
    assert meters._ticks_between(before, {1: Process(0, "", 11, 0)}) == 1


def test_a_grandchild_is_found_and_measured_whatever_its_name(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["agent.pyz"])  # a worker of pytest's is called -c
    program = tmp_path / "a) b (c"
    program.symlink_to(shutil.which("bash"))
    argv = ["bash", "-c", "\"$0\" -c 'echo $$; read' <&0; true", program]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        grandchild = int(child.stdout.readline())
        assert descendants(child.pid) == [grandchild]
        assert read_processes([grandchild])[grandchild][:2] == (child.pid, program.name)
        meter = meters.ProcessMeter()
        assert meter.read(daemons=()).user_memory > 0
        assert meter.read(daemons=descendants(os.getpid())).user_memory == 0
    assert read_processes([grandchild]) == {}


def test_amds_gpus_are_read_from_their_files(tmp_path, monkeypatch):
    for number, busy in enumerate([99, 99, 10, 30]):
        (tmp_path / f"dri/renderD{128 + number}").parent.mkdir(exist_ok=True)
        (tmp_path / f"dri/renderD{128 + number}").touch()
        device = tmp_path / f"renderD{128 + number}/device"
        device.mkdir(parents=True)
        (device / "gpu_busy_percent").write_text(f"{busy}\n")
        (device / "mem_info_vram_used").write_text("1000\n")
    monkeypatch.setattr(gpus, "_RENDER_DEVICES", tmp_path / "dri")
    monkeypatch.setattr(gpu_meter, "_AMD_DEVICES", tmp_path)
    assert gpu_meter.read_gpus(2, gpus.HIP, {gpus.HIP: "2,3"}, None) == (pytest.approx(0.2), 2000)
    assert gpu_meter.read_gpus(2, gpus.HIP, {gpus.HIP: "7,8"}, None) is None
    assert gpu_meter.read_gpus(4, gpus.HIP, {}, None).memory == 4000  # as in a pod


CRASHED = {"state": "failed", "ending": Ending("failed", "command", 1, "")}
GROUPED = replace(ASKED, groups={"big": ASKED})


@pytest.mark.parametrize(
    ("nodes", "changes", "expected"),
    [
        ([node(), node("n2", "workers")], {}, []),
        ([node(total_memory_mb=5120)], {}, ["peak memory was 5G of 64G: try --memory 8G"]),
        ([node(total_memory_mb=5120, seconds=10)], {}, []),
        ([node(total_memory_mb=5120), node("n2", "workers")], {}, []),
        ([node(total_memory_mb=12_000, objects_mb=10_000)], {}, []),
        ([node(total_memory_mb=61_440)], {}, ["peak memory was 60G of 64G: try --memory 90G"]),
        ([node(total_memory_mb=150_000)], {}, []),
        (
            [node(cpus=1, peak_cpus=2)],
            {},
            ["at most 2.0 of 16 CPUs were busy: try --cpus 4 with --memory 64G"],
        ),
        ([node(cpus=1, peak_cpus=1, total_memory_mb=2000)], CRASHED, []),
        ([node(gpu=0, gpu_idle=1, seconds=60)], {}, []),
        (
            [node(gpu=0.9, gpu_idle=0.1), node("n2", "workers", gpu=0.05, gpu_idle=0.92)],
            {},
            ["the GPUs on n2 were idle for 92% of the run"],
        ),
        (
            [node(), node("n2", "workers", cpus=0.05, peak_cpus=0.2)],
            {},
            ["n2 did next to nothing: try fewer nodes"],
        ),
        (
            [node(), node("n2", "big", GROUPED, total_memory_mb=5120)],
            {"resources": GROUPED},
            ["peak memory in the group big was 5G of 64G: try memory=8G in --workers big"],
        ),
        (
            [node()],
            {"time_used": 700},
            ["it took 11m40s of 4h: try --time 30m, which may start sooner"],
        ),
        ([node()], {"time_used": 700, "state": "failed"}, []),
    ],
)
def test_advice_is_given_only_where_the_numbers_are_clear(nodes, changes, expected):
    assert advise(replace(STATUS, **changes), nodes, is_queued=True) == expected


def test_a_terminal_chart_follows_the_samples():
    history = History()
    for number, cpus in enumerate([0, 16, 7, 0]):
        sample = {"end": 12 + 10 * number, "seconds": 10, "objects_mb": 0}
        history.add({**sample, **WELL_USED, "cpus": cpus})
    (cpus, *_) = node_rows([parse_node_usage(file_of(history), 1, ASKED)], 8)
    assert cpus == ("n1", "CPUs", "▁▁██▄▄▁▁", "mean 5.8, peak 16.0 of 16")


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, sorted(name for name, _ in attributes)))

    def handle_data(self, data):
        self.text += data


def page_with(text):
    status = replace(STATUS, name=text, site=text, command=(f"x{text}",), reason=text)
    times = dict.fromkeys(["queue_seconds", "staging_seconds", "start_seconds"], 1)
    hours = dict.fromkeys(["node_hours", "core_hours", "gpu_hours"], 1)
    usage = Usage(status=status, nodes=(node(text, text),), advice=(text,), **times, **hours)
    assert usage._repr_html_() in usage.to_html()
    return Page(usage.to_html())


@given(st.lists(st.sampled_from(["<script>", "</title>", '"', "'", "&lt;", "<!--", "<b a=", ">"])))
def test_users_text_stays_text_on_the_page(pieces):
    text = "a" + "".join(pieces)
    page = page_with(text)
    assert page.tags == page_with("plain").tags
    assert f"Usage of {text} on {text}" in page.text


@given(st.integers(0, 99999), st.none() | st.integers(0, 99999), st.sampled_from("x:-. \n²"))
def test_ports_are_read_or_refused(port, local, junk):
    word = str(port) if local is None else f"{port}:{local}"
    assert parse_ports(word) == (port, local)
    with pytest.raises(click.UsageError):
        parse_ports(word + junk)
