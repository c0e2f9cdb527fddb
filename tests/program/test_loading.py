"""Checkpoints as publishers really store them."""

import json
import re
import struct
from pathlib import Path

from tests.parity import checkpoints
from tests.program.scratch import ScratchCase, edit_header, edit_tensors
from tests.support.program import answer, run

REQUEST = {"prompt": [5, 9, 2], "max_tokens": 4, "temperature": 0, "logprobs": True}


def reads_so_far():
    """Counts the read system calls of this process and its finished children."""
    return int(re.search(r"syscr: (\d+)", Path("/proc/self/io").read_text())[1])


class Loading(ScratchCase):
    def test_a_tied_matrix_stored_as_the_head(self):
        model = self.model()
        expected = answer("generate", model, [REQUEST], back_end="cpu")
        edit_header(
            model / "model.safetensors",
            lambda header: header.update(
                {"lm_head.weight": header.pop("model.embed_tokens.weight")}
            ),
        )
        self.assertEqual(answer("generate", model, [REQUEST], back_end="cpu"), expected)

    def test_an_mtp_layer_in_a_file_of_its_own(self):
        def keep_only(is_mtp):
            def change(header):
                for name in [name for name in header if name.startswith("mtp.") != is_mtp]:
                    del header[name]

            return change

        model = self.model("qwen3.5")
        weights, mtp = model / "model.safetensors", model / "model_mtp.safetensors"
        mtp.write_bytes(weights.read_bytes())
        edit_header(weights, keep_only(is_mtp=False))
        edit_header(mtp, keep_only(is_mtp=True))
        [result] = answer("generate", model, [REQUEST], "--draft", "mtp", back_end="cpu")
        self.assertEqual(len(result["token_ids"]), REQUEST["max_tokens"])

    def test_quantisation_settings_in_a_file_of_their_own(self):
        modelopt = {"quant_algo": "FP8", "exclude_modules": ["lm_head"]}
        for name, file, settings in [
            ("qwen2-awq", "quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}),
            ("llama-gptq-act-order", "quantize_config.json", {"bits": 4, "group_size": 64}),
            ("llama-modelopt-fp8", "hf_quant_config.json", {"quantization": modelopt}),
        ]:
            with self.subTest(file):
                expected = answer("generate", self.model(name), [REQUEST], back_end="cpu")
                model = self.model(name, quantization_config=None)
                (model / file).write_text(json.dumps(settings))
                self.assertEqual(answer("generate", model, [REQUEST], back_end="cpu"), expected)

    def test_leftover_settings_beside_unquantised_weights(self):
        expected = answer("generate", self.model(), [REQUEST], back_end="cpu")
        model = self.model(compression_config={"sparsity_config": {"format": "dense"}})
        (model / "quantize_config.json").write_text('{"bits": 8, "group_size": 128}')
        (model / "quant_config.json").write_text('{"per_channel": false}')
        (model / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
        self.assertEqual(answer("generate", model, [REQUEST], back_end="cpu"), expected)
        self.assertEqual(json.loads(run("plan", model, "--json").stdout)["weights"], "bf16")

    def test_a_list_of_modules_with_dots_around_their_names(self):
        def plan(*names):
            awq = {"quant_method": "awq", "group_size": 32, "modules_to_not_convert": names}
            model = checkpoints.write("qwen2-awq", self.folder, quantization_config=awq)
            return json.loads(run("plan", model, "--json").stdout)

        expected = plan("model.layers.0", "self_attn")
        self.assertEqual(plan("model.layers.0.", ".self_attn."), expected)
        self.assertNotEqual(plan(), expected)

    def test_zero_points_as_gptqmodel_converts_them_to_the_first_format(self):
        def subtract_from_whole_words(data):
            words = [(word - 0x11111111) % 2**32 for (word,) in struct.iter_unpack("<I", data)]
            return struct.pack(f"<{len(words)}I", *words)

        model = self.model("phi3-gptq-v2")
        expected = answer("generate", model, [REQUEST], back_end="cpu")
        edit_tensors(model, ".qzeros", subtract_from_whole_words)
        config = model / "config.json"
        config.write_text(config.read_text().replace('"gptq_v2"', '"gptq"'))
        self.assertEqual(answer("generate", model, [REQUEST], back_end="cpu"), expected)

    def test_group_indices_that_were_never_set(self):
        model = self.model("phi3-gptq-v2")
        expected = answer("generate", model, [REQUEST], back_end="cpu")
        edit_tensors(model, "_proj.g_idx", lambda data: b"\xff" * len(data))
        self.assertEqual(answer("generate", model, [REQUEST], back_end="cpu"), expected)

    def test_biases_of_zeros_that_autogptq_adds(self):
        model = self.model("phi3-gptq-v2")
        expected = answer("generate", model, [REQUEST], back_end="cpu")
        path = model / "model.safetensors"
        contents = path.read_bytes()
        end = len(contents) - 8 - struct.unpack("<Q", contents[:8])[0]
        path.write_bytes(contents + bytes(256))
        bias = {"dtype": "F16", "shape": [128], "data_offsets": [end, end + 256]}
        edit_header(path, lambda header: header.update({"model.layers.0.mlp.down_proj.bias": bias}))
        self.assertEqual(answer("generate", model, [REQUEST], back_end="cpu"), expected)

    def test_a_quantised_head_overrules_tying(self):
        untied, tied = (
            self.model("llama-gptq-act-order", tie_word_embeddings=ties) for ties in (False, True)
        )
        expected = answer("generate", untied, [REQUEST], back_end="cpu")
        self.assertEqual(answer("generate", tied, [REQUEST], back_end="cpu"), expected)

    def test_short_rows_are_not_read_one_by_one(self):
        if not Path("/proc/self/io").exists():
            self.skipTest("this kernel does not count reads")
        model, reads = self.model(), []
        for weights in (["--dummy-weights"], []):
            before = reads_so_far()
            done = run(
                "bench",
                model,
                "--context",
                1,
                "--batch",
                1,
                "--repeats",
                1,
                *weights,
                back_end="cpu",
            )
            self.assertEqual(done.returncode, 0, done.stderr)
            reads.append(reads_so_far() - before)
        self.assertLess(reads[1] - reads[0], 400)  # its matrices have some 1,600 rows
