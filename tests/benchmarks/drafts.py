"""Measures what drafts gain over --draft off, on file edits and on open chat.

python3 -m tests.benchmarks.drafts [--draft ngram] [--cases edit,chat,batch] [MODEL] [-- OPTION...]

The two settings take turns, and each figure is its best round. Options after -- go to bench.
"""

import argparse
import json
import tempfile
from typing import NamedTuple

from tests.benchmarks.timing import output_of
from tests.support.program import command, json_lines

SCRIPT = '''import csv
import sys


def read_orders(path):
    """Returns the rows of a CSV file as dictionaries."""
    with open(path, newline="") as handle:
        return list(csv.DictReader(handle))


def total_by_customer(orders):
    totals = {}
    for order in orders:
        amount = float(order["price"]) * int(order["quantity"])
        totals[order["customer"]] = totals.get(order["customer"], 0) + amount
    return totals


def main():
    orders = read_orders(sys.argv[1])
    totals = total_by_customer(orders)
    for customer in sorted(totals, key=totals.get, reverse=True):
        print(f"{customer}: {totals[customer]:.2f}")


if __name__ == "__main__":
    main()
'''

CONFIGURATION = """server:
  host: 127.0.0.1
  port: 8080
  workers: 4
  timeout_seconds: 30
database:
  url: postgres://shop@localhost/orders
  pool_size: 10
  retry_attempts: 3
cache:
  enabled: true
  max_entries: 50000
  eviction: least-recently-used
logging:
  level: info
  file: /var/log/shop/server.log
  rotate_after_days: 14
features:
  - gift_cards
  - express_checkout
  - saved_baskets
"""

EDITS = [
    f"```python\n{SCRIPT}```\nRename read_orders to load_orders, and output the whole file.",
    f"```yaml\n{CONFIGURATION}```\nChange the port to 9090, and output the whole file.",
]

SUBJECTS = ["tides", "sourdough bread", "the Roman Empire", "vaccines", "jazz", "inflation"]
SUBJECTS += ["honey bees", "chess"]
QUESTIONS = [
    "Explain {} to a curious teenager.",
    "Write a short story in which {} matter to the plot.",
    "What do people most often get wrong about {}?",
    "I have to give a talk on {}. How should I begin?",
]
CHATS = [QUESTIONS[(i + i // 8) % 4].format(SUBJECTS[i % 8]) for i in range(32)]


class Case(NamedTuple):
    prompts: list[str]
    batch: int
    new_tokens: int
    target: float  # the least ratio to --draft off


CASES = {
    "edit": Case(EDITS, batch=1, new_tokens=256, target=3),
    "chat": Case(CHATS[:4], batch=1, new_tokens=128, target=0.98),
    "batch": Case(CHATS, batch=32, new_tokens=128, target=0.98),
}


def bench(given: argparse.Namespace, case: Case, draft: str) -> dict:
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
        for prompt in case.prompts:
            print(json.dumps({"messages": [{"role": "user", "content": prompt}]}), file=file)
        file.flush()
        load = ["--input", file.name, "--batch", case.batch, "--new-tokens", case.new_tokens]
        options = [*load, "--draft", draft, "--repeats", 1, "--json", *given.options]
        [row] = json_lines(
            output_of(*command("bench", given.model, *options, back_end=given.device))
        )
    return row


def compare(given: argparse.Namespace, name: str) -> None:
    case = CASES[name]
    rounds = [
        (bench(given, case, "off"), bench(given, case, given.draft)) for _ in range(given.rounds)
    ]
    plain, drafted = (
        max(row["decode_tokens_per_s"] for row in rows) for rows in zip(*rounds, strict=True)
    )
    row = rounds[0][1]
    print(
        f"{name}: {drafted:.1f} tokens/s against {plain:.1f}, which is {drafted / plain:.2f} times "
        f"(target {case.target}); {row['tokens_per_step']:.2f} tokens a step, "
        f"{row['accepted_draft_share'] or 0:.0%} of the drafts accepted",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("options", nargs="*")
    parser.add_argument("--draft", default="ngram")
    parser.add_argument("--cases", default=",".join(CASES))
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    arguments = parser.parse_args()
    for case_name in arguments.cases.split(","):
        compare(arguments, case_name)
