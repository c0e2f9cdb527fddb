"""`doctor` passes a healthy job, and names each fault that is injected into the emulator."""

import json
import socket
import unittest

from tests.support.program import run

FEW_CHECKS = ("--kernels", "linear_keeps")


class DoctorCase(unittest.TestCase):
    def examine(self, *options, status=0, **how):
        """Returns the ranks' records, and the findings by name. slow_memory is left out,
        since tests share the cores."""
        done = run("doctor", "--json", *options, **how)
        self.assertEqual(done.returncode, status, done.stdout + done.stderr)
        report = json.loads(done.stdout)
        expected = "failed" if status else "warnings" if report["findings"] else "healthy"
        self.assertEqual(report["verdict"], expected)
        findings = {finding["name"]: finding for finding in report["findings"]}
        findings.pop("slow_memory", None)
        return report["ranks"], findings

    def assert_all_checked(self, rank):
        self.assertEqual(rank["kernels"]["checks_left_out"], 0)
        self.assertGreater(rank["kernels"]["cases"], 400)
        self.assertGreater(rank["memory_bytes_per_s"], 0)


class Cpu(DoctorCase):
    def test_one_rank(self):
        done = run("doctor", *FEW_CHECKS, back_end="cpu")
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
        self.assertRegex(done.stdout, rf"\n +0 +{socket.gethostname()} ")
        self.assertRegex(
            done.stdout, r"Kernels +\d+ cases, right on 1 of 1 ranks\n +left out: \d+ checks"
        )
        self.assertRegex(done.stdout, r"\n +Memory GB/s: +read bandwidth")
        self.assertTrue(done.stdout.endswith("\nVerdict: healthy\n"), done.stdout)

    def test_two_ranks(self):
        ranks, findings = self.examine("--threads", 1, ranks=2, back_end="cpu")
        self.assertEqual(findings, {})
        self.assertEqual(len(ranks), 2)
        for rank in ranks:
            self.assert_all_checked(rank)
            self.assertEqual(rank["collectives"]["cases"], 4)
            self.assertGreater(rank["all_reduce_latency_s"], 0)
            self.assertIn("MPI", rank["versions"]["mpi"])
            self.assertTrue(rank["cores"])

    def test_mpi_without_shared_windows(self):
        how = {"ranks": 2, "back_end": "cpu", "environment": {"OMPI_MCA_osc": "^sm"}}
        self.assertEqual(self.examine(*FEW_CHECKS, "--threads", 1, **how)[1], {})

    def test_bad_command_lines(self):
        for options, status, words in (
            (["gpt2"], 2, "takes no MODEL"),
            (["--kernels", "nothing"], 1, "no check's name"),
        ):
            done = run("doctor", *options)
            self.assertEqual(done.returncode, status)
            self.assertIn(words, done.stderr)


class Emulated(DoctorCase):
    def with_faults(self, status, *options, **faults):
        how = {"ranks": 2, "back_end": "emulated", "environment": faults}
        return self.examine(*FEW_CHECKS, *options, status=status, **how)

    def test_healthy(self):
        # test_ops_emulated runs all the checks, which take the emulator long.
        ranks, findings = self.with_faults(0)
        self.assertEqual(findings, {})
        self.assertEqual(
            [rank["peer_access"] for rank in ranks], [["same", "yes"], ["yes", "same"]]
        )
        self.assertEqual(len({rank["gpu"] for rank in ranks}), 2)
        for rank in ranks:
            self.assertEqual(rank["nccl_transports"], ["P2P"])
            for library in ("cuda_driver", "cuda_runtime", "cublas", "nccl"):
                self.assertRegex(rank["versions"][library], r"^\d+\.\d+")

    def test_the_text_report_has_a_table_of_links(self):
        done = run("doctor", *FEW_CHECKS, ranks=2, back_end="emulated")
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
        self.assertRegex(done.stdout, r"\n +0 +same +yes +P2P\n +1 +yes +same +P2P\n")

    def test_slow_links_are_warnings(self):
        ranks, findings = self.with_faults(
            0, EMULATED_NO_PEER_ACCESS="1", EMULATED_TRANSPORT="[send] via NET/Socket/0/Shared"
        )
        self.assertEqual(list(findings), ["peer_access", "sockets"])
        self.assertEqual(findings["sockets"]["ranks"], [0, 1])
        self.assertEqual(ranks[1]["nccl_transports"], ["NET/Socket"])

    def test_wrong_results_are_failures(self):
        ranks, findings = self.with_faults(
            1,
            EMULATED_WRONG_PRODUCTS_ON="1",
            EMULATED_WRONG_SUMS_FROM="100000",
            EMULATED_TRANSPORT="[receive] via NET/AWS Libfabric/3/GDRDMA",
        )
        self.assertEqual(list(findings), ["kernels", "collectives"])
        self.assertEqual(findings["kernels"]["ranks"], [1])
        self.assertIn("linear_keeps_tokens_apart", findings["kernels"]["text"])
        self.assertRegex(findings["collectives"]["text"], r"524291 numbers: sum\[0\]\[524290\]")
        self.assertEqual(ranks[0]["nccl_transports"], ["NET/AWS Libfabric/GDRDMA"])

    def test_gpus_that_cannot_be_used_fail(self):
        options = {"status": 1, "back_end": "emulated"}
        _, findings = self.examine(**options, environment={"LOCKSTEP_EMULATED_GPU": "75,3"})
        self.assertIn("Ampere", findings["start"]["text"])

    def test_a_hang_ends_with_a_fix(self):
        environment = {"EMULATED_LOST_WRITES": "all"}
        done = run(
            "doctor", "--rank-timeout", 1, ranks=2, back_end="emulated", environment=environment
        )
        self.assertEqual(done.returncode, 1)
        self.assertRegex(done.stderr, r"lockstep: .*\nFix: .*NCCL_P2P_DISABLE")
