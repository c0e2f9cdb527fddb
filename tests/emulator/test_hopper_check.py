"""Start-up compares the wgmma attention kernels with the mma.sync ones, and falls back to those."""

import json

from tests.emulator.test_steps import Traced, lines_of
from tests.parity.models import ALL_MODELS
from tests.support.program import run, traces_of

REQUEST = json.dumps({"prompt": list(range(3, 23)), "max_tokens": 2, "logprobs": True, "seed": 1})
NOTICE = "wgmma attention gives wrong results"


class StartUpCheck(Traced):
    def run_with(self, model, *options, **environment):
        """Returns the answer, whether the user was told, and the launches that used wgmma."""
        runs = []

        def work(variables):
            arguments = ["generate", model, "--input", "-", "--max-step-tokens", 24, *options]
            runs.append(run(*arguments, back_end="emulated", environment=variables, stdin=REQUEST))

        (trace,) = traces_of(work, **environment)
        self.assertEqual(runs[0].returncode, 0, runs[0].stderr)
        return runs[0].stdout, NOTICE in runs[0].stderr, len(lines_of(trace, "wgmma"))

    def test_a_wrong_kernel_is_named_and_not_used(self):
        for family, options in [
            ("llama3", []),
            ("llama3", ["--kv-dtype", "int8"]),
            ("deepseek-51-heads", []),
        ]:
            with self.subTest(family=family, options=options):
                model = self.model(family)
                expected, told, launches = self.run_with(model, *options, LOCKSTEP_NO_WGMMA="1")
                self.assertEqual((told, launches), (False, 0))
                answer, told, checks = self.run_with(model, *options, EMULATED_WRONG_WGMMA="1")
                self.assertEqual((answer, told), (expected, True))
                _, told, launches = self.run_with(model, *options)
                self.assertFalse(told)
                self.assertGreater(launches, checks)

    def test_right_kernels_pass_on_every_model(self):
        # A false alarm would let the parity tests pass without these kernels.
        for family in ALL_MODELS:
            with self.subTest(family):
                _, told, _ = self.run_with(self.model(family), LOCKSTEP_EMULATED_GPU="90,4")
                self.assertFalse(told)
