"""Measures the server's throughput against `bench`, its start-up time and its idle CPU use.

Run: python3 -m tests.serve.measure
"""

import contextlib
import random
import statistics
import time
from pathlib import Path

from tests.serve.server import Server, raw_request
from tests.support.program import json_lines, real_model, run

RANKS, REPEATS, NEW_TOKENS = 2, 5, 128
CELLS = [(128, 1), (128, 8), (128, 32), (1024, 4)]


def bench_seconds(model, context, batch):
    options = ["--context", context, "--batch", batch, "--new-tokens", NEW_TOKENS, "--repeats", 1]
    (row,) = json_lines(run("bench", model, *options, "--json", ranks=RANKS, back_end="cpu").stdout)
    return batch * (context / row["prefill_tokens_per_s"] + NEW_TOKENS / row["decode_tokens_per_s"])


def served_seconds(server, context, batch):
    """Times a batch of streamed requests. They are read one after another, to spare the CPU."""
    fields = {"max_tokens": NEW_TOKENS + 1, "temperature": 0, "ignore_eos": True, "stream": True}
    requests = [
        raw_request(
            "/v1/completions",
            {"prompt": random.choices(range(100, 40000), k=context), **fields},
            "Connection: close",
        )
        for _ in range(batch)
    ]
    start = time.monotonic()
    with contextlib.ExitStack() as stack:
        for link in [stack.enter_context(server.connect(request)) for request in requests]:
            assert b"[DONE]" in link.makefile("rb").read()
    return time.monotonic() - start


def processor_seconds(process):
    threads = Path(f"/proc/{process}/task").glob("*/schedstat")
    return sum(int(file.read_text().split()[0]) for file in threads) / 1e9


def main():
    model, starts = real_model(), []
    for _ in range(REPEATS):
        start = time.monotonic()
        with Server(model, ranks=RANKS):
            starts.append(time.monotonic() - start)
    print(f"ready after {statistics.median(starts):.2f} s (at most {max(starts):.2f})")

    with Server(model, ranks=RANKS) as server:
        served_seconds(server, 64, 1)
        for cell in CELLS:
            shares = [
                bench_seconds(model, *cell) / served_seconds(server, *cell) for _ in range(REPEATS)
            ]
            print(
                f"{cell[0]} x {cell[1]}: {statistics.median(shares):.1%} of bench's throughput",
                f"({min(shares):.1%} to {max(shares):.1%})",
            )
        before = [processor_seconds(rank) for rank in server.rank_ids()]
        time.sleep(60)
        for rank, (process, earlier) in enumerate(zip(server.rank_ids(), before, strict=True)):
            print(f"idle rank {rank}: {(processor_seconds(process) - earlier) / 60:.3%} of a core")


if __name__ == "__main__":
    main()
