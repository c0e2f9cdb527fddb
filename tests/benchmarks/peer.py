"""Times Lockstep and llama.cpp's llama-batched-bench by turns, on the same cores and shape.

    python3 -m tests.benchmarks.peer MODEL PEER_PROGRAM FILE.gguf [--decode 128x1,2048x8 ...]

MODEL needs only its config.json. The GGUF file has that shape, with weights of the size that
--weights gives Lockstep: 16 bits by default, Q8_0 for fp8 and Q4_0 for int4. For decoding, neither
prefills every sequence: the peer copies one prompt's cache, and Lockstep has --decode-only.
"""

import argparse
import os
from statistics import geometric_mean, median

from tests.benchmarks.timing import bench, output_of
from tests.support.program import json_lines

DECODE = "128x1,128x8,128x32,2048x1,2048x8,2048x32,8192x1,8192x8"
PREFILL = "2048,8192"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in ("model", "peer_program", "gguf"):
        parser.add_argument(name)
    parser.add_argument("--decode", default=DECODE, help=f"context x batch; default {DECODE}")
    parser.add_argument("--prefill", default=PREFILL, help=f"prompt lengths; default {PREFILL}")
    parser.add_argument("--weights", help="Lockstep's option; default: the format in the config")
    parser.add_argument(
        "--separate-prompts",
        action="store_true",
        help="the peer prefills every sequence, as it must for a model with recurrent states",
    )
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=3, help="the median counts")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    return parser.parse_args()


def time_peer(given: argparse.Namespace, context: int, batch: int, new_tokens: int) -> list[dict]:
    slots = batch * (context + new_tokens + 256)  # it rounds each sequence's share down to 256
    output = output_of(
        *(given.peer_program, "--model", given.gguf, "--output-format", "jsonl"),
        *("--threads", given.threads, "--flash-attn", "on", "--ctx-size", slots),
        *("-npp", context, "-ntg", new_tokens, "-npl", ",".join([str(batch)] * given.repeats)),
        "--no-kv-unified",
        *(() if given.separate_prompts else ("-pps",)),
    )
    return json_lines(output)


def time_lockstep(given: argparse.Namespace, context: int, batch: int, *options: object) -> dict:
    [row] = bench(
        *(given.model, "--threads", given.threads, "--repeats", given.repeats),
        *("--context", context, "--batch", batch, *options),
        *(("--weights", given.weights) if given.weights else ()),
    )
    return row


def compare(given: argparse.Namespace, context: int, batch: int, decodes: bool) -> float:
    """Prints a line of the table, and returns its ratio."""
    new_tokens = given.new_tokens if decodes else 1
    phase, key = ("decode", "speed_tg") if decodes else ("prefill", "speed_pp")
    theirs = median(run[key] for run in time_peer(given, context, batch, new_tokens))
    options = ["--new-tokens", new_tokens] + ["--decode-only"] * decodes
    row = time_lockstep(given, context, batch, *options)
    ours, share = row[f"{phase}_tokens_per_s"], row[f"{phase}_limit_share"]
    cell = f"{phase} {context:,} x {batch}"
    print(
        f"| {cell} | {theirs:,.1f} | {ours:,.1f} | {ours / theirs:.2f} | {share:.0%} |", flush=True
    )
    return ours / theirs


def main() -> None:
    given = parse_arguments()
    print("| Tokens/s | llama.cpp | Lockstep | Ratio | Of the limit |\n|---|---|---|---|---|")
    cells = {
        "decode": [cell.split("x") for cell in given.decode.split(",") if cell],
        "prefill": [(length, 1) for length in given.prefill.split(",") if length],
    }
    for phase, shapes in cells.items():
        ratios = [compare(given, int(c), int(b), phase == "decode") for c, b in shapes]
        if ratios:
            print(f"| {phase}, geometric mean | | | {geometric_mean(ratios):.2f} | |")


if __name__ == "__main__":
    main()
