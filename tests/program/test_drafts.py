"""With --deterministic, drafts change no bit of an answer.

Requests are first answered without drafts, and then with them in a random setup. A logit bias
confines most requests to a few tokens, so that even a random model repeats itself often enough for
n-grams to be both accepted and rejected.

By default a few models get one trial each. LOCKSTEP_THOROUGH tries them all, on 1 to 3 ranks.
"""

import json
import random

from tests.parity import reference
from tests.parity.models import ALL_MODELS
from tests.program import test_determinism as determinism
from tests.program.scratch import ScratchCase
from tests.support import program
from tests.support.program import THOROUGH, only_if_thorough

LETTERS = "ABC"  # their bytes are their tokens


def repetitive_requests(rng, context):
    """Requests of every kind, some with a shared prefix. None has more than `context` tokens."""

    def letters(count):
        return [ord(letter) for letter in rng.choices(LETTERS, k=count)]

    new_tokens = context // 4
    prefix = letters(context // 2)
    kinds = [
        {"temperature": 0, "prompt_logprobs": True},
        {"temperature": 0, "frequency_penalty": 0.5, "presence_penalty": 0.3},
        {"temperature": 1, "n": 3, "top_logprobs": 3},
        {"temperature": 0.7, "top_k": 2, "top_p": 0.9, "repetition_penalty": 1.01},
        {"temperature": 4, "min_p": 0.02, "stop": ["ABCA", "CCB"], "n": 2},
        {"temperature": 0, "logit_bias": {}},
        {"beam_width": 2, "logit_bias": {}, "max_tokens": 8, "prompt": letters(3)},
    ]
    common = {"max_tokens": new_tokens, "ignore_eos": True, "logprobs": True, "detokenize": True}
    common["logit_bias"] = {ord(letter): 50 for letter in LETTERS}
    prompts = [
        prefix * (i % 3 > 0) + letters(rng.randint(1, new_tokens)) for i in range(len(kinds))
    ]
    return [
        {"id": index, "prompt": prompt, "seed": rng.randrange(1 << 30), **common, **kind}
        for index, (prompt, kind) in enumerate(zip(prompts, kinds, strict=True))
    ]


class DraftTrials(determinism.Trials):
    """Mixed into a ScratchCase."""

    context = 160

    def check_drafter(self, model, drafter, rank_counts, options=(), seed=0):
        """Checks that the options in `drafter` change no answer of a model with a tokenizer."""
        rng = random.Random(seed)
        config = json.loads((model / "config.json").read_text())
        context = min(self.context, config.get("n_positions", self.context))
        requests = repetitive_requests(rng, context)
        options = [*options, "--deterministic", "--max-context", context]
        expected = self.generate(model, requests, [*options, "--draft", "off", "--threads", 1])
        self.assertEqual(len(expected), len(requests))
        for ranks in rank_counts:
            plan = program.run(
                "plan", model, "--json", "--ranks", ranks, "--context", 16, *options, *drafter
            )
            setup = determinism.random_options(rng, ranks, context, json.loads(plan.stdout))
            drafts = self.seen["accepted"] + self.seen["rejected"]
            answers = self.generate(model, requests, [*options, *drafter, *setup], ranks)
            self.assertFalse(determinism.differences(answers, expected), f"{ranks} ranks, {setup}")
            self.assertGreater(self.seen["accepted"] + self.seen["rejected"], drafts)

    def check_ngrams(self, case, rank_counts, draft_tokens):
        """`case` is a tiny model's name and its options. With 0 tokens, the engine chooses."""
        name, *options = case.split()
        heads = ALL_MODELS[name].query_heads
        drafter = ["--draft", "ngram", *(["--draft-tokens", draft_tokens] if draft_tokens else [])]
        rank_counts = sorted({min(ranks, heads) for ranks in rank_counts})
        with self.subTest(case):
            self.check_drafter(
                self.model(name, tokenizer=True), drafter, rank_counts, options, case
            )

    def check_cases(self, quick_cases, expected_events):
        for case, ranks, draft_tokens in quick_cases:
            self.check_ngrams(case, [ranks], draft_tokens)
        for index, case in enumerate(determinism.CASES if THOROUGH else []):
            rank_counts = [1 + index % 3] if self.back_end == "emulated" else [1, 2, 3]
            self.check_ngrams(case, rank_counts, draft_tokens=1 + 4 * index % 15)
        for event in ["accepted", "rejected", *expected_events]:
            self.assertGreater(self.seen[event], 0, event)

    def check_striping(self, name, ranks, *options):
        """Striping is never deterministic, so a prefill scores the tokens that came with drafts."""
        model = self.model(name, tokenizer=True)
        requests = repetitive_requests(random.Random(name), self.context)[:4]
        drafter = ["--draft", "ngram", "--draft-tokens", 7, "--kv-layout", "stripe"]
        answers = self.generate(model, requests, [*options, *drafter], ranks)
        self.assertGreater(self.seen["accepted"], 0)
        scoring = {"max_tokens": 1, "prompt_logprobs": True}
        texts = [
            {"id": index, "prompt": request["prompt"] + answers[index]["token_ids"], **scoring}
            for index, request in enumerate(requests)
        ]
        errors = [
            drafted - scored
            for index, scores in self.generate(model, texts, options).items()
            for drafted, scored in zip(
                answers[index]["logprobs"],
                scores["prompt_logprobs"][len(requests[index]["prompt"]) :],
                strict=True,
            )
        ]
        ratio = reference.ratio_to_tolerance(errors, reference.load(name)["bf16_error"])
        self.assertLessEqual(ratio, 1)


class Cpu(DraftTrials, ScratchCase):
    back_end = "cpu"

    def test_ngrams_change_no_bit(self):
        cases = [
            ("llama3", 1, 0),
            ("gemma2 --kv-dtype int8", 2, 15),
            ("deepseek-v3", 3, 4),
            ("mixtral --kv-dtype fp8", 1, 7),
        ]
        self.check_cases(cases, ["preemptions", "cached_tokens"])

    def test_striping(self):
        self.check_striping("qwen2", 3)
        if THOROUGH:
            self.check_striping("deepseek-dense", 2)

    def test_the_engine_chooses_the_same_drafts_in_every_run(self):
        model = self.model("llama3", tokenizer=True)
        requests = repetitive_requests(random.Random(0), self.context)
        options = ["--draft", "ngram", "--no-deterministic", "--max-batch", 3]
        first = self.generate(model, requests, options)
        counts, self.seen = self.seen, self.seen - self.seen
        self.assertFalse(determinism.differences(self.generate(model, requests, options), first))
        self.assertEqual(+self.seen, +counts)
        self.assertGreater(counts["accepted"], 0)

    def test_bad_options(self):
        model = self.model()
        for options, message in [
            (["--draft", "ngram", "--draft-tokens", 16], "must be from 1 to 15"),
            (["--draft", "off", "--draft-tokens", 2], "need a drafter"),
            (["--draft", "ngram", "--draft-acceptance", 0.5], "needs --dummy-weights"),
            (["--draft-acceptance", 1.5], "a number above 0, up to 1"),
        ]:
            done = program.run("bench", model, *options, back_end=self.back_end)
            self.assertNotEqual(done.returncode, 0)
            self.assertIn(message, done.stderr)


class Emulated(DraftTrials, ScratchCase):
    back_end = "emulated"
    context = 32

    def test_ngrams_change_no_bit(self):
        self.check_cases([("qwen2", 1, 3)], [])

    @only_if_thorough
    def test_striping(self):
        self.check_striping("qwen2", 3)


class Gpu(DraftTrials, ScratchCase):
    back_end = "gpu"
    test_ngrams_change_no_bit = Cpu.test_ngrams_change_no_bit
    test_striping = Cpu.test_striping
