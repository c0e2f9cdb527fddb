"""Tests `eval`. Its metrics are worked out again from `generate`'s output and transformers'."""

import json
import math
import re
import unittest
from pathlib import Path
from statistics import fmean

from tests.program.scratch import ScratchCase
from tests.support.program import answer, json_lines, real_model, run
from tests.text import small

TEXT = "".join(f"Zeile {i}: {i * i} Äpfel.\n" for i in range(14))
LONG_CONTEXT = {"tokenizer": True, "max_position_embeddings": 1024}
ONE_THREAD = ("--threads", 1)
FACT = r"The code of the (\w+) is (\d+)\."


def evaluate(*arguments, **how):
    done = run("eval", *arguments, *ONE_THREAD, "--json", back_end="cpu", **how)
    assert done.returncode == 0, done.stderr
    return json_lines(done.stdout)


def ids_of(text):
    """The tiny models' tokenizer has a token for each byte."""
    return list(text.encode())


def generate(model, requests, *options):
    return answer("generate", model, requests, *options, *ONE_THREAD, back_end="cpu")


def top_tokens(model, prompts, *options):
    requests = [{"prompt": prompt, "max_tokens": 1, "temperature": 0} for prompt in prompts]
    return [each["token_ids"][0] for each in generate(model, requests, *options)]


class Tiny(ScratchCase):
    def text(self, contents=TEXT):
        path = self.folder / "text.txt"
        path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return "--text", path

    def test_each_token_is_scored_once_in_its_first_window(self):
        model, ids = self.model(tokenizer=True), ids_of(TEXT)
        for window, stride, ranks in ((64, 64, 1), (50, 20, 3)):
            starts = range(0, len(ids), stride)
            requests = [
                {"prompt": ids[start : start + window], "max_tokens": 0, "prompt_logprobs": True}
                for start in starts
            ]
            logprobs = {}
            for start, scores in zip(starts, generate(model, requests), strict=True):
                logprobs = dict(enumerate(scores["prompt_logprobs"][1:], start + 1)) | logprobs
            options = ("--context", window, "--stride", stride, "--max-batch", 3)
            (row,) = evaluate("perplexity", model, *self.text(), *options, ranks=ranks)
            loss = -fmean(logprobs.values())
            self.assertEqual((row["tokens"], row["format"]), (len(logprobs), 1))
            self.assertAlmostEqual(row["perplexity"] / math.exp(loss), 1, delta=0.005)
            self.assertAlmostEqual(row["bits_per_byte"], row["log_perplexity"] / math.log(2), 5)

    def assert_windows_start_with(self, bos, model, *options):
        ids = ids_of(TEXT)
        prompts = [[bos, *ids[start : start + 7]] for start in range(0, len(ids), 8)]
        requests = [{"prompt": each, "max_tokens": 0, "prompt_logprobs": True} for each in prompts]
        scores = [one for each in generate(model, requests) for one in each["prompt_logprobs"][1:]]
        (row,) = evaluate("perplexity", model, *self.text(), "--context", 8, *options)
        self.assertEqual((row["repeat_bos"], row["tokens"]), (True, len(scores)))
        self.assertAlmostEqual(row["log_perplexity"], -fmean(scores), delta=0.005)

    def test_every_window_starts_with_the_tokenizers_bos(self):
        model, bos = self.model(tokenizer=True), 255
        tokenizer = json.loads((model / "tokenizer.json").read_text())
        tokenizer["post_processor"] = small.component(
            "TemplateProcessing",
            single=[{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}],
            special_tokens={"<s>": {"ids": [bos]}},
        )
        (model / "tokenizer.json").write_text(json.dumps(tokenizer))
        self.assert_windows_start_with(bos, model)
        self.assert_windows_start_with(bos, model, "--repeat-bos")
        (row,) = evaluate("perplexity", model, *self.text(), "--context", 8, "--no-repeat-bos")
        self.assertFalse(row["repeat_bos"])

    def test_a_bos_that_only_the_chat_template_adds_is_found(self):
        model = self.model(tokenizer=True)
        (model / "tokenizer_config.json").write_text('{"bos_token": "^"}')
        (model / "chat_template.jinja").write_text("{{ bos_token }}<{{ messages[0].content }}>")
        self.assert_windows_start_with(ord("^"), model)
        (model / "chat_template.jinja").write_text("<{{ messages[0].content }}>")
        (row,) = evaluate("perplexity", model, *self.text())
        self.assertFalse(row["repeat_bos"])

    def test_variants_are_compared_token_by_token(self):
        model, other = self.model(tokenizer=True), self.model(tokenizer=True, rope_theta=100.0)
        variants = ("kv-layout=stripe", "kv-dtype=int8", other, f"{other},kv-dtype=fp8")
        versus = [word for variant in variants for word in ("--versus", variant)]
        rows = evaluate("perplexity", model, *self.text(TEXT[:99]), *versus)
        base, striped, coarse, changed, _ = rows
        self.assertEqual([row["kv_dtype"] for row in rows], ["bf16", "bf16", "int8", "bf16", "fp8"])
        self.assertEqual((base["top_token_agreement"], striped["top_token_agreement"]), (None, 1))
        self.assertLess(coarse["kv_bytes_per_sequence"], base["kv_bytes_per_sequence"])
        change = changed["log_perplexity"] - base["log_perplexity"]
        self.assertAlmostEqual(changed["log_perplexity_change"], change, 5)
        ids = ids_of(TEXT[:99])
        prompts = [ids[:end] for end in range(1, len(ids))]
        pairs = zip(top_tokens(model, prompts), top_tokens(other, prompts), strict=True)
        agreement = fmean(one == two for one, two in pairs)
        self.assertLess(agreement, 0.9)
        self.assertAlmostEqual(changed["top_token_agreement"], agreement, delta=0.021)

    def test_agreement_follows_the_baselines_answers(self):
        model, other = self.model(**LONG_CONTEXT), self.model(**LONG_CONTEXT, rope_theta=5e5)
        options = ("--context", 300, "--samples", 2, "--answers", "--versus", other)
        striped = ("--kv-layout", "stripe", "--max-context", 300, "--max-batch", 4)
        base, changed = evaluate("retrieval", model, *options, *striped, ranks=3)
        steps = [
            (ids_of(each["prompt"]) + each["token_ids"][:i], token)
            for each in base["answers"]
            for i, token in enumerate(each["token_ids"])
        ]
        found = top_tokens(other, [prompt for prompt, _ in steps])
        agreement = fmean(one == two for one, (_, two) in zip(found, steps, strict=True))
        self.assertTrue(0.1 < agreement < 0.9, agreement)
        self.assertEqual(changed["compared_tokens"], len(steps))
        self.assertAlmostEqual(changed["top_token_agreement"], agreement, delta=0.03)

    def test_other_tokens_are_not_compared(self):
        model, other = self.model(tokenizer=True), self.model(tokenizer=True)
        tokenizer = json.loads((other / "tokenizer.json").read_text())
        tokenizer["model"] = small.bpe(small.ALPHABET, [("e", "l")])
        (other / "tokenizer.json").write_text(json.dumps(tokenizer))
        done = run("eval", "perplexity", model, *self.text(), "--versus", other, back_end="cpu")
        self.assertIn("no token is compared with A's", done.stdout)
        self.assertRegex(done.stdout, r"\nbits per byte +[\d.]+ +[\d.]+\n")
        self.assertNotIn("agreement", done.stdout)

    def test_the_legend_explains_every_line_of_the_table(self):
        model = self.model(**LONG_CONTEXT)
        for task, *options in (
            ("perplexity", *self.text()),
            ("retrieval", "--context", 300, "--samples", 1),
            ("instructions", "--samples", 1),
        ):
            options += ["--versus", "kv-dtype=int8", *ONE_THREAD]
            done = run("eval", task, model, *options, back_end="cpu")
            _, table, legend = done.stdout.split("\n\n")
            names = {line.split("  ")[0] for line in table.split("\n")[1:]}
            # One entry explains all the lines of a group, and all contexts and depths.
            expected = {re.sub(r": .*| \d+(?=,)| \d+%$", "", name) for name in names}
            self.assertEqual(set(re.findall(r"^  (.+?)  +\S", legend, re.M)), expected)

    def test_facts_lie_at_their_depths_in_documents_that_fill_the_context(self):
        options = ("--context", "600,2000,1024", "--depths", 3, "--samples", 2, "--answers")
        (row,) = evaluate("retrieval", self.model(**LONG_CONTEXT), *options)
        self.assertEqual([part["samples"] for part in row["parts"]], [2] * 3 + [0] * 3 + [2] * 3)
        self.assertIn("does not fit", row["parts"][3]["error"])
        self.assertEqual((row["samples"], row["passed"], row["chat"]), (12, 0, False))
        for each in row["answers"]:
            part, prompt = row["parts"][each["part"]], each["prompt"]
            self.assertIn(part["context"] - 12 - len(prompt), range(90), "less than a sentence")
            facts = {found[1]: found for found in re.finditer(FACT, prompt)}
            self.assertEqual(len({found[2] for found in facts.values()}), 3)
            fact = facts[re.search(r"of the (\w+)\?", prompt)[1]]
            self.assertAlmostEqual(fact.start(), part["depth"] * prompt.index("\n"), delta=90)

    def test_a_seed_repeats_and_more_samples_extend_fewer(self):
        model = self.model(**LONG_CONTEXT)
        (model / "chat_template.jinja").write_text(
            "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
            "{% if add_generation_prompt %}[assistant]{% endif %}"
        )
        for task in (("instructions",), ("retrieval", "--context", 400, "--depths", 2)):
            first, again, more, other = (
                evaluate(task[0], model, *task[1:], "--answers", "--samples", n, "--seed", seed)[0]
                for n, seed in ((1, 4), (1, 4), (2, 4), (1, 5))
            )
            self.assertEqual(first, again)
            asked = [{each["prompt"] for each in row["answers"]} for row in (first, more, other)]
            self.assertLess(asked[0], asked[1])
            self.assertNotEqual(asked[0], asked[2])
            self.assertRegex(min(asked[0]), r"(?s)^\[user\].*\[assistant\]")

    def test_text_as_people_save_it(self):
        model = self.model(tokenizer=True)
        (clean,) = evaluate("perplexity", model, *self.text())
        saved = "\ufeff" + TEXT.replace("\n", "\r\n") + "Ämore"
        limit = ("--max-text", len(TEXT.encode()) + 1)  # inside a character
        self.assertEqual(evaluate("perplexity", model, *self.text(saved), *limit), [clean])
        for contents, words in (
            (TEXT.encode("utf-16"), "UTF-16"),
            (TEXT.encode("latin-1"), "line 1: this is not UTF-8"),
            ("", "nothing to score"),
        ):
            done = run("eval", "perplexity", model, *self.text(contents), back_end="cpu")
            self.assertEqual((done.returncode, done.stdout), (1, ""))
            self.assertIn(words, done.stderr)

    def test_mistakes_are_named_before_any_variant_runs(self):
        model, text = self.model(tokenizer=True), self.text()
        for status, words, task, *options in (
            (2, "needs a TASK", "perplexities", *text),
            (2, "needs --text", "perplexity"),
            (2, "--text does not apply to eval retrieval", "retrieval", *text),
            (2, "--versus kv-type=int8: expected", "retrieval", "--versus", "kv-type=int8"),
            (2, "--context has 200 twice", "retrieval", "--context", "200,200"),
            (2, "--samples is at most 128", "instructions", "--samples", 129),
            (1, "--stride 9 is more than", "perplexity", *text, "--context", 8, "--stride", 9),
            (1, "the 256 tokens that fit", "perplexity", *text, "--context", 257),
            (1, "no --context fits", "retrieval"),
            (1, "too short for 5 facts", "retrieval", "--context", 100),
            (1, "the limit is 256", "instructions"),
            (1, "tokenizer.json", "perplexity", *text, "--versus", self.model()),
        ):
            with self.subTest(words):
                done = run("eval", task, model, *options, back_end="cpu")
                self.assertEqual((done.returncode, done.stdout), (status, ""), done.stderr)
                self.assertIn(words, done.stderr)
                self.assertNotIn("Loading", done.stderr)

    def test_report_reads_the_rows(self):
        options = ("--context", "300,400", "--samples", 1, "--versus", "kv-dtype=fp8")
        rows = self.folder / "rows.jsonl"
        done = run(
            "eval", "retrieval", self.model(**LONG_CONTEXT), *options, "--json", back_end="cpu"
        )
        rows.write_text(done.stdout)
        self.assertRegex(done.stderr, r"\ncontext 400, depth 75% +0/1 +0/1\n")
        self.assertEqual(run("report", rows, "--output", self.folder / "out").returncode, 0)
        self.assertEqual(
            (self.folder / "out/retrieval-2.svg").read_text().count("0 of 1 found"), 10
        )


class Real(unittest.TestCase):
    def test_perplexity_is_that_of_transformers(self):
        text = Path("/usr/share/common-licenses/Apache-2.0")
        if not text.exists():
            self.skipTest(f"there is no {text}")
        options = ("--text", text, "--max-text", 2500, "--context", 256, "--stride", 192)
        (row,) = evaluate("perplexity", real_model(), *options)
        tokens, perplexity = 493, 12.0241  # from tests/parity/perplexity.py, with those numbers
        self.assertEqual(row["tokens"], tokens)
        self.assertAlmostEqual(row["perplexity"] / perplexity, 1, delta=0.005)

    def test_a_trained_model_finds_facts(self):
        options = ("--context", 160, "--depths", 3, "--samples", 2, "--answers")
        (row,) = evaluate("retrieval", real_model(), *options)
        for each in row["answers"]:
            code = dict(re.findall(FACT, each["prompt"]))[each["prompt"].split()[-2]]
            self.assertEqual(each["passed"], each["text"].strip() == code, each)
        self.assertEqual(row["passed"], sum(each["passed"] for each in row["answers"]))
        self.assertGreaterEqual(row["passed"], 4)
