"""Kills and stops random ranks at random times.

python3 -m tests.cluster.chaos [ROUNDS [REPLICAS]]
"""

import collections
import json
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

from tests.cluster.jobs import Job
from tests.parity import checkpoints
from tests.support.program import command, json_lines, run, wait_for

RANKS, TIMEOUT_S, REQUESTS = 3, 1, 400
PHASES = ["loading", "idle", "decoding"]


def line_count(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0


def signal_a_rank(job, rng, how):
    """Sends a signal to a random rank, and returns the seconds until the job has ended."""
    rank = rng.choice(list(job.ranks))
    os.kill(job.ranks[rank], how)
    start = time.monotonic()
    if "Model" not in job.log():
        job.end_deadlocked_mpirun()
    reports = job.failure()
    seconds = time.monotonic() - start
    # During MPI_Init no watchdog runs yet, so Lockstep cannot name the rank.
    named = [report for report in reports if report.startswith(f"rank {rank} on ")]
    assert len(reports) <= 1 and (named or "Model" not in job.log()), job.log()
    return seconds


def chaos(folder, rounds, replicas=1, seed=0):
    """Returns the seconds that jobs took to end, by phase and signal."""
    rng, endings = random.Random(seed), collections.defaultdict(list)
    model = checkpoints.write("qwen2", folder / "model")
    requests, answers = folder / "requests.jsonl", folder / "answers.jsonl"
    lines = [
        {"id": i, "prompt": [1 + i % 50], "seed": i, "max_tokens": 30} for i in range(REQUESTS)
    ]
    requests.write_text("".join(json.dumps(line) + "\n" for line in lines))
    # One sequence at a time gives the same bits whatever ran before.
    options = ["--rank-timeout", TIMEOUT_S, "--max-batch", 1, "--no-prefix-cache", "--threads", 1]
    generate = ["generate", model, "--input", requests, "--output", answers, *options]
    serve = ["serve", model, "--port", 0, *options]

    for index in range(rounds):
        phase, how = PHASES[index % 3], [signal.SIGKILL, signal.SIGSTOP][index % 2]
        words = serve if phase == "idle" else generate
        words = command(*words, "--replicas", replicas, ranks=RANKS, back_end="cpu")
        kept = answers.read_bytes().rpartition(b"\n")[0] if answers.exists() else b""
        with Job(words, RANKS) as job:
            if phase == "idle":
                job.wait_for_log("Ready")
            elif phase == "decoding":
                goal = line_count(answers) + 1
                wait_for(lambda goal=goal: line_count(answers) >= goal, "an answer")
            elif rng.random() < 0.6:
                job.wait_for_log("Model")
            time.sleep(rng.random() / (10 if phase == "idle" else 200))
            endings[phase, how.name].append(signal_a_rank(job, rng, how))
        assert not kept or answers.read_bytes().startswith(kept), "an answer was lost"

    # A single replica of the same size finishes the file, and then writes it anew.
    assert run(*generate, ranks=RANKS // replicas, back_end="cpu").returncode == 0
    resumed = answers.read_text()
    answers.unlink()
    assert run(*generate, ranks=RANKS // replicas, back_end="cpu").returncode == 0
    assert [line["id"] for line in json_lines(resumed)] == list(range(REQUESTS))
    assert resumed == answers.read_text()
    return endings


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        results = chaos(Path(name), *map(int, sys.argv[1:] or [50]))
    for (stage, sent), times in sorted(results.items()):
        print(f"{sent} while {stage}: {len(times)} jobs, all ended within {max(times):.1f} s")
