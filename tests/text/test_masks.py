"""Compares whole masks with llguidance's, on published vocabularies, along seeded random texts.

It runs only with LOCKSTEP_THOROUGH, and needs the corpus and the llguidance package.
"""

import importlib.util
import json
import random
import tempfile
import unittest
from pathlib import Path

from tests.support.program import only_if_thorough
from tests.text import reference

TOKENIZERS = {"llama-2", "llama-3.1", "qwen3", "gemma-3", "starcoder"}
# Rust's \d, \s, \w and . differ from ECMA-262's, so the patterns do without them.
REGEXES = [
    r"[a-z]+@[a-z]{2,8}\.(com|org)",
    r"[A-Za-z0-9_ -]{3,40}",
    r"[^\n]{0,200}\n",
    r"([^ ]+ +){0,5}[^ ]+",
    r"[a-f0-9]{8}(-[a-f0-9]{4}){3}",
    r"(yes|no|maybe so)(, [0-9]{1,3})*",
    r"[а-яё一-龥😀-🙏]{1,12}!",
    r"[^<]*(<b>[^<]{5,300}</b>[^<]*)*",
    r"[A-Za-z][a-z']*( [A-Za-z]+)*[.?]",
]
STRINGS = [
    {},
    {"minLength": 4, "maxLength": 20},
    {"maxLength": 100},
    {"minLength": 200, "maxLength": 5000},
    {"pattern": "^[a-z_ ]+$", "maxLength": 30},
    {"pattern": "^([^ ]+ +){0,9}[^ ]+$", "maxLength": 60},
    {"pattern": "^[a-z]+@[a-z]+[.][a-z]{2,}$", "maxLength": 24},
    {"pattern": "needle"},
]
WALKS, STEPS = 3, 25


def bits(engine):
    engine.fill_mask()
    return int.from_bytes(engine.mask, "little")


def token_bits(tokens):
    return sum(1 << token for token in set(tokens))


@only_if_thorough
@unittest.skipUnless(importlib.util.find_spec("llguidance"), "llguidance is not installed")
@unittest.skipUnless(reference.ARCHIVE.exists(), "the corpus is absent")
class Masks(unittest.TestCase):
    def walk(self, ours, peer, prefix, ignored, generator):
        """Follows a random text, and returns how many masks were equal."""
        for engine in ours, peer:
            engine.start()
            for token in prefix:
                engine.advance(token)
        equal = 0
        for _ in range(STEPS):
            mine, theirs = bits(ours) & ~ignored, bits(peer) & ~ignored
            # Where the text is forced, llguidance allows only the tokenizer's own way to split it.
            is_forced = bool(peer.matcher.compute_ff_bytes())
            wrong = theirs & ~mine if is_forced else theirs ^ mine
            self.assertFalse(wrong, peer.tokenizer.dbg_tokens([max(wrong.bit_length() - 1, 0)]))
            if not theirs:
                break
            equal += not is_forced
            start = generator.randrange(theirs.bit_length())
            token = start + (theirs >> start & -(theirs >> start)).bit_length() - 1
            ours.advance(token)
            peer.advance(token)
        return equal

    def compare(self, name, file):
        from tests.benchmarks.mask_engines import load_both

        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "tokenizer.json").write_bytes(file)
            ours, peer = load_both(Path(folder))
        # llguidance takes ordinary added tokens for special ones, and has fewer escapes.
        added = token_bits(token["id"] for token in json.loads(file)["added_tokens"])
        spellings = [peer.tokenizer.decode_bytes([token]) for token in range(peer.vocabulary_size)]
        escapes = token_bits(t for t, text in enumerate(spellings) if set(text) & set(b"\\\x7f"))
        cases = [("regex", regex, added, "") for regex in REGEXES]
        for keywords in STRINGS:
            cases.append(
                ("json_schema", json.dumps({"type": "string", **keywords}), added | escapes, '"')
            )
        for kind, source, ignored, opening in cases:
            with self.subTest(tokenizer=name, grammar=source):
                ours.compile(kind, source)
                peer.compile(kind, source)
                generator = random.Random(source)
                prefix = [spellings.index(opening.encode())] if opening else []
                equal = sum(self.walk(ours, peer, prefix, ignored, generator) for _ in range(WALKS))
                self.assertGreater(equal, 0)
                ours.release()

    def test_masks_equal_llguidances(self):
        for name, file in reference.corpus_files():
            if name in TOKENIZERS:
                self.compare(name, file)
