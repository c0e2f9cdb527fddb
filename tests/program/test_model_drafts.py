"""Model drafters: a smaller model, an EAGLE-3 head, or the checkpoint's own MTP layer.

As in test_drafts.py, they must change no bit of an answer. That would hold for any drafts, so a
model also drafts for itself, and must then always be right. tests/parity/test_drafters.py checks
the heads.

By default a few pairs get one trial each. LOCKSTEP_THOROUGH gives all of them one at each of 1 to 3
ranks.
"""

import json
import random

from tests.program import test_constraints as constraints
from tests.program import test_determinism as determinism
from tests.program import test_drafts as drafts
from tests.program.scratch import ScratchCase, edit_tensors
from tests.support import program
from tests.support.program import THOROUGH, only_if_thorough

# Changes to the config of "llama-8-layers", for which the heads were made.
WINDOWED = {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": 19}
VARIANTS = {
    "windowed": WINDOWED,
    "hybrid": WINDOWED | {"layer_types": 2 * [*3 * ["sliding_attention"], "full_attention"]},
}

# A target, its drafter and further options; then the ranks of its quick trial, or 0 for none.
PAIRS = {
    "llama3 qwen2 --draft-tokens 3": 1,
    "mistral-window gemma4 --draft-tokens 15 --kv-dtype int8": 0,
    "gemma3 deepseek-v2 --draft-tokens 2 --draft-weights int4": 0,
    "mixtral llama2 --draft-tokens 4 --draft-weights fp8": 0,
    "deepseek-v3 qwen3-moe --draft-tokens 2 --kv-dtype fp8": 0,
    "qwen2-awq gpt2-tiny --draft-tokens 5": 0,
    "phi3 qwen2-awq --draft-tokens 5": 0,
    "llama-8-layers eagle3-authors --draft-tokens 4 --draft-weights int4": 0,
    "windowed eagle3-speculators --draft-tokens 2 --kv-dtype int8": 3,
    "hybrid eagle3-narrow --draft-tokens 15 --weights fp8": 0,
    "llama-3-layers eagle3-specforge --draft-tokens 1": 0,
    "deepseek-v3 mtp --draft-tokens 2": 2,
    "deepseek-v3 mtp --draft-tokens 1 --weights int4 --kv-dtype fp8": 0,
    "glm4-moe mtp --draft-tokens 2 --kv-dtype int8": 0,
    "glm4-flash mtp --draft-tokens 3": 0,
    "olmo3 gemma4-keys-as-values --draft-tokens 3": 0,
    "gemma4-experts minimax-m2 --draft-tokens 2": 0,
    "qwen3-next mtp --draft-tokens 3": 0,
    "qwen3.5 mtp --draft-tokens 2 --weights int4 --kv-dtype int8": 0,
    "qwen3.5 llama2 --draft-tokens 4": 0,
}


class ModelDraftTrials(drafts.DraftTrials):
    """Mixed into a ScratchCase."""

    def target(self, name):
        if name in VARIANTS:
            return self.model("llama-8-layers", tokenizer=True, **VARIANTS[name])
        return self.model(name, tokenizer=True)

    def check_pair(self, pair, rank_counts):
        target, drafter, *words = pair.split()
        drafter = ["--draft", drafter if drafter == "mtp" else self.model(drafter)]
        options = []
        for option, value in zip(words[::2], words[1::2], strict=True):
            (drafter if option.startswith("--draft") else options).extend([option, value])
        with self.subTest(pair):
            self.check_drafter(self.target(target), drafter, rank_counts, options, pair)

    def check_perfect_drafter(self, case, ranks):
        """Prompts interrupt the drafts, so the drafter must catch up."""
        name, *options = case.split()
        model = self.target(name)
        requests = drafts.repetitive_requests(random.Random(case), self.context)
        options += ["--deterministic", "--max-batch", 4, "--max-step-tokens", 24]
        options += ["--max-context", self.context, "--draft", model, "--draft-tokens", 3]
        with self.subTest(case, ranks=ranks):
            self.seen.clear()
            self.generate(model, requests, options, ranks)
            self.assertGreater(self.seen["accepted"], self.context // 4)
            self.assertEqual(self.seen["rejected"], 0)

    def check_default_kernels(self, drafter, ranks):
        """Without --deterministic a GPU runs other kernels, but must draft as the CPU does.

        The batch has a sequence with masks too, and a prefill with sequence parallelism.
        """
        model = self.target("llama-3-layers")
        common = {"max_tokens": 8, "ignore_eos": True, "temperature": 1, "seed": 1}
        requests = [
            {"id": 0, "prompt": [*range(20)], "logit_bias": {65: 50, 66: 50}, **common},
            {"id": 1, "prompt": [7, 3], "guided_regex": "abcdefgh", **common},
        ]
        options = ["--draft", self.model(drafter), "--draft-tokens", 3, "--max-batch", 2]
        options += ["--max-context", 32, "--max-step-tokens", 24, "--sequence-parallel-tokens", 8]
        results = []
        for back_end in "cpu", type(self).back_end:
            self.back_end = back_end
            self.seen.clear()
            results.append((self.generate(model, requests, options, ranks), +self.seen))
        self.assertEqual(*results)
        self.assertGreater(self.seen["accepted"], 0)

    def check_head_ignores_the_batch(self):
        """A random head is right often enough if only three tokens are allowed."""
        model, head = self.target("llama-8-layers"), self.model("eagle3-narrow")
        settings = {"max_tokens": self.context // 2, "temperature": 1, "ignore_eos": True}
        settings["logit_bias"] = {ord(letter): 50 for letter in drafts.LETTERS}
        requests = [{"id": i, "prompt": [i] * (3 + 4 * i), "seed": i, **settings} for i in range(3)]
        options = ["--deterministic", "--draft", head, "--draft-tokens", 2]
        options += ["--max-context", self.context, "--max-step-tokens", 32]
        counts = []
        for batch in (1, 4):
            self.seen.clear()
            self.generate(model, requests, [*options, "--max-batch", batch])
            counts.append((self.seen["accepted"], self.seen["rejected"]))
        self.assertEqual(*counts)
        self.assertGreater(min(counts[0]), 0)


class Cpu(ModelDraftTrials, ScratchCase):
    back_end = "cpu"

    def test_drafters_change_no_bit(self):
        for pair, ranks in PAIRS.items():
            if THOROUGH or ranks:
                self.check_pair(pair, [1, 2, 3] if THOROUGH else [ranks])
        for event in ["accepted", "rejected", "cached_tokens"]:
            self.assertGreater(self.seen[event], 0, event)

    def test_a_model_always_accepts_its_own_drafts(self):
        self.check_perfect_drafter("gemma2", 1)
        more = ["llama3 --kv-dtype int8", "deepseek-v3", "gemma4", "qwen3-moe", "hybrid", "mixtral"]
        for index, case in enumerate(more if THOROUGH else []):
            self.check_perfect_drafter(case, 1 + index % 3)

    def test_a_heads_drafts_do_not_depend_on_the_batch(self):
        self.check_head_ignores_the_batch()

    def test_a_head_drafts_beside_constrained_sequences(self):
        model = self.target("qwen3.5")
        kinds = constraints.REQUESTS.items()
        requests = [{"id": name, "seed": 5, **constraints.COMMON, **kind} for name, kind in kinds]
        options = ["--deterministic", "--max-batch", 4, "--threads", 1, "--draft"]
        expected = self.generate(model, requests, [*options, "off"])
        answers = self.generate(model, requests, [*options, "mtp", "--draft-tokens", 4])
        self.assertFalse(determinism.differences(answers, expected))
        self.assertGreater(self.seen["accepted"] * self.seen["rejected"], 0)

    def test_the_drafters_cache_follows_forks_and_offload(self):
        """The second prompt evicts the first, which the third then finds in host memory."""
        model, rng = self.model("llama3"), random.Random(0)
        first, second = (rng.choices(range(331), k=90) for _ in range(2))
        settings = {"max_tokens": 12, "ignore_eos": True, "temperature": 1, "seed": 1, "n": 2}
        prompts = enumerate([first, second, first])
        requests = [{"id": index, "prompt": prompt, **settings} for index, prompt in prompts]
        options = ["--deterministic", "--draft", model, "--draft-tokens", 2, "--max-batch", 2]
        plan = json.loads(program.run("plan", model, "--json", *options).stdout)
        token_bytes = plan["ranks"][0]["kv_bytes_per_token"]
        options += [
            "--kv-memory",
            round(160 * token_bytes),
            "--kv-offload",
            round(400 * token_bytes),
        ]
        self.generate(model, requests, options)
        self.assertGreater(self.seen["restored_tokens"], 0)
        self.assertGreater(self.seen["accepted"], 0)
        self.assertEqual(self.seen["rejected"], 0)

    def test_pages_that_the_drafter_skips_hold_nothing_stale(self):
        """Two sequences leave no room for drafts, and a third continues one from the prefix cache.

        With --kv-memory, the cache starts out full of NaN, which would make every draft token 0.
        """
        model = self.model("llama3")
        sevens = {"logit_bias": {7: 100}, "temperature": 0, "ignore_eos": True}
        shapes = enumerate([([1], 34), ([2], 34), ([1, *34 * [7]], 8)])
        requests = [{"id": i, "prompt": text, "max_tokens": n, **sevens} for i, (text, n) in shapes]
        options = ["--max-batch", 2, "--max-step-tokens", 2, "--kv-memory", "1MiB"]
        self.generate(model, requests, [*options, "--draft", model, "--draft-tokens", 1])
        self.assertEqual(self.seen["cached_tokens"], 32)
        self.assertGreater(self.seen["accepted"], 0)
        self.assertEqual(self.seen["rejected"], 0)

    def test_a_drafter_of_nan_costs_only_time(self):
        drafter = self.model("llama2")
        edit_tensors(drafter, "layers.0.self_attn.v_proj.weight", lambda data: b"\xff" * len(data))
        self.check_drafter(self.target("llama3"), ["--draft", drafter, "--draft-tokens", 2], [1])
        self.assertEqual(self.seen["accepted"], 0)

    @only_if_thorough
    def test_replicas(self):
        model = self.target("llama-8-layers")
        requests = drafts.repetitive_requests(random.Random(0), self.context)
        expected = self.generate(model, requests, ["--deterministic", "--draft", "off"])
        drafter = ["--draft", self.model("eagle3-authors"), "--draft-tokens", 2]
        answers = self.generate(model, requests, ["--deterministic", "--replicas", 2, *drafter], 4)
        self.assertFalse(determinism.differences(answers, expected))
        self.assertGreater(self.seen["rejected"], 0)


class Emulated(ModelDraftTrials, ScratchCase):
    back_end = "emulated"
    context = 32

    @only_if_thorough
    def test_drafters_change_no_bit(self):
        for ranks in (1, 2, 3):
            self.check_pair("llama-3-layers eagle3-specforge --draft-tokens 3", [ranks])
            self.check_pair("deepseek-v3 mtp --draft-tokens 2", [ranks])
            self.check_pair("qwen2 llama-3-layers --draft-tokens 2", [ranks])
            self.check_pair("qwen3.5 mtp --draft-tokens 3", [ranks])

    def test_a_model_always_accepts_its_own_drafts(self):
        self.check_perfect_drafter("llama-3-layers", 1)

    def test_default_kernels_draft_as_the_cpu_does(self):
        self.check_default_kernels("llama-3-layers", 1)
        if THOROUGH:
            self.check_default_kernels("llama-3-layers", 2)
            self.check_default_kernels("eagle3-specforge", 2)

    @only_if_thorough
    def test_a_heads_drafts_do_not_depend_on_the_batch(self):
        self.check_head_ignores_the_batch()


class Gpu(ModelDraftTrials, ScratchCase):
    back_end = "gpu"
    test_drafters_change_no_bit = Cpu.test_drafters_change_no_bit
    test_a_model_always_accepts_its_own_drafts = Cpu.test_a_model_always_accepts_its_own_drafts
    test_a_heads_drafts_do_not_depend_on_the_batch = ModelDraftTrials.check_head_ignores_the_batch
    test_default_kernels_draft_as_the_cpu_does = Emulated.test_default_kernels_draft_as_the_cpu_does


class StartUp(ScratchCase):
    def generate(self, model, *options):
        request = json.dumps({"prompt": [1, 2, 3], "max_tokens": 6, "ignore_eos": True})
        return program.run(
            "generate", model, "--input", "-", *options, stdin=request, back_end="cpu"
        )

    def config_only(self, name, **changes):
        folder = self.model(name, **changes)
        for file in folder.glob("*.safetensors*"):
            file.unlink()
        return folder

    def plan(self, model, *options):
        done = program.run("plan", model, "--json", *options)
        self.assertEqual(done.returncode, 0, done.stderr)
        return json.loads(done.stdout)

    def test_configs_that_do_not_fit_are_refused(self):
        target, head = self.config_only("llama-3-layers"), self.config_only("eagle3-authors")
        beyond = {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 3]}}
        for model, drafter, message in [
            (target, self.config_only("qwen3"), "vocabulary of 97 tokens, but the model's has 331"),
            (target, head, "hidden size of 72, but this model's is 64"),
            (
                target,
                self.config_only("eagle3-specforge", **beyond),
                "names a layer that the model",
            ),
            (
                target,
                self.config_only("eagle3-speculators", speculators_model_type="x"),
                "eagle3 is",
            ),
            (target, "mtp", "this Llama model has none"),
            (target, "./n-gram", "--draft takes off, ngram, mtp or a model"),
            (head, "off", "this is a draft head, which cannot run alone"),
        ]:
            done = program.run("plan", model, "--draft", drafter)
            self.assertNotEqual(done.returncode, 0)
            self.assertIn(message, done.stderr)

    def test_checkpoints_that_do_not_fit_are_refused(self):
        target, shuffled = (self.model("llama-3-layers", tokenizer=True) for _ in range(2))
        tokenizer = json.loads((shuffled / "tokenizer.json").read_text())
        ids = tokenizer["model"]["vocab"]
        ids["A"], ids["B"] = ids["B"], ids["A"]
        (shuffled / "tokenizer.json").write_text(json.dumps(tokenizer))
        astray = self.model("eagle3-specforge")
        edit_tensors(astray, "d2t", lambda data: data[:-8] + (1 << 40).to_bytes(8, "little"))
        without_mtp = self.model("deepseek-dense", num_nextn_predict_layers=1)
        for model, drafter, message in [
            (target, shuffled, "another vocabulary: 2 tokens"),
            (target, astray, "d2t maps its token 129 outside"),
            (without_mtp, "mtp", "no weights for the multi-token prediction layers"),
        ]:
            done = self.generate(model, "--draft", drafter)
            self.assertNotEqual(done.returncode, 0)
            self.assertIn(message, done.stderr)

    def test_dummy_weights_need_only_configs_and_vocabularies_may_be_padded(self):
        options = ["--dummy-weights", "--draft-tokens", 2, "--draft-acceptance", 1, "--decode-only"]
        options += ["--context", 40, "--batch", 2, "--new-tokens", 12, "--repeats", 1, "--json"]
        for target_size, name, size in [(331, "eagle3-specforge", 384), (384, "qwen2", 331)]:
            target = self.config_only("llama-3-layers", vocab_size=target_size)
            drafter = self.config_only(name, vocab_size=size)
            done = program.run("bench", target, "--draft", drafter, *options, back_end="cpu")
            self.assertEqual(done.returncode, 0, done.stderr)
            self.assertEqual(program.json_lines(done.stdout)[-1]["accepted_draft_share"], 1)

    def test_plan_counts_the_drafter(self):
        target, drafter = self.config_only("llama-3-layers"), self.config_only("llama2")
        alone, own = (self.plan(model, "--draft", "off")["ranks"][0] for model in (target, drafter))
        plan = self.plan(target, "--draft", drafter)
        both = plan["ranks"][0]
        self.assertEqual(plan["drafter"], "model")
        self.assertIn(f"--draft {drafter}", plan["recommended"]["command"])
        self.assertEqual(both["drafter_weight_bytes"], own["weight_bytes"])
        for key in ("weight_bytes", "kv_bytes_per_token"):
            self.assertEqual(both[key], alone[key] + own[key])
        self.assertGreater(both["scratch_bytes"], alone["scratch_bytes"])
        quantised = self.plan(target, "--draft", drafter, "--draft-weights", "int4")["ranks"][0]
        self.assertLess(quantised["drafter_weight_bytes"], both["drafter_weight_bytes"])

    def test_an_answer_file_resumes_with_another_drafter(self):
        model, output = self.model("deepseek-v3"), self.folder / "answers.jsonl"
        requests = self.folder / "requests.jsonl"
        requests.write_text(2 * (json.dumps({"prompt": [1, 2], "max_tokens": 3}) + "\n"))
        for drafter in ("mtp", "off"):
            options = ["--input", requests, "--output", output, "--draft", drafter]
            done = program.run("generate", model, *options, back_end="cpu")
            self.assertEqual(done.returncode, 0, done.stderr)
            answers = output.read_text().splitlines(keepends=True)
            self.assertEqual(len(answers), 2)
            output.write_text(answers[0])
