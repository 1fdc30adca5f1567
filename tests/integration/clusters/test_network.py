"""Nodes find each other, and call nobody else."""

import json
import re

import pytest
from helpers import needs

STRACE = "strace -f --seccomp-bpf -qq -yy -s0 -e signal=none"
STRACE += " -e trace=connect,sendto,sendmsg,sendmmsg"
# Ray's runtime-env agent asks the kernel for its own address this way. It sends no packet.
ROUTE_LOOKUP = r'connect\(\d+<UDP.*"(8\.8\.8\.8|2001:4860:4860::8888)".*'
# The dashboard logs this between its probes and its report, so by then both have been tried.
AFTER_REPORT = """
until grep -q "Usage reporting is disabled" "$RAY_TMPDIR"/ray/session_latest/logs/dashboard.log
do sleep .1; done
"""


@pytest.fixture
def strace():
    needs("strace")


def destinations(trace):
    pattern = r'port=htons\((\d+)\).*?(?:inet_addr\(|AF_INET6, )"(?:::ffff:)?([^"]+)"'
    text = re.sub(ROUTE_LOOKUP, "", trace.read_text())
    return {(address, int(port)) for port, address in re.findall(pattern, text)}


@pytest.mark.parametrize("place", ["local", "slurm"], indirect=True)
@pytest.mark.extended("local")
def test_a_cluster_calls_nothing_outside(place, name, strace):
    traced = f'[ -n "$TRACED" ] || TRACED=1 exec {STRACE} -o {place.work}/{name}.$2 bash "$0" "$@"'
    command = ["--", "sh", "-c", AFTER_REPORT + "python examples/pi.py"]
    place.up(name, *command, nodes=2, env=place.on_node("*", traced))
    status = place.status(name)
    own = {node["address"] for node in status["nodes"]} | {"127.0.0.1", "::1"}
    for rank in "01":
        called = destinations(place.work / f"{name}.{rank}")
        assert status["address"] in {f"{address}:{port}" for address, port in called}
        assert [call for call in called if call[0] not in own or call[1] == 53] == []


def test_the_trace_does_see_what_a_plain_ray_calls(local, name, strace):
    """The control for the test above, in the same namespace with no route out."""
    plain = f"""
unset RAY_ADDRESS RAY_USAGE_STATS_REPORT_URL; export RAY_TMPDIR="$RAY_TMPDIR/p"
{STRACE} -o {name}.trace ray start --head --port=0 --num-cpus=0 --include-dashboard=false \
    --object-store-memory=100000000 --disable-usage-stats >/dev/null &
{AFTER_REPORT}"""
    local.up(name, "--", "sh", "-c", plain)
    assert ("169.254.169.254", 80) in destinations(local.work / f"{name}.trace")


@pytest.mark.extended
def test_a_host_name_on_the_wrong_network_does_no_harm(slurm, name):
    hosts = (slurm.folder / "state/hosts").read_text()
    misleading = {"n1": "172.17.0.1 n1\n", "n2": "::1 n2\n127.0.1.1 n2\n"}
    for host, lines in misleading.items():
        file = slurm.write(f"hosts-{host}", lines + re.sub(f".* {host}\n", "", hosts))
        slurm.as_root(host, "mount", "--bind", file, "/etc/hosts")
    slurm.as_root("n1", "ip", "link", "add", "docker0", "up", "type", "bridge")
    slurm.as_root("n1", "ip", "address", "add", "172.17.0.1/16", "dev", "docker0")
    try:
        done = slurm.up(name, "--", "python", "jobs/report.py", nodes=2)
    finally:
        slurm.as_root("n1", "ip", "link", "delete", "docker0")
        for host in misleading:
            slurm.as_root(host, "umount", "/etc/hosts")
    addresses = {key: node["address"] for key, node in json.loads(done.stdout)["nodes"].items()}
    assert addresses == {"n1": "10.77.0.11", "n2": "10.77.0.12"}


@pytest.mark.stub_ray
def test_an_interface_that_is_not_there_is_named(slurm, name):
    done = slurm.up(name, site=slurm.profile('interface = "ib0"'), code=125)
    assert "ib0 has no IPv4 address" in done.stderr
    assert "eth0" in done.stderr


@pytest.mark.stub_ray
@pytest.mark.extended
def test_workers_wait_for_a_head_that_is_40_seconds_late(slurm, name):
    site = slurm.profile('interface = "eth0"')
    slurm.up(name, "--", "true", site=site, nodes=2, env=slurm.on_node(0, "sleep 40"))
    assert [node["address"] for node in slurm.status(name)["nodes"]] == ["10.77.0.11", "10.77.0.12"]


@pytest.mark.stub_ray
def test_the_wait_for_the_head_has_a_deadline(local, name):
    attempt = '"$1/outcome"'
    late = local.on_node(0, f"until [ -e {attempt} ]; do sleep .1; done")
    done = local.up(name, site=local.profile('start_timeout = "1s"'), nodes=2, env=late, code=125)
    assert "after 12 s, the nodes have not started" in done.stderr
    local.assert_clean()
