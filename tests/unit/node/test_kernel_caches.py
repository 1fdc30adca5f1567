import errno
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from launcher.node.host import kernel_caches
from launcher.node.host.kernel_caches import CacheLease


def test_nodes_that_start_at_once_never_share_a_cache(tmp_path):
    for _ in range(3):
        with ThreadPoolExecutor(24) as pool:
            leases = list(pool.map(lambda _: CacheLease.take(tmp_path, 0, 1), range(24)))
        assert len({lease.folder for lease in leases}) == 24
        for lease in leases:
            lease.release()
    assert len(list((tmp_path / "0/leases").iterdir())) == 1


def test_a_killed_nodes_cache_is_free_after_a_while(tmp_path):
    (tmp_path / "1/leases").mkdir(parents=True)
    left = tmp_path / "1/leases/7"
    for minutes, expected in ((5, "5"), (11, "1")):
        left.touch()
        os.utime(left, (0, time.time() - 60 * minutes))
        lease = CacheLease.take(tmp_path, 1, 4)
        lease.release()
        assert lease.folder.name == expected


def test_inductor_stays_on_the_node_if_the_file_system_has_no_locks(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "not implemented")

    monkeypatch.setattr(kernel_caches.fcntl, "flock", refuse)
    notices = []
    lease = CacheLease.take(tmp_path, 0, 1)
    env = lease.variables(tmp_path / "local", notices.append)
    lease.release()
    assert env["TORCHINDUCTOR_CACHE_DIR"] == f"{tmp_path}/local/inductor"
    assert env["TRITON_CACHE_DIR"] == f"{tmp_path}/0/triton"
    assert "needs flock" in notices[0]


def test_only_cpus_with_the_same_instructions_share_caches(tmp_path, monkeypatch):
    def caches_on(flags, speed=2400):
        (tmp_path / "cpuinfo").write_text(f"cpu MHz\t\t: {speed}\nflags\t\t: {flags}\nbugs\t\t:\n")
        monkeypatch.setattr(kernel_caches, "_CPU_INFO", tmp_path / "cpuinfo")
        return kernel_caches.caches_in("/data")

    assert caches_on("fma avx2") == caches_on("avx2 fma", speed=3100)
    assert caches_on("fma avx2") != caches_on("fma avx2 avx512f")
    assert caches_on("fma avx2").parent == Path("/data/kernels")
