"""What the parity tests share: models on disk, and runs of the program on one back end."""

import tempfile

from tests.parity import checkpoints, reference
from tests.support import program

# The ways to schedule a batch, which the runs take in turns.
SCHEDULES = (
    (),
    ("--max-step-tokens", 13, "--max-batch", 4),  # prefill in chunks, beside decoding
    ("--max-step-tokens", 40, "--max-batch", 2),  # requests wait, then reuse slots and pages
)
STRIPE = ("--kv-layout", "stripe")


def note(text):
    """Prints figures on the test's own line of output."""
    print(text, end=" ... ", flush=True)


class Runs:
    """Mixed into a TestCase."""

    back_end = None

    def setUp(self):
        program.command(back_end=self.back_end)  # skips if it was not built

    def tiny_model(self, name):
        """Writes a model that lasts until the test ends. Returns its folder and its reference."""
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        folder, expected = checkpoints.write(name, scratch.name), reference.load(name)
        stale = "the model has changed: run make_reference.py"
        self.assertEqual(reference.digest(folder), expected["checkpoint"], stale)
        return folder, expected

    def generator(self, model, ranks, *options):
        """A function from request lines to answer lines."""
        how = {"ranks": ranks, "back_end": self.back_end}
        return lambda requests: program.answer("generate", model, requests, *options, **how)

    def traced_generator(self, check_trace, model, ranks, *options):
        """The same on an emulated sm_90. It calls check_trace(lines, requests) for every rank."""

        def generate(requests):
            answers = []

            def work(variables):
                how = {"ranks": ranks, "back_end": "emulated", "environment": variables}
                answers.extend(program.answer("generate", model, requests, *options, **how))

            traces = program.traces_of(work, LOCKSTEP_EMULATED_GPU="90,3")
            self.assertEqual(len(traces), ranks)
            for trace in traces:
                check_trace(trace, requests)
            return answers

        return generate

    def compare(self, judge, model, expected, rank_counts, *options, turn=0, schedules=SCHEDULES):
        """Runs one of reference.py's judge functions at each rank count, rotating the schedules."""
        verdicts = {}
        for index, ranks in enumerate(rank_counts):
            schedule = schedules[(turn + index) % len(schedules)]
            with self.subTest(ranks=ranks, options=(*options, *schedule)):
                verdicts[ranks] = judge(expected, self.generator(model, ranks, *options, *schedule))
        ratios = ", ".join(f"{verdict.ratio:.2f} at {ranks}" for ranks, verdict in verdicts.items())
        near_ties = sum(verdict.near_ties for verdict in verdicts.values())
        steps = sum(verdict.steps for verdict in verdicts.values())
        note(f"error / tolerance by ranks: {ratios}; {near_ties} of {steps} tokens differ")
