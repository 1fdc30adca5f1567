"""The hardware that launcher knows: the platform that it builds for, and the GPU vendors."""

from __future__ import annotations

import platform
from dataclasses import dataclass

from launcher.sites.model import GpuVendor


@dataclass(frozen=True)
class Platform:
    """An operating system and a CPU architecture, in the words of each tool that names one."""

    system: str  # as `uname -s` prints it
    machine: str  # as `uname -m` prints it, and as wheels name it
    shown: str  # the architecture, for messages
    conda_subdir: str
    oci_architecture: str
    sif_architecture: bytes  # the code in a SIF's header
    elf_machine: str  # `e_machine` in an ELF header, as pyelftools names it
    gnu_triplet: str  # in the names of Python's extension modules and Debian's library folders
    dynamic_loader: str  # its file name, up to `.so`

    def is_this_machine(self) -> bool:
        return (platform.system(), platform.machine()) == (self.system, self.machine)

    def __str__(self) -> str:
        return f"{self.system} {self.shown}"


TARGET = Platform(
    system="Linux",
    machine="x86_64",
    shown="x86-64",
    conda_subdir="linux-64",
    oci_architecture="amd64",
    sif_architecture=b"02\0",
    elf_machine="EM_X86_64",
    gnu_triplet="x86_64-linux-gnu",
    dynamic_loader="ld-linux-x86-64",
)


@dataclass(frozen=True)
class Accelerator:
    """What differs from one vendor's GPUs to another's."""

    title: str
    toolkit: str  # what packages for these GPUs are built with
    apptainer_flag: str  # makes the driver available inside a SIF
    devices_variable: str  # says which GPUs a process may use
    device_files: str  # a pattern under /dev that matches one file for each GPU
    kubernetes_resource: str
    driver_device: str  # a file under /dev that shows that this machine has the driver
    package_for_ray: str = ""  # what Ray imports to find these GPUs, and does not bring itself
    # Chooses GPUs before `devices_variable` does, which then counts only those.
    outer_variable: str = ""
    # What keeps a container that asked for no GPU from seeing its node's.
    hiding_variables: tuple[tuple[str, str], ...] = ()

    @property
    def runs_cuda(self) -> bool:
        return self.toolkit == "CUDA"


ACCELERATORS: dict[GpuVendor, Accelerator] = {
    "nvidia": Accelerator(
        title="NVIDIA",
        toolkit="CUDA",
        apptainer_flag="--nv",
        devices_variable="CUDA_VISIBLE_DEVICES",
        device_files="nvidia[0-9]*",
        kubernetes_resource="nvidia.com/gpu",
        driver_device="nvidiactl",
        hiding_variables=(("NVIDIA_VISIBLE_DEVICES", "void"),),
    ),
    "amd": Accelerator(
        title="AMD",
        toolkit="ROCm",
        apptainer_flag="--rocm",
        devices_variable="HIP_VISIBLE_DEVICES",
        device_files="dri/renderD*",
        kubernetes_resource="amd.com/gpu",
        driver_device="kfd",
        package_for_ray="amdsmi",
        outer_variable="ROCR_VISIBLE_DEVICES",
    ),
}
DEFAULT_GPU_VENDOR: GpuVendor = "nvidia"
