"""Parity for the two ways of completing a sublayer that the other tests do not reach: sequence
parallelism, and the deterministic model's all-gathers."""

import unittest

from tests.parity import reference
from tests.parity.runs import STRIPE, Runs
from tests.support import program

# From 4 rows on a step is sequence-parallel, and from 16 on it has two micro-batches.
SEQUENCE_PARALLEL = ("--sequence-parallel-tokens", 4)
# No rank count here divides a full step or its half.
CHUNKS = (("--max-step-tokens", 35, "--max-batch", 4),)


class SequenceParallel(Runs):
    def check(self, name, ranks, *options, judge=reference.judge):
        model = self.tiny_model(name)
        self.compare(judge, *model, (ranks,), *SEQUENCE_PARALLEL, *options, schedules=CHUNKS)

    def test_output_norms_and_per_layer_embeddings(self):
        self.check("gemma4", 2)

    def test_routed_and_shared_experts(self):
        self.check("deepseek-v3", 3)

    def test_biased_experts(self):
        self.check("gpt-oss-mxfp4", 2)

    def test_experts_with_norms_of_their_own(self):
        self.check("gemma4-experts", 2)

    def test_parallel_residual(self):
        self.check("gpt-neox", 2)

    def test_layer_norm_and_biases(self):
        self.check("gpt2-tiny", 3)

    def test_linear_attention(self):
        self.check("qwen3.5-fp8", 2)


class Emulated(SequenceParallel, unittest.TestCase):
    back_end = "emulated"

    def test_activation_order(self):
        self.check("llama-gptq-act-order", 2)

    def test_prompt_logprobs_striped_with_ranks_that_own_no_row(self):
        self.check("qwen2-window-yarn", 6, *STRIPE, judge=reference.judge_prompts)


class Gpu(SequenceParallel, unittest.TestCase):
    back_end = "gpu"


class Deterministic(Runs, unittest.TestCase):
    """Other tests show that the bits are the same at every rank count, and these that they are
    right."""

    back_end = "cpu"

    def test_each_kind_of_sublayer(self):
        for name in "gemma4", "kimi-k2-fp8", "gpt2-tiny", "llama-gptq-act-order", "gpt-oss":
            self.compare(reference.judge, *self.tiny_model(name), (3,), "--deterministic")

    def test_it_is_the_default_only_where_it_is_cheap(self):
        def is_on(name, *options, ranks=1):
            arguments = (self.tiny_model(name)[0], "--input", "/dev/null", *options)
            done = program.run("generate", *arguments, ranks=ranks, back_end="cpu")
            self.assertEqual(done.returncode, 0, done.stderr)
            return "deterministic:" in done.stderr

        self.assertTrue(is_on("llama3"))
        self.assertFalse(is_on("llama3", ranks=2))
        for options in ["--no-deterministic"], ["--weights", "fp8"], ["--kv-dtype", "int8"]:
            self.assertFalse(is_on("llama3", *options), options)
        for name in "deepseek-dense", "mixtral", "qwen2-awq":
            self.assertFalse(is_on(name), name)

    def test_int4_rounds_alike_however_narrow_heads_are_shared(self):
        model, expected = self.tiny_model("llama3")
        longest = max((path["prompt"] for path in expected["paths"]), key=len)
        requests = [reference.scoring_request(longest)]
        options = ("--deterministic", "--weights", "int4")
        [one], [two] = (self.generator(model, ranks, *options)(requests) for ranks in (1, 2))
        self.assertEqual(one["prompt_logprobs"], two["prompt_logprobs"])
