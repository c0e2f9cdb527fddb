"""What a checkpoint's small files say about generation is honoured, or refused by name."""

import json
import math

from tests.program.scratch import ScratchCase
from tests.support.program import answer, run
from tests.text import small
from tests.text.rendering import write_files

CONFIG, GENERATION = "tokenizer_config.json", "generation_config.json"
GREEDY = {"prompt": [5, 9, 40], "max_tokens": 8, "temperature": 0}


class PublishedCase(ScratchCase):
    def model_with(self, files, **changes):
        model = self.model(**{"eos_token_id": None, **changes})
        write_files(model, files)
        return model

    def generate(self, model, *changes, **how):
        """Answers GREEDY once with each dictionary of changes."""
        requests = [GREEDY | change for change in changes or [{}]]
        return answer("generate", model, requests, **{"back_end": "cpu", **how})

    def plain_tokens(self):
        """Returns what the model generates if nothing stops it. Its third token is a new one."""
        tokens = self.generate(self.model_with({}))[0]["token_ids"]
        self.assertEqual((len(tokens), tokens.index(tokens[2])), (8, 2))
        return tokens

    def assert_refused(self, model, *words, ranks=1):
        done = run("generate", model, "--input", "-", stdin="", ranks=ranks, back_end="cpu")
        self.assertEqual((done.returncode, done.stderr.count("lockstep: ")), (1, 1), done.stderr)
        for word in words:
            self.assertIn(word, done.stderr)


def tokenizer(*special_ids):
    """Spells each id as its number in brackets, such as [7]."""
    spellings = [f"[{number}]" for number in range(1000)]
    return {
        "added_tokens": [small.added(spellings[i], "special") | {"id": i} for i in special_ids],
        "model": small.bpe([*spellings, *small.ALPHABET], []),
        "decoder": small.byte_level(),
    }


class Stops(PublishedCase):
    def test_the_tokenizers_eos_token_ends_generation(self):
        tokens = self.plain_tokens()
        end = tokens[2]
        named = {"eos_token": f"[{end}]"}
        wrong_ids = tokenizer(998, end)
        wrong_ids["added_tokens"][1]["id"] = 0
        for name, files in {
            "an added token": {CONFIG: named, "tokenizer.json": tokenizer(end)},
            "only in the vocabulary": {CONFIG: named, "tokenizer.json": tokenizer()},
            "with an id that the library ignores": {CONFIG: named, "tokenizer.json": wrong_ids},
            "in special_tokens_map.json": {
                CONFIG: {"eos_token": "[998]"},
                "special_tokens_map.json": {"eos_token": {"content": f"[{end}]"}},
                "tokenizer.json": tokenizer(end),
            },
            "without tokenizer.json": {
                CONFIG: named | {"added_tokens_decoder": {end: {"content": f"[{end}]"}}}
            },
        }.items():
            with self.subTest(name):
                ranks = 2 if name == "an added token" else 1
                model = self.model_with(files)
                stopped, ignored = self.generate(model, {}, {"ignore_eos": True}, ranks=ranks)
                self.assertEqual(stopped["token_ids"], tokens[:3])
                self.assertEqual(stopped["finish_reason"], "stop")
                self.assertEqual(ignored["token_ids"], tokens)

    def test_a_damaged_tokenizer_config_fails_all_ranks(self):
        self.assert_refused(self.model_with({CONFIG: "{"}), CONFIG, ranks=2)

    def test_stop_strings(self):
        tokens = self.plain_tokens()
        stop = f"][{tokens[2]}"
        model = self.model_with({"tokenizer.json": tokenizer(), GENERATION: {"stop_strings": stop}})
        changes = {}, {"detokenize": True}, {"stop": f"[{tokens[0]}]"}, {"ignore_eos": True}
        ids, text, earlier, ignored, beams = self.generate(
            model, *changes, {"beam_width": 2}, status=1
        )
        self.assertEqual((ids["token_ids"], ids["finish_reason"]), (tokens[:3], "stop"))
        self.assertEqual(ids["text"], "")
        self.assertEqual(text["text"], f"[{tokens[0]}][{tokens[1]}")
        self.assertEqual(earlier["token_ids"], tokens[:1])
        self.assertEqual(ignored["token_ids"], tokens)
        self.assertIn("stop_strings", json.dumps(beams["error"]))

    def test_stop_strings_with_special_tokens(self):
        tokens = self.plain_tokens()
        stop, files = f"[{tokens[2]}]", {"tokenizer.json": tokenizer(tokens[2])}
        model = self.model_with(files | {GENERATION: {"stop_strings": ["never", stop]}})
        self.assertEqual(self.generate(model)[0]["token_ids"], tokens[:3])
        mixed = self.model_with(files | {GENERATION: {"stop_strings": [stop + "a"]}})
        self.assert_refused(mixed, "stop_strings", "special token")
        self.assert_refused(self.model_with({GENERATION: {"stop_strings": "a"}}), "tokenizer.json")


class Suppression(PublishedCase):
    def test_greedy_decoding_takes_the_best_of_the_other_tokens(self):
        first = self.plain_tokens()[0]
        [expected] = self.generate(self.model_with({}), {"logit_bias": {first: -100}})
        for settings in {"suppress_tokens": [first, first, 10**6]}, {"bad_words_ids": [[first]]}:
            model = self.model_with({GENERATION: settings})
            for result in self.generate(model, {}, {"logit_bias": {first: 100}}):
                self.assertEqual(result["token_ids"], expected["token_ids"])

    def test_sampling_keeps_to_the_other_tokens(self):
        allowed = {3, 100, 101}
        vocabulary = json.loads((self.model() / "config.json").read_text())["vocab_size"]
        settings = {"suppress_tokens": [i for i in range(vocabulary) if i not in allowed]}
        model = self.model_with({GENERATION: settings})
        filters = {}, {"top_k": 20}, {"top_p": 0.99}, {"min_p": 0.01}, {"repetition_penalty": 2}
        changes = [{"temperature": 1000, "seed": 1, **one} for one in filters]
        for back_end in "cpu", "emulated":
            with self.subTest(back_end):
                results = self.generate(model, *changes, ranks=2, back_end=back_end)
                self.assertEqual({t for result in results for t in result["token_ids"]}, allowed)

    def test_beams_are_the_best_of_the_other_tokens(self):
        def first_tokens(model, width):
            change = {"beam_width": width, "n": width, "max_tokens": 1}
            [result] = self.generate(model, change, ranks=2)
            return [choice["token_ids"][0] for choice in result["choices"]]

        best = first_tokens(self.model_with({}), 6)
        model = self.model_with({GENERATION: {"suppress_tokens": best[:4]}})
        self.assertEqual(first_tokens(model, 2), best[4:])

    def test_an_eos_token_is_no_bad_word(self):
        tokens = self.plain_tokens()
        settings = {"eos_token_id": tokens[2], "bad_words_ids": [[tokens[2]]]}
        [result] = self.generate(self.model_with({GENERATION: settings}))
        self.assertEqual(result["token_ids"], tokens[:3])


class OtherSettings(PublishedCase):
    def test_settings_that_change_the_output_are_refused(self):
        for name, value in {
            "bad_words_ids": [[1, 2]],
            "begin_suppress_tokens": [1],
            "forced_eos_token_id": 0,
            "min_new_tokens": 4,
            "no_repeat_ngram_size": 3,
            "num_beams": 4,
            "sequence_bias": [[[1], 2.0]],
            "token_healing": True,
            "typical_p": 0.5,
        }.items():
            with self.subTest(name):
                model = self.model_with({GENERATION: {name: value, "do_sample": True}})
                self.assert_refused(model, GENERATION, name, "not supported")

    def test_config_json_serves_without_a_generation_config(self):
        self.assert_refused(self.model(no_repeat_ngram_size=2), "no_repeat_ngram_size")
        self.generate(self.model_with({GENERATION: {}}, no_repeat_ngram_size=2))

    def test_what_changes_nothing_is_accepted(self):
        settings = {"bad_words_ids": None, "begin_suppress_tokens": [], "stop_strings": []}
        settings |= {"no_repeat_ngram_size": 0, "num_beams": 1, "min_length": 1, "typical_p": 0.5}
        unused = {"a": '\\"NaN', "b": [math.inf, -math.inf, math.nan], "is_causal": True}
        model = self.model_with({GENERATION: "\ufeff" + json.dumps(settings)}, **unused)
        self.assertEqual(self.generate(model)[0]["token_ids"], self.plain_tokens())

    def test_the_context_ends_where_dual_chunk_attention_would_begin(self):
        for chunk, original in (11, 64), (64, 11):
            sizes = {"chunk_size": chunk, "original_max_position_embeddings": original}
            model = self.model_with({}, dual_chunk_attention_config=sizes | {"local_size": 4})
            short, long = self.generate(model, {}, {"max_tokens": 9}, status=1)
            self.assertEqual(short["token_ids"], self.plain_tokens())
            self.assertIn("dual_chunk_attention_config", json.dumps(long["error"]))

    def test_an_adapter_or_gguf_file_beside_a_config_is_named(self):
        for name, word in ("adapter_config.json", "LoRA adapter"), ("model.gguf", "GGUF"):
            model = self.model_with({name: {}})
            for weights in model.glob("*.safetensors*"):
                weights.unlink()
            self.assert_refused(model, word)
