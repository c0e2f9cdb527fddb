"""vLLM's options, and the ranks that --tensor-parallel-size starts."""

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
from pathlib import Path

from tests.cluster.jobs import is_alive
from tests.program.test_help import error_of
from tests.serve.server import Server, ServerCase, bearer, raw_request, read_reply
from tests.support.program import MPI_ENVIRONMENT, ROOT, command, json_lines, run, wait_for

# A user has not told Open MPI that root may run it.
AS_A_USER = {"OMPI_ALLOW_RUN_AS_ROOT": "", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": ""}


def descendants(process):
    children = Path(f"/proc/{process}/task/{process}/children").read_text().split()
    return [each for child in children for each in [int(child), *descendants(child)]]


class Options(ServerCase):
    def test_a_line_from_a_model_card_sets_the_engine_up(self):
        line = """--max-model-len 2k --max_num_seqs=3 --max-num-batched-tokens 64 -tp 1 -pp 1
            --kv-cache-dtype fp8_e4m3 --dtype auto --gpu-memory-util 0.9 --trust-remote-code
            --enable-prefix-caching --enable-auto-tool-choice --tool-call-parser hermes
            --limit-mm-per-prompt.image 0 --speculative-config '{"method": "ngram"}'
            --speculative-config.num_speculative_tokens 2 --revision main
            --served-model-name first second"""
        with Server(f"--model={self.model}", *shlex.split(line)) as server:
            self.assertIn("in fp8; context up to 2000, batch up to 3", server.log())
            self.assertIn("Ignored  --trust-remote-code, --limit-mm-per-prompt;", server.log())
            models = json.loads(server.call("/v1/models").text)["data"]
            self.assertEqual([model["id"] for model in models], ["first", "second"])
            reply = server.complete(
                model="second", prompt="ababababab", max_tokens=20, logit_bias={97: 100}
            )
            self.assertEqual(reply["model"], "first")
            metrics = server.metrics()
            drafts = metrics["spec_decode_num_drafts_total"]
            self.assertTrue(drafts < metrics["spec_decode_num_draft_tokens_total"] <= 2 * drafts)

    def test_the_rest_is_refused_with_the_nearest_thing(self):
        for line, advice in [
            ("--kv-cache-dtype fp8_e5m2", "--kv-dtype"),
            ("--dtype float32", "--weights"),
            ("--pipeline_parallel_size 2", "--tensor-parallel-size"),
            ("--max-model-len 0", "--max-model-len"),
            ("--gpu-memory-utilization 90", "up to 1"),
            ("--speculative-config.method medusa", "--draft"),
            ("--speculative-config [", "JSON object"),
            ("-dp 2 --replicas 3", "differ"),
            ("-tp 1M -dp 1M", "at most"),
        ]:
            self.assertIn(advice, error_of("serve", "m", *line.split()))
        self.assertIn("--ranks", error_of("plan", "m", "--tensor-parallel-size", "2"))

    def test_the_manual_lists_every_option(self):
        names = set(re.findall(r'RULE\("([\w-]+)"', (ROOT / "launch/cli/vllm.c").read_text()))
        listed = set(re.findall(r"`--([\w-]+)", (ROOT / "docs/vllm.md").read_text()))
        self.assertGreater(len(names), 50)
        self.assertEqual(names - listed, set())

    def test_the_memory_share_is_a_bound(self):
        done = run("generate", self.model, "--prompt", "a", "--gpu-memory-utilization", "0.00001")
        self.assertEqual(done.returncode, 1)
        self.assertRegex(done.stderr, "does not fit.*--gpu-memory-utilization")


class LocalRanks(ServerCase):
    def test_a_server_hides_its_key_and_drains(self):
        options = ["-tp", 2, "--api-key", "hunter2", "--served-model-name", ":"]
        with Server(self.model, *options, environment=AS_A_USER) as server:
            processes = [server.process.pid, *descendants(server.process.pid)]
            self.assertEqual(len(processes), 4)  # with mpirun
            for process in processes:
                self.assertNotIn(b"hunter2", Path(f"/proc/{process}/cmdline").read_bytes())
            self.assertEqual(server.call("/v1/models").status, 401)
            self.assertIn('"id":":"', server.call("/v1/models", None, bearer("hunter2")).text)

            body = {"prompt": "a", "max_tokens": 40, "ignore_eos": True, "stream": True}
            request = raw_request("/v1/completions", body, "Authorization: Bearer hunter2")
            with server.connect(request) as connection:
                reply = read_reply(connection)
                server.process.send_signal(signal.SIGTERM)
                self.assertIn(b'"finish_reason":"length"', reply.read())
            self.assertEqual(server.process.wait(60), 0)
            self.assertIn("Draining", server.log())

    def test_rank_0_has_the_input_the_output_and_the_status(self):
        lines = json.dumps({"prompt": "a", "max_tokens": 2}) + "\nnot JSON\n"
        done = run("generate", self.model, "--input", "-", "-dp", 2, stdin=lines)
        self.assertEqual(done.returncode, 1)
        self.assertEqual(["error" in line for line in json_lines(done.stdout)], [False, True])
        self.assertIn("Replicas 2, of 1 rank each", done.stderr)
        self.assertEqual(done.stderr.count("lockstep: 1 of 2 requests failed"), 1)

    @contextlib.contextmanager
    def job_whose_mpirun_hangs(self):
        """Stops mpirun, as if it had deadlocked. On leaving, checks that no process is left."""
        with subprocess.Popen(
            command("generate", self.model, "--input", "-", "-tp", 2),
            env={**os.environ, **MPI_ENVIRONMENT},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        ) as job:
            own_input = os.readlink(f"/proc/{job.pid}/fd/0")
            wait_for(lambda: len(descendants(job.pid)) == 3, "the ranks")
            processes = mpirun, rank_0, _ = descendants(job.pid)
            input_link = f"/proc/{rank_0}/fd/0"
            wait_for(lambda: os.readlink(input_link) == own_input, "rank 0 to take the input")
            os.kill(mpirun, signal.SIGSTOP)
            try:
                yield job
                wait_for(lambda: not any(map(is_alive, processes)), "mpirun and the ranks to end")
            finally:
                for process in filter(is_alive, processes):
                    os.kill(process, signal.SIGKILL)

    def test_the_ranks_end_with_the_process_that_started_them(self):
        with self.job_whose_mpirun_hangs() as job:
            job.kill()

    def test_ctrl_c_ends_a_job_whose_mpirun_hangs(self):
        with self.job_whose_mpirun_hangs() as job:
            job.send_signal(signal.SIGINT)
            self.assertEqual(job.wait(60), -signal.SIGINT)

    def test_ctrl_c_ends_the_job_as_it_would_one_process(self):
        endless = ["--prompt", "a", "--max-tokens", 60000, "--logit-bias", '{"97": 100}']
        with subprocess.Popen(
            command("generate", self.model, *endless, "-tp", 2),
            env={**os.environ, **MPI_ENVIRONMENT},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        ) as job:
            self.assertEqual(job.stdout.read(1), b"a")
            job.send_signal(signal.SIGINT)
            self.assertNotIn(b"lockstep:", job.communicate(timeout=60)[1])
        self.assertEqual(job.returncode, -signal.SIGINT)

    def test_a_launcher_must_start_as_many_ranks(self):
        done = run("serve", self.model, "-tp", 4, ranks=2)
        self.assertEqual(done.returncode, 2)
        self.assertIn("needs 4 ranks, but the launcher has started 2", done.stderr)
