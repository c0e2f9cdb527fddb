"""A model with DeepSeek's latents and many heads against transformers, through hopper_mla.cu."""

import itertools
import tempfile
import unittest
from pathlib import Path

from tests.parity import reference
from tests.parity.runs import STRIPE, Runs
from tests.support import program

MODEL = "deepseek-51-heads"


def graphs_with_wgmma(trace):
    """Counts the decode graphs that used wgmma. The trace has a line "ran" at the end of each."""
    words = [line.split()[0] for line in trace.splitlines() if line.startswith(("wgmma", "ran"))]
    return list(itertools.pairwise(words)).count(("wgmma", "ran"))


class ManyHeads(Runs):
    rank_counts = (1, 2, 3)
    striped_ranks = (2, 3)

    def test_replicated_and_striped(self):
        run = (reference.judge, *self.tiny_model(MODEL))
        self.compare(*run, self.rank_counts)
        self.compare(*run, self.striped_ranks, *STRIPE)


class Emulated(ManyHeads, unittest.TestCase):
    back_end = "emulated"

    def generator(self, model, ranks, *options):
        """Also checks by the emulator's trace that every rank decodes with wgmma."""

        def generate(requests):
            with tempfile.TemporaryDirectory() as folder:
                variables = {"EMULATED_TRACE": folder, "LOCKSTEP_EMULATED_GPU": "90,3"}
                how = {"ranks": ranks, "back_end": self.back_end, "environment": variables}
                answers = program.answer("generate", model, requests, *options, **how)
                graphs = [graphs_with_wgmma(path.read_text()) for path in Path(folder).iterdir()]
            # A request's first token comes from its prefill.
            decode_steps = max(request["max_tokens"] for request in requests) - 1
            self.assertEqual(len(graphs), ranks)
            self.assertGreaterEqual(min(graphs), decode_steps)
            return answers

        return generate


class Gpu(ManyHeads, unittest.TestCase):
    back_end = "gpu"
    rank_counts = (1,)
    striped_ranks = (2,)
