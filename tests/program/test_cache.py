"""Preemption, offload, prefix caching and forks must not change a sequence's answer."""

import json
import math
import random
import re
import struct

from tests.parity.checkpoints import pack
from tests.program.scratch import ScratchCase
from tests.support.program import THOROUGH, json_lines, run

GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": True}
# Another chunking rounds differently, which moves these logprobs by hundredths. A wrong page moves
# them by whole numbers.
TOLERANCE = 0.1
FP8_TOLERANCE = 0.3  # where a flipped last bit is worth a sixteenth of a key's element


def tokens(count, seed):
    return random.Random(seed).choices(range(300), k=count)


def overwrite_weight(model, tensor, row, number):
    """Sets the first element of a row of a matrix in the model's only safetensors file."""
    path = model / "model.safetensors"
    data = bytearray(path.read_bytes())
    end = 8 + struct.unpack("<Q", data[:8])[0]
    entry, packed = json.loads(data[8:end])[tensor], pack([number], "BF16")
    assert entry["dtype"] == "BF16"
    start = end + entry["data_offsets"][0] + row * entry["shape"][1] * len(packed)
    data[start : start + len(packed)] = packed
    path.write_bytes(data)


class Cpu(ScratchCase):
    back_end = "cpu"
    setups = [
        (1, "replicate", "bf16"),
        (3, "stripe", "bf16"),
        (2, "replicate", "fp8"),
        (4, "stripe", "int8"),
    ]

    def setUp(self):
        super().setUp()
        self.checkpoint = self.model(max_position_embeddings=4096)

    def generate(
        self, requests, *options, setup=(1, "replicate", "bf16"), cache_tokens=0, status=0
    ):
        """Returns the answers, and the preemptions and tokens restored from the host."""
        ranks, layout, dtype = setup
        options = [*options, "--kv-layout", layout, "--kv-dtype", dtype, "--max-batch", 4]
        if cache_tokens:
            shape = ["--ranks", ranks, "--kv-layout", layout, "--kv-dtype", dtype]
            plan = json.loads(run("plan", self.checkpoint, "--json", *shape).stdout)
            token_bytes = max(rank["kv_bytes_per_token"] for rank in plan["ranks"])
            options += ["--kv-memory", round(cache_tokens * token_bytes)]
        lines = "\n".join(json.dumps({**GREEDY, **request}) for request in requests)
        done = run(
            "generate",
            self.checkpoint,
            "--input",
            "-",
            *options,
            stdin=lines,
            ranks=ranks,
            back_end=self.back_end,
        )
        self.assertEqual(done.returncode, status, done.stderr)
        counts = re.search(r"(\d+) preemptions; (\d+) tokens", done.stderr)
        return json_lines(done.stdout), *(map(int, counts.groups()) if counts else (0, 0))

    def assert_same(self, answers, expected, setup=()):
        """Compares logprobs up to the first different token, which only a near tie can cause."""
        compared, tolerance = 0, FP8_TOLERANCE if "fp8" in setup else TOLERANCE
        for got, wanted in zip(answers, expected, strict=True):
            self.assertEqual(len(got["token_ids"]), len(wanted["token_ids"]))
            for step, token in enumerate(got["token_ids"]):
                self.assertAlmostEqual(
                    got["logprobs"][step], wanted["logprobs"][step], delta=tolerance
                )
                compared += 1
                if token != wanted["token_ids"][step]:
                    break
        self.assertGreater(compared, sum(len(line["token_ids"]) for line in expected) / 2)

    def test_preempted_and_offloaded(self):
        requests = [{"prompt": tokens(n, n), "max_tokens": 90} for n in (70, 81, 17, 48)]
        # Logprobs come before penalties, so a mild one could tie tokens of unlike logprobs.
        requests[1].update(repetition_penalty=1000, logit_bias={"5": 1})
        for setup in self.setups:
            with self.subTest(setup):
                tight = {"setup": setup, "cache_tokens": 288}
                roomy, preemptions, _ = self.generate(requests, setup=setup)
                self.assertEqual(preemptions, 0)
                recomputed, preemptions, _ = self.generate(requests, "--no-prefix-cache", **tight)
                self.assertGreater(preemptions, 0)
                self.assert_same(recomputed, roomy, setup)
                offloaded, _, restored = self.generate(requests, "--kv-offload", "1MiB", **tight)
                self.assertGreater(restored, 0)
                self.assert_same(offloaded, roomy, setup)

    def test_prefixes(self):
        prefix = tokens(100, 1)
        prompts = [
            prefix,
            prefix,
            prefix[:64],
            prefix[:40] + tokens(30, 2),
            [299, *prefix[1:]],
            prefix,
        ]
        requests = [{"prompt": prompt, "max_tokens": 6} for prompt in prompts]
        requests[-1]["cache_salt"] = "another tenant"
        for setup in self.setups:
            with self.subTest(setup):
                uncached, *_ = self.generate(requests, "--no-prefix-cache", setup=setup)
                with_cache, *_ = self.generate(requests, "--max-queue", 1, setup=setup)
                self.assert_same(with_cache, uncached, setup)
                cached = [
                    [line["usage"]["prompt_tokens_details"]["cached_tokens"] for line in lines]
                    for lines in (uncached, with_cache)
                ]
                self.assertEqual(cached, [[0] * 6, [0, 96, 48, 32, 0, 0]])

    def test_prefixes_with_a_window(self):
        prefix = tokens(400, 1)
        prompts = [prefix[:n] for n in (127, 128, 129, 400, 400)] + [prefix[:250] + tokens(60, 2)]
        requests = [{"prompt": prompt, "max_tokens": 5} for prompt in prompts]
        for name in ("mistral-window", "qwen2-window-yarn"):  # all layers, and two of three
            self.checkpoint = self.model(name, sliding_window=128, max_position_embeddings=4096)
            for setup in self.setups[:2]:
                with self.subTest(name=name, setup=setup):
                    uncached, *_ = self.generate(requests, "--no-prefix-cache", setup=setup)
                    with_cache, *_ = self.generate(requests, "--max-step-tokens", 48, setup=setup)
                    self.assert_same(with_cache, uncached, setup)
                    cached = [
                        line["usage"]["prompt_tokens_details"]["cached_tokens"]
                        for line in with_cache
                    ]
                    self.assertGreaterEqual(sum(cached), 3 * 112 + 384)

    def test_a_window_needs_no_more_than_itself(self):
        self.checkpoint = self.model(
            "mistral-window", sliding_window=64, max_position_embeddings=4096
        )
        request = {"prompt": tokens(900, 1), "max_tokens": 20}
        plan = json.loads(run("plan", self.checkpoint, "--json", "--context", 16).stdout)
        five_pages = round(5 * 16 * plan["ranks"][0]["kv_bytes_per_token"])
        tight, *_ = self.generate([request], "--kv-memory", five_pages)
        self.assert_same(tight, self.generate([request])[0])

    def test_an_evicted_prefix_comes_back_from_the_host(self):
        requests = [{"prompt": tokens(120, seed), "max_tokens": 3} for seed in (1, 2, 3, 1)]
        lines, _, restored = self.generate(requests, "--kv-offload", "1MiB", cache_tokens=128)
        self.assertEqual(
            (restored, lines[3]["usage"]["prompt_tokens_details"]["cached_tokens"]), (112, 112)
        )
        self.assert_same(lines[3:], lines[:1])

    def test_samples_share_their_prompt_and_then_diverge(self):
        request = {"prompt": tokens(200, 1), "max_tokens": 10, "temperature": 1, "seed": 3, "n": 6}
        for setup in self.setups[:2]:
            with self.subTest(setup):
                [line], preemptions, _ = self.generate(
                    [request], "--no-prefix-cache", setup=setup, cache_tokens=480
                )
                choices = line["choices"]
                self.assertEqual((preemptions, line["usage"]["completion_tokens"]), (0, 60))
                self.assertEqual(len({tuple(choice["token_ids"]) for choice in choices}), 6)
                self.assertEqual(line["token_ids"], choices[0]["token_ids"])
                scoring = {"max_tokens": 0, "prompt_logprobs": True}
                scored, *_ = self.generate(
                    [{"prompt": request["prompt"] + c["token_ids"], **scoring} for c in choices],
                    setup=setup,
                )
                for choice, score in zip(choices, scored, strict=True):
                    for got, wanted in zip(
                        choice["logprobs"], score["prompt_logprobs"][200:], strict=True
                    ):
                        self.assertAlmostEqual(got, wanted, delta=TOLERANCE)

    def test_sequences_on_one_long_prefix_decode_as_if_alone(self):
        prefix = tokens(150, 1)
        hits = [{"prompt": prefix[:n] + tokens(9, n), "max_tokens": 12} for n in (150, 144, 100)]
        samples = {"prompt": prefix, "max_tokens": 12, "temperature": 1, "seed": 3, "n": 2}
        beams = {"prompt": prefix, "max_tokens": 12, "beam_width": 4}  # the others wait for it
        for setup in self.setups[:2]:
            with self.subTest(setup):
                *lines, sampled = self.generate([beams, *hits, samples], setup=setup)[0]
                cached = [line["usage"]["prompt_tokens_details"]["cached_tokens"] for line in lines]
                self.assertGreaterEqual(min(cached[1:]), 96)
                prompts = [request["prompt"] for request in (beams, *hits, samples, samples)]
                answers = list(zip(prompts, [*lines, *sampled["choices"]], strict=True))
                scoring = {"max_tokens": 0, "prompt_logprobs": True}
                scored, *_ = self.generate(
                    [{"prompt": prompt + got["token_ids"], **scoring} for prompt, got in answers],
                    setup=setup,
                )
                for (prompt, got), score in zip(answers, scored, strict=True):
                    wanted = score["prompt_logprobs"][len(prompt) :]
                    for pair in zip(got["logprobs"], wanted, strict=True):
                        self.assertAlmostEqual(*pair, delta=TOLERANCE)

    def test_a_preempted_beam_search_finds_the_same(self):
        beams = {"prompt": tokens(30, 1), "max_tokens": 20, "beam_width": 2}
        older = [{"prompt": tokens(10, seed), "max_tokens": 130} for seed in (2, 3)]
        [alone], *_ = self.generate([beams])
        short = {"prompt": [1], "max_tokens": 50}  # it holds a slot, so that the beams start late
        lines, preemptions, _ = self.generate([*older, short, beams], cache_tokens=256)
        self.assertGreater(preemptions, 0)
        self.assertAlmostEqual(lines[-1]["score"], alone["score"], delta=TOLERANCE / 3)

    def test_a_token_that_gives_nan_fails_only_its_own_requests(self):
        bad_token, prefix = 330, tokens(90, 1)
        # The first two are the shortest, so they compute the pages that all the others share.
        # Their bad token starts a page, and chunks of 45 put it in one tile with the page before.
        bad = [
            {"prompt": [*prefix[:48], bad_token, *tokens(6, 2)]},
            {"prompt": [*prefix[:80], bad_token, 1, 2], "n": 2, "temperature": 1},
            {"prompt": prefix, "logit_bias": {str(bad_token): 100}},
        ]
        healthy = {"prompt": prefix}
        requests = [*bad[:2], healthy, bad[2], {**healthy, "beam_width": 2}, bad[0], healthy]
        requests.append({**healthy, "cache_salt": "computed alone"})
        for family, setup in [
            ("qwen2-no-outlier", (1, "replicate", "bf16")),
            ("mistral-window", (1, "replicate", "int8")),
            ("deepseek-dense", (2, "stripe", "bf16")),
            ("deepseek-dense", (1, "replicate", "int8")),
        ]:
            with self.subTest(family=family, setup=setup):
                self.checkpoint = self.model(family)
                overwrite_weight(self.checkpoint, "model.embed_tokens.weight", bad_token, math.nan)
                lines, *_ = self.generate(
                    [{**request, "max_tokens": 2} for request in requests],
                    "--max-step-tokens",
                    45,
                    setup=setup,
                    status=1,
                )
                failed = ["not finite" in line.get("error", "") for line in lines]
                self.assertEqual(failed, [request in bad for request in requests])
                for line in lines[2], lines[6]:
                    self.assert_same([line], lines[-1:])
                    cached = line["usage"]["prompt_tokens_details"]["cached_tokens"]
                    self.assertGreaterEqual(cached, 48)

    def test_a_failed_request_leaves_good_pages_on_the_host(self):
        self.checkpoint, prefix = self.model("qwen2-no-outlier"), tokens(70, 1)
        overwrite_weight(self.checkpoint, "model.embed_tokens.weight", 330, math.nan)
        prompts = [[*prefix[:48], 330], tokens(120, 2), prefix]
        requests = [{"prompt": prompt, "max_tokens": 2} for prompt in prompts]
        options = ["--kv-offload", "1MiB", "--max-step-tokens", 47]
        lines, _, restored = self.generate(requests, *options, cache_tokens=128, status=1)
        self.assertEqual(["error" in line for line in lines], [True, False, False])
        self.assertEqual(restored, 48)
        self.assert_same(lines[2:], self.generate(requests[2:])[0])

    def test_8_bits_do_not_hide_keys_or_values_that_are_not_finite(self):
        for dtype, projection, number in [
            ("fp8", "k_proj", math.inf),
            ("fp8", "v_proj", math.nan),
            ("int8", "k_proj", math.nan),
            ("int8", "v_proj", math.nan),
        ]:
            with self.subTest(dtype=dtype, projection=projection):
                self.checkpoint = self.model()
                tensor = f"model.layers.1.self_attn.{projection}.weight"
                overwrite_weight(self.checkpoint, tensor, 3, number)
                request = {"prompt": tokens(5, 1), "max_tokens": 2}
                [line], *_ = self.generate([request], setup=(1, "replicate", dtype), status=1)
                self.assertIn("not finite", line["error"])

    def test_what_can_never_fit_is_refused_and_the_rest_served(self):
        requests = [{"prompt": tokens(n, n), "max_tokens": 2} for n in (2000, 20, 4095)]
        requests.append({"prompt": [1], "max_tokens": 600, "beam_width": 2})
        (long, short, past, beams), *_ = self.generate(requests, cache_tokens=1024, status=1)
        self.assertRegex(long["error"], "2000 prompt tokens.* 1024 tokens.*raise --kv-memory")
        self.assertEqual(len(short["token_ids"]), 2)
        self.assertIn("model's context of 4096", past["error"])
        self.assertRegex(beams["error"], "2 beams.* holds 1024")

        setup = (4, "replicate", "bf16")
        [long], *_ = self.generate(requests[:1], setup=setup, cache_tokens=1024, status=1)
        self.assertIn("stripe would hold 2048 tokens, 1024 more", long["error"])

    def test_limits_on_input_and_output(self):
        requests = [{"prompt": [1] * 9}, {"prompt": [1], "max_tokens": 6}, {"prompt": [1] * 8}]
        limits = ["--max-input-tokens", 8, "--max-output-tokens", 5]
        (wide, long, fine), *_ = self.generate(requests, *limits, status=1)
        self.assertRegex(wide["error"], "9 prompt tokens.*--max-input-tokens 8")
        self.assertRegex(long["error"], "max_tokens 6.*--max-output-tokens 5")
        self.assertEqual(len(fine["token_ids"]), 5)

    def test_a_full_batch_and_the_longest_prompt_with_its_logprobs(self):
        requests = [{"prompt": [seed], "max_tokens": 12} for seed in range(3)]
        requests.append({"prompt": tokens(511, 1), "max_tokens": 1, "prompt_logprobs": True})
        lines, *_ = self.generate(requests, "--max-context", 512, cache_tokens=640)
        self.assertEqual(len(lines[-1]["prompt_logprobs"]), 511)
        self.assert_same(lines[:3], self.generate(requests[:3])[0])


class Emulated(Cpu):
    back_end = "emulated"
    # int8 shares its pages and kernels with fp8, whose coarse steps let another chunking alone move
    # a logprob by the whole tolerance.
    setups = (
        [(1, "replicate", "int8"), (3, "stripe", "bf16")] if THOROUGH else [(2, "stripe", "int8")]
    )
