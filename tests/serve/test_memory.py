"""The limits on the memory of bodies and responses, and running out of memory."""

import contextlib
import json
import os
import re
import resource
from pathlib import Path

from tests.serve.server import (
    END,
    VOCABULARY,
    Server,
    ServerCase,
    events_of,
    raw_request,
    read_reply,
    write_model,
)
from tests.support.program import answer

PATH = "/v1/completions"
CHAT_PATH = "/v1/chat/completions"
LONG_STOPS = {"stop": ["a" * 1000] * 16, "max_tokens": 1}  # 142 KiB for each prompt
SCORED = {"prompt": [97] * 400, "prompt_logprobs": 20, "max_tokens": 1}  # 0.55 MiB for each choice
LONG_TOKEN = END + 4  # 90 bytes of text


def memory_bytes(server, name):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return 1024 * int(re.search(rf"{name}:\s+(\d+)", status)[1])


def leave_memory(server, spare_bytes):
    limit = memory_bytes(server, "VmData") + spare_bytes
    _, hard = resource.prlimit(server.process.pid, resource.RLIMIT_DATA)
    resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (limit, hard))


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
            in_text = '{"default": [' + "{}," * 300000 + "{}]}"
            schema = {"messages": [{"role": "user", "content": "a"}], "guided_json": in_text}
            self.assert_refusal(server.call(CHAT_PATH, schema), 400, "too many values")
            call = {"function": {"name": "f", "arguments": "[" * (1 << 22)}}
            calling = {"messages": [{"role": "assistant", "tool_calls": [call]}]}
            self.assert_refusal(server.call(CHAT_PATH, calling), 400, "512 MiB")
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
            leave_memory(server, 10 << 20)
            self.assert_refusal(server.call(PATH, SCORED | {"n": 24}), 503, "out of memory")
            events = server.complete(**SCORED, n=24, stream=True)
            self.assertTrue(len(events) == 24 or "out of memory" in events[-1]["error"]["message"])
            self.assert_refusal(server.call("/tokenize", {"prompt": "a" * (4 << 20)}), 503)
            server.complete(prompt="a")


def chat_with_nested_tool(depth, numbers):
    parameters = [1] * numbers
    for _ in range(depth):
        parameters = [parameters]
    tool = {"type": "function", "function": {"name": "f", "parameters": {"a": parameters}}}
    return {"messages": [{"role": "user", "content": "a"}], "tools": [tool]}


class SmallBodies(ServerCase):
    def test_choices_share_their_stop_strings(self):
        with Server(self.model) as server:
            server.complete(prompt=["a"] * 8, n=128, max_tokens=1)
            before = memory_bytes(server, "VmHWM")
            answered = server.complete(prompt=["a"] * 8, n=128, **LONG_STOPS)
            self.assertEqual(len(answered["choices"]), 1024)
            self.assertLess(memory_bytes(server, "VmHWM") - before, 20 << 20)

    def test_what_each_prompt_repeats_is_limited(self):
        prompts = {"prompt": ["a"] * 1000, "max_tokens": 1}
        each_fits = [
            {"stop": ["a" * 1000]},
            {"logit_bias": dict.fromkeys(range(VOCABULARY), 1)},
            {"stop_token_ids": list(range(VOCABULARY))},
        ]
        together = each_fits[0] | each_fits[1] | each_fits[2]
        with Server(self.model) as server:
            for fields in LONG_STOPS, together:
                self.assert_refusal(server.call(PATH, prompts | fields), 400, "fewer prompts")
            salted = prompts | {"cache_salt": "a" * 4097}
            self.assert_refusal(server.call(PATH, salted), 400, "cache_salt", "4096")
            for fields in *each_fits, {"cache_salt": "a" * 4096}:
                self.assertEqual(len(server.complete(**prompts | fields)["choices"]), 1000)

    def test_a_template_cannot_blow_a_conversation_up(self):
        model = write_model(self.folder / "indenting", "{{ tools | tojson(indent=4) }}")
        with Server(model) as server:
            for path in CHAT_PATH, "/tokenize":
                refused = server.call(path, chat_with_nested_tool(200, 2000))
                self.assert_refusal(refused, 400, "the output grows longer than")
            self.assertGreater(
                server.post("/tokenize", chat_with_nested_tool(3, 10000))["count"], 300000
            )

    def test_a_lack_of_memory_gives_503(self):
        endless = {"prompt": "a", "n": 128, "max_tokens": 65000}
        with Server(self.model) as server:
            server.complete(prompt="a")
            leave_memory(server, 10 << 20)
            for path, body in (
                (PATH, LONG_STOPS | {"prompt": ["a"] * 100}),
                (PATH, endless),
                ("/tokenize", chat_with_nested_tool(3, 10)),
                ("/detokenize", {"tokens": [LONG_TOKEN] * 12000}),
            ):
                self.assert_refusal(server.call(path, body), 503, "out of memory")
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
