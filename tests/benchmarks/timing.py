"""What the benchmark scripts share."""

import subprocess
import sys

from tests.support.program import command, json_lines


def output_of(*words: object) -> str:
    """Runs a command. If it fails, the script ends with its errors."""
    line = [str(word) for word in words]
    done = subprocess.run(line, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8")
    if done.returncode != 0:
        sys.exit(f"{done.stderr}{' '.join(line)} ended with status {done.returncode}")
    return done.stdout


def bench(model: object, *options: object, ranks: int = 1, back_end: str = "cpu") -> list[dict]:
    """The rows of `bench`, with dummy weights."""
    line = command(
        "bench", model, "--dummy-weights", "--json", *options, ranks=ranks, back_end=back_end
    )
    rows = json_lines(output_of(*line))
    for row in rows:
        if "error" in row:
            sys.exit(f"{model}, {row['context']} x {row['batch']}: {row['error']}")
    return rows


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_head(*names: str) -> None:
    print()
    print_row(*names)
    print("|---" * len(names) + "|")
