"""Start-up checks the wgmma kernels, and falls back to others if they give wrong results."""

import functools
import json
import re

from tests.emulator.test_steps import Traced, lines_of
from tests.parity.models import ALL_MODELS
from tests.support.program import THOROUGH, run, traces_of

NOTICE = r"(wgmma attention|wgmma products|cuBLASLt products) gives? wrong results"


class StartUpCheck(Traced):
    def run_with(self, model, *options, tokens=20, **environment):
        """Returns the answer, the kernels that the user was told of, and the launches that used
        wgmma."""
        prompt = [3 + i % 20 for i in range(tokens)]
        request = json.dumps({"prompt": prompt, "max_tokens": 2, "logprobs": True, "seed": 1})
        arguments = ["generate", model, "--input", "-", "--max-step-tokens", tokens + 4, *options]
        runs = []

        def work(variables):
            runs.append(run(*arguments, back_end="emulated", environment=variables, stdin=request))

        (trace,) = traces_of(work, **environment)
        self.assertEqual(runs[0].returncode, 0, runs[0].stderr)
        return runs[0].stdout, re.findall(NOTICE, runs[0].stderr), len(lines_of(trace, "wgmma"))

    def test_a_wrong_attention_kernel_is_named_and_not_used(self):
        for family, options in [
            ("llama3", []),
            ("llama3", ["--kv-dtype", "int8"]),
            ("deepseek-51-heads", []),
        ]:
            with self.subTest(family=family, options=options):
                model = self.model(family)
                expected, told, launches = self.run_with(model, *options, LOCKSTEP_NO_WGMMA="1")
                self.assertEqual((told, launches), ([], 0))
                answer, told, checks = self.run_with(model, *options, EMULATED_WRONG_WGMMA="1")
                self.assertEqual(answer, expected)
                self.assertIn("wgmma attention", told)
                _, told, launches = self.run_with(model, *options)
                self.assertFalse(told)
                self.assertGreater(launches, checks)

    def test_a_wrong_product_kernel_is_named_and_not_used(self):
        # This Mixtral's heads have no wgmma attention.
        for family, options, wrong in [
            ("llama3", ["--weights", "int4"], ["wgmma attention", "wgmma products"]),
            ("mixtral", [], ["wgmma products"]),
        ]:
            with self.subTest(family=family, options=options):
                run_model = functools.partial(self.run_with, self.model(family), *options)
                expected, told, launches = run_model(tokens=150, LOCKSTEP_NO_WGMMA="1")
                self.assertEqual((told, launches), ([], 0))
                answer, told, _ = run_model(tokens=150, EMULATED_WRONG_WGMMA="1")
                self.assertEqual((answer, told), (expected, wrong))
                _, told, launches = run_model(tokens=150)
                self.assertFalse(told)
                # A short prompt uses wgmma only for the checks and for attention.
                self.assertGreater(launches, run_model(tokens=8)[2])

    def test_wrong_fp8_activations_are_named_and_not_used(self):
        model = self.model("llama-fp8-channels", max_position_embeddings=1024)
        run_model = functools.partial(self.run_with, model, tokens=512)
        right, told, _ = run_model()
        self.assertFalse(told)
        answer, told, _ = run_model(EMULATED_WRONG_FP8_PRODUCTS="1")
        self.assertEqual(told, ["cuBLASLt products"])
        # The first run rounded its activations to FP8, and the second did not.
        self.assertNotEqual(answer, right)
        first_logprobs = [json.loads(text)["logprobs"][0] for text in (answer, right)]
        self.assertAlmostEqual(*first_logprobs, delta=0.3)

    def test_right_kernels_pass_on_the_tiny_models(self):
        # A false alarm would let the parity tests pass without these kernels.
        for family in list(ALL_MODELS)[:: 1 if THOROUGH else 3]:
            with self.subTest(family):
                _, told, _ = self.run_with(self.model(family), LOCKSTEP_EMULATED_GPU="90,4")
                self.assertFalse(told)
