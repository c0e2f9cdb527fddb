"""Hybrid models with each option that touches their weights, and what is refused of them.
tests/parity/test_hybrid.py compares them with transformers."""

import json

from tests.parity.models import hybrid
from tests.program.scratch import ScratchCase
from tests.support.program import answer, json_lines, run

PROMPT = list(range(1, 40))
PUBLISHED_SHAPE = {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 24,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}


class Hybrid(ScratchCase):
    def logprobs(self, model, *options, ranks=1):
        request = {"prompt": PROMPT, "max_tokens": 0, "prompt_logprobs": True}
        [scored] = answer("generate", model, [request], *options, ranks=ranks, back_end="cpu")
        return scored["prompt_logprobs"][1:]

    def assert_refused(self, words, *arguments):
        done = run(*arguments, stdin='{"prompt": [1]}')
        self.assertEqual(done.returncode, 1, done.stderr)
        self.assertIn(words, done.stderr)

    def test_int4_rounds_alike_however_the_heads_are_shared(self):
        model, options = self.model("qwen3.5"), ("--deterministic", "--weights", "int4")
        exact, rounded = self.logprobs(model), self.logprobs(model, *options)
        self.assertEqual(self.logprobs(model, *options, ranks=4), rounded)
        distance = sum(abs(a - b) for a, b in zip(exact, rounded, strict=True))
        mean = sum(exact) / len(exact)
        self.assertTrue(0 < distance < 0.5 * sum(abs(logprob - mean) for logprob in exact))

    def test_a_dummy_prefill_leaves_states_that_can_be_continued(self):
        """With --kv-memory, the cache starts out full of NaN."""
        options = ["--dummy-weights", "--decode-only", "--kv-memory", "4MiB", "--repeats", 1]
        options += ["--context", "6,70", "--batch", 2, "--new-tokens", 3, "--max-step-tokens", 64]
        done = run("bench", self.model("qwen3-next"), *options, "--json", back_end="cpu")
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertEqual([row.get("error") for row in json_lines(done.stdout)], [None, None])

    def test_the_parameters_are_those_of_transformers(self):
        (self.folder / "config.json").write_text(json.dumps(PUBLISHED_SHAPE))
        done = run("plan", self.folder, "--json", "--ranks", 3)
        self.assertEqual(json.loads(done.stdout)["parameters"], 752_393_024, done.stderr)

    def test_unsupported_settings_are_refused_by_name(self):
        for changes, words in [
            ({"linear_key_head_dim": 256}, "linear_key_head_dim"),
            ({"linear_conv_kernel_dim": 5}, "linear_conv_kernel_dim"),
            ({"linear_num_key_heads": 4}, "does not divide linear_num_value_heads"),
            ({"output_gate_type": "sigmoid"}, '"sigmoid" is not supported'),
            ({"layer_types": 3 * [hybrid.LINEAR]}, "only linear attention"),
            ({"layer_types": ["mamba", hybrid.FULL, hybrid.LINEAR]}, '"mamba"'),
        ]:
            with self.subTest(changes):
                self.assert_refused(words, "plan", self.model("qwen3-next", **changes))

    def test_unsupported_uses_are_refused(self):
        model = self.model("qwen3-next")
        generate = ("generate", "--input", "-", "--device", "cpu")
        short = self.model("qwen3-next", linear_conv_kernel_dim=3)
        self.assert_refused("linear_attn.conv1d.weight has the shape", *generate, short)
        self.assert_refused("cannot be the drafter", "plan", model, "--draft", model)
        self.assert_refused("linear attention", "plan", model, "--mla-latent", 32)
        converted = self.folder / "converted"
        self.assert_refused("linear attention", "convert", model, converted, "--kv-heads", 1)
        without_mtp = self.model("qwen3.5-fp8")
        self.assert_refused("no weights for the multi-token", *generate, without_mtp, "--draft=mtp")
