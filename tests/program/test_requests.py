"""`generate`: request files, answer lines, and the streamed text of --prompt."""

import bz2
import gzip
import json
import lzma
import re
import struct

from tests.program.scratch import ScratchCase
from tests.support.program import answer, json_lines, real_model, run

GREEDY = {"temperature": 0, "ignore_eos": True}
CPU = {"back_end": "cpu"}


class Requests(ScratchCase):
    def test_answer_line(self):
        request = {"id": "a", "prompt": [1, 15, 7], "max_tokens": 4, "logprobs": 1, **GREEDY}
        [line] = answer("generate", self.model(), [request], **CPU)
        self.assertEqual(
            list(line), ["id", "text", "token_ids", "logprobs", "finish_reason", "usage"]
        )
        self.assertEqual((line["id"], line["text"], line["finish_reason"]), ("a", "", "length"))
        self.assertEqual((len(line["token_ids"]), len(line["logprobs"])), (4, 4))
        self.assertLessEqual(
            {"prompt_tokens": 3, "completion_tokens": 4, "total_tokens": 7}.items(),
            line["usage"].items(),
        )

    def test_files_as_people_save_them(self):
        model, path = self.model(tokenizer=True), self.folder / "requests.jsonl"
        lines = [json.dumps({"prompt": p, **GREEDY}, ensure_ascii=False) for p in ("é\u2028", "b")]

        def result(text, encoding="utf-8"):
            path.write_bytes(text.encode(encoding))
            return run("generate", model, "--input", path, "--max-tokens", 3, **CPU)

        clean = result("\n".join(lines) + "\n").stdout
        self.assertEqual(len(json_lines(clean)), 2)
        for text in [
            "\ufeff" + "\r\n".join(lines) + "\r\n",
            "\n \t\n" + "\n\r\n\n".join(lines),
            "\r".join(lines),
            "\n\ufeff".join(lines),
        ]:
            done = result(text)
            self.assertEqual((done.returncode, done.stdout), (0, clean), done.stderr)
        self.assertEqual((result("\ufeff\n").returncode, result("").stdout), (0, ""))
        self.assertIn("save it as UTF-8", result("\n".join(lines), "utf-16").stderr)

    def test_files_that_are_not_utf8_text_are_named(self):
        model, path = self.model("gpt2-tiny", tokenizer=True), self.folder / "file"
        text = '{"prompt": "caf\xe9"}\n'
        generate = ["generate", model, "--device", "cpu", "--input", path]
        readers = [
            generate,
            ["eval", "perplexity", model, "--device", "cpu", "--text", path],
            ["convert", model, self.folder / "new", "--kv-heads", 1, "--calibration", path],
            ["report", "--output", self.folder / "report", path],
        ]
        for words, contents, commands in (
            ("compressed with gzip", gzip.compress(text.encode()), readers),
            ("0xe9 suggests Latin-1", text.encode("latin-1"), readers),
            ("compressed with bzip2", bz2.compress(text.encode()), [generate]),
            ("compressed with xz", lzma.compress(text.encode()), [generate]),
            ("compressed with zstd", b"\x28\xb5\x2f\xfd\x04\x58", [generate]),
            ("a Parquet file", b"PAR1\x15\x04\x15\x00", [generate]),
            ("is UTF-16 text", text.encode("utf-16"), [generate]),
            ("a binary file", b"\x93NUMPY\x01\x00", [generate]),
            ("not a JSON object", b"PAR1 is only a word here", [generate]),
            ("each line must be one whole JSON object", b"{\n}", readers[-1:]),
        ):
            path.write_bytes(contents)
            for arguments in commands:
                with self.subTest(words, command=arguments[0]):
                    done = run(*arguments)
                    self.assertEqual(done.returncode, 1)
                    self.assertIn(words, done.stdout + done.stderr)

    def test_bad_lines_leave_the_others_unharmed(self):
        good = json.dumps({"prompt": [5, 6], "max_tokens": 3, **GREEDY})
        bad = {
            '{"prompt": [1': "JSON",
            "[1, 2]": "JSON",
            "[" * 100000: "JSON",
            '{"prompt": [1], "prompt": [2]}': "duplicate",
            "{}": "prompt",
            '{"prompt": []}': "empty",
            '{"prompt": [-1]}': "-1",
            '{"prompt": [1.5]}': "1.5",
            '{"prompt": [99999]}': "99999",
            '{"prompt": "text"}': "tokenizer.json",
            '{"prompt": [1], "logit_bias": {"99999": 1}}': "99999",
            '{"prompt": [1], "logit_bias": {"-1": 1}}': "-1",
            '{"prompt": [1], "logit_bias": {"x": 1}}': '"x"',
            '{"prompt": [1], "logit_bias": {"1": 1e9}}': "logit_bias",
            '{"prompt": [1], "stop_token_ids": [99999]}': "99999",
            '{"prompt": [1], "stop": [""]}': "stop",
            '{"prompt": [1], "temperature": -1}': "temperature",
            '{"prompt": [1], "temprature": 0}': "temprature",
            '{"prompt": [1], "best_of": 2}': "best_of",
            '{"prompt": [1], "n": 129}': "128",
            '{"prompt": [1], "n": 3, "beam_width": 2}': "beam_width",
            '{"prompt": [1], "beam_width": 2, "top_p": 0.5}': "top_p",
            '{"prompt": [1], "beam_width": 65}': "64",
            '{"prompt": [1], "seed": "lucky"}': "seed",
            '{"prompt": [1], "max_tokens": 2147483647}': "context",
            '{"prompt": [1], "' + "é" * 2000 + '": 1}': "field",
        }
        model = self.model()
        text = "\n".join([good, *bad, '{"id": [1712345678.123], "max_tokens": 0}', good])
        done = run("generate", model, "--input", "-", stdin=text, ranks=2, **CPU)
        first, *errors, named, last = json_lines(done.stdout)
        self.assertEqual((done.returncode, len(errors)), (1, len(bad)))
        for number, (line, word) in enumerate(zip(errors, bad.values(), strict=True), 2):
            self.assertRegex(line["error"], f"^line {number}: .*{re.escape(word)}")
        self.assertEqual(named["id"], [1712345678.123])
        self.assertEqual((first, len(first["token_ids"])), (last, 3))

    def test_options_are_defaults(self):
        requests = [{"prompt": [3]}, {"prompt": [3], "max_tokens": 2, "logit_bias": {"9": 100}}]
        options = ["--max-tokens", 3, "--logit-bias", '{"8": 100}', "--temperature", ".5"]
        lines = answer("generate", self.model(), requests, *options, **CPU)
        self.assertEqual([line["token_ids"] for line in lines], [[8, 8, 8], [9, 9]])

    def test_eos_tokens_and_sampling_defaults_come_from_both_config_files(self):
        model = self.model(eos_token_id=[4, 5])
        (model / "generation_config.json").write_text('{"eos_token_id": 6, "top_k": 1}')
        forced = [{"logit_bias": {str(token): 100}} for token in (4, 5, 6, 7)]
        forced += [{**forced[0], "ignore_eos": True}, {**forced[3], "stop_token_ids": [300, 7]}]
        requests = [{"prompt": [1], **r} for r in [*forced, {"ignore_eos": True}, GREEDY]]
        *lines, default, greedy = answer("generate", model, requests, "--max-tokens", 9, **CPU)
        self.assertEqual(
            [(len(line["token_ids"]), line["finish_reason"]) for line in lines],
            [(1, "stop")] * 3 + [(9, "length")] * 2 + [(1, "stop")],
        )
        self.assertEqual(default["token_ids"], greedy["token_ids"])

    def test_text_and_stop_strings(self):
        model = self.model(tokenizer=True)
        letters = {str(token): 50 for token in b"abcdefgh"}
        base = {"prompt": "x", "max_tokens": 40, "seed": 1, "temperature": 2, "logit_bias": letters}
        [whole] = answer("generate", model, [base], **CPU)
        text = whole["text"]
        self.assertEqual(text, bytes(whole["token_ids"]).decode())
        by_ids = {**base, "prompt": [ord("x")]}
        changes = [{"stop": ["zz", text[20:23]]}, {"stop": text[-2:] + "z"}]
        requests = [{**base, **change} for change in changes] + [
            by_ids,
            {**by_ids, "detokenize": True},
        ]
        stopped, held, plain, decoded = answer("generate", model, requests, **CPU)
        self.assertEqual(stopped["text"], text[: text.index(text[20:23])])
        self.assertEqual((stopped["finish_reason"], held["finish_reason"]), ("stop", "length"))
        self.assertEqual((held["text"], plain["text"], decoded["text"]), (text, "", text))

    def test_echo_and_prompt_logprobs(self):
        request = {"prompt": "abc", "echo": True, "logprobs": 0, "max_tokens": 0}
        first, again = answer("generate", self.model(tokenizer=True), [request] * 2, **CPU)
        self.assertEqual((first["text"], first["token_ids"]), ("abc", []))
        self.assertEqual([p is None for p in first["prompt_logprobs"]], [True, False, False])
        self.assertEqual(first["prompt_logprobs"], again["prompt_logprobs"])

    def test_weights_that_are_not_finite(self):
        model = self.model("llama2")
        weights = model / "model.safetensors"
        weights.write_bytes(weights.read_bytes()[:-2] + struct.pack("<e", float("nan")))
        [line] = answer("generate", model, [{"prompt": [1]}], status=1, ranks=2, **CPU)
        self.assertIn("not finite", line["error"])

    def test_the_real_model_streams_at_two_ranks(self):
        arguments = ["generate", real_model(), "--prompt", "The capital of France is"]
        done = run(*arguments, "--stop", ".", ranks=2, **CPU)
        self.assertEqual((done.returncode, done.stdout), (0, " Paris\n"), done.stderr)
        self.assertRegex(done.stderr, r"0 +0-4 +0-1 .*\n +1 +5-8 +1-2 ")
