"""What Lockstep asks of NCCL, by the emulator's trace."""

import tempfile
from pathlib import Path

from tests.cluster.hosts import Hosts
from tests.cluster.jobs import Job
from tests.cluster.test_agreement import NO_GRACE
from tests.cluster.test_launch import BENCH
from tests.emulator.test_steps import Traced, lines_of
from tests.support.program import answer, command, traces_of


class Nccl(Traced):
    def connections(self, model, requests):
        """The connections that each rank has made by the end of a run."""
        options = ["--kv-layout", "stripe", "--max-batch", 2, "--max-step-tokens", 160]

        def work(variables):
            how = {"ranks": 2, "back_end": "emulated", "environment": variables}
            answer("generate", model, requests, *options, **how)

        traces = traces_of(work, EMULATED_NCCL_VERSION="23007")
        return [lines_of(trace, "connect") for trace in traces]

    def test_no_request_makes_a_connection_that_warm_up_has_not(self):
        sampler = {"temperature": 1, "top_p": 0.9, "seed": 1, "max_tokens": 2}
        requests = [
            {"prompt": [3] * 160, **sampler, "logprobs": 20},
            {"prompt": [5] * 40, **sampler, "prompt_logprobs": 5},
        ]
        model = self.model("deepseek-dense", max_position_embeddings=256)
        after_warm_up = self.connections(model, [])
        self.assertIn(["to", "rank", "1"], after_warm_up[0])
        self.assertEqual(self.connections(model, requests), after_warm_up)

    def registered(self, slots, **settings):
        """Whether a job with slots[i] ranks on host i registers graph buffers, and a window."""

        def work(variables):
            bench = command("bench", self.model(), *BENCH, "--max-batch", 1, back_end="emulated")
            words = ["env", *(f"{name}={value}" for name, value in variables.items()), *bench]
            with (
                Hosts(Path(tempfile.mkdtemp(dir=self.folder)), len(slots)) as hosts,
                Job(hosts.mpirun(slots, words), slots[0], NO_GRACE) as job,
            ):
                self.assertEqual(job.process.wait(60), 0, job.log())

        trace = traces_of(work, EMULATED_NCCL_VERSION="23007", **settings)[-1]
        return lines_of(trace, "graph-register") != [["0"]], bool(lines_of(trace, "symmetric"))

    def test_between_nodes_no_buffer_is_registered_unless_the_user_asks(self):
        self.assertEqual(self.registered([2]), (True, True))
        self.assertEqual(self.registered([1, 1]), (False, False))
        asked = {"NCCL_GRAPH_REGISTER": 1, "NCCL_WIN_ENABLE": 1}
        self.assertEqual(self.registered([1, 1], **asked), (True, True))
