"""The striped layout's prefill, in which each chunk moves either its queries or the cache.

The prompts are longer than those of the references, so the logprobs are compared with those of one
rank, which test_parity.py judges. They may differ by as much as either may from transformers.
"""

import math
import random
import re
import unittest
from typing import NamedTuple

from tests.parity import reference
from tests.parity.runs import STRIPE, Runs, note
from tests.support import program

PAGE = 16
VOCABULARY = 331


def tokens(count, seed):
    draw = random.Random(seed).random
    return [int(draw() * VOCABULARY) for _ in range(count)]


def request(prompt, max_tokens=1, **more):
    greedy = {"temperature": 0, "ignore_eos": True, "logprobs": 1}
    return {"prompt": prompt, "max_tokens": max_tokens, **greedy, **more}


def scored(prompt, max_tokens=1):
    return request(prompt, max_tokens, prompt_logprobs=True)


LONG = tokens(245, "long")
# Steps mix decode rows with chunks of the long prompt, which move the queries once they are far
# enough in, and with chunks of new prompts, which move the cache. The last two requests find most
# of their pages in the prefix cache.
MIXED = [
    scored(tokens(9, 1), 24),
    scored(LONG),
    scored(tokens(70, 2), 8),
    scored(tokens(45, 3), 3),
    scored(tokens(37, 4)),
    request(LONG[:100] + tokens(60, 5), 3),
    request(LONG[:226], 3),
]


def logprob_differences(answers, others):
    """Over the prompts, and over the generated tokens until one differs."""
    errors = []
    for answer, other in zip(answers, others, strict=True):
        found, expected = ((each.get("prompt_logprobs") or [None])[1:] for each in (answer, other))
        errors += reference.differences(found, expected)
        for step, token in enumerate(answer["token_ids"]):
            if token != other["token_ids"][step]:
                break
            errors.append(answer["logprobs"][step] - other["logprobs"][step])
    return errors


class Striped(Runs):
    def check_against_one_rank(self, name, ranks, requests, *options, generator=None):
        """Returns the answers of the striped ranks."""
        folder, expected = self.tiny_model(name)
        alone = self.generator(folder, 1, *options)(requests)
        answers = (generator or self.generator)(folder, ranks, *STRIPE, *options)(requests)
        errors = logprob_differences(answers, alone)
        ratio = reference.ratio_to_tolerance(errors, expected["prompt_bf16_error"])
        note(f"error / tolerance: {ratio:.2f}")
        self.assertLessEqual(ratio, 1)
        return answers


class MixedSteps(Striped):
    def check(self, name, ranks, step_tokens, *options):
        schedule = ("--max-step-tokens", step_tokens, "--max-batch", 4)
        answers = self.check_against_one_rank(name, ranks, MIXED, *schedule, *options)
        self.assertGreater(answers[-1]["usage"]["prompt_tokens_details"]["cached_tokens"], 0)

    def test_gqa_where_ranks_use_different_kv_heads(self):
        self.check("llama3", 2, 40)

    def test_mla(self):
        self.check("deepseek-dense", 3, 40)


class Cpu(MixedSteps, unittest.TestCase):
    back_end = "cpu"

    def test_two_groups_with_a_smoothed_int8_cache(self):
        self.check("qwen2", 6, 24, "--kv-dtype", "int8")

    def test_windows_and_shared_caches(self):
        self.check("gemma4-multimodal", 3, 40)

    def test_sinks_count_once_over_segments_and_ranks(self):
        self.check("gpt-oss-mxfp4", 2, 40)

    def test_one_rank_of_a_larger_job_gets_finite_numbers(self):
        folder, _ = self.tiny_model("gemma4-multimodal")
        load = ("--context", 100, "--batch", 2, "--new-tokens", 2, "--repeats", 1)
        options = (*STRIPE, "--shard-of", 3, "--kv-dtype", "fp8", "--max-step-tokens", 48, *load)
        done = program.run("bench", folder, *options, back_end=self.back_end)
        self.assertEqual(done.returncode, 0, done.stderr)


class Shape(NamedTuple):
    """What decides the bytes that a context-parallel group sends."""

    windows: tuple  # of each layer; None for full attention
    query_heads: int
    query_and_output_elements: int  # of one head, with 8 for the log-sum-exp
    kv_heads_used: int  # by each rank's queries, added up over the ranks
    head_page_bytes: int

    def transfers(self, ranks, position, end):
        """For each layer, the bytes with which a chunk could move its queries, or the cache."""
        queries = (end - position) * self.query_heads * self.query_and_output_elements * 2
        for window in self.windows:
            first = max(position - window + 1, 0) if window else 0
            pages = math.ceil(end / PAGE) - first // PAGE
            cache = math.ceil(pages / ranks) * self.kv_heads_used * self.head_page_bytes
            yield queries * (ranks - 1), cache * (ranks - 1)


def exchanged_bytes(trace):
    """The bytes that a rank sends in each step that is not a graph, if it has any exchanges."""
    steps = "\n".join(trace).split("signal")
    sizes = (re.findall(r"^exchange (\d+)", step, re.MULTILINE) for step in steps)
    return [sum(map(int, step)) for step in sizes if step]


class Emulated(MixedSteps, unittest.TestCase):
    back_end = "emulated"

    def check_bytes(self, name, shape, ranks, chunk, *options):
        """Prefills a prompt whose first chunks move the cache, and whose last move the queries."""
        starts, sent_by_rank = range(0, len(LONG), chunk), []

        def traced(*run):
            def count(trace, _):
                sent_by_rank.append(exchanged_bytes(trace)[-len(starts) :])  # without start-up's

            return self.traced_generator(count, *run)

        schedule = ("--max-step-tokens", chunk, "--max-batch", 1)
        self.check_against_one_rank(
            name, ranks, [scored(LONG)], *schedule, *options, generator=traced
        )
        steps = [list(shape.transfers(ranks, at, min(at + chunk, len(LONG)))) for at in starts]
        self.assertEqual(
            {queries < cache for step in steps for queries, cache in step}, {False, True}
        )
        sent = [sum(step) for step in zip(*sent_by_rank, strict=True)]
        self.assertEqual(sent, [sum(map(min, step)) for step in steps])

    def test_gqa_sends_the_fewer_bytes(self):
        # 3 KV heads of 48 elements. The ranks have the query heads 0-2, 3-4, 5-6 and 7-8.
        shape = Shape((None, None), 9, 48 + 48 + 8, 1 + 1 + 2 + 1, PAGE * (48 + 48) * 2)
        self.check_bytes("llama3", shape, 4, 32)

    def test_mqa_sends_only_the_pages_in_a_window(self):
        shape = Shape((None, 16, 16), 7, 16 + 16 + 8, 3, PAGE * (16 + 16) * 2)
        self.check_bytes("qwen2-window-yarn", shape, 3, 18)

    def test_mla_sends_8_bit_pages_as_they_are_stored(self):
        zero_point_and_scales = (576 + 2 * PAGE) * 2
        shape = Shape((None, None), 3, 576 + 512 + 8, 2, PAGE * 576 + zero_point_and_scales)
        self.check_bytes("deepseek-dense", shape, 2, 20, "--kv-dtype", "int8")


class Gpu(MixedSteps, unittest.TestCase):
    back_end = "gpu"
