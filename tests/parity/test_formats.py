"""The format that each matrix gets at each rank count, and its staged rows; see staged_rows.c."""

import subprocess
import tempfile
import unittest
from typing import NamedTuple

from tests.parity import checkpoints
from tests.parity.models import fp8, hybrid, quantised
from tests.support import program

RANK_COUNTS = (1, 2, 3, 5)


class Matrix(NamedTuple):
    ranks: int
    rank: int
    layer: int
    module: str
    format: str
    predicted: str  # from the config alone


# model: {(ranks, layer, the end of a module's name): its formats on those ranks}
EXPECTED = {
    "qwen2-awq": {
        (1, 0, "q_proj"): {"int4 64"},
        (1, 1, "q_proj"): {"bf16"},  # the keys are not quantised
        (2, 0, "o_proj"): {"int4 64 gathered"},  # heads are padded
        (3, 0, "down_proj"): {"int4 64", "int4 128"},  # two groups, or one
    },
    "llama-gptq-act-order": {
        (1, 0, "q_proj"): {"int4 64 gathered"},
        (1, 1, "q_proj"): {"bf16"},  # three orders
        (2, 0, "down_proj"): {"int4 64"},  # its order is folded into the gate and up
        (2, 0, "o_proj"): {"int4 32 gathered", "int4 64 gathered"},
        (5, 0, "o_proj"): {"bf16"},  # padding its groups would take more memory
        (2, -1, "lm_head"): {"int4 64 gathered"},
    },
    "phi3-gptq-v2": {
        (3, 0, "qkv_proj"): {"int4 32"},
        (3, 0, "o_proj"): {"int4 128"},
        (3, 0, "down_proj"): {"int4 128"},
        (1, 1, "down_proj"): {"bf16"},
    },
    "deepseek-compressed-tensors": {
        (2, 0, "q_b_proj"): {"fp8 128 blocks activations"},
        (5, 0, "q_b_proj"): {"fp8 128 blocks activations", "fp8 128 activations"},
        (2, 0, "mlp.down_proj"): {"mxfp4 32"},
        (2, 1, "*.gate_proj"): {"int4 32 gathered"},
        (2, 2, "*.gate_proj"): {"bf16"},  # one expert is not quantised
        (1, 2, "*.down_proj"): {"int4 32"},
    },
    "qwen3-moe-mxfp4": {
        (2, 0, "o_proj"): {"mxfp4 32", "mxfp4 32 gathered"},
        (5, 0, "*.down_proj"): {"mxfp4 32"},
    },
    "llama-modelopt-fp8": {(2, 0, "down_proj"): {"fp8 activations"}, (2, 1, "down_proj"): {"bf16"}},
    "qwen3-fp8-blocks": {(2, 0, "o_proj"): {"fp8 128 activations", "fp8 128 gathered activations"}},
    "llama-fp8-1536": {(5, 0, "gate_proj"): {"fp8 128 blocks activations"}},
    "qwen3-next-fp8": {
        (3, 0, "in_proj_qkvz"): {"fp8 128 blocks activations"},
        (3, 0, "in_proj_ba"): {"bf16"},
        (2, 1, "q_proj"): {"fp8 128 blocks activations"},
    },
    "qwen3.5-fp8": {(2, 0, "in_proj_qkv"): {"fp8 128 activations"}, (2, 0, "in_proj_b"): {"bf16"}},
}


class Formats(unittest.TestCase):
    def matrices(self, name):
        with tempfile.TemporaryDirectory() as folder:
            command = [program.BUILD / "tests" / "staged_rows", checkpoints.write(name, folder)]
            done = subprocess.run(
                [*command, *map(str, RANK_COUNTS)], capture_output=True, text=True
            )
        self.assertEqual(done.returncode, 0, done.stderr)
        return [Matrix(*line) for line in program.json_lines(done.stdout)]

    def test_every_quantised_model(self):
        hybrids = [name for name in hybrid.QUANTISED_MODELS if name in EXPECTED]
        for name in [*quantised.MODELS, *fp8.MODELS, *fp8.WIDE_MODELS, *hybrids]:
            with self.subTest(name):
                matrices = self.matrices(name)
                for (ranks, layer, module), expected in EXPECTED.get(name, {}).items():
                    in_layer = [one for one in matrices if (one.ranks, one.layer) == (ranks, layer)]
                    found = {one.format for one in in_layer if one.module.endswith(module)}
                    self.assertEqual(found, expected, (ranks, layer, module))
                # Only the tensors can say how g_idx scatters a matrix's columns.
                for one in matrices:
                    if name != "llama-gptq-act-order" or "self_attn" not in one.module:
                        self.assertEqual(one.format, one.predicted, one)
