"""Times each shape of shapes.py against its roofline, and a hybrid model in long conversations.

    python3 -m tests.benchmarks.families [--device cpu|gpu] [--only REGEX] [shapes] [conversation]

On the CPU a shape has only a few layers, and so a vocabulary of 4,096. A figure that misses its
target is no failure.
"""

import argparse
import random
import re
import tempfile
import time
from pathlib import Path

from tests.benchmarks.shapes import SHAPES, write_config
from tests.benchmarks.timing import bench, print_head, print_row
from tests.parity import checkpoints
from tests.serve.server import Server

DECODE_TARGET, PREFILL_TARGET = 0.8, 0.7  # of the roofline, at batch 1
SECOND_TURN_TARGET = 20  # times shorter than the first turn's TTFT
PREFILL_TOKENS = {"cpu": 700, "gpu": 4096}
HYBRID = "Qwen3.5-0.8B"


def rate_and_share(row: dict, phase: str, target: float = 0) -> str:
    share = row[f"{phase}_limit_share"]
    return f"{row[f'{phase}_tokens_per_s']:,.0f} ({share:.0%}{', MISSED' * (share < target)})"


def shapes(given: argparse.Namespace, folder: Path) -> None:
    tokens = PREFILL_TOKENS[given.device]
    print_head("Tokens/s, and of the roofline", "Layers", "300 x 1", "300 x 8", f"Prefill {tokens}")
    for name, shape in SHAPES.items():
        if not re.search(given.only, name):
            continue
        if given.device == "cpu":
            layers = shape.cpu_layers
            model = write_config(folder, name, num_hidden_layers=layers, vocab_size=4096)
        else:
            layers = shape.gpu_layers or shape.config["num_hidden_layers"]
            model = write_config(folder, name, num_hidden_layers=layers)
        decoding = ["--context", 300, "--batch", "1,8", "--decode-only", "--new-tokens", 8]
        one, eight = bench(model, *decoding, back_end=given.device)
        prefilling = ["--context", tokens, "--batch", 1, "--new-tokens", 1, "--repeats", 1]
        [prefill] = bench(model, *prefilling, back_end=given.device)
        print_row(
            name,
            layers,
            rate_and_share(one, "decode", DECODE_TARGET),
            rate_and_share(eight, "decode"),
            rate_and_share(prefill, "prefill", PREFILL_TARGET),
        )


def second_turn(given: argparse.Namespace, model: Path) -> None:
    """The second turn repeats the first, with its reply, and adds a message of 30 tokens."""

    def complete(prompt: list[int], new_tokens: int) -> tuple[float, list[int]]:
        body = {"prompt": prompt, "max_tokens": new_tokens, "ignore_eos": True}
        start = time.monotonic()
        reply = server.post("/v1/completions", body | {"return_token_ids": True})
        return time.monotonic() - start, reply["choices"][0]["token_ids"]

    first_turn, message = (random.choices(range(4096), k=count) for count in (4000, 30))
    checkpoints.write_large("qwen3.5", model)
    with Server(model, "--max-context", 8192, back_end=given.device) as server:
        first_s, _ = complete(first_turn, 1)
        _, reply = complete(first_turn, 50)
        second_s, _ = complete(first_turn + reply + message, 1)
    print_head("TTFT", "First turn of 4,000 tokens", "Second turn", "Ratio", "Target")
    times = (f"{seconds * 1e3:,.0f} ms" for seconds in (first_s, second_s))
    print_row(HYBRID, *times, f"{first_s / second_s:.1f}", SECOND_TURN_TARGET)


def long_context(given: argparse.Namespace, model: Path) -> None:
    """Compares what a long context adds to a step with what it adds to full attention alone."""
    config = SHAPES[HYBRID].config
    full_layers = config["num_hidden_layers"] // 4
    only_full = write_config(
        model, HYBRID, num_hidden_layers=full_layers, layer_types=["full_attention"] * full_layers
    )
    print_head("A step", "128 x 1", "100,000 x 1", "Added")
    for name, folder in (HYBRID, model), (f"Its {full_layers} full-attention layers", only_full):
        load = ["--context", "128,100000", "--batch", 1, "--decode-only", "--new-tokens", 8]
        short, long = (r["between_tokens_s"] for r in bench(folder, *load, back_end=given.device))
        print_row(name, *(f"{seconds * 1e3:.2f} ms" for seconds in (short, long, long - short)))


def conversation(given: argparse.Namespace, folder: Path) -> None:
    model = write_config(folder, HYBRID)
    second_turn(given, model)
    long_context(given, model)


def main() -> None:
    parts = {part.__name__: part for part in (shapes, conversation)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help="default: all")
    parser.add_argument("--device", choices=PREFILL_TOKENS, default="cpu")
    parser.add_argument("--only", default="", help="selects shapes by name")
    given = parser.parse_args()
    if not set(given.parts) <= set(parts):
        parser.error(f"the parts are: {' '.join(parts)}")
    for name in given.parts or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](given, Path(folder))


if __name__ == "__main__":
    main()
