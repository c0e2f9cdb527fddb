"""A model with DeepSeek's latents and many heads against transformers, through hopper_mla.cu."""

import itertools
import unittest

from tests.parity import reference
from tests.parity.runs import STRIPE, Runs
from tests.support.program import THOROUGH

MODEL = "deepseek-51-heads"


def graphs_with_wgmma(trace):
    """Counts the decode graphs that used wgmma. The trace has a line "ran" at the end of each."""
    words = [line.split()[0] for line in trace if line.startswith(("wgmma", "ran"))]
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
    if not THOROUGH:
        rank_counts, striped_ranks = (1, 3), (2,)

    def generator(self, model, ranks, *options):
        """Also checks by the emulator's trace that every rank decodes with wgmma."""

        def check(trace, requests):
            # A request's first token comes from its prefill.
            decode_steps = max(request["max_tokens"] for request in requests) - 1
            self.assertGreaterEqual(graphs_with_wgmma(trace), decode_steps)

        return self.traced_generator(check, model, ranks, *options)


class Gpu(ManyHeads, unittest.TestCase):
    back_end = "gpu"
    rank_counts = (1,)
    striped_ranks = (2,)
