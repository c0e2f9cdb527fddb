"""Sampling through the whole program. The kernels' self-test covers the arithmetic."""

import collections
import math

from tests.program.scratch import ScratchCase
from tests.support.program import answer

PROMPT = {"prompt": [7, 3, 250, 3], "ignore_eos": True}
SETTINGS = [
    {},
    {"top_k": 5},
    {"top_p": 0.7, "temperature": 1.5},
    {"min_p": 0.2},
    {"top_k": 40, "top_p": 0.9, "min_p": 0.01, "temperature": 2},
    {"repetition_penalty": 1.5, "frequency_penalty": 1, "presence_penalty": -1},
    {"logit_bias": {"0": 6, "330": 6}},
]


class Cpu(ScratchCase):
    back_end = "cpu"
    samples = 2000

    def generate(self, requests, *options, ranks=1):
        requests = [{**PROMPT, **request} for request in requests]
        options = ["--max-batch", 8, *options]
        return answer(
            "generate", self.model(), requests, *options, ranks=ranks, back_end=self.back_end
        )

    def tokens(self, requests, *options, ranks=1):
        return [line["token_ids"] for line in self.generate(requests, *options, ranks=ranks)]

    def test_a_seed_gives_one_answer_in_any_batch_on_any_ranks(self):
        requests = [{"seed": i, "max_tokens": 6, **s} for i, s in enumerate(SETTINGS)]
        together = self.tokens(requests)
        alone = self.tokens(requests[::-1], "--max-batch", 1)[::-1]
        # The noise is the same, but the logits' last bits are not, and may flip one near tie.
        for other in (alone, self.tokens(requests, ranks=3)):
            self.assertLessEqual(sum(a != b for a, b in zip(other, together, strict=True)), 1)

    def test_other_seeds_and_no_seed_give_other_answers(self):
        hot = {"temperature": 5, "max_tokens": 8}
        answers = self.tokens([{**hot, "seed": 1}, {**hot, "seed": -1}, hot, hot])
        self.assertEqual(len({tuple(tokens) for tokens in answers}), 4)

    def test_samples_follow_the_reported_probabilities(self):
        settings = {"max_tokens": 1, "top_k": 4, "temperature": 2, "logprobs": True, "prompt": [9]}
        lines = self.generate([{**settings, "seed": seed} for seed in range(self.samples)], ranks=2)
        counts = collections.Counter(line["token_ids"][0] for line in lines)
        weights = {line["token_ids"][0]: math.exp(line["logprobs"][0] / 2) for line in lines}
        expected = {token: self.samples * w / sum(weights.values()) for token, w in weights.items()}
        self.assertEqual(len(counts), 4)
        chi_square = sum((counts[token] - mean) ** 2 / mean for token, mean in expected.items())
        self.assertLess(chi_square, 16.3)  # 3 degrees of freedom, p = 0.001

    def test_penalties_count_the_prompt_and_each_new_token(self):
        greedy = {"temperature": 0, "max_tokens": 24}
        pair = {"logit_bias": {"10": 100, "320": 100}, "frequency_penalty": 2}
        lifted = {str(token): 50 for token in range(0, 331, 10)}  # all ranks' shards, and 250
        plain, even, fresh = self.tokens(
            [
                {**greedy, "logit_bias": {"10": 100}},
                {**greedy, **pair},
                {**greedy, "logit_bias": lifted, "repetition_penalty": 100, "max_tokens": 34},
            ],
            ranks=2,
        )
        self.assertEqual((plain, set(even)), ([10] * 24, {10, 320}))
        self.assertEqual(sorted(fresh[:33]), [t for t in range(0, 331, 10) if t != 250])

    def test_logprobs_are_the_unmodified_ones(self):
        [free] = self.generate([{"temperature": 0, "max_tokens": 1, "logprobs": 0}])
        bias = {str(free["token_ids"][0]): 100}
        changed = {"temperature": 0.5, "top_k": 2, "logit_bias": bias, "repetition_penalty": 1.2}
        [forced] = self.generate([{**changed, "max_tokens": 1, "logprobs": 0}])
        self.assertEqual(forced["logprobs"], free["logprobs"])


class Emulated(Cpu):
    back_end = "emulated"
    samples = 120
