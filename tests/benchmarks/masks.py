"""Times token masks against llguidance's, as MaskBench does.

    python -m tests.benchmarks.masks TOKENIZER_FOLDER SCHEMAS.jsonl [--first-instance] [--slowest N]

It needs the llguidance package. A line of the file has a `name`, a `schema` and `tests`, each with
an instance as `data`. Each engine compiles a schema afresh, and follows its instances token by
token. A step fills the mask, looks the token up in it and consumes it. Only the schemas that both
engines compile count, and only the steps that both reach. Both are called from Python, which adds
about a microsecond to a step.
"""

import argparse
import json
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter_ns

from tests.benchmarks.mask_engines import Llguidance, Lockstep, load_both


@dataclass
class Timing:
    """One engine's times for one schema, in microseconds."""

    compile: float
    steps: list[list[float]] = field(default_factory=list)  # by instance, then by token


def time_schema(engine: Lockstep | Llguidance, schema: str, instances: list[list[int]]) -> Timing:
    began = perf_counter_ns()
    engine.compile("json_schema", schema)
    timing = Timing((perf_counter_ns() - began) / 1000)
    for tokens in instances:
        engine.start()
        timing.steps.append([])
        for token in tokens:
            began = perf_counter_ns()
            engine.fill_mask()
            allowed = engine.allows(token)
            if allowed:
                engine.advance(token)
            timing.steps[-1].append((perf_counter_ns() - began) / 1000)
            if not allowed:
                break
    return timing


def keep_common_steps(timings: list[Timing]) -> None:
    for instance in zip(*(timing.steps for timing in timings), strict=True):
        common = min(map(len, instance))
        for steps in instance:
            del steps[common:]


def print_row(label: str, times: list[float]) -> None:
    cuts = statistics.quantiles(times, n=1000, method="inclusive")
    figures = [statistics.fmean(times), cuts[499], cuts[899], cuts[989], cuts[998], max(times)]
    print(f"{label:<32}{len(times):>8}" + "".join(f"{figure:>10.1f}" for figure in figures))


def report(results: dict[str, list[Timing]], slowest: int) -> None:
    columns = "".join(f"{name:>10}" for name in ["mean", "p50", "p90", "p99", "p99.9", "max"])
    print(f"{'microseconds':<32}{'count':>8}{columns}")
    for label, times_of in [
        ("step", lambda timing: [time for steps in timing.steps for time in steps]),
        ("compile", lambda timing: [timing.compile]),
        ("compile, first mask", lambda timing: [timing.compile + timing.steps[0][0]]),
    ]:
        for index, engine in enumerate(["Lockstep", "llguidance"]):
            times = [time for both in results.values() for time in times_of(both[index])]
            print_row(f"{label}: {engine}", times)
    totals = {name: [sum(map(sum, t.steps)) for t in both] for name, both in results.items()}
    for name in sorted(totals, key=lambda name: -totals[name][0])[:slowest]:
        steps = sum(map(len, results[name][0].steps))
        print(f"{name}: {steps} steps, {totals[name][0]:.0f} against {totals[name][1]:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tokenizer", type=Path)
    parser.add_argument("schemas", type=Path)
    parser.add_argument("--first-instance", action="store_true", help="so that no cache is warm")
    parser.add_argument("--slowest", type=int, default=0, help="list this many schemas")
    arguments = parser.parse_args()
    engines = load_both(arguments.tokenizer)
    tokenize = engines[1].tokenizer.tokenize_str
    results = {}
    for case in map(json.loads, arguments.schemas.read_bytes().splitlines()):
        tests = case["tests"][: 1 if arguments.first_instance else None]
        instances = [tokenize(json.dumps(test["data"], ensure_ascii=False)) for test in tests]
        timings = []
        for engine in engines:
            try:
                timings.append(time_schema(engine, json.dumps(case["schema"]), instances))
            except ValueError as error:
                print(f"{case['name']}: {type(engine).__name__}: {str(error).splitlines()[0]}")
            engine.release()
        if instances and len(timings) == len(engines):
            keep_common_steps(timings)
            results[case["name"]] = timings
    report(results, arguments.slowest)


if __name__ == "__main__":
    main()
