"""The limits on the memory of bodies and responses, and running out of memory."""

import contextlib
import json
import os
import re
import resource
from pathlib import Path

from tests.serve.server import END, Server, ServerCase, events_of, raw_request, read_reply
from tests.support.program import answer

PATH = "/v1/completions"
SCORED = {"prompt": [97] * 400, "prompt_logprobs": 20, "max_tokens": 1}  # 0.55 MiB for each choice
LONG_TOKEN = END + 4  # 90 bytes of text


def memory_bytes(server, name):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return 1024 * int(re.search(rf"{name}:\s+(\d+)", status)[1])


def wake_ups_of_the_large_pool(server):
    """Those workers are the only threads that have a lower priority than the main one."""
    usual = os.getpriority(os.PRIO_PROCESS, server.process.pid)
    return sum(
        int(count)
        for thread in Path(f"/proc/{server.process.pid}/task").iterdir()
        if os.getpriority(os.PRIO_PROCESS, int(thread.name)) > usual
        for count in re.findall(r"ctxt_switches:\s+(\d+)", (thread / "status").read_text())
    )


class Defaults(ServerCase):
    def test_what_would_take_gigabytes_is_refused(self):
        many = SCORED | {"prompt": [97] * 1600, "n": 128}
        with Server(self.model) as server:
            before = memory_bytes(server, "VmHWM")
            objects = b'{"prompt": [' + b"{}," * (1 << 20) + b"{}]}"
            self.assert_refusal(server.call(PATH, objects), 400, "too many values")
            for stream in False, True:
                refused = server.call(PATH, many | {"stream": stream})
                self.assert_refusal(refused, 400, "--max-response")
            self.assertLess(memory_bytes(server, "VmHWM") - before, 100 << 20)
            server.wait_until_empty()

    def test_a_line_of_generate_has_the_same_limit_and_text_does_not_count(self):
        short = {"prompt": "a", "max_tokens": 1}
        lines = [short | {"metadata": [{}] * 300000}, short | {"metadata": '"' + "{}," * 300000}]
        refused, answered = answer("generate", self.model, lines, status=1, back_end="cpu")
        self.assertIn("too many values", json.dumps(refused))
        self.assertNotIn("error", answered)

    def test_a_response_takes_little_more_memory_than_its_size(self):
        with Server(self.model) as server:
            server.complete(**SCORED)
            before = memory_bytes(server, "VmHWM")
            size = len(server.call(PATH, SCORED | {"n": 16}).text)
            self.assertGreater(size, 8 << 20)
            self.assertLess(memory_bytes(server, "VmHWM") - before, 3 * size)

    def test_a_worker_writes_large_chunks_and_keeps_the_order(self):
        fields = SCORED | {"n": 3, "max_tokens": 60, "ignore_eos": True, "seed": 1, "echo": True}
        fields |= {"logprobs": 1, "return_token_ids": True}
        with Server(self.model, "--max-batch", 2) as server:
            server.complete(prompt="a")
            before = wake_ups_of_the_large_pool(server)
            chunks = [chunk["choices"][0] for chunk in server.complete(**fields, stream=True)]
            self.assertGreater(wake_ups_of_the_large_pool(server), before)
            whole = server.complete(**fields)["choices"]
        for choice in whole:
            own = [chunk for chunk in chunks if chunk["index"] == choice["index"]]
            self.assertEqual(own[0]["prompt_logprobs"], choice["prompt_logprobs"])
            self.assertEqual([t for chunk in own for t in chunk["token_ids"]], choice["token_ids"])
            offsets = [offset for chunk in own for offset in chunk["logprobs"]["text_offset"]]
            self.assertEqual(offsets, choice["logprobs"]["text_offset"])

    def test_a_failed_allocation_gives_503(self):
        with Server(self.model) as server:
            server.complete(**SCORED, n=2)
            limit = memory_bytes(server, "VmData") + (10 << 20)
            _, hard = resource.prlimit(server.process.pid, resource.RLIMIT_DATA)
            resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (limit, hard))
            self.assert_refusal(server.call(PATH, SCORED | {"n": 24}), 503, "out of memory")
            events = server.complete(**SCORED, n=24, stream=True)
            self.assertTrue(len(events) == 24 or "out of memory" in events[-1]["error"]["message"])
            self.assert_refusal(server.call("/tokenize", {"prompt": "a" * (4 << 20)}), 503)
            server.complete(prompt="a")


class SmallLimits(ServerCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.share("--max-response", "2MiB", "--max-body", "512KiB", "--max-batch", 16)

    def tearDown(self):
        self.server.wait_until_empty()
        self.server.complete(**SCORED, n=3)

    def test_generation_stops_at_the_limit_unless_it_is_streamed(self):
        fields = {"prompt": "a", "n": 16, "logprobs": 20, "ignore_eos": True}
        refused = self.server.call(PATH, fields | {"max_tokens": 60000})
        self.assert_refusal(refused, 400, "--max-response")
        stream = self.server.call(PATH, fields | {"max_tokens": 250, "stream": True}).text
        self.assertGreater(len(stream), 2 << 20)
        self.assertNotIn("error", events_of(stream)[-1])

    def test_long_tokens(self):
        echo = {"echo": True, "max_tokens": 1}
        for path, body, words in (
            ("/detokenize", {"tokens": [LONG_TOKEN] * 30000}, "--max-body"),
            (PATH, echo | {"prompt": [[LONG_TOKEN] * 15000] * 2}, "--max-body"),
            (
                PATH,
                echo | {"prompt": [LONG_TOKEN] * 100, "logprobs": 0, "n": 100},
                "--max-response",
            ),
        ):
            self.assert_refusal(self.server.call(path, body), 400, words)

    def test_responses_share_a_limit(self):
        waiting = SCORED | {"n": 3, "max_tokens": 60000, "ignore_eos": True}
        with contextlib.ExitStack() as stack:
            blocker = {
                "prompt": "a",
                "n": 16,
                "max_tokens": 60000,
                "ignore_eos": True,
                "stream": True,
            }
            stack.enter_context(self.server.connect(raw_request(PATH, blocker)))
            self.server.wait_until(num_requests_running=16)
            for _ in range(4):
                connection = self.server.connect(raw_request(PATH, waiting | {"stream": True}))
                self.assertEqual(read_reply(stack.enter_context(connection)).status, 200)
            self.assert_refusal(self.server.call(PATH, waiting), 429, "large responses")
