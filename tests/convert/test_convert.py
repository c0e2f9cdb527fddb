"""`convert`: the converted models' logprobs and files, and the inputs that it refuses."""

import codecs
import fcntl
import json
import math
import random
import resource
import signal
import subprocess

from tests.convert import twins
from tests.parity import reference
from tests.program.scratch import ScratchCase
from tests.support import program

PROMPTS = [random.Random(seed).choices(range(97), k=90) for seed in range(4)]
QUICK = ("--calibration-tokens", 512)
TEXT = "".join(random.Random(0).choices("abcde fgh\n", k=600))
# The bound on the RMS difference of logprobs. Rounding these models to bf16 causes 0.02 to 0.1.
ROUNDING = 0.12


def logprobs(model, *options, prompts=PROMPTS):
    requests = map(reference.scoring_request, prompts)
    answers = program.answer("generate", model, requests, "--threads", 1, *options, back_end="cpu")
    return [logprob for answer in answers for logprob in answer["prompt_logprobs"][1:]]


def logprobs_rounded_alike(model):
    """Logprobs whose rounding does not depend on the number of KV heads.

    The CPU's attention kernel tiles the queries that share a KV head. A tile with few queries takes
    keys in blocks of 64 instead of 256, which changes the running maximum against which the softmax
    weights are rounded, and it sums in another order. A prompt of 60 tokens, prefilled alone, fits
    one block of keys and leaves no partial tile, with every instruction set.
    """
    prompts = [random.Random(seed).choices(range(97), k=60) for seed in range(6)]
    return logprobs(model, "--max-batch", 1, prompts=prompts)


def distance(found, exact):
    return reference.sizes(reference.differences(found, exact))["rms"]


def files(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*.*")}


class Convert(ScratchCase):
    def convert(self, model, kv_heads, *options, **how):
        out = self.folder / f"new-{len(list(self.folder.iterdir()))}"
        done = program.run(
            "convert", model, out, "--kv-heads", kv_heads, "--threads", 1, *options, **how
        )
        self.assertEqual(done.returncode, 0, done.stderr)
        self.printed = done.stdout
        return out

    def assert_refused(self, model, options, *words, out="refused"):
        before = sorted(self.folder.rglob("*"))
        done = program.run("convert", model, self.folder / out, "--kv-heads", *options)
        self.assertEqual((done.returncode, done.stdout), (1, ""), done.stderr)
        for word in words:
            self.assertIn(word, done.stderr)
        self.assertEqual(sorted(self.folder.rglob("*")), before)

    def test_the_same_head_count_changes_nothing(self):
        for name, kv_heads in (("llama3", 3), ("gpt2-tiny", 5)):
            model = self.model(name)
            exact = logprobs(model)
            for method in ("mean", "aligned"):
                new = self.convert(model, kv_heads, "--method", method)
                self.assertEqual(logprobs(new), exact)
                self.assertNotIn("changed model", self.printed)

    def test_mean_pools_neighbours_and_their_biases(self):
        model, width = self.model("qwen3-layer-types"), 24
        old, new = twins.stored(model), twins.stored(self.convert(model, 2, "--method", "mean"))
        self.assertEqual(old.keys(), new.keys())
        for tensor in old:
            rows, found = twins.read_rows(*old[tensor]), twins.read_rows(*new[tensor])
            if "k_proj" not in tensor and "v_proj" not in tensor:
                self.assertEqual(found, rows, tensor)
                continue
            self.assertEqual(len(found), 2 * width)
            for i, row in enumerate(found):
                first = i + i // width * width
                for mean, *pair in zip(row, rows[first], rows[first + width], strict=True):
                    self.assertAlmostEqual(mean, sum(pair) / 2, places=6)

    def test_mean_loses_nothing_of_equal_heads(self):
        for name, groups in (("phi3", 2), ("gemma4", 1), ("gpt2-tiny", 1)):
            with self.subTest(name):
                model = twins.write(name, self.folder / name, groups, disguised=False)
                if name == "gpt2-tiny":  # which GPTBigCode has no setting for
                    config = json.loads((model / "config.json").read_text())
                    config["scale_attn_by_inverse_layer_idx"] = True
                    (model / "config.json").write_text(json.dumps(config))
                new = self.convert(model, groups, "--method", "mean")
                self.assertEqual(logprobs_rounded_alike(new), logprobs_rounded_alike(model))

    def test_the_mean_of_equal_fp32_heads_is_exact(self):
        model = twins.write("gpt2-tiny", self.folder / "model", 1, disguised=False)
        new = self.convert(model, 1, "--method", "mean")
        old_bias, new_bias = (
            twins.read_rows(*twins.stored(folder)["h.1.attn.c_attn.bias"])
            for folder in (model, new)
        )
        # There are five heads of width 14: all queries stay, then one key and one value.
        self.assertEqual(new_bias, old_bias[:84] + old_bias[140:154])

    def test_aligned_finds_twins_in_other_places_and_bases(self):
        for name, groups in (
            ("mistral-40-heads", 4),  # fp16, shards
            ("qwen2", 1),  # biases
            ("qwen3-layer-types", 2),  # QK norm, windows
            ("gemma3-multimodal", 1),  # two RoPEs, a norm after attention
            ("phi4", 5),  # fused, partial RoPE
            ("mixtral", 1),
            ("gpt2-tiny", 1),
            ("bigcode-multi-head", 1),
        ):
            with self.subTest(name):
                model = twins.write(name, self.folder / name, groups, disguised=True)
                exact = logprobs(model)
                self.assertLess(
                    distance(logprobs(self.convert(model, groups, *QUICK)), exact), ROUNDING
                )
        pooled = self.convert(model, groups, "--method", "mean")
        self.assertGreater(distance(logprobs(pooled), exact), 5 * ROUNDING)

    def test_aligned_keeps_the_only_head_that_affects_the_output(self):
        model = self.model("llama2")
        for tensor, entry in twins.stored(model).items():
            if "o_proj" in tensor:  # zero the columns of all heads but the third of seven
                rows = twins.read_rows(*entry)
                twins.write_rows(*entry, ([0] * 48 + [*row[48:72]] + [0] * 96 for row in rows))
        new = self.convert(model, 1, *QUICK)
        self.assertLess(distance(logprobs(new), logprobs(model)), ROUNDING)

    def test_aligned_allows_for_a_scale_on_the_sublayers(self):
        """The two models are the same function, so they should lose the same."""
        plain, scaled = (self.model("granite", residual_multiplier=r) for r in (1.0, 0.25))
        for tensor, entry in twins.stored(scaled).items():
            if "o_proj" in tensor or "down_proj" in tensor:
                twins.write_rows(*entry, ([4 * x for x in row] for row in twins.read_rows(*entry)))
        results = (logprobs(self.convert(model, 1, *QUICK)) for model in (plain, scaled))
        self.assertLess(distance(*results), ROUNDING)

    def test_the_folder_and_the_report(self):
        model = self.model("llama3", tokenizer=True)
        (model / "README.md").write_text("What the original scores")
        (model / "additional_chat_templates").mkdir()
        (model / "additional_chat_templates" / "tool_use.jinja").write_text("{{ tools }}")
        before = files(model)
        new = self.convert(model, 1, "--calibration", "-", stdin=TEXT, ranks=2)
        for words in ("3 KV heads merged into 1", "aligned", "given text", "67% saved"):
            self.assertEqual(self.printed.count(words), 1, self.printed)
        self.assertIn("changed model", self.printed)
        self.assertEqual(files(model), before)
        after = files(new)
        self.assertEqual(before.keys() - after.keys(), {"README.md", "consolidated.safetensors"})
        self.assertLessEqual(after.keys(), before.keys())
        self.assertEqual(after["tokenizer.json"], before["tokenizer.json"])
        self.assertEqual({entry[1] for entry in twins.stored(new).values()}, {"BF16"})
        changes = {"num_key_value_heads": 1}
        changes["lockstep_conversion"] = {"from_kv_heads": 3, "method": "aligned"}
        self.assertEqual(
            json.loads(after["config.json"]), json.loads(before["config.json"]) | changes
        )

        text = self.folder / "saved on Windows.txt"
        text.write_bytes(codecs.BOM_UTF8 + TEXT.replace("\n", "\r\n").encode())
        self.assertEqual(files(self.convert(model, 1, "--calibration", text)), after)
        self.assertNotEqual(files(self.convert(model, 1, *QUICK)), after)
        self.assertIn("512 tokens of the built-in text", self.printed)

    def test_models_and_counts_that_are_refused(self):
        self.assert_refused(self.model("phi3"), [3], "does not divide", "1, 2, 4")
        self.assert_refused(self.model("gpt2-tiny", n_head=10), [2], "GPTBigCode")
        self.assert_refused(self.model("deepseek-dense"), [1], "MLA")
        for name, options, words in [
            ("olmo2", [], ["OLMo 2", "across all heads"]),
            ("gpt-neox", [], ["GPT-NeoX", "only with MHA"]),
            ("glm4-moe", [], ["GLM-4.5", "multi-token prediction"]),
            ("gemma4-unified", [], ["Gemma 4", "keys as values"]),
            ("smollm3", ["--method", "aligned"], ["SmolLM3", "RoPE", "--method mean"]),
            ("gpt-oss", ["--method", "aligned"], ["gpt-oss", "sinks", "--method mean"]),
        ]:
            self.assert_refused(self.model(name), [1, *options], *words)
        self.assert_refused(self.model("qwen2-fp8-tensors"), [1], "quantised")
        self.assert_refused(self.model(quantization_config={"quant_method": "awq"}), [1], "awq")
        self.assert_refused(self.model(omit="1.self_attn.v_proj.weight"), [1], "v_proj.weight")
        gemma = self.model("gemma4")
        self.assert_refused(gemma, [1, "--method", "aligned"], "Gemma 4", "--method mean")
        self.convert(gemma, 1)
        self.assertIn("method mean", self.printed)

    def test_calibration_that_is_refused(self):
        model, text = self.model(tokenizer=True), self.folder / "text"
        options = [1, "--calibration", text]
        self.assert_refused(model, options, "No such file")
        for contents, words in ((b"", "0 tokens"), (b"ab", "at least 256"), (b"a\xff", "UTF-8")):
            text.write_bytes(contents)
            self.assert_refused(model, options, words)
        text.write_text(TEXT)
        self.assert_refused(self.model(), options, "tokenizer.json")
        self.assert_refused(self.model("qwen3", tokenizer=True), options, "not among")
        self.assert_refused(model, [*options, "--method", "mean"], "takes no calibration")
        self.assert_refused(model, [1, "--calibration-tokens", 10**7], "1048576")

    def test_a_failure_in_the_last_layer_leaves_nothing(self):
        model = self.model()
        twins.write_rows(
            *twins.stored(model)["model.layers.1.self_attn.k_proj.weight"], [[math.nan]]
        )
        for options in (QUICK, ("--method", "mean")):
            self.assert_refused(model, [1, *options], "layers.1", "nan")

    def test_a_disk_without_room_leaves_nothing(self):
        def limit_files():
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

        model = self.model()
        done = subprocess.run(
            program.command("convert", model, self.folder / "new", "--kv-heads", 2),
            preexec_fn=limit_files,
            capture_output=True,
            text=True,
        )
        self.assertIn("the model needs", done.stderr)
        self.assertEqual((done.returncode, list(self.folder.iterdir())), (1, [model]))

    def test_nothing_is_overwritten(self):
        model = self.model()
        (self.folder / "empty").mkdir()
        (self.folder / "link").symlink_to("nowhere")
        for out in (model, "empty", "link"):
            self.assert_refused(model, [1], "exists already", out=out)

    def test_an_incomplete_folder_is_cleared_once_it_is_unlocked(self):
        model, incomplete = self.model(), self.folder / "new.lockstep-incomplete"
        (incomplete / "additional_chat_templates").mkdir(parents=True)
        (incomplete / "additional_chat_templates" / "tool_use.jinja").touch()
        (incomplete / "model-00001-of-00009.safetensors").write_text("half")
        with (incomplete / ".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self.assert_refused(model, [2], "another process", out="new")
        program.run("convert", model, self.folder / "new", "--kv-heads", 2)
        self.assertEqual(files(self.folder / "new").keys(), files(model).keys())
        self.assertFalse(incomplete.exists())
