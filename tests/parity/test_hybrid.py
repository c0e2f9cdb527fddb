"""The hybrid models against transformers, by the criteria of reference.py. They take turns over the
rank counts, and LOCKSTEP_THOROUGH runs them all."""

import unittest

from tests.parity import reference
from tests.parity.models import hybrid
from tests.parity.runs import STRIPE, Runs
from tests.parity.test_parity import BEAM_SCHEDULES
from tests.parity.test_sublayers import SEQUENCE_PARALLEL
from tests.support.program import THOROUGH, only_if_thorough


class Hybrids(Runs):
    rank_counts = (1, 2, 3)
    quick_cases = ()  # a model, the rank counts, and options

    def test_logprobs(self):
        names = [*hybrid.MODELS, *hybrid.QUANTISED_MODELS]
        thorough_cases = [
            *((name, self.rank_counts) for name in names),
            *((name, self.rank_counts[1:], *STRIPE) for name in hybrid.MODELS),
            *((name, self.rank_counts, "--deterministic") for name in names),
            *((name, (3,), *SEQUENCE_PARALLEL) for name in names if self.back_end != "cpu"),
        ]
        for turn, (name, *case) in enumerate(thorough_cases if THOROUGH else self.quick_cases):
            with self.subTest(name):
                self.compare(reference.judge, *self.tiny_model(name), *case, turn=turn)

    def check_beams(self, rank_counts, *options, turn=0):
        run = (reference.judge_beams, *self.tiny_model("qwen3.5"), rank_counts, *options)
        self.compare(*run, turn=turn, schedules=BEAM_SCHEDULES)

    @only_if_thorough
    def test_beams_at_every_rank_count(self):
        self.check_beams(self.rank_counts)
        self.check_beams(self.rank_counts[1:], *STRIPE, turn=1)


class Cpu(Hybrids, unittest.TestCase):
    back_end = "cpu"
    rank_counts = (1, 2, 3, 5)
    quick_cases = (
        ("qwen3-next", (1, 3)),
        ("qwen3.5", (5,), "--deterministic"),
        ("qwen3.5-moe", (3,), *STRIPE),
        ("qwen3.5-fp8", (1,)),
        ("qwen3-next-awq", (2,)),
    )

    def test_beams(self):
        self.check_beams((2,), *STRIPE, turn=1)

    def test_prompt_logprobs(self):
        self.compare(reference.judge_prompts, *self.tiny_model("qwen3.5"), (1,), turn=1)


class Emulated(Hybrids, unittest.TestCase):
    back_end = "emulated"
    quick_cases = (("qwen3-next", (3,), *STRIPE, *SEQUENCE_PARALLEL),)


class Gpu(Hybrids, unittest.TestCase):
    back_end = "gpu"
    quick_cases = (
        ("qwen3.5-moe", (1,)),
        ("qwen3-next", (2,), *SEQUENCE_PARALLEL),
        ("qwen3.5-fp8", (1,)),
    )
