"""A draft head's logits are those of the speculators library, and an MTP layer's transformers'.

A reference lists the steps with drafts that draft_logits.c takes, each with the logits in fp32.
As in reference.py, the tolerance is twice the error that the library has in bf16.
"""

import os
import random
import subprocess
import tempfile
import unittest
from pathlib import Path

from tests.parity import checkpoints, reference
from tests.parity.runs import note
from tests.support import program
from tests.support.program import THOROUGH

# Each drafter's target. A drafter whose name ends in "mtp" is the target's own MTP layer.
TARGETS = {
    "eagle3-authors": "llama-8-layers",
    "eagle3-speculators": "llama-8-layers",
    "eagle3-specforge": "llama-3-layers",
    "deepseek-v3-mtp": "deepseek-v3",
    "qwen3.5-mtp": "qwen3.5",
    "qwen3-next-mtp": "qwen3-next",
    "glm4-moe-mtp": "glm4-moe",
    "glm4-flash-mtp": "glm4-flash",
}
DRAFT_COUNTS = (1, 3)
# With the usual prompt, two of this target's experts are nearly tied, and rounding picks either.
PROMPT_SEEDS = {"qwen3-next-mtp": 100}


def prompt_of(name):
    """Its prefill takes three chunks, and decoding crosses the edge of a page."""
    seed = PROMPT_SEEDS.get(name, 0)
    return [int(331 * random.Random(seed + index).random()) for index in range(37)]


def write_pair(name, scratch):
    """Returns the folder of the target, and that of the drafter."""
    target = checkpoints.write(TARGETS[name], Path(scratch, "target"))
    return target, target if name.endswith("mtp") else checkpoints.write(name, Path(scratch, name))


def run_drafter(pair, prompt, drafts, back_end="cpu", ranks=1, layout="replicate"):
    """Returns the new tokens and the steps with drafts, of the two requests one after the other."""
    target, drafter = pair
    *launcher, _, _, _ = program.command(ranks=ranks, back_end="cpu")
    name = "draft_logits_emulated" if back_end == "emulated" else "draft_logits"
    draft = "mtp" if drafter == target else drafter
    words = [program.helper_program(name), back_end, layout, target, draft, drafts, *prompt]
    done = subprocess.run(
        [*(program.WITH_GPUS if back_end == "gpu" else []), *launcher, *map(str, words)],
        env=os.environ | program.MPI_ENVIRONMENT,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    lines = program.json_lines(done.stdout)
    tokens = [line["token"] for line in lines if "token" in line]
    return tokens, [line for line in lines if "logits" in line]


class DraftLogits:
    """Mixed into a TestCase."""

    back_end = None
    quick_cases = ()  # the drafter, the drafts for each step, the ranks and the KV layout

    def setUp(self):
        program.command(back_end=self.back_end)  # skips if it was not built

    def check(self, name, drafts, ranks, layout):
        expected = reference.load(name)
        with tempfile.TemporaryDirectory() as scratch:
            pair = write_pair(name, scratch)
            stale = "a model has changed: run make_draft_references.py"
            self.assertEqual(
                [reference.digest(folder) for folder in pair], expected["models"], stale
            )
            tokens, steps = run_drafter(pair, prompt_of(name), drafts, self.back_end, ranks, layout)
        self.assertEqual(tokens, 2 * expected["tokens"])
        errors = []
        for step, exact in zip(steps, 2 * expected["steps"][str(drafts)], strict=True):
            self.assertEqual(
                (step["position"], step["drafts"]), (exact["position"], exact["drafts"])
            )
            errors += reference.differences(step["logits"], exact["logits"])
        ratio = reference.ratio_to_tolerance(errors, expected["bf16_error"])
        note(f"{name} {ratio:.2f}")
        self.assertLessEqual(ratio, 1)

    def test_logits_are_the_references(self):
        setups = [(1, 1, "replicate"), (3, 1, "replicate"), (3, 2, "replicate"), (3, 3, "stripe")]
        thorough_cases = [(name, *setup) for name in TARGETS for setup in setups]
        for case in thorough_cases if THOROUGH else self.quick_cases:
            with self.subTest(case):
                self.check(*case)


class Cpu(DraftLogits, unittest.TestCase):
    back_end = "cpu"
    quick_cases = (
        ("eagle3-authors", 3, 1, "replicate"),
        ("eagle3-speculators", 3, 3, "stripe"),  # it has two query heads
        ("eagle3-specforge", 1, 1, "replicate"),
        ("deepseek-v3-mtp", 3, 1, "replicate"),
        ("qwen3.5-mtp", 3, 1, "replicate"),
        ("glm4-moe-mtp", 3, 1, "replicate"),
    )


class Emulated(DraftLogits, unittest.TestCase):
    back_end = "emulated"
    quick_cases = (("eagle3-specforge", 3, 2, "replicate"),)


class Gpu(Cpu):
    back_end = "gpu"
