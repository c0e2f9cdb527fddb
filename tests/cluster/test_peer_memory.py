"""The collectives through peer memory: their results, their trace, their failures, and the
conditions on which start-up falls back to NCCL."""

import json
import os
import re
import tempfile
import unittest
from collections import Counter
from pathlib import Path
from unittest import mock

from tests.cluster.hosts import Hosts
from tests.cluster.jobs import Job, mpirun_each
from tests.cluster.test_agreement import NO_GRACE
from tests.cluster.test_doctor import FEW_CHECKS, DoctorCase
from tests.emulator.test_steps import Traced, lines_of
from tests.parity import reference
from tests.parity.runs import STRIPE, Runs
from tests.program.scratch import ScratchCase
from tests.support.program import command, run

# The emulated GPUs' clocks make NCCL seem slow, or with "slow" the stores to peers.
NVLINK = {"EMULATED_NVLINK": "fast"}
FORCED = {**NVLINK, "LOCKSTEP_FORCE_PEER_MEMORY": "1"}
TINY = ["--max-batch", 1, "--max-step-tokens", 16]


class Forced:
    """Mixed into a TestCase, whose jobs then fail unless they can use peer memory."""

    def setUp(self):
        super().setUp()
        command(back_end=self.back_end)  # skips if it was not built
        variables = mock.patch.dict(os.environ, FORCED)
        variables.start()
        self.addCleanup(variables.stop)


class Parity(Forced, Runs):
    def check(self, name, ranks, *options, batch=2):
        """Runs the two shortest paths. One sequence at a time has its sums fused into products."""
        model, expected = self.tiny_model(name)
        schedules = [("--max-step-tokens", 40, "--max-batch", batch)]
        expected = {**expected, "paths": expected["paths"][:2]}
        self.compare(reference.judge, model, expected, [ranks], *options, schedules=schedules)

    def test_two_ranks_with_norms_after_their_sums(self):
        self.check("gemma2", 2)

    def test_three_ranks_with_experts(self):
        self.check("qwen3-moe-every-other", 3, batch=1)

    def test_linear_attention(self):
        self.check("qwen3-next", 2, batch=1)


class GpuParity(Parity, unittest.TestCase):
    back_end = "gpu"


class EmulatedParity(Parity, unittest.TestCase):
    back_end = "emulated"

    def test_seven_ranks(self):
        self.check("llama-linear-biases", 7, batch=1)

    def test_eight_ranks_in_two_striped_groups(self):
        self.check("qwen2", 8, *STRIPE)


class Trace(Forced, Traced):
    back_end = "emulated"

    def step(self, *options, family="llama3", batch=1, ranks=2):
        """What the graph of a decode step of two layers holds."""
        cell = ["--layers", 2, "--context", 2, "--batch", batch, *TINY[2:], *options]
        trace = self.bench(self.model(family), *cell, ranks=ranks)
        return Counter(min(lines_of(trace, "replay"), key=len))

    def test_a_step_is_one_chain_and_a_layers_sums_cost_one_sequence_no_launch(self):
        # The embedding's sum and the gathering of the sampled tokens are a launch each.
        for family in "llama3", "mixtral":
            with self.subTest(family):
                dependents = self.step(family=family, ranks=1)["dependent"] + 2
                self.assertEqual(self.step(family=family), {"launch": 1, "dependent": dependents})

    def test_a_batch_has_one_launch_for_each_sum_and_its_prenorm(self):
        alone = self.step(batch=2, ranks=1)
        self.assertEqual(self.step(batch=2), {"launch": 1, "dependent": alone["dependent"] + 6})

    def test_striping_needs_no_nccl_in_a_step(self):
        self.assertEqual(set(self.step(*STRIPE, "--kv-heads", 1)), {"launch", "dependent"})


class Jobs(ScratchCase):
    def generate(self, *options, tokens=1):
        requests = self.folder / "requests.jsonl"
        requests.write_text(f'{{"prompt": [1], "max_tokens": {tokens}, "ignore_eos": true}}\n')
        words = ["--input", requests, *TINY, *options]
        return command("generate", self.model(), *words, back_end="emulated")

    def start(self, words, *variables, environment=NVLINK, ranks=2):
        """Starts a job in which only the last rank has the `variables`."""
        each = (ranks - 1) * [words] + [["env", *variables, *words]]
        return Job(mpirun_each(*each), ranks, environment)

    def choice(self, job):
        with job:
            self.assertEqual(job.process.wait(120), 0, job.log())
            return re.search("all-reduce by (.*)", job.log())[1]


class Choice(Jobs):
    def assert_nccl(self, reason, *variables, options=(), **how):
        job = self.start(self.generate(*options), *variables, **how)
        self.assertRegex(self.choice(job), rf"^NCCL \(.*{reason}")

    def test_the_faster_is_taken(self):
        times = r"a sum of 16.* takes [\d.]+ us through peer memory and [\d.]+ us with NCCL\)"
        self.assertRegex(self.choice(self.start(self.generate())), rf"^peer memory \({times}")
        self.assert_nccl(times, environment={"EMULATED_NVLINK": "slow"})

    def test_the_option(self):
        self.assert_nccl("as asked", options=["--all-reduce", "nccl"])

    def test_links_that_do_not_allow_it(self):
        self.assert_nccl("rank 1 .*no NVLink", "--unset=EMULATED_NVLINK")
        self.assert_nccl("rank 1 .*cannot see", "EMULATED_ONLY_GPU=1")
        self.assert_nccl("rank 1 .*CUDA IPC failed", "EMULATED_NO_IPC=1")
        self.assert_nccl("at most 8 ranks", ranks=9)

    def test_several_hosts(self):
        words = ["env", "EMULATED_NVLINK=fast", *self.generate()]
        with Hosts(Path(tempfile.mkdtemp(dir=self.folder)), 2) as hosts:
            choice = self.choice(Job(hosts.mpirun([1, 1], words), 1, NO_GRACE))
        self.assertEqual(choice, "NCCL (the ranks are on several hosts)")

    def test_a_trial_that_fails(self):
        self.assert_nccl("stores between the GPUs were lost", "EMULATED_PEER_FAULT=lost,2")
        self.assert_nccl("gave a wrong result", "EMULATED_PEER_FAULT=wrong,8")


class Failures(Jobs):
    """The fault strikes rank 1 in the middle of a long answer."""

    # A kernel that waits gives up first, unless the machine is so busy that the watchdog does.
    TIMEOUT = (
        r"(rank .'s part of a collective did not reach rank . .*|stuck.*) 2 s \(--rank-timeout"
    )

    def with_fault(self, fault, *options):
        words = self.generate(*options, tokens=40)
        return self.start(words, f"EMULATED_PEER_FAULT={fault}", environment=FORCED)

    def assert_fails(self, fault, cause):
        with self.with_fault(fault, "--rank-timeout", 2) as job:
            (message,) = job.failure()
            self.assertRegex(message, cause)
            self.assertNotIn("finish_reason", job.log())

    def test_a_lost_store(self):
        self.assert_fails("lost,150", self.TIMEOUT)

    def test_a_late_rank(self):
        self.assert_fails("late,150,60", self.TIMEOUT)

    def test_a_dead_rank(self):
        self.assert_fails("dead,150", "rank 1 on .*has died")

    def test_a_rank_whose_product_fails_sends_nothing_more(self):
        prompt = self.folder / "long.jsonl"
        prompt.write_text(json.dumps({"prompt": [3] * 80, "max_tokens": 2}))
        for choice in "auto", "nccl":
            options = ["--input", prompt, "--max-batch", 1, "--all-reduce", choice]
            words = command("generate", self.model(), *options, back_end="emulated")
            with self.start(words, "EMULATED_FAILED_PRODUCTS=1") as job:
                self.assertRegex(job.failure()[0], "rank 1 .*multiply matrices")
                self.assertNotIn("finish_reason", job.log())

    def test_a_rank_may_be_later_than_in_the_trial(self):
        job = self.start(self.generate(tokens=40), "EMULATED_PEER_FAULT=late,200,2.5")
        self.assertRegex(self.choice(job), "^peer memory")


class Doctor(DoctorCase):
    def test_both_kinds_are_checked_and_timed(self):
        done = run("doctor", *FEW_CHECKS, ranks=2, back_end="emulated", environment=FORCED)
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
        self.assertRegex(
            done.stdout,
            r"\nCollectives +4 cases, right on 2 of 2 ranks\nPeer memory +13 cases, right on 2 of 2"
            r" ranks\nAll-reduce .*\n +[\d.]+ us through peer memory\nJobs use +peer memory",
        )

    def test_ranks_that_share_a_gpu_use_nccl(self):
        how = {"back_end": "emulated", "environment": {**NVLINK, "EMULATED_ONLY_GPU": "0"}}
        ranks, _ = self.examine(*FEW_CHECKS, "--share-gpu", ranks=2, **how)
        self.assertRegex(ranks[0]["all_reduce"], r"^NCCL \(.*shares its GPU")

    def test_faults_are_findings(self):
        for fault, status, name in (
            ("wrong,1", 0, "unused_peer_memory"),
            ("wrong,13", 1, "peer_memory"),
        ):
            variables = {**(FORCED if status else NVLINK), "EMULATED_PEER_FAULT": fault}
            how = {"ranks": 2, "back_end": "emulated", "environment": variables}
            self.assertEqual(list(self.examine(*FEW_CHECKS, status=status, **how)[1]), [name])
