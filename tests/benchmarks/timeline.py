"""Shows where a GPU step's time goes, kernel by kernel.

    python3 -m tests.benchmarks.timeline decode|prefill COMMAND...

Runs COMMAND, a Lockstep run of one rank, under CUPTI. `decode` looks at the CUDA graph that was
replayed most often, and `prefill` at all the kernels that ran outside graphs.
Exit status 77 means that the recorder was not built, because the CUDA toolkit has no CUPTI.
"""

import collections
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from typing import NamedTuple

from tests.benchmarks.timing import output_of
from tests.support.program import BUILD

IDLE_NS = 100_000  # a longer gap before a kernel is the host's time, not the kernel's
LEAST_SHARE = 0.003  # of a step; smaller lines are left out
# Kernels that `bench` runs for its own measurements.
BANDWIDTH_KERNEL, CLOCK_KERNEL = "read_all_memory", "read_clock"
LEGEND = """\
  share:   of a step's time
  calls:   in one step
  added:   microseconds from the previous kernel's end to this one's. Kernels overlap under
           programmatic dependent launch, so only these times add up to the step.
  ran:     microseconds from the kernel's own start to its end
  shared:  bytes of dynamic shared memory in a block
  regs:    registers of a thread"""


class Kernel(NamedTuple):
    grid: str
    threads: str
    shared_bytes: str
    registers: str
    name: str


class Run(NamedTuple):
    """One run of a kernel. Runs sort by their ends."""

    end_ns: int
    start_ns: int
    kernel: Kernel


class Line(NamedTuple):
    kernel: Kernel
    share: float
    calls: float
    added_us: float
    ran_us: float


Step = list[Run]


def read_steps(records: Iterable[str], mode: str) -> list[Step]:
    """The replays of the decode graph, or for `prefill` one step with all runs outside graphs."""
    graphs: dict[str, dict[str, Step]] = collections.defaultdict(dict)
    outside_graphs: Step = []
    for record in records:
        start, end, graph, replay, *details = record.rstrip("\n").split("\t")
        run = Run(int(end), int(start), Kernel(*details))
        if graph != "0":
            graphs[graph].setdefault(replay, []).append(run)
        elif BANDWIDTH_KERNEL not in run.kernel.name:
            outside_graphs.append(run)
    if mode == "prefill":
        return [sorted(outside_graphs)] if outside_graphs else []
    replays = [[sorted(step) for step in graph.values()] for graph in graphs.values()]
    untimed = [
        steps for steps in replays if all(CLOCK_KERNEL not in r.kernel.name for r in steps[0])
    ]
    return max(untimed, key=len, default=[])


def summarise(steps: list[Step]) -> list[Line]:
    """A line for each kernel and its predecessor, so a kernel that serves in two places has two."""
    times = collections.defaultdict(list)
    for step in steps:
        for previous, run in zip([None, *step], step, strict=False):
            follows = previous is not None and run.start_ns - previous.end_ns <= IDLE_NS
            added_ns = run.end_ns - (previous.end_ns if follows else run.start_ns)
            place = run.kernel, previous and previous.kernel
            times[place].append((added_ns / 1e3, (run.end_ns - run.start_ns) / 1e3))
    total_us = sum(added for pairs in times.values() for added, _ in pairs)
    lines = []
    for (kernel, _), pairs in times.items():
        added, ran = zip(*pairs, strict=True)
        share, calls = sum(added) / total_us, len(pairs) / len(steps)
        lines.append(Line(kernel, share, calls, statistics.mean(added), statistics.mean(ran)))
    return lines


def readable(mangled_name: str) -> str:
    name = output_of("c++filt", mangled_name).strip().removeprefix("void ")
    without_parameters = name.rsplit("(", 1)[0]
    return re.sub(r"\(\w+\)", "", without_parameters)[:64]


def describe(steps: list[Step]) -> str:
    lines = summarise(steps)
    step_us = sum(line.added_us * line.calls for line in lines)
    text = [f"{len(steps)} steps, each with {step_us:.1f} microseconds of kernels"]
    if len(steps) > 1:
        starts = sorted(min(run.start_ns for run in step) for step in steps)
        period_ns = statistics.median(b - a for a, b in zip(starts, starts[1:], strict=False))
        text[0] += f"; one starts every {period_ns / 1e3:.1f}"
    text.append(" share  calls    added      ran  grid       threads  shared  regs  kernel")
    for kernel, share, calls, added_us, ran_us in lines:
        if share >= LEAST_SHARE:
            text.append(
                f"{share:6.1%} {calls:6.0f} {added_us:8.2f} {ran_us:8.2f}  {kernel.grid:10}"
                f"{kernel.threads:>8}{kernel.shared_bytes:>8}{kernel.registers:>6}"
                f"  {readable(kernel.name)}"
            )
    return "\n".join([*text, LEGEND])


def main() -> None:
    if len(sys.argv) < 3 or sys.argv[1] not in ("decode", "prefill"):
        sys.exit(__doc__)
    mode, *command = sys.argv[1:]
    places = [folder / "libtimeline_recorder.so" for folder in (BUILD, BUILD / "tests")]
    recorder = next(filter(os.path.exists, places), None)
    if not recorder:
        print(f"Skipped: there is no libtimeline_recorder.so in {BUILD}")
        sys.exit(77)
    with tempfile.NamedTemporaryFile("r") as records:
        variables = {"CUDA_INJECTION64_PATH": str(recorder), "TIMELINE_FILE": records.name}
        subprocess.run(command, env=os.environ | variables, stdout=subprocess.DEVNULL, check=True)
        steps = read_steps(records, mode)
    if not steps:
        sys.exit(f"No {mode} kernel was recorded. Does the command run on a GPU?")
    print(describe(steps))


if __name__ == "__main__":
    main()
