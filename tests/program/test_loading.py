"""Checkpoints as publishers really store them."""

import re
from pathlib import Path

from tests.program.scratch import ScratchCase, edit_header
from tests.support.program import answer, run

REQUEST = {"prompt": [5, 9, 2], "max_tokens": 4, "temperature": 0, "logprobs": True}


def reads_so_far():
    """Counts the read system calls of this process and its finished children."""
    return int(re.search(r"syscr: (\d+)", Path("/proc/self/io").read_text())[1])


class Loading(ScratchCase):
    def test_a_tied_matrix_stored_as_the_head(self):
        model = self.model()
        expected = answer("generate", model, [REQUEST], back_end="cpu")
        edit_header(
            model / "model.safetensors",
            lambda header: header.update(
                {"lm_head.weight": header.pop("model.embed_tokens.weight")}
            ),
        )
        self.assertEqual(answer("generate", model, [REQUEST], back_end="cpu"), expected)

    def test_short_rows_are_not_read_one_by_one(self):
        if not Path("/proc/self/io").exists():
            self.skipTest("this kernel does not count reads")
        model, reads = self.model(), []
        for weights in (["--dummy-weights"], []):
            before = reads_so_far()
            done = run(
                "bench",
                model,
                "--context",
                1,
                "--batch",
                1,
                "--repeats",
                1,
                *weights,
                back_end="cpu",
            )
            self.assertEqual(done.returncode, 0, done.stderr)
            reads.append(reads_so_far() - before)
        self.assertLess(reads[1] - reads[0], 400)  # its matrices have some 1,600 rows
