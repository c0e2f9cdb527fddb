"""The checks that run after launch and before the model is loaded."""

import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

from tests.cluster.jobs import Job, messages, mpirun_each
from tests.cluster.test_agreement import NO_GRACE
from tests.program.scratch import ScratchCase
from tests.support.program import MPI_ENVIRONMENT, command, run

BENCH = ["--context", 8, "--batch", 1, "--new-tokens", 1, "--repeats", 1]


class Launch(ScratchCase):
    def emulate(self, *settings, options=()):
        """Starts one emulated-GPU rank for each setting, which is an EMULATED_ variable."""
        bench = command("bench", self.model(), *BENCH, *options, back_end="emulated")
        ranks = [["env", f"EMULATED_{setting}", *bench] for setting in settings]
        return Job(mpirun_each(*ranks), len(ranks), NO_GRACE)

    def assert_refused(self, job, pattern):
        (message,) = job.failure()
        self.assertRegex(message, pattern)
        self.assertNotIn("Loading", job.log())

    def test_tasks_that_each_see_only_device_0_work(self):
        with self.emulate("ONLY_GPU=3", "ONLY_GPU=5") as job:
            self.assertEqual(job.process.wait(60), 0, job.log())
            self.assertEqual(re.findall(r", GPU (\d+)", job.log()), ["0", "0"])

    def test_two_ranks_on_one_gpu_are_refused(self):
        with self.emulate("ONLY_GPU=3", "ONLY_GPU=5", "ONLY_GPU=5") as job:
            self.assert_refused(job, "^rank 1 .*2 ranks .* share a GPU")

    def test_a_wrong_sum_is_refused(self):
        with self.emulate(*["LOST_WRITES=data"] * 2) as job:
            self.assert_refused(job, r"all-reduce .* gave 2 instead of 5; .*NCCL_P2P_DISABLE=1")

    def test_a_sum_that_never_comes_is_named(self):
        with self.emulate(*["LOST_WRITES=all"] * 2, options=["--rank-timeout", 2]) as job:
            self.assert_refused(job, r"all-reduce .* within 2 s; .*NCCL_P2P_DISABLE=1")

    def test_nccl_that_never_connects_is_named(self):
        with self.emulate("CONNECTING=", "CONNECTING=hangs", options=["--rank-timeout", 2]) as job:
            self.assert_refused(job, r"connecting the ranks .* within 2 s; .*NCCL_SOCKET_IFNAME")

    def test_an_error_of_nccl_on_one_rank_is_not_hidden_by_the_others_waiting(self):
        with self.emulate("CONNECTING=", "CONNECTING=fails", options=["--rank-timeout", 2]) as job:
            self.assert_refused(job, r"^rank 1 .*NCCL failed to connect .*no network interface")

    def test_concurrent_runs_without_a_launcher_do_not_interfere(self):
        with ThreadPoolExecutor(8) as pool:
            ends = list(pool.map(run, ["--version"] * 100))
        self.assertEqual({(done.returncode, done.stderr) for done in ends}, {(0, "")})

    def test_srun_tasks_not_connected_by_mpi_are_refused(self):
        allocation = {"SLURM_JOBID": "7", "SLURM_NODELIST": "a", "SLURM_NTASKS": "4"}
        step = {**allocation, "SLURM_STEP_ID": "0", "SLURM_PROCID": "0"}
        done = run("--version", environment={**step, "SLURM_STEP_NUM_TASKS": "4"})
        self.assertEqual(done.returncode, 1)
        self.assertRegex(messages(done.stderr)[0], "4 tasks .*--mpi=pmix")
        for alone in (
            allocation,
            {**step, "SLURM_STEP_NUM_TASKS": "1"},
            {**step, "SLURM_STEP_NUM_TASKS": "4", "SLURM_PTY_PORT": "1"},
        ):
            done = run("--version", environment=alone)
            self.assertEqual(done.returncode, 0, done.stderr)

    def test_the_users_binding_and_thread_count_are_kept(self):
        bench = command("bench", self.model(), *BENCH, back_end="cpu")

        def binding(*words):
            environment = {**os.environ, **MPI_ENVIRONMENT}
            log = subprocess.run([*words, *bench], env=environment, capture_output=True, text=True)
            return re.search(r"(\d+) threads?, CPUs ([-,\d]*\d)", log.stderr).groups()

        threads, cpus = binding()
        last = str(max(os.sched_getaffinity(0)))
        self.assertEqual(binding("env", "OMP_NUM_THREADS=3"), ("3", cpus))
        self.assertEqual(binding("env", "OMP_PROC_BIND=true"), (threads, cpus))
        self.assertEqual(binding("taskset", "-c", last), ("1", last))
