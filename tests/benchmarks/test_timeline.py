"""timeline.py's arithmetic, on made-up records."""

import unittest

from tests.benchmarks import timeline
from tests.support.program import ROOT


def record(start_us, end_us, graph, replay, name):
    return f"{start_us * 1000}\t{end_us * 1000}\t{graph}\t{replay}\t132x1\t256\t0\t64\t{name}\n"


def replays(graph, count, *names):
    """Each kernel runs for 30 microseconds, and starts 10 before the one ahead of it ends."""
    return [
        record(1000 * replay + 20 * i, 1000 * replay + 20 * i + 30, graph, replay, name)
        for replay in range(count)
        for i, name in enumerate(names)
    ]


class Timeline(unittest.TestCase):
    def test_overlapping_kernels_add_up_to_the_step(self):
        records = replays(1, 2, "rare") + replays(2, 9, "norm", timeline.CLOCK_KERNEL)
        records += replays(3, 5, "_Z6linearILb1EEvPf", "attend", "linear", "attend")
        steps = timeline.read_steps(reversed(records), "decode")
        lines = timeline.summarise(steps)
        self.assertEqual([line.added_us for line in lines], [30, 20, 20, 20])
        self.assertEqual({(line.ran_us, line.calls) for line in lines}, {(30, 1)})
        text = timeline.describe(steps)
        self.assertIn(
            "5 steps, each with 90.0 microseconds of kernels; one starts every 1000", text
        )
        self.assertRegex(text, r"33\.3% .* linear<true>\n")

    def test_prefill_leaves_out_graphs_idle_time_and_the_bandwidth_test(self):
        records = [record(0, 10, 0, 1, "a"), record(15, 30, 0, 2, "b"), record(900, 910, 0, 3, "c")]
        records += [record(1000, 9000, 0, 4, timeline.BANDWIDTH_KERNEL), *replays(1, 3, "d")]
        lines = timeline.summarise(timeline.read_steps(records, "prefill"))
        added = {line.kernel.name: line.added_us for line in lines}
        self.assertEqual(added, {"a": 10, "b": 20, "c": 10})

    def test_the_kernels_that_it_names_exist(self):
        source = "".join(path.read_text() for path in (ROOT / "kernels/cuda").glob("*.cu"))
        for name in timeline.BANDWIDTH_KERNEL, timeline.CLOCK_KERNEL:
            self.assertIn(f"__global__ void {name}(", source)
