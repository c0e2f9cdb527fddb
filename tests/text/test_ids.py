"""`lockstep tokenize` gives the ids of the tokenizers library."""

import json
import tempfile
import unittest
from pathlib import Path

from tests.support import program
from tests.text import reference, texts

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


class Corpus(Comparison):
    @unittest.skipUnless(reference.ARCHIVE.exists(), f"there is no {reference.ARCHIVE}")
    def test_published_tokenizers(self):
        self.assertEqual(self.compare_files(reference.corpus_files()), 9)


class Real(Comparison):
    def test_the_real_model(self):
        self.compare(program.REAL_MODEL, program.real_model())
