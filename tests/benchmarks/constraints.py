"""Measures a server's throughput with a JSON Schema, against the same requests without one.

    python3 -m tests.benchmarks.constraints [MODEL] [--device cpu|gpu] [--rounds N]

Drafts are off, since the text that a schema forces would make constrained decoding the faster one.
The two kinds of request take turns, and each figure is the median of its rounds.
"""

import argparse
import statistics
import time

from tests.benchmarks.timing import print_head, print_row
from tests.serve.server import Server
from tests.support.program import REAL_MODEL

TARGET = 0.95  # of the plain throughput
NEW_TOKENS = 128

CITY = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "description": {"type": "string"},
        "population": {"type": "integer", "minimum": 0, "maximum": 40_000_000},
        "climate": {"enum": ["tropical", "dry", "temperate", "polar"]},
    },
    "required": ["name", "description", "population", "climate"],
    "additionalProperties": False,
}
CITIES = {"type": "array", "items": CITY, "minItems": NEW_TOKENS}  # so no reply ends early

PLAIN = {"ignore_eos": True}
CONSTRAINED = {"structured_outputs": {"json": CITIES}}
LOADS = {
    "Batch 1, greedy": {"temperature": 0},
    "Batch 1, sampled": {"temperature": 1},
    "Batch 32, sampled": {"temperature": 1, "n": 32},
}


def tokens_per_s(server: Server, seed: int, fields: dict) -> float:
    body = {"prompt": "Cities, as JSON:", "max_tokens": NEW_TOKENS, "seed": seed}
    start = time.monotonic()
    usage = server.post("/v1/completions", body | fields)["usage"]
    return usage["completion_tokens"] / (time.monotonic() - start)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", nargs="?", default=REAL_MODEL)
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--rounds", type=int, default=7)
    given = parser.parse_args()
    print_head("Tokens/s", "Plain", "With a schema", "Ratio", "Target")
    with Server(given.model, "--draft", "off", "--max-batch", 32, back_end=given.device) as server:
        for name, load in LOADS.items():
            rounds = [
                [tokens_per_s(server, seed, load | kind) for kind in (PLAIN, CONSTRAINED)]
                for seed in range(given.rounds)
            ]
            plain, constrained = map(statistics.median, zip(*rounds, strict=True))
            ratio = f"{constrained / plain:.3f}"
            print_row(name, f"{plain:.1f}", f"{constrained:.1f}", ratio, TARGET)


if __name__ == "__main__":
    main()
