"""`generate --output` resumes where it stopped, and never overwrites other contents."""

import fcntl
import json
import os
import subprocess

from tests.program.scratch import ScratchCase
from tests.support.program import MPI_ENVIRONMENT, command, json_lines, run

REQUESTS = [{"id": i, "prompt": [1, 2 + i], "max_tokens": 9, "seed": i} for i in range(5)]


class Resume(ScratchCase):
    def setUp(self):
        super().setUp()
        self.checkpoint, self.path = self.model(), self.folder / "answers.jsonl"

    def generate(self, requests=REQUESTS, *options, model=None, output=None):
        return run(
            *["generate", model or self.checkpoint, "--input", "-", "--max-batch", 1],
            *["--output", output or self.path, *options],
            stdin="".join(json.dumps(request) + "\n" for request in requests),
            back_end="cpu",
        )

    def test_from_any_point(self):
        self.assertEqual(self.generate().returncode, 0)
        whole = self.path.read_bytes()
        line = whole.index(b"\n") + 1
        for cut in 0, 5, line - 1, line, line + 40, len(whole) - 1, len(whole):
            self.path.write_bytes(whole[:cut])
            done = self.generate()
            self.assertEqual((done.returncode, self.path.read_bytes()), (0, whole), done.stderr)
            self.assertEqual("Resuming" in done.stderr, cut >= line)

    def test_more_requests_are_added_and_old_failures_still_count(self):
        self.assertEqual(self.generate([{"prompt": []}, REQUESTS[0]]).returncode, 1)
        done = self.generate([{"prompt": []}, *REQUESTS])
        self.assertIn("1 of 6 requests failed", done.stderr)
        self.assertEqual([a["id"] for a in json_lines(self.path.read_text())], [None, *range(5)])

    def test_other_contents_are_left_alone(self):
        self.generate()
        ours = self.path.read_bytes()[:-3]
        changed = [*REQUESTS[:2], REQUESTS[2] | {"seed": 9}, *REQUESTS[3:]]
        for contents, attempt in (
            (ours, lambda: self.generate(changed)),
            (ours, lambda: self.generate(REQUESTS[:3])),
            (ours, lambda: self.generate(REQUESTS, "--top-k", 3)),
            (ours, lambda: self.generate(REQUESTS, "--kv-dtype", "fp8")),
            (ours, lambda: self.generate(model=self.model("llama2"))),
            (ours[:60] + b"\n", self.generate),
            (b'{"id": 0, "text": ""}\n', self.generate),
            (b"notes", self.generate),
        ):
            self.path.write_bytes(contents)
            done = attempt()
            self.assertEqual((done.returncode, self.path.read_bytes()), (1, contents))
            self.assertIn("name another --output", done.stderr)

    def test_one_job_at_a_time(self):
        with self.path.open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            self.assertIn("another job", self.generate().stderr)

    def test_a_full_disk_is_an_error_and_the_job_can_resume(self):
        full = self.generate(output="/dev/full")
        self.assertEqual((full.returncode, "No space left" in full.stderr), (1, True))

        requests = self.folder / "requests.jsonl"
        requests.write_text((json.dumps({"prompt": [1], "id": "x" * 30000}) + "\n") * 5)
        words = ["generate", self.checkpoint, "--input", requests, "--output", self.path]
        limited = subprocess.run(
            ["prlimit", "--fsize=100000", *command(*words, "--max-tokens", 1, back_end="cpu")],
            env={**os.environ, **MPI_ENVIRONMENT},
            capture_output=True,
            text=True,
        )
        self.assertEqual((limited.returncode, "too large" in limited.stderr), (1, True))
        self.assertIn("Resuming 3 of 5", run(*words, "--max-tokens", 1, back_end="cpu").stderr)
        self.assertEqual(len(json_lines(self.path.read_text())), 5)
