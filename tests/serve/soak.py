"""Soaks a small KV cache with 256 clients, a third of them badly behaved.

Run: python3 -m tests.serve.soak [SECONDS]
"""

import collections
import contextlib
import json
import random
import re
import socket
import struct
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.serve.server import Server, events_of, raw_request, read_reply, write_model

OPTIONS = ["--kv-memory", "768KiB", "--max-batch", 32, "--max-queue", 96, "--max-body", "1MiB"]


def good_request(rng):
    """Returns the path and the body. Prompts share prefixes, so that the cache is reused."""
    text = rng.choice("abcd") * rng.randrange(100) + str(rng.random()) * rng.randrange(1, 8)
    body = {
        "max_tokens": rng.randrange(1, 120),
        "n": rng.choice([1, 1, 1, 3]),
        "stream": rng.random() < 0.5,
        "stream_options": {"include_usage": True},
        "ignore_eos": True,
        "return_token_ids": True,
        **rng.choice([{}, {"top_p": 0.9}, {"logprobs": True, "top_logprobs": 3}]),
    }
    if rng.random() < 0.5:
        return "/v1/completions", {"prompt": text, **body}
    return "/v1/chat/completions", {"messages": [{"role": "user", "content": text}], **body}


def check_answer(link, body):
    link.settimeout(300)  # the whole queue may come first, on a busy machine
    reply = read_reply(link)
    text = reply.read().decode()
    if reply.status == 429:
        assert reply.getheader("Retry-After") and json.loads(text)["error"]["message"]
        time.sleep(1)
        return "told 429"
    assert reply.status == 200, text
    parts = events_of(text) if body["stream"] else [json.loads(text)]
    lengths = collections.Counter()
    for choice in (choice for part in parts for choice in part["choices"]):
        lengths[choice["index"]] += len(choice["token_ids"])
    assert lengths == dict.fromkeys(range(body["n"]), body["max_tokens"]), (body, lengths)
    assert parts[-1]["usage"]["completion_tokens"] == body["n"] * body["max_tokens"]
    return "answered in full"


def good(server, rng):
    path, body = good_request(rng)
    with server.connect(raw_request(path, body)) as link:
        return check_answer(link, body)


def slow(server, rng):
    path, body = good_request(rng)
    request = raw_request(path, body)
    with server.connect() as link:
        for start in range(0, len(request), 64):
            link.sendall(request[start : start + 64])
            time.sleep(rng.random() / 5)
        time.sleep(2 * rng.random())
        return "slow, " + check_answer(link, body)


def leaving(server, rng):
    path, body = good_request(rng)
    request = raw_request(path, body | {"max_tokens": 400})
    with server.connect(request[: rng.choice([None, None, rng.randrange(len(request))])]) as link:
        if rng.random() < 0.5:  # with a reset
            link.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        time.sleep(3 * rng.random())
    return "left"


def malformed(server, rng):
    request = bytearray(raw_request(*good_request(rng)))
    for _ in range(rng.randrange(1, 6)):
        request[rng.randrange(len(request))] = rng.randrange(256)
    if rng.random() < 0.1:
        request = raw_request("/tokenize", b"[" * rng.randrange(2 << 20))
    with contextlib.suppress(OSError), server.connect(request) as link:
        link.settimeout(1)
        link.recv(4096)
    time.sleep(rng.random())
    return "malformed"


def resident_mib(server):
    statuses = (Path(f"/proc/{rank}/status").read_text() for rank in server.rank_ids())
    return [round(int(re.search(r"VmRSS:\s+(\d+)", status)[1]) / 1024, 1) for status in statuses]


def soak(server, seconds, clients):
    """Returns what became of the requests, and the ranks' memory after each tenth of the time."""
    deadline = time.monotonic() + seconds

    def act(client):
        rng = random.Random(client)
        behaviour = [slow, leaving, malformed][client // 3 % 3] if client % 3 == 0 else good
        tally = collections.Counter()
        while time.monotonic() < deadline:
            tally[behaviour(server, rng)] += 1
        return tally

    with ThreadPoolExecutor(clients) as pool:
        tallies, memory = pool.map(act, range(clients)), []
        for _ in range(10):
            time.sleep(seconds / 10)
            memory.append(resident_mib(server))
        outcomes = sum(tallies, collections.Counter())
    server.wait_until_empty()
    server.wait_until(connections=1)
    return outcomes, memory


def main():
    seconds = float(sys.argv[1]) if len(sys.argv) > 1 else 600
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(write_model(Path(folder)), *OPTIONS, ranks=2) as server,
    ):
        outcomes, memory = soak(server, seconds, 256)
        print(dict(outcomes), f"{server.metrics()['num_preemptions_total']:.0f} preemptions")
    print("MiB of each rank:", *memory)
    for early, late in zip(memory[2], memory[-1], strict=True):
        assert late < 1.05 * early, "memory has grown"


if __name__ == "__main__":
    main()
