"""What nodes do for GPU work: its network, its variables and its caches. No GPU is needed."""

import json
import re
import shlex

import pytest
from helpers import TESTS, USER_ID, eventually, give_to_user, needs, output_of
from stubbed import stub_claiming

from launcher.build import builder
from launcher.build.lock.locking import checked_lock
from launcher.build.spec.finding import Search
from launcher.node.host.kernel_caches import caches_in

# Prints the variables that each node's Ray was given, and so passes on to its tasks.
RAYLET_VARIABLES = (
    "for pid in $(pgrep -x raylet); do tr '\\0' '\\n' </proc/$pid/environ; done 2>/dev/null"
)
# A stand-in for AMD's package, with as much as Ray needs to count a node's four GPUs.
AMDSMI = """
class AmdSmiInitFlags: INIT_AMD_GPUS = 2
AmdSmiMemoryType, AmdSmiLibraryException = None, OSError
amdsmi_init = amdsmi_shut_down = lambda *_: None
amdsmi_get_processor_handles = lambda: [0, 1, 2, 3]
amdsmi_get_gpu_id = lambda handle: 0x74A0
"""


def variables_on(place, host):
    lines = place.run("sh", "-c", RAYLET_VARIABLES, host=host).stdout.splitlines()
    return dict(line.split("=", 1) for line in lines if "=" in line)


def packages(*names):
    return [{"name": name, "version": "1", "source": "conda"} for name in names]


def compile_plugin(folder, has_runtime=False):
    """A stand-in for NCCL's plugin, in a subfolder. It needs the libcxi.so.1 in `folder`.

    With `has_runtime` it needs CUDA's runtime too, which PyTorch would have loaded.
    """
    needs("gcc")
    plugin = folder / "plugin dir/libnccl-net.so"
    plugin.parent.mkdir(parents=True)
    gcc = ["gcc", "-shared", "-nostdlib", "-Wl,--no-as-needed", "-xc", "/dev/null", "-xnone"]
    needed = ["libcudart.so.12", "libcxi.so.1"] if has_runtime else ["libcxi.so.1"]
    for name in needed:
        output_of(*gcc, f"-Wl,-soname,{name}", "-o", folder / name)
    output_of(*gcc, *(folder / name for name in needed), "-o", plugin)
    return plugin


@pytest.fixture
def two_networks(slurm):
    slurm.bed("fast-network", "up")
    yield slurm
    slurm.stop_everything()
    slurm.bed("fast-network", "down")


@pytest.mark.stub_ray
def test_each_node_points_libraries_at_the_profiles_network(two_networks, name):
    slurm = two_networks
    folder = compile_plugin(slurm.work / name, has_runtime=True).parent
    single = slurm.write(f"lib{name}.so.1", "the host's")
    site = slurm.profile(f"""interface = "ib0"
[fabric]
kind = "slingshot"
libraries = ["{folder}", "{single}", "/opt/absent"]
variables = {{ NCCL_NET = "AWS Libfabric", NCCL_CROSS_NIC = 1, FI_PROVIDER = "cxi" }}""")
    words = ["--detach", "--setenv", "FI_PROVIDER=tcp", "--setenv", "LD_LIBRARY_PATH=/mine"]
    slurm.up(name, *words, site=site, nodes=2)
    status = slurm.await_state(name, "running")
    for number, node in enumerate(status["nodes"], 11):
        env = variables_on(slurm, node["name"])
        assert env["VLLM_HOST_IP"] == node["address"] == f"10.79.0.{number}"
        assert (env["GLOO_SOCKET_IFNAME"], env["NCCL_SOCKET_IFNAME"]) == ("ib0", "=ib0")
        fabric = [env[key] for key in ("NCCL_NET", "NCCL_CROSS_NIC", "FI_PROVIDER")]
        assert fabric == ["AWS Libfabric", "1", "tcp"]
        mine, given, copies = env["LD_LIBRARY_PATH"].split(":")
        assert (mine, given) == ("/mine", str(folder))
        assert slurm.run("cat", f"{copies}/{single.name}", host=node["name"]).stdout == "the host's"
        assert node["notices"] == [
            "the fabric needs /opt/absent, which is not on this node",
            "the fabric's libnccl-net.so cannot be loaded: libcxi.so.1 => not found",
        ]
        assert "VLLM_HOST_IP" in env["LAUNCHER_VARIABLES"].split()


def test_a_staged_shell_gets_the_fabrics_libraries_with_its_variables(slurm, name):
    plugin = compile_plugin(slurm.work / name)
    site = slurm.profile(f"""[fabric]
libraries = ["{plugin.parent}", "{slurm.work}/{name}/libcxi.so.1"]
variables = {{ NCCL_NET = "AWS Libfabric" }}""")
    line = slurm.launcher("stage", "--site", site, "--artifact", slurm.stub).stdout.strip()
    load = "import ctypes, os; ctypes.CDLL('libnccl-net.so'); print(os.environ['NCCL_NET'])"
    script = f'set -eu; {line}; python -c "{load}"'
    assert slurm.run("bash", "-c", script, host="n1").stdout == "AWS Libfabric\n"
    eventually(lambda: not slurm.leftovers())


@pytest.mark.stub_ray
def test_nccl_chooses_for_itself_and_the_users_values_win(place, name):
    script = 'echo "$GLOO_SOCKET_IFNAME ${NCCL_SOCKET_IFNAME-unset} $VLLM_HOST_IP"'
    assert place.up(name, "--", "sh", "-c", script).stdout == "eth0 unset 10.77.0.11\n"
    site = place.profile('interface = "eth0"\nfabric.variables.NCCL_SOCKET_IFNAME = "hsn"')
    words = ["--setenv", "VLLM_HOST_IP=10.0.0.1", "--", "sh", "-c", script]
    done = place.up(name, *words, site=site, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert done.stdout == "lo hsn 10.0.0.1\n"


def test_rays_own_amd_code_accepts_each_pair_of_a_nodes_gpus(slurm, name):
    """Slurm lists a job's GPUs in both variables. The third node lacks amdsmi."""
    (slurm.work / name).mkdir()
    slurm.write(f"{name}/amdsmi.py", AMDSMI)
    pairs = f"""case $2 in 1) pair=2,3 ;; *) pair=0,1 ;; esac
export ROCR_VISIBLE_DEVICES=$pair CUDA_VISIBLE_DEVICES=$pair
[ $2 = 2 ] || export PYTHONPATH={slurm.work}/{name}"""
    site = slurm.profile('gpu_vendor = "amd"')
    words = ["--env", "ray-cpu", "--gpus", 2, "--", "python", "jobs/amd_tasks.py"]
    done = slurm.up(name, *words, site=site, nodes=3, env=slurm.on_node("*", pairs))
    seen = json.loads(done.stdout)
    assert seen["n1"] == ["HIP_VISIBLE_DEVICES=0", "HIP_VISIBLE_DEVICES=1"]
    assert seen["n2"] == ["HIP_VISIBLE_DEVICES=2", "HIP_VISIBLE_DEVICES=3"]
    assert "ray-cpu has no amdsmi" in done.stderr
    assert re.findall(r"(\S+): Ray does not find the AMD GPUs", done.stderr) == ["n3"]


def test_nodes_get_caches_of_their_own_which_the_next_job_gets_again(slurm, name):
    site = slurm.profile(f'scratch = ["/scratch/nfs/{name}"]')
    artifact = stub_claiming(slurm, name, packages=packages("pytorch"))

    def start(name):
        words = ["--artifact", artifact, "--gpus", 1, "--directive=--nodelist=n1,n2", "--detach"]
        said = slurm.up(name, *words, site=site, nodes=2).stderr
        assert "has no rdma-core, so NCCL would use TCP and not the InfiniBand" in said
        return [node["prefix"] for node in slurm.await_state(name, "running")["nodes"]]

    def caches(host):
        found = slurm.run("sh", "-c", RAYLET_VARIABLES, host=host).stdout
        return sorted(
            re.findall(rf"TRITON_CACHE_DIR=.*/{name}/data/kernels/[^/]+/(\d+)/triton", found)
        )

    first = start(name)
    beside = start(f"{name}-beside")
    assert (caches("n1"), caches("n2")) == (["0", "2"], ["1", "3"])
    assert not set(first) & set(beside)
    slurm.launcher("down", name)
    assert start(name) == first  # Inductor's keys hold this path
    assert (caches("n1"), caches("n2")) == (["0", "2"], ["1", "3"])
    slurm.stop_everything()
    slurm.assert_clean()


@pytest.fixture(scope="module", params=["pack", "sif"])
def torch_words(request, slurm_host, downloads):
    spec = Search().find(TESTS / "envs/torch-cpu").spec
    built = builder.build(spec, checked_lock(spec), downloads, request.param)
    file = built.copy_to(slurm_host.work / built.path.name, downloads).path
    give_to_user(file)
    yield ["--artifact", f"site:{file}", "--memory", "7G"]
    file.unlink()


@pytest.mark.extended
def test_doctor_sees_torch_distributed_take_the_profiles_network(
    two_networks, torch_words, apptainer
):
    slurm = two_networks

    def sent():
        counters = ["/sys/class/net/ib0/statistics/tx_bytes"]
        return int(slurm.run("cat", *counters, host="n2").stdout)

    for interface in ("eth0", "ib0"):
        before = sent()
        site = slurm.profile(f'interface = "{interface}"')
        words = ["doctor", "--deep", "--site", site, *torch_words]
        said = slurm.launcher(*words, env=apptainer).stdout
        line = rf"ok +all-reduce +Gloo over TCP on {interface}, [\d.]+ GB/s between n1 and n2"
        assert re.search(line, said), said
        print(re.search(line, said)[0])
        assert (sent() - before > 80 << 20) == (interface == "ib0")
    assert "doctor-" not in slurm.launcher("ls", "--all").stdout
    slurm.assert_clean()


@pytest.mark.extended
def test_rdma_core_loads_its_providers_and_the_hosts_libraries_load(
    slurm, name, torch_words, apptainer
):
    """The plugin is in a folder that a SIF would not see, and needs a file from another."""
    folder = f"/run/small/{name}"
    plugin = compile_plugin(slurm.work / name)
    slurm.run("cp", "-r", plugin.parent, folder, host="n1")
    site = slurm.profile(f'fabric.libraries = ["{folder}", "{slurm.work}/{name}/libcxi.so.1"]')
    load = "import ctypes; ctypes.CDLL('libnccl-net.so')"
    script = f'python -c "{load}" && python jobs/providers.py'
    done = slurm.up(name, *torch_words, "--", "sh", "-c", script, site=site, env=apptainer)
    slurm.run("rm", "-r", folder, host="n1")
    assert "fabric" not in done.stderr
    seen = json.loads(done.stdout)
    assert {"mlx5", "efa"} < set(seen["listed"])
    assert seen["loaded"] == seen["listed"]


@pytest.mark.extended
def test_a_second_job_finds_what_torch_compile_made(slurm, name, torch_words, apptainer):
    words = [*torch_words, "--setenv", f"LAUNCHER_DATA_DIR=/scratch/alice/{name}"]
    words += ["--", "python", "jobs/torch_task.py", "cpu"]
    first, second = (json.loads(slurm.up(name, *words, env=apptainer).stdout) for _ in range(2))
    assert first["cache"] == second["cache"] == f"{caches_in(f'/scratch/alice/{name}')}/0/inductor"
    assert (first["graph_hits"], second["graph_hits"]) == (0, 1)
    assert first["new_libraries"] > 0
    assert second["new_libraries"] == 0


def test_a_tarball_with_pytorch_has_its_usual_path_on_disk_too(slurm, name):
    artifact = stub_claiming(slurm, name, packages=packages("pytorch"))
    slurm.up(name, "--artifact", artifact, "--", "true", site=slurm.profile("ramdisk = []"))
    assert slurm.status(name)["nodes"][0]["prefix"] == f"/tmp/launcher-{USER_ID:06x}/env"
    slurm.assert_clean()


def test_a_job_spares_another_whose_private_dev_shm_has_the_same_path(slurm):
    """Slurm's job_container/tmpfs gives each job a /dev/shm, and leaves them one process table."""
    # A copy, since the bed's hosts do not see a checkout that is in a temporary folder.
    script = slurm.write("folders.sh", (TESTS.parent / "scripts/stage/folders.sh").read_text())
    job = f"""mount -t tmpfs none /dev/shm; source {script} || exit
claim_folder /dev/shm launcher-abcdef; LAUNCHER_NODE_DIR=$folder sleep 120 & agent=$!
until grep -qa NODE_DIR /proc/$agent/environ; do sleep .05; done
eval "$1"
grep -qa NODE_DIR /proc/$agent/environ && echo alive
clear_own_folders; wait $agent; echo "ended with $?"
"""
    in_job = ["unshare", "--mount", "bash", "-c", job, "-"]
    said = slurm.as_root("n1", *in_job, shlex.join([*in_job, "true"]))
    assert said.splitlines() == ["alive", "ended with 137"] * 2
