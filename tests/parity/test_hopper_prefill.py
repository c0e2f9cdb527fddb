"""Whole models against transformers, with a check that their prefill runs on hopper_prefill.cu.

The other parity tests on the emulator use that kernel too, wherever their heads are wide enough.
"""

import tempfile
import unittest
from pathlib import Path

from tests.parity import reference
from tests.parity.runs import STRIPE, Runs
from tests.parity.test_8_bits import COARSENESS, rms_error
from tests.support import program

MODEL = "llama3"  # three KV heads, so every rank of two or three has a share
LAYERS = 2


def wgmma_launches(trace):
    """Counts the kernels that used wgmma, except the one with which start-up checks it."""
    return trace.split().count("wgmma") - 1


class Emulated(Runs, unittest.TestCase):
    back_end = "emulated"

    def generator(self, model, ranks, *options):
        """Also checks by the emulator's trace that every rank prefills with wgmma."""

        def generate(requests):
            with tempfile.TemporaryDirectory() as folder:
                variables = {"EMULATED_TRACE": folder, "LOCKSTEP_EMULATED_GPU": "90,3"}
                how = {"ranks": ranks, "back_end": self.back_end, "environment": variables}
                answers = program.answer("generate", model, requests, *options, **how)
                launches = [wgmma_launches(path.read_text()) for path in Path(folder).iterdir()]
            self.assertEqual(len(launches), ranks)
            self.assertGreaterEqual(min(launches), LAYERS)
            return answers

        return generate

    def check_8_bits(self, kv_type, ranks, *options):
        folder, expected = self.tiny_model(MODEL)
        error = rms_error(expected, self.generator(folder, ranks, "--kv-dtype", kv_type, *options))
        self.assertLess(error, COARSENESS[kv_type] * expected["prompt_bf16_error"]["rms"])

    def test_bf16(self):
        self.compare(reference.judge, *self.tiny_model(MODEL), (1,))

    def test_int8_striped(self):
        self.check_8_bits("int8", 2, *STRIPE)
