"""Whole models against transformers, with a check that their prefill runs on hopper_prefill.cu.

The other parity tests on the emulator use that kernel too, wherever their heads are wide enough.
"""

import unittest

from tests.parity import reference
from tests.parity.runs import STRIPE, Runs
from tests.parity.test_8_bits import COARSENESS, rms_error

MODEL = "llama3"  # three KV heads, so every rank of two or three has a share
LAYERS = 2


def wgmma_launches(trace):
    """Counts the kernels that used wgmma, except the one with which start-up checks it."""
    return trace.count("wgmma") - 1


class Emulated(Runs, unittest.TestCase):
    back_end = "emulated"

    def generator(self, model, ranks, *options):
        """Also checks by the emulator's trace that every rank prefills with wgmma."""

        def check(trace, _):
            self.assertGreaterEqual(wgmma_launches(trace), LAYERS)

        return self.traced_generator(check, model, ranks, *options)

    def check_8_bits(self, kv_type, ranks, *options):
        folder, expected = self.tiny_model(MODEL)
        error = rms_error(expected, self.generator(folder, ranks, "--kv-dtype", kv_type, *options))
        self.assertLess(error, COARSENESS[kv_type] * expected["prompt_bf16_error"]["rms"])

    def test_bf16(self):
        self.compare(reference.judge, *self.tiny_model(MODEL), (1,))

    def test_int8_striped(self):
        self.check_8_bits("int8", 2, *STRIPE)
