"""Bad models and options: one message that names the cause, a failure, and no rank left behind."""

import math
import os
import struct

from tests.parity.models.quantised import AWQ, GPTQ
from tests.program.scratch import ScratchCase, edit_header, edit_tensors
from tests.support.program import run

NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True}


def compressed(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": weights}}}


class Refusals(ScratchCase):
    def assert_refused(self, arguments, *words, status=1, **how):
        done = run(*arguments, stdin='{"prompt": [1]}', **how)
        messages = [line for line in done.stderr.splitlines() if line.startswith("lockstep: ")]
        self.assertEqual(
            (done.returncode, len(messages), done.stdout), (status, 1, ""), done.stderr
        )
        for word in words:
            self.assertIn(word, messages[0])

    def assert_model_refused(self, model, *words, options=(), ranks=1):
        arguments = ["generate", model, "--input", "-", *options]
        self.assert_refused(arguments, *words, ranks=ranks, back_end="cpu")

    def test_missing_and_cut_shards(self):
        model = self.model("llama3")
        shard = sorted(model.glob("model-*"))[-1]
        for size in (shard.stat().st_size - 1, 100, 3, 0):
            os.truncate(shard, size)
            self.assert_model_refused(model, shard.name, "cut short", ranks=1 + size % 2)
        shard.write_text("version https://git-lfs.example/spec/v1\n")
        self.assert_model_refused(model, shard.name, "git lfs pull")
        shard.unlink()
        self.assert_model_refused(model, shard.name, "No such file", ranks=3)
        (model / "model.safetensors.index.json").unlink()
        self.assert_model_refused(model, "neither model.safetensors")

    def test_tensors_that_disagree_with_the_config(self):
        self.assert_model_refused(
            self.model(intermediate_size=77), "mlp.gate_proj.weight", "shape", "[77, ", ranks=2
        )
        self.assert_model_refused(self.model("llama2", omit="lm_head.weight"), "lm_head.weight")
        self.assert_model_refused(self.model(num_hidden_layers=3), "model.layers.2.")
        self.assert_model_refused(self.model(num_hidden_layers=1), "model.layers.1.", "no use")
        self.assert_model_refused(self.model("llama-linear-biases", mlp_bias=False), ".bias")

    def test_damaged_headers(self):
        name = "model.norm.weight"
        for field, value, words in [
            ("dtype", "I16", [name, "I16"]),
            ("data_offsets", [0, 2], [name, "damaged"]),
            ("data_offsets", [-8, 2**62], [name, "damaged"]),
            ("shape", "wide", [name, "damaged"]),
        ]:
            model = self.model("llama2")
            edit_header(model / "model.safetensors", lambda h: h[name].update({field: value}))  # noqa: B023
            self.assert_model_refused(model, *words)

    def test_configs(self):
        for changes, words in [
            ({"model_type": "bloom"}, ['"bloom"', "llama", "minicpm3"]),
            ({"model_type": "mamba"}, ['"mamba"', "Mamba layers"]),
            ({"model_type": "deepseek_v32"}, ['"deepseek_v32"', "indexer"]),
            ({"index_topk": 2048}, ["index_topk", "indexer"]),
            ({"architectures": ["Qwen2ForSequenceClassification"]}, ["SequenceClassification"]),
            ({"rope_scaling": {"type": "axial", "factor": 2}}, ['RoPE type "axial"']),
            ({"rope_scaling": {"rope_type": "llama3", "factor": 2}}, ["low_freq_factor"]),
            ({"partial_rotary_factor": 0.5}, ["partial_rotary_factor"]),
            ({"hidden_act": "relu2"}, ['"relu2"']),
            ({"quantization_config": NF4, "model_type": "mamba"}, ['"mamba"']),
            ({"quantization_config": NF4, "hidden_act": "relu2"}, ['"relu2"']),
            ({"is_causal": False}, ["is_causal"]),
            ({"rope_theta": math.inf}, ["rope_theta", "not Infinity"]),
            ({"rms_norm_eps": math.nan}, ["rms_norm_eps", "not NaN"]),
            ({"num_attention_heads": 8, "num_key_value_heads": 3}, ["does not divide"]),
            ({"hidden_size": "wide"}, ["hidden_size", '"wide"']),
            ({"vocab_size": None}, ["vocab_size is missing"]),
            ({"head_dim": 1024}, ["head_dim", "512"]),
        ]:
            with self.subTest(changes):
                self.assert_model_refused(self.model(**changes), "config.json", *words)
        for full_layer, words in [
            ({"num_key_value_heads": 4}, ["4 KV heads", "do not divide"]),
            ({"head_dim": 32, "intermediate_size": 8}, ["per_layer_config"]),
        ]:
            model = self.model("gemma4-experts", per_layer_config={"1": full_layer})
            self.assert_model_refused(model, "config.json", *words)
        model = self.model()
        (model / "generation_config.json").write_text('{"eos_token_id": 2,\n')
        self.assert_model_refused(model, "generation_config.json", "line 2", ranks=2)

    def test_quantisations(self):
        int4, float4 = {"type": "int", "num_bits": 4}, {"type": "float", "num_bits": 4}
        for settings, words in [
            (NF4, '"bitsandbytes" is not supported'),
            (AWQ | {"version": "gemv"}, '"awq gemv"'),
            (AWQ | {"group_size": 16}, '"group_size 16"'),
            (GPTQ | {"bits": 3}, '"gptq with 3 bits"'),
            (GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 8}}}, '"gptq with 8 bits"'),
            (GPTQ | {"dynamic": {"-:(mlp": {}}}, '"(mlp" is not a regular expression'),
            (GPTQ | {"checkpoint_format": "marlin"}, "format marlin"),
            (compressed(type="int", num_bits=8, strategy="channel"), "int8 by channel"),
            (compressed(**float4, strategy="tensor_group", group_size=16), "NVFP4"),
            (compressed(**int4, group_size=64) | {"format": "marlin-24"}, "format marlin-24"),
            ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, '"modelopt NVFP4"'),
        ]:
            with self.subTest(settings):
                self.assert_model_refused(
                    self.model(quantization_config=settings), "config.json", words
                )
        model = self.model("llama-modelopt-fp8", quantization_config=None)
        (model / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "W4A8_AWQ"}}')
        self.assert_model_refused(model, "hf_quant_config.json", "W4A8_AWQ")

    def test_quantised_tensors_that_disagree_with_the_config(self):
        for name, changes, words in [
            (
                "qwen2-awq",
                {"quantization_config": None},
                ["q_proj.qweight", "no quantization_config"],
            ),
            (
                "qwen2-awq",
                {"quantization_config": AWQ | {"group_size": 32}},
                ["q_proj.scales", "[4, 192]"],
            ),
            (
                "qwen2-awq",
                {"quantization_config": AWQ | {"group_size": 96}},
                ["groups of 96", "128 columns"],
            ),
            ("qwen2-awq", {"quantization_config": GPTQ}, ["q_proj.qweight", "shape"]),
            ("qwen2-awq", {"omit": "up_proj.qzeros"}, ["no tensor", "up_proj.qzeros"]),
            ("llama-gptq-act-order", {"omit": "down_proj.g_idx"}, ["no tensor", "down_proj.g_idx"]),
            ("llama-gptq-act-order", {"mlp_bias": False}, [".bias", "no use"]),
        ]:
            with self.subTest(changes):
                self.assert_model_refused(self.model(name, **changes), *words)
        for part, change, word in [
            ("qzeros", {"shape": [20, 3]}, "shape"),
            ("qzeros", {"dtype": "F32"}, "F32"),
            ("g_idx", {"shape": [1, 160]}, "shape"),
            ("qweight", {"data_offsets": [0, 4]}, "damaged"),
        ]:
            model, name = (
                self.model("llama-gptq-act-order"),
                f"model.layers.0.self_attn.o_proj.{part}",
            )
            edit_header(model / "model.safetensors", lambda h: h[name].update(change))  # noqa: B023
            self.assert_model_refused(model, name, word)

    def test_bad_group_indices_and_scales(self):
        for name, tensor, data, words in [
            ("llama-gptq-act-order", "mlp.down_proj.g_idx", struct.pack("<i", 5), "in group 5"),
            (
                "llama-gptq-act-order",
                "self_attn.k_proj.g_idx",
                struct.pack("<i", -1),
                "in group -1",
            ),
            (
                "llama-gptq-act-order",
                "self_attn.o_proj.g_idx",
                bytes(4 * 65),
                "more columns in group 0",
            ),
            ("qwen2-awq", "mlp.up_proj.scales", struct.pack("<e", math.nan), "nan"),
            ("qwen2-awq", "mlp.up_proj.scales", struct.pack("<e", -256), "-256"),
            ("llama-modelopt-fp8", "mlp.up_proj.weight", b"\x01\xff", "NaN"),
            ("qwen3-moe-mxfp4", "self_attn.o_proj_scales", b"\xff", "inf"),
        ]:
            with self.subTest(tensor=tensor, data=data):
                model = self.model(name)
                edit_tensors(
                    model, f"model.layers.0.{tensor}", lambda old, new=data: new + old[len(new) :]
                )
                self.assert_model_refused(model, tensor, words, ranks=2 if words == "nan" else 1)

    def test_json_files_that_are_something_else(self):
        model = self.model()
        for contents, words in [
            ("{}".encode("utf-16"), "UTF-16"),
            (b"version https://git-lfs.example/spec/v1\n", "git lfs pull"),
        ]:
            (model / "config.json").write_bytes(contents)
            self.assert_model_refused(model, "config.json", words)

    def test_adapters_and_gguf(self):
        for name, words in [
            ("adapter_config.json", ["LoRA adapter", "merge", "owner/base"]),
            ("model-Q4_K_M.gguf", ["GGUF", "safetensors"]),
        ]:
            folder = self.folder / name.partition(".")[0]
            folder.mkdir()
            (folder / name).write_text('{"base_model_name_or_path": "owner/base"}')
            self.assert_model_refused(folder, *words)

    def test_more_ranks_than_heads(self):
        model = self.model(num_attention_heads=2, num_key_value_heads=1)
        self.assert_model_refused(model, "3 ranks", "2 query heads", ranks=3)

    def test_what_does_not_fit(self):
        huge = self.model(
            hidden_size=65536, head_dim=64, intermediate_size=262144, num_hidden_layers=1000
        )
        self.assert_model_refused(huge, "does not fit", "TiB for weights", ranks=2)
        model = self.model()
        self.assert_model_refused(model, "does not fit", options=["--kv-memory", "900TB"])
        self.assert_model_refused(model, "one page", options=["--kv-memory", "100"])
        self.assert_model_refused(model, "positions", options=["--max-context", "99999"])
        self.assert_model_refused(
            model, "room for", options=["--max-context", "256", "--kv-memory", "30KiB"], ranks=2
        )

    def test_no_gpu(self):
        hidden = {"CUDA_VISIBLE_DEVICES": ""}
        arguments = ["generate", self.model(), "--input", "-"]
        self.assert_refused([*arguments, "--device", "cuda"], "cuda", ranks=2, environment=hidden)
        self.assertRegex(run(*arguments, environment=hidden).stderr, r"Device +cpu \(.+\)")

    def test_command_lines(self):
        for arguments, word in [
            (["generat"], '"generat"'),
            (["generate", "--prompt", "a"], "MODEL"),
            (["generate", "m"], "--prompt or --input"),
            (["generate", "m", "--prompt"], "needs a value"),
            (["generate", "m", "--prompt", "two", "words"], '"words"'),
            (["generate", "m", "--prompt", "a", "--colour"], "--colour"),
            (["generate", "m", "--prompt", "a", "--temperature", "hot"], '"hot"'),
            (["bench", "m", "--batch", "1,,2"], "--batch"),
            (["bench", "m", "--threads", "0"], "--threads"),
            (["bench", "m", "--kv-memory", "3 bushels"], "--kv-memory"),
            (["bench", "m", "--device", "tpu"], "--device"),
        ]:
            with self.subTest(arguments):
                self.assert_refused(arguments, word, status=2)
        self.assert_refused(["frobnicate"], "frobnicate", status=2, ranks=2)
        self.assert_refused(["generate", "m", "--prompt", "a", "--top-p", "7"], "top_p", status=2)
        arguments = ["generate", self.model(tokenizer=True), "--prompt", "a", "--max-tokens", 999]
        self.assert_refused(arguments, "context of 256", ranks=2)
        self.assertNotIn("Loading", run(*arguments).stderr)
        self.assert_refused(["generate", self.model(), "--prompt", "a"], "tokenizer.json", ranks=2)
        self.assert_refused(["generate", "m", "--input", self.folder / "none"], "none", ranks=2)
