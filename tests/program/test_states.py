"""Preemption, offload, prefix caching, forks and drafts must not change a hybrid model's answers.

Each scenario is first answered by one rank, with room for everything and with no prefix cache or
drafts. With --deterministic, every setup must then give the same bits. A striped cache cannot be
deterministic, so its logprobs need only be close. LOCKSTEP_THOROUGH adds more setups.
"""

import json

from tests.program import test_cache
from tests.program import test_determinism as determinism
from tests.program.scratch import ScratchCase
from tests.program.test_cache import GREEDY
from tests.support import program
from tests.support.program import THOROUGH

CONTEXT = ["--max-context", 192]
NO_DRAFTS, NGRAMS = ("--draft", "off"), ("--draft", "ngram", "--draft-tokens", 3)
MTP = ("--draft", "mtp", "--draft-tokens", 2)
EXACT, STRIPED = ("--deterministic",), ("--kv-layout", "stripe")
FEW_TOKENS = {"logit_bias": dict.fromkeys([7, 8, 9], 50)}  # so that some n-grams are accepted

# A tiny model's name, the ranks, the drafter, and options that the answers depend on. Only a dense
# model is striped, because with experts a rounding error can change the routing.
THOROUGH_SETUPS = [
    ("qwen3-next", 1, MTP, EXACT),
    ("qwen3-next", 3, NO_DRAFTS, EXACT),
    ("qwen3.5", 3, NGRAMS, STRIPED),
    ("qwen3.5", 2, MTP, STRIPED),
    ("qwen3.5", 3, NGRAMS, (*EXACT, "--kv-dtype", "int8")),
    ("qwen3.5-moe", 2, NGRAMS, EXACT),
]


def tokens(count, seed):
    return [token % 200 for token in test_cache.tokens(count, seed)]


def numbered(requests):
    return [{"id": index, **GREEDY, **request} for index, request in enumerate(requests)]


class States(determinism.Trials):
    """Mixed into a ScratchCase."""

    quick_setups = ()

    def each_setup(self, check, with_stripes=True):
        for name, *setup in [*self.quick_setups, *(THOROUGH_SETUPS if THOROUGH else [])]:
            if STRIPED in setup and not with_stripes:
                continue
            with self.subTest(name=name, setup=setup):
                self.checkpoint = self.model(name)
                self.ranks, self.drafter, self.options = setup
                options = [*CONTEXT, *self.drafter, *self.options, "--ranks", self.ranks]
                done = program.run("plan", self.checkpoint, "--json", "--context", 16, *options)
                self.assertEqual(done.returncode, 0, done.stderr)
                self.plan = json.loads(done.stdout)
                check()

    def undisturbed(self, requests):
        options = [*CONTEXT, *NO_DRAFTS, *self.options, "--no-prefix-cache", "--max-batch", 4]
        return self.generate(self.checkpoint, requests, options)

    def assert_unchanged(self, requests, expected, *options):
        """Leaves what the run went through in `seen`."""
        self.seen.clear()
        options = [*CONTEXT, *self.drafter, *self.options, *options]
        answers = self.generate(self.checkpoint, requests, options, self.ranks)
        if self.options == STRIPED:
            self.assert_close(answers, expected)
        else:
            self.assertFalse(determinism.differences(answers, expected), options)

    def assert_close(self, answers, expected):
        """Compares logprobs before the first different token, which only a near tie can cause."""
        compared = 0
        for index, wanted in expected.items():
            got = answers[index]
            for step, token in enumerate(wanted["token_ids"]):
                if got["token_ids"][step] != token:
                    break
                difference = got["logprobs"][step] - wanted["logprobs"][step]
                self.assertLess(abs(difference), test_cache.TOLERANCE, f"{index}, step {step}")
                compared += 1
        self.assertGreater(compared, sum(len(line["token_ids"]) for line in expected.values()) / 2)

    def room_for(self, option, token_count, states):
        return option, determinism.cache_bytes(self.plan, token_count, states)

    def check_prefixes(self):
        prompt = tokens(100, 1)
        first = {"prompt": prompt, "max_tokens": 14, **FEW_TOKENS}
        reply = self.undisturbed(numbered([first]))[0]["token_ids"]
        turns = [
            (first, 0),
            ({"prompt": prompt + reply + tokens(9, 2)}, 113),  # the last token was only sampled
            ({"prompt": prompt[:-4] + tokens(9, 3), "n": 2, "temperature": 1, "seed": 1}, 80),
            ({"prompt": prompt[:70] + tokens(20, 4)}, 0),  # it takes a snapshot where it parts
            ({"prompt": prompt[:70] + tokens(20, 5)}, 64),
            ({"prompt": prompt[:70], "cache_salt": "another tenant"}, 0),
        ]
        requests = numbered({"max_tokens": 5, **request} for request, _ in turns)
        expected = self.undisturbed(requests)
        in_turn = ("--max-batch", 1, "--max-step-tokens", 70)
        self.assert_unchanged(requests, expected, *in_turn, *self.room_for("--kv-memory", 999, 16))
        self.assertEqual(self.seen["cached_tokens"], sum(cached for _, cached in turns))

    def check_preemption_and_forks(self):
        sampled = {"temperature": 1, "seed": 1, **FEW_TOKENS}
        requests = numbered(
            [
                {"prompt": tokens(45, 1), "max_tokens": 70, **sampled},
                {"prompt": tokens(59, 2), "max_tokens": 70, "presence_penalty": 1, **sampled},
                {"prompt": tokens(27, 3), "max_tokens": 8, "n": 3, **sampled},
                {"prompt": tokens(14, 4), "max_tokens": 8, "beam_width": 2},
            ]
        )
        expected = self.undisturbed(requests)
        tight = ("--max-batch", 4, *self.room_for("--kv-memory", 192, states=2))
        self.assert_unchanged(requests, expected, *tight)
        self.assertGreater(self.seen["preemptions"], 0)
        self.assert_unchanged(requests, expected, *tight, *self.room_for("--kv-offload", 999, 8))
        self.assertGreater(self.seen["preemptions"] * self.seen["restored_tokens"], 0)
        if self.drafter != NO_DRAFTS:
            self.assertGreater(self.seen["accepted"] * self.seen["rejected"], 0)

    def test_prefixes(self):
        self.each_setup(self.check_prefixes)

    def test_preemption_and_forks(self):
        # A preempted sequence is prefilled again. In the CUDA kernels, prefill and decode round too
        # differently to compare logprobs, so only the deterministic setups run on them.
        self.each_setup(self.check_preemption_and_forks, with_stripes=self.back_end == "cpu")


class Cpu(States, ScratchCase):
    back_end = "cpu"
    quick_setups = (("qwen3-next", 1, NGRAMS, EXACT), ("qwen3.5", 2, NO_DRAFTS, STRIPED))


class Emulated(States, ScratchCase):
    back_end = "emulated"
    quick_setups = (("qwen3.5", 1, NO_DRAFTS, EXACT),)


class Gpu(Emulated):
    back_end = "gpu"
    quick_setups = THOROUGH_SETUPS
