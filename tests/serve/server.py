"""Starts `lockstep serve` on a free loopback port, with a tiny model that can chat."""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import tempfile
import unittest
from pathlib import Path

from tests.parity import checkpoints
from tests.support.program import MPI_ENVIRONMENT, command, wait_for
from tests.text import small

VOCABULARY = 1001
START, END = 256, 257

TEMPLATE = """{% if tools %}<|im_start|>system
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}Call as <tool_call>
{"name": <function-name>, "arguments": <args-json-object>}
</tool_call><|im_end|>
{% endif %}
{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}{% for call in message.tool_calls or [] %}<tool_call>
{{ call.function | tojson }}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}
{% endif %}"""

# Extra tokens after the 256 bytes and the controls, from which `saying` scripts replies.
PHRASES = [
    "<think>\nHm",
    ".\n</th",
    'ink>\n\nOne moment.\n<tool_call>\n{"name": "add", "argu',
    'ments": {"a": 1.50}}\n</tool_call>\n<tool_call>{"name": "sub", "arguments": {}}</tool_call>',
    '{"name": "add", "para',
    'meters": {"a": 2}}',
    "aE",
    "Db",
]


def token_of(piece):
    if isinstance(piece, int):
        return piece
    return ord(piece) if len(piece) == 1 else END + 1 + PHRASES.index(piece)


def saying(*pieces):
    """Returns request fields that force the model to generate up to five tokens in order.

    Each token has a lower logit bias than the one before, and is penalised once it is generated.
    """
    biases = {token_of(piece): 100 - 16 * place for place, piece in enumerate(pieces)}
    return {
        "logit_bias": biases,
        "temperature": 0,
        "repetition_penalty": 1000,
        "max_tokens": len(pieces),
    }


def write_model(folder, template=TEMPLATE, generation=None):
    folder = checkpoints.write(
        "mistral-40-heads", folder, max_position_embeddings=1 << 16, eos_token_id=END
    )
    spelled = ["".join(small.ALPHABET[byte] for byte in phrase.encode()) for phrase in PHRASES]
    controls = ["<|im_start|>", "<|im_end|>"]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    tokenizer = {
        "model": small.bpe([*small.ALPHABET, *controls, *spelled], []),
        "added_tokens": [
            {"id": START + i, "content": text, "special": True, **flags}
            for i, text in enumerate(controls)
        ],
        "pre_tokenizer": small.byte_level(),
        "decoder": small.byte_level(),
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "chat_template.jinja").write_text(template)
    (folder / "generation_config.json").write_text(json.dumps(generation or {}))
    return folder


def raw_request(path, body, *headers):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    lines = [f"POST {path} HTTP/1.1", "Host: test", f"Content-Length: {len(body)}", *headers]
    return "\r\n".join([*lines, "", ""]).encode() + body


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def read_reply(connection):
    reply = http.client.HTTPResponse(connection)
    reply.begin()
    return reply


def events_of(text):
    """Returns the JSON events of a complete stream."""
    *events, last = [line[6:] for line in text.split("\n\n") if line.startswith("data: ")]
    assert last == "[DONE]", last
    return [json.loads(event) for event in events]


def named_events_of(text):
    """Returns the JSON events of a stream in which each event is named after its type."""
    events = []
    for block in text.removesuffix("\n\n").split("\n\n"):
        if not block.startswith(":"):
            name, data = re.fullmatch("event: (.*)\ndata: (.*)", block).groups()
            events.append(json.loads(data))
            assert events[-1]["type"] == name, block
    return events


class Server:
    def __init__(self, model, *options, ranks=1, back_end="cpu", environment=None):
        self.log_file = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.ranks = ranks
        self.process = subprocess.Popen(
            command("serve", model, "--port", 0, *options, ranks=ranks, back_end=back_end),
            env={**os.environ, **MPI_ENVIRONMENT, "VLLM_API_KEY": "", **(environment or {})},
            stdin=subprocess.DEVNULL,
            stdout=self.log_file,
            stderr=self.log_file,
        )
        wait_for(lambda: "Ready" in self.log() or self.process.poll() is not None, "the start")
        ready = re.search(r"Ready +(http://[\d.]+:(\d+))", self.log())
        assert ready, self.log()
        self.url, self.port = ready[1], int(ready[2])

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        """Drains the server and expects status 0, unless the test has already ended it."""
        try:
            if self.process.poll() is None and not failure[0]:
                self.process.send_signal(signal.SIGUSR1)
                assert self.process.wait(60) == 0, self.log()
        finally:
            if self.process.poll() is None:
                for rank in self.rank_ids():
                    os.kill(rank, signal.SIGKILL)
            self.process.wait()
            self.log_file.close()

    def log(self):
        return Path(self.log_file.name).read_text(errors="replace")

    def rank_ids(self):
        if self.ranks == 1:
            return [self.process.pid]
        own = self.process.pid
        children = Path(f"/proc/{own}/task/{own}/children").read_text().split()
        return [int(child) for child in children]  # in the order of their start

    def connect(self, data=b""):
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        connection.sendall(data)
        return connection

    def call(self, path, body=None, headers=None, method=None):
        """Returns the response, with its `text`."""
        if body is not None and not isinstance(body, bytes):
            body = json.dumps(body).encode()
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, 60)) as link:
            link.request(method or ("GET" if body is None else "POST"), path, body, headers or {})
            response = link.getresponse()
            response.text = response.read().decode()
        return response

    def post(self, path, body, headers=None):
        response = self.call(path, body, headers)
        assert response.status == 200, response.text
        if not body.get("stream"):
            return json.loads(response.text)
        return (events_of if path.endswith("completions") else named_events_of)(response.text)

    def complete(self, headers=None, **body):
        return self.post("/v1/completions", body, headers)

    def chat(self, **body):
        return self.post("/v1/chat/completions", body)

    def metrics(self):
        """Returns the metrics by name and labels, without the prefix and the model's label."""
        found = re.findall(
            r'^\w+:(\w+)\{model_name=".*?(?<!\\)",?(.*)\} (\S+)$', self.call("/metrics").text, re.M
        )
        return {f"{name} {labels}".strip(): float(value) for name, labels, value in found}

    def wait_until(self, **wanted):
        wait_for(lambda: wanted.items() <= self.metrics().items(), wanted)

    def wait_until_empty(self):
        self.wait_until(num_requests_running=0, num_requests_waiting=0, kv_cache_usage_perc=0)


class ServerCase(unittest.TestCase):
    """The tests of a class share a folder, the tiny model, and the server that `share` starts."""

    @classmethod
    def setUpClass(cls):
        cls.stack = contextlib.ExitStack()
        cls.addClassCleanup(cls.stack.close)
        cls.folder = Path(cls.stack.enter_context(tempfile.TemporaryDirectory()))
        cls.model = write_model(cls.folder / "model")

    @classmethod
    def share(cls, *options, **how):
        cls.server = cls.stack.enter_context(Server(cls.model, *options, **how))

    def assert_refusal(self, response, status, *words):
        text = response.text if hasattr(response, "text") else response.read()
        self.assertEqual(response.status, status, text)
        self.assertEqual(response.getheader("Content-Type"), "application/json")
        error = json.loads(text)["error"]
        self.assertEqual(set(error), {"message", "type", "param", "code"})
        self.assertIsInstance(error["code"], str | None)
        self.assertEqual(response.getheader("Retry-After"), "1" if status in (429, 503) else None)
        for word in words:
            self.assertIn(word, error["message"])
        return error
