"""With --deterministic, no bit of an answer depends on the ranks, the batch or the cache.

Random requests are first answered by one rank and one thread, two at a time and without a prefix
cache. Each trial then answers them again in a random setup. Logprobs are printed with nine digits,
which identify an fp32.

By default a few models get one trial each. LOCKSTEP_TRIALS=N gives N trials to every model.
"""

import collections
import json
import os
import random
import re

from tests.parity.models import ALL_MODELS
from tests.program.scratch import ScratchCase
from tests.support import program

TRIALS = int(os.environ.get("LOCKSTEP_TRIALS", 0))
MAX_RANKS = 7

# A tiny model's name, then options that the answers do depend on.
CASES = [
    *ALL_MODELS,
    "llama3 --weights int4",
    "llama2 --weights fp8",
    "qwen3-moe --weights int4",
    "deepseek-v3 --weights fp8",
    "deepseek-v2 --weights int4",
    "gpt-oss --weights int4",
    "minicpm3 --weights int4",
    "gemma4 --weights int4",
    "bigcode-multi-head --weights int4",
    "qwen2-awq --weights bf16",
    "qwen2 --kv-dtype fp8",
    "llama3 --kv-dtype int8",
    "gemma2 --kv-dtype int8",
    "gemma4-keys-as-values --kv-dtype int8",
    "gemma4-experts --weights int4",
    "olmo3 --kv-dtype int8",
    "deepseek-v2 --kv-dtype fp8",
]


def random_requests(rng, vocabulary, context):
    """Requests of every kind, some with a shared prefix. None has more than `context` tokens."""

    def tokens(count):
        return rng.choices(range(vocabulary), k=count)

    new_tokens = context // 8
    room = context - new_tokens
    prefix = tokens(room * 3 // 4)
    prompts = [prefix + tokens(rng.randint(1, room // 4)) for _ in range(3)]
    prompts += [tokens(rng.randint(1, room // 2)) for _ in range(3)]
    kinds = [
        {"temperature": 0},
        {"temperature": 1, "n": 2},
        {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.2},
        {"temperature": 1.3, "min_p": 0.02, "top_logprobs": 5},
        {"temperature": 0, "prompt_logprobs": True, "top_logprobs": 3},
    ]
    rng.shuffle(kinds)
    kinds.append({"beam_width": 2})
    common = {"max_tokens": new_tokens, "ignore_eos": True, "logprobs": True}
    return [
        {"id": index, "prompt": prompt, "seed": rng.randrange(1 << 30), **common, **kind}
        for index, (prompt, kind) in enumerate(zip(prompts, kinds, strict=True))
    ]


def cache_bytes(plan, tokens, states):
    """The --kv-memory for so many tokens and recurrent states, by the JSON of `plan`."""
    return max(
        round(tokens * rank["kv_bytes_per_token"]) + states * rank["state_bytes_per_sequence"]
        for rank in plan["ranks"]
    )


def random_options(rng, ranks, context, plan):
    """A random schedule. Two times in three, the cache is so small that sequences are preempted."""
    batch = rng.choice([2, 3, 5, 8])
    options = ["--max-batch", batch, "--max-step-tokens", batch + rng.choice([5, 30, 90, 400])]
    options += ["--threads", max(1, 3 // ranks)]
    if rng.random() < 0.25:
        options += ["--no-prefix-cache"]
    if rng.random() < 2 / 3:
        options += ["--kv-memory", cache_bytes(plan, context + 96, states=3)]
        if "--no-prefix-cache" not in options and rng.random() < 0.5:
            options += ["--kv-offload", cache_bytes(plan, 4 * context, states=6)]
    return options


def differences(answers, expected):
    return [
        f"{field} of request {request}"
        for request, answer in expected.items()
        for field in answer
        if repr(answers[request][field]) != repr(answer[field])
    ]


class Trials:
    """Mixed into a ScratchCase."""

    back_end = None
    context = 400  # enough for attention to split the keys

    def setUp(self):
        program.command(back_end=self.back_end)  # skips if it was not built
        super().setUp()
        self.seen = collections.Counter()  # what the runs went through

    def generate(self, model, requests, options, ranks=1):
        """Returns the answers by their ids, without the counts of cached tokens."""
        lines = "\n".join(json.dumps(request) for request in requests)
        how = {"stdin": lines, "ranks": ranks, "back_end": self.back_end}
        done = program.run("generate", model, "--input", "-", *options, **how)
        self.assertEqual(done.returncode, 0, done.stderr + done.stdout)
        if counts := re.search(r"(\d+) preemptions; (\d+) tokens", done.stderr):
            self.seen.update(preemptions=int(counts[1]), restored_tokens=int(counts[2]))
        if counts := re.search(r"(\d+) of (\d+) draft tokens", done.stderr):
            self.seen.update(accepted=int(counts[1]), rejected=int(counts[2]) - int(counts[1]))
        answers = {answer["id"]: answer for answer in program.json_lines(done.stdout)}
        for answer in answers.values():
            self.seen.update(answer.pop("usage")["prompt_tokens_details"])
        return answers

    def trials(self, model, options, rank_counts, seed, vocabulary, context):
        """Yields the setup of a trial at each rank count, and the fields that differ in it."""
        rng = random.Random(seed)
        requests = random_requests(rng, vocabulary, context)
        options = [*options, "--kv-layout", "replicate"]
        alone = ["--threads", 1, "--max-batch", 2, "--no-prefix-cache"]
        expected = self.generate(model, requests, [*options, "--max-context", context, *alone])
        self.assertEqual(len(expected), len(requests))
        for ranks in rank_counts:
            shape = ["--ranks", ranks, "--context", 16]
            plan = json.loads(program.run("plan", model, "--json", *options, *shape).stdout)
            setup = ["--max-context", context, *random_options(rng, ranks, context, plan)]
            shuffled = rng.sample(requests, len(requests))
            answers = self.generate(model, shuffled, [*options, *setup], ranks)
            yield f"{ranks} ranks, {setup}", differences(answers, expected)

    def tiny_trials(self, case, rank_counts, mode="--deterministic"):
        name, *options = case.split()
        config = ALL_MODELS[name].config
        context, changes = min(self.context, config.get("n_positions", 256)), {}
        if "max_position_embeddings" in config:
            context, changes = self.context, {"max_position_embeddings": 1024}
        vocabulary = ALL_MODELS[name].text_config["vocab_size"]
        heads = ALL_MODELS[name].query_heads
        rank_counts = sorted({min(ranks, heads) for ranks in rank_counts})
        model = self.model(name, **changes)
        return self.trials(model, [*options, mode], rank_counts, case, vocabulary, context)

    def assert_same_bits(self, trials):
        for setup, differing_fields in trials:
            self.assertFalse(differing_fields, setup)

    def check_tiny_models(self, quick_cases, expected_events):
        for index, case in enumerate(CASES if TRIALS else quick_cases):
            turns = range(index + 1, index + 1 + max(TRIALS, 1))
            with self.subTest(case):
                self.assert_same_bits(self.tiny_trials(case, [1 + i % MAX_RANKS for i in turns]))
        for event in expected_events:
            self.assertGreater(self.seen[event], 0, event)
        print(dict(self.seen), end=" ... ", flush=True)


class Cpu(Trials, ScratchCase):
    back_end = "cpu"
    quick_cases = (
        "kimi-k2-fp8",
        "llama-gptq-act-order",
        "gemma4",
        "mixtral",
        "gpt2-tiny",
        "llama3 --weights int4",
        "phi3",
        "qwen2 --kv-dtype fp8",
        "qwen3-moe-mxfp4",
        "minimax-m2",
    )

    def test_tiny_models(self):
        self.check_tiny_models(
            self.quick_cases, ["preemptions", "restored_tokens", "cached_tokens"]
        )

    def test_bits_differ_without_the_option(self):
        [(_, differing_fields)] = self.tiny_trials("llama3", [2], "--no-deterministic")
        self.assertIn("logprobs of request 0", differing_fields)


class Emulated(Trials, ScratchCase):
    back_end = "emulated"
    context = 96  # the operations' checks have long contexts

    def test_tiny_models(self):
        self.check_tiny_models(["llama3 --weights int4", "deepseek-v3"], ["cached_tokens"])


class Gpu(Emulated):
    back_end = "gpu"
    context = Trials.context


class RealCpu(Trials, ScratchCase):
    back_end = "cpu"

    def test_real_model(self):
        rank_counts = [1 + i % MAX_RANKS for i in range(1, 1 + TRIALS)] or [3]
        model, context = program.real_model(), self.context if TRIALS else 48
        self.assert_same_bits(
            self.trials(model, ["--deterministic"], rank_counts, 0, 49152, context)
        )
