"""`lockstep tokenize` gives the ids of the tokenizers library."""

import json
import tempfile
import unittest
from pathlib import Path

from tests.support import program
from tests.text import added_tokens, reference, texts, tiktoken_model
from tests.text.rendering import write_files

GROUPS = texts.short_groups() | texts.long_groups()
EXPECTED = json.loads(reference.FILE.read_text())


class Comparison(unittest.TestCase):
    def compare(self, name, model):
        expected = dict(zip(GROUPS, EXPECTED[name].split(), strict=False))
        requests = [{"prompt": text} for group in expected for text in GROUPS[group]]
        answers = iter(program.answer("tokenize", model, requests))
        for group, digest in expected.items():
            ids = [next(answers)["token_ids"] for _ in GROUPS[group]]
            with self.subTest(tokenizer=name, texts=group):
                self.assertEqual(reference.digest(ids), digest, f"ids begin {ids[0][:50]}")

    def compare_files(self, files):
        """Compares each (name, contents) pair, and returns the number of files."""
        count = 0
        with tempfile.TemporaryDirectory() as folder:
            for name, contents in files:
                Path(folder, "tokenizer.json").write_bytes(contents)
                self.compare(name, folder)
                count += 1
        return count


class Small(Comparison):
    def test_every_component(self):
        self.compare_files(reference.small_files())

    def test_tiktoken(self):
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            tiktoken_model.write(folder)
            self.compare(tiktoken_model.NAME, folder)
            (folder / "tiktoken.model").write_text("YQ== 0\r\nnot base64\r\n")
            self.assertIn("entry 2 is not", program.run("tokenize", folder, "--prompt", "a").stderr)
            tiktoken_model.write(folder, "QWenTokenizer")
            self.assertIn("QWenTokenizer", program.run("tokenize", folder, "--prompt", "a").stderr)

    def tokenize(self, files, request):
        with tempfile.TemporaryDirectory() as folder:
            write_files(folder, {"tokenizer.json": added_tokens.TOKENIZER} | files)
            return program.answer("tokenize", folder, [request])[0]["token_ids"]

    def test_added_tokens_of_the_other_files(self):
        for name, (files, text, ids) in added_tokens.CASES.items():
            with self.subTest(name):
                self.assertEqual(self.tokenize(files, {"prompt": text}), ids)

    def test_only_the_template_writes_such_a_special_token(self):
        template = "<x>{{ messages[0].content }}"
        config = {"additional_special_tokens": ["<x>", "<y>"], "chat_template": template}
        request = {"messages": [{"role": "user", "content": "<x><y>"}]}
        self.assertEqual(self.tokenize({added_tokens.CONFIG: config}, request), [257, *b"<x><y>"])


class Corpus(Comparison):
    @unittest.skipUnless(reference.ARCHIVE.exists(), f"there is no {reference.ARCHIVE}")
    def test_published_tokenizers(self):
        self.assertEqual(self.compare_files(reference.corpus_files()), 9)


class Real(Comparison):
    def test_the_real_model(self):
        self.compare(program.REAL_MODEL, program.real_model())
