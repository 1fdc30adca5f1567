"""Judges what scripts/probe.sh saw on each node. Every function here is pure."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from launcher.build.target import OLDEST_GLIBC
from launcher.config.plan import Resources
from launcher.config.platform import ACCELERATORS, TARGET
from launcher.diagnostics.checklist import Finding
from launcher.diagnostics.environment import Environment
from launcher.node.constants import RAY_NEEDS, SMALLEST_STORE, limits_needed, release_of
from launcher.sites import Site
from launcher.util.units import counted, show_size

_LONGEST_BASE = 16  # Ray's sockets go under it
_OLDEST_GPU_FOR_CUDA_13 = [7, 5]


@dataclass(frozen=True)
class Report:
    """Lines of a key and its values, with tabs between them."""

    lines: list[list[str]]

    @classmethod
    def parse(cls, text: str) -> Report:
        return cls([line.split("\t") for line in text.splitlines()])

    @property
    def node(self) -> str:
        return self.value("node")

    def rows(self, key: str) -> list[list[str]]:
        return [line[1:] for line in self.lines if line[0] == key]

    def value(self, key: str) -> str:
        return "\n".join(" ".join(row) for row in self.rows(key))

    def has(self, key: str) -> bool:
        return bool(self.rows(key))

    def bases(self, kind: str) -> list[Base]:
        return [
            Base(path, int(free) * 1024, in_ram == "1", runs == "1")
            for path, free, in_ram, runs in self.rows(kind)
        ]


@dataclass(frozen=True)
class Wanted:
    """What `up` would need of a node."""

    site: Site
    resources: Resources
    environment: Environment
    one_host: bool = False
    other_nodes: str = "another --partition"  # how a user gets nodes of another kind


@dataclass(frozen=True)
class Base:
    path: str
    free: int
    in_ram: bool
    runs_programs: bool

    def __str__(self) -> str:
        return f"{self.path} has {show_size(self.free)} free"


Judge = Callable[[Report, Wanted], Finding]


def judge_all(
    judge: Judge, reports: Sequence[Report], wanted_of: Callable[[Report], Wanted]
) -> Finding:
    """The worst that any node has to say, with the nodes that say it."""
    nodes: dict[Finding, list[str]] = {}
    for report in reports:
        nodes.setdefault(judge(report, wanted_of(report)), []).append(report.node)
    order = ("failed", "warning", "ok", "skipped")
    worst = min(nodes, key=lambda finding: order.index(finding.state))
    if worst.state == "skipped":
        return worst
    alike = [f"{', '.join(at)}: {f.seen}" for f, at in nodes.items() if f.state == worst.state]
    more = [f"and {len(alike) - 3} more"] * (len(alike) > 3)
    return worst._replace(seen="; ".join(alike[:3] + more))


def system(report: Report, wanted: Wanted) -> Finding:
    machine, libc = report.value("machine"), report.value("libc")
    if machine != TARGET.machine:
        return Finding("failed", f"it is {machine}, and not {TARGET.shown}", "another --partition")
    if missing := report.value("missing").split():
        fix = "ask the site for them, or load them through `modules` in the site profile"
        return Finding("failed", f"it has no {', '.join(missing)}", fix)
    glibc = wanted.environment.glibc or f"2.{OLDEST_GLIBC}"
    if wanted.environment.format != "sif" and release_of(libc) < release_of(glibc):
        seen = f"{libc or 'no glibc'}, and a tarball needs {glibc}"
        return Finding("failed", seen, "--format sif")
    return Finding("ok", f"{machine}, {libc or 'no glibc'}")


def ramdisk(report: Report, wanted: Wanted) -> Finding:
    found, memory = wanted.environment, wanted.resources.memory
    size, rams = found.staged_size, report.bases("ramdisk")
    needs = f"{found.name} takes {show_size(size) if size else 'room that is not known yet'}"

    def obstacle(base: Base, room: int) -> str:
        if found.format != "sif" and not base.runs_programs:
            return f"programs cannot be run from {base.path}"
        return f"{base}, and {show_size(room)} are needed" if base.free < room else ""

    fix = "name another folder under `ramdisk` in the site profile"
    if too_little_memory := size + RAY_NEEDS > memory:
        why = f"{needs}, which would leave Ray too little of the job's {show_size(memory)}"
        fix = f"--memory {-(-(size + RAY_NEEDS) // 2**30)}G or more"
    else:
        obstacles = [obstacle(base, size + 2 * SMALLEST_STORE) for base in rams]
        if "" in obstacles:
            return Finding("ok", f"{rams[obstacles.index('')]}; {needs}")
        why = (
            ", ".join(obstacles) or f"there is no usable one among {', '.join(wanted.site.ramdisk)}"
        )
    for base in report.bases("disk"):
        if not obstacle(base, size) and not (base.in_ram and too_little_memory):
            return Finding("warning", f"{why}, so `up` stages to {base.path}", fix)
    return Finding("failed", f"{why}, and no local disk will do either", fix)


def disk(report: Report, wanted: Wanted) -> Finding:
    bases = report.bases("disk") + report.bases("ramdisk")
    fix = "name a local disk under `disk` in the site profile"
    if all(len(base.path) > _LONGEST_BASE for base in bases):
        candidates = ", ".join(wanted.site.disk + wanted.site.ramdisk)
        seen = (
            f"none of {candidates} is local, writable and at most {_LONGEST_BASE} characters long"
        )
        return Finding("failed", seen, fix)
    if bases[0].in_ram:
        return Finding("warning", "there is none, so objects spill to the site's folder", fix)
    return room_to_spill(bases[0], wanted, fix)


def room_to_spill(base: Base, wanted: Wanted, fix: str) -> Finding:
    if base.free < wanted.resources.memory // 4:
        return Finding("warning", f"{base}, which is little for spilled objects", fix)
    return Finding("ok", str(base))


def network(report: Report, wanted: Wanted) -> Finding:
    if wanted.one_host:
        return Finding("skipped", "a local cluster listens on loopback alone")
    interface, own = wanted.site.interface, [name for name, _ in report.rows("address")]
    if interface and interface not in own:
        fix = f"{' or '.join(dict.fromkeys(own)) or 'nothing'} for `interface` in the site profile"
        return Finding("failed", f"the interface {interface} has no IPv4 address", fix)
    if not report.has("peer"):
        return Finding("skipped", "there is no other node to reach")
    peer, answers = report.value("peer"), report.rows("answer")
    if reached := next((address for address, said in answers if said == "reached"), ""):
        return Finding("ok", f"reaches {peer} at {reached}" + (interface and f" on {interface}"))
    if knocked := next((address for address, said in answers if said == "present"), ""):
        seen = f"{peer} answers at {knocked}, but has no perl to listen with, so no port was tried"
        return Finding("warning", seen, "`launcher up --nodes 2 -- true` tells")
    tried = ", ".join(f"{address} ({said})" for address, said in answers)
    fix = "another `interface` in the site profile, or ask the site about a firewall between nodes"
    return Finding("failed", f"cannot reach {peer}: {tried or 'it has no IPv4 address'}", fix)


def container(report: Report, wanted: Wanted) -> Finding:
    if wanted.environment.format != "sif":
        return Finding("skipped", "only a SIF needs Apptainer")
    version = report.value("apptainer")
    if not version:
        seen = report.value("apptainer-error") or "there is no Apptainer"
        return Finding("failed", seen, "--format pack, or load it through `modules` in the profile")
    if report.has("setuid"):
        return Finding("ok", f"{version}, setuid")
    if report.value("user-namespaces") == "0":
        seen = f"{version} is not setuid, and user namespaces are off"
        return Finding("failed", seen, "--format pack")
    if not report.has("fuse"):
        seen = f"{version} cannot use /dev/fuse, so it unpacks the image at each start"
        return Finding("warning", seen, "--format pack")
    return Finding("ok", f"{version}, with /dev/fuse")


def limits(report: Report, wanted: Wanted) -> Finding:
    needs, seen = limits_needed(wanted.resources.cpus), []
    for flag, what in (("-n", "open files"), ("-u", "processes")):
        hard, needed = report.value(f"ulimit{flag}"), needs[flag]
        if hard.isdecimal() and int(hard) < needed:
            return Finding(
                "failed",
                f"`ulimit {flag}` allows {hard} {what}, and Ray needs about {needed}",
                "fewer --cpus, or ask the site to raise the hard limit",
            )
        seen.append(f"{hard} {what}")
    return Finding("ok", ", ".join(seen))


def gpu(report: Report, wanted: Wanted) -> Finding:
    asked, name, cuda = wanted.resources, wanted.environment.name, wanted.environment.cuda
    if not asked.gpus:
        return Finding("skipped", "no GPU was asked for", "--gpus 1")
    if not ACCELERATORS[asked.gpu_vendor].runs_cuda:
        return Finding("skipped", "only NVIDIA's driver is checked")
    elsewhere = wanted.other_nodes
    other = f"{elsewhere}, or tell the site's support"
    if report.has("smi-error"):
        return Finding("failed", report.value("smi-error"), other)
    gpus = [line.rpartition(", ") for line in report.value("gpu").splitlines()]
    if gpus and len(gpus) < asked.gpus and not report.has("mig"):
        return Finding("failed", f"it sees {counted(len(gpus), 'GPU')} of {asked.gpus}", other)
    if not (match := re.search(r"CUDA (?:UMD )?Version: *(\d+\.\d+)", report.value("smi"))):
        return Finding("warning", "nvidia-smi names no CUDA version", other)
    seen = f"{gpus[0][0] + ', with ' if gpus else ''}a driver for CUDA {match[1]}"
    if cuda is None:
        fix = "--env ray-cuda, or CUDA builds of your packages"
        return Finding("warning", f"{seen}, but {name} holds no CUDA", fix)
    if not cuda:
        fix = "`launcher lock`, or an artifact with its manifest"
        return Finding("warning", f"{seen}, and the CUDA of {name} is not known", fix)
    major, has = release_of(cuda)[0], f"{name} has CUDA {cuda}"
    # Any driver of a major version runs all of that version's libraries, and older ones.
    if major > release_of(match[1])[0]:
        fix = f"cuda-version={match[1]} and packages built for it, or {elsewhere}"
        return Finding("failed", f"{seen}, but {has}", fix)
    if major >= 13 and any([] < release_of(each[2]) < _OLDEST_GPU_FOR_CUDA_13 for each in gpus):
        fix = f"cuda-version=12.9 and packages built for it, or {elsewhere}"
        return Finding("failed", f"{seen}, but {has}, which has dropped this GPU", fix)
    return Finding("ok", f"{seen}; {has}")


JUDGES: dict[str, Judge] = {
    judge.__name__: judge for judge in (system, ramdisk, disk, network, container, limits, gpu)
}
