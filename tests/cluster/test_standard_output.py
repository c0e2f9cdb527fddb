"""Under mpirun, which owns standard output, results that are lost make the job fail."""

import json
import os
import signal
import subprocess

from tests.program.scratch import ScratchCase
from tests.support.program import MPI_ENVIRONMENT, command, json_lines

REQUESTS = [{"id": f"{i}" * 20000, "prompt": [1], "max_tokens": 1} for i in range(6)]
NOTICE = "go through the launcher"


class StandardOutput(ScratchCase):
    def setUp(self):
        super().setUp()
        requests, self.path = self.folder / "requests.jsonl", self.folder / "answers"
        requests.write_text("".join(json.dumps(request) + "\n" for request in REQUESTS))
        self.checkpoint = self.model(tokenizer=True)
        words = ["generate", self.checkpoint, "--input", requests]
        self.generate = command(*words, ranks=2, back_end="cpu")

    def shell(self, script, job):
        """Runs a script in which "$@" is the job."""
        return subprocess.run(
            ["bash", "-c", script, "bash", *job],
            env={**os.environ, **MPI_ENVIRONMENT},
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=600,
        )

    def test_redirections_work_as_for_any_program(self):
        done = self.shell('{ echo 1 && "$@" && echo 2; } > answers', self.generate)
        self.assertEqual(done.returncode, 0, done.stderr)
        first, *answers, last = json_lines(self.path.read_text())
        self.assertEqual((first, last), (1, 2))
        self.assertNotIn(NOTICE, done.stderr)
        self.assertEqual([answer["id"] for answer in answers], [each["id"] for each in REQUESTS])

        mpirun, *rest = self.generate
        done = self.shell('"$@" >> answers 2>&1', [mpirun, "--tag-output", *rest])
        self.assertEqual((done.returncode, self.path.read_text().count("usage")), (0, 12))

    def test_a_rank_may_redirect_its_own_output(self):
        wrapper = ["bash", "-c", '"$@" >> answers', "bash"]
        done = self.shell('"$@" > log', [*self.generate[:4], *wrapper, *self.generate[4:]])
        self.assertEqual((done.returncode, len(json_lines(self.path.read_text()))), (0, 6))
        self.assertNotIn(NOTICE, done.stderr)

    def test_a_notice_appears_only_where_a_loss_would_go_unnoticed(self):
        mpirun, *rest = self.generate
        wrapper = ["bash", "-c", '"$@" | cat', "bash"]
        for job, is_unchecked in (
            (self.generate[4:], False),
            (self.generate, False),
            ([mpirun, "--tag-output", *rest], True),
            ([*self.generate[:4], *wrapper, *self.generate[4:]], True),
        ):
            done = self.shell('"$@"', job)
            self.assertEqual((done.returncode, NOTICE in done.stderr), (0, is_unchecked), job)

    def test_a_full_device_fails_every_command(self):
        for job in (
            self.generate,
            [self.generate[0], "--tag-output", *self.generate[1:]],
            command("tokenize", self.checkpoint, "--prompt", "a", ranks=2),
            command("plan", self.checkpoint, ranks=2),
        ):
            done = self.shell('"$@" > /dev/full', job)
            self.assertEqual((done.returncode, "No space left" in done.stderr), (1, True))

    def test_a_closed_pipe_is_reported(self):
        done = self.shell('"$@" | true; exit ${PIPESTATUS[0]}', self.generate)
        self.assertEqual(done.returncode, 1)
        self.assertIn("cannot write the results: Broken pipe", done.stderr)

    def test_a_file_that_stops_growing(self):
        """The file is nearly at the size limit, which is too large to hinder MPI's own files."""
        limit_kib = 1 << 20
        script = f'trap "" {int(signal.SIGXFSZ)}; ulimit -f {limit_kib}; "$@" >> answers'
        for options in [], ["--output", "/dev/stdout"]:
            with self.path.open("wb") as file:
                file.truncate(1024 * limit_kib - 120000)  # sparse, and only the last answer is cut
            done = self.shell(script, [*self.generate, *options, "--rank-timeout", "4"])
            self.assertEqual(done.returncode, 1, done.stderr)
            self.assertIn("mpirun has not written all the results", done.stderr)
