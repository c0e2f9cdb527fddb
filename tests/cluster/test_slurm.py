"""examples/lockstep.sbatch on a real Slurm. Run it by hand, as root: it installs Slurm."""

import json
import os
import re
import shutil
import signal
import tempfile
import time
import unittest
from pathlib import Path
from unittest import mock

from tests.cluster.jobs import is_alive, messages
from tests.cluster.slurm import Slurm
from tests.cluster.test_faults import connect
from tests.cluster.test_hosts import REQUEST
from tests.program.scratch import ScratchCase
from tests.serve.server import events_of, read_reply
from tests.support.program import ROOT, answer, command, json_lines, wait_for


class BatchJob:
    def __init__(self, slurm, words, *options):
        self.slurm = slurm
        slurm.environment["LOCKSTEP"] = words[0]
        script = ROOT / "examples" / "lockstep.sbatch"
        done = slurm.run("sbatch", "--parsable", *options, script, *words[1:])
        assert done.returncode == 0, done.stderr
        self.id = done.stdout.strip()

    def log(self):
        path = self.slurm.folder / f"slurm-{self.id}.out"
        return path.read_text() if path.exists() else ""

    def ended(self):
        return not self.slurm.run("squeue", "-h", "-j", self.id).stdout

    def wait_for_log(self, text):
        wait_for(lambda: text in self.log() or self.ended(), text)
        assert text in self.log(), self.log()

    def ranks(self):
        """{rank: process id}"""
        table = self.slurm.run("scontrol", "listpids", f"{self.id}.0").stdout
        rows = re.findall(r"^(\d+) +\d+ +0 +\d+ +(\d+)", table, re.M)
        return {int(rank): int(process) for process, rank in rows}

    def end(self, seconds=60):
        """Waits for the job to end, and returns its state in Slurm."""
        wait_for(lambda: time.sleep(0.2) or self.ended(), "the job's end", seconds)
        return re.search(
            r"JobState=(\w+)", self.slurm.run("scontrol", "show", "job", self.id).stdout
        )[1]


@unittest.skipIf(os.geteuid() != 0, "Slurm's daemons need root")
class OnSlurm(ScratchCase):
    @classmethod
    def setUpClass(cls):
        folder = tempfile.TemporaryDirectory()
        cls.addClassCleanup(folder.cleanup)
        cls.slurm = Slurm(Path(folder.name))
        cls.addClassCleanup(cls.slurm.close)
        cls.slurm.start()

    def submit(self, words, *options):
        job = BatchJob(self.slurm, words, "--ntasks-per-node=2", *options)
        self.addCleanup(job.end)
        self.addCleanup(self.slurm.run, "scancel", job.id)
        return job

    def serve(self, *options):
        model = self.model(max_position_embeddings=1 << 16)
        settings = ["--port", 0, "--rank-timeout", 3, "--max-batch", 2]
        job = self.submit(command("serve", model, *settings, back_end="cpu"), *options)
        job.wait_for_log("Ready")
        return job

    def test_generate_gives_the_tokens_of_one_rank(self):
        model, requests = self.model(), self.folder / "requests"
        requests.write_text(json.dumps(REQUEST) + "\n")
        for back_end in "cpu", "emulated":
            output = self.folder / back_end
            files = ["--input", requests, "--output", output]
            job = self.submit(command("generate", model, *files, back_end=back_end))
            self.assertEqual(job.end(), "COMPLETED", job.log())
            self.assertRegex(job.log(), r"(?m)^  1 ")
            (alone,) = answer("generate", model, [REQUEST], back_end=back_end)
            self.assertEqual(json_lines(output.read_text())[0]["token_ids"], alone["token_ids"])

    def test_srun_without_pmix_is_refused(self):
        program = command("--version")
        done = self.slurm.run("srun", "--mpi=none", "-n", 3, *program)
        self.assertNotEqual(done.returncode, 0)
        (message,) = messages(done.stderr)
        self.assertRegex(message, "3 tasks .*--mpi=pmix")
        done = self.slurm.run("srun", "--mpi=pmi2", "-n", 3, *program)
        self.assertNotEqual(done.returncode, 0)
        self.assertRegex(done.stderr, "(?i)pmix")  # Open MPI 4 refuses this one itself
        for launcher in ["srun", "-n", 1], ["salloc", "-n", 2], ["salloc", "-n", 2, "mpirun"]:
            done = self.slurm.run(*launcher, *program)
            self.assertEqual(done.stdout.count("lockstep"), 1, done.stderr)

    def test_a_killed_or_stopped_rank_ends_the_job(self):
        for how, cause in (signal.SIGKILL, "died|Killed"), (signal.SIGSTOP, "rank 1 .*silent"):
            job = self.serve()
            ranks = job.ranks()
            os.kill(ranks[1], how)
            self.assertEqual(job.end(), "FAILED")
            self.assertRegex(job.log(), cause)
            self.assertFalse(any(map(is_alive, ranks.values())))

    def hide_pmix(self):
        """Makes the batch script take mpirun, by an srun that lists no plug-ins."""
        srun = self.folder / "srun"
        srun.write_text(f'#!/bin/sh\n[ "$1" = --mpi=list ] || exec {shutil.which("srun")} "$@"\n')
        srun.chmod(0o755)
        path = {"PATH": f"{self.folder}:{os.environ['PATH']}"}
        patch = mock.patch.dict(self.slurm.environment, path)
        patch.start()
        self.addCleanup(patch.stop)

    def test_a_signal_drains_the_server(self):
        job = self.serve()
        with connect(job, {"max_tokens": 4000, "stream": True}) as link:
            stream = read_reply(link)
            self.slurm.run("scancel", "--batch", "--signal=USR1", job.id)
            self.assertIn('"length"', json.dumps(events_of(stream.read().decode())[-2:]))
        self.assertEqual(job.end(), "COMPLETED", job.log())

    def test_a_signal_drains_the_server_under_mpirun(self):
        self.hide_pmix()
        self.test_a_signal_drains_the_server()

    def test_the_server_drains_before_the_time_limit(self):
        self.assertEqual(self.serve("--time=3").end(150), "COMPLETED")

    def test_the_server_drains_before_the_time_limit_under_mpirun(self):
        self.hide_pmix()
        self.test_the_server_drains_before_the_time_limit()
