"""How the logs of a job are searched for the reason of its end."""

from types import SimpleNamespace

from launcher.backends.base import JobState
from launcher.backends.batch.answers import with_end_reason
from launcher.backends.slurm.scheduler import Slurm
from launcher.hosts.local import LocalHost


class NfsClient(LocalHost):
    """Never finds a file that it has once tried to open in vain."""

    def __init__(self):
        self.missing = set()

    def read_from(self, path, offset, limit):
        if not path.exists():
            self.missing.add(path)
        return b"" if path in self.missing else super().read_from(path, offset, limit)


def test_a_log_that_appears_after_the_first_look_is_read(tmp_path):
    job = SimpleNamespace(host=NfsClient(), log=tmp_path / "job.log", runtime=tmp_path / "runtime")
    assert not with_end_reason(Slurm(), job, JobState("running")).end_reason
    job.log.write_text("slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 0 DUE TO TIME LIMIT ***\n")
    assert with_end_reason(Slurm(), job, JobState("ended")).end_reason == "walltime"
