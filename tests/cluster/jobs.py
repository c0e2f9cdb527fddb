"""Jobs whose ranks the tests stop and kill."""

import contextlib
import os
import re
import signal
import subprocess
import tempfile
from pathlib import Path

from tests.support.program import MPI_ENVIRONMENT, wait_for

# Restores mpirun's delay before SIGKILL, which gives rank 0 time to report a fault.
WITH_GRACE = {"OMPI_MCA_odls_base_sigkill_timeout": "1"}


def mpirun_each(*commands):
    """An mpirun command line that starts one rank for each of the commands."""
    words = [word for each in commands for word in [":", "-np", "1", *each]]
    return ["mpirun", "--oversubscribe", *map(str, words[1:])]


def messages(log):
    """The error messages that Lockstep has written to a log."""
    return re.findall(r"^lockstep: (.*)", log, re.M)


def is_alive(process):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


class Job:
    """Runs mpirun. On leaving, checks that no rank has outlived it."""

    def __init__(self, words, ranks, environment=None):
        self.log_file = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            words,
            env={**os.environ, **MPI_ENVIRONMENT, **WITH_GRACE, **(environment or {})},
            stdin=subprocess.DEVNULL,
            stdout=self.log_file,
            stderr=self.log_file,
        )
        wait_for(lambda: len(self._find_ranks()) == ranks or self.ended(), "the ranks")
        self.ranks = self._find_ranks()

    def _find_ranks(self):
        """{rank: process id}"""
        found = {}
        with contextlib.suppress(OSError):
            for children in Path(f"/proc/{self.process.pid}/task").glob("*/children"):
                for child in children.read_text().split():
                    variables = Path(f"/proc/{child}/environ").read_bytes()
                    if rank := re.search(rb"OMPI_COMM_WORLD_RANK=(\d+)", variables):
                        found[int(rank[1])] = int(child)
        return found

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        try:
            if not failure[0]:
                self.process.wait(60)
                wait_for(self.ranks_have_ended, "no orphans", 10)
        finally:
            for rank in filter(is_alive, self.ranks.values()):
                os.kill(rank, signal.SIGKILL)
            self.process.kill()
            self.process.wait()
            self.log_file.close()

    def ended(self):
        return self.process.poll() is not None

    def ranks_have_ended(self):
        return not any(map(is_alive, self.ranks.values()))

    def end_deadlocked_mpirun(self):
        """If a rank dies while it connects to Open MPI 4.1's mpirun, that ends the other ranks but
        may then deadlock in PMIx_server_finalize."""
        wait_for(self.ranks_have_ended, "the ranks to end")
        try:
            self.process.wait(10)
        except subprocess.TimeoutExpired:
            self.process.kill()

    def log(self):
        return Path(self.log_file.name).read_text(errors="replace")

    def wait_for_log(self, text):
        wait_for(lambda: text in self.log() or self.ended(), text)

    def failure(self):
        """Waits for the end, which must be a failure, and returns Lockstep's messages."""
        assert self.process.wait(60) != 0, self.log()
        return messages(self.log())
