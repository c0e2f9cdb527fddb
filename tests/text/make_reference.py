"""Writes reference.json.

Needs the corpus and `pip install "tokenizers<1" tiktoken huggingface_hub`.
Run from the repository's root: python -m tests.text.make_reference
"""

import json
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from tests.support.program import REAL_MODEL
from tests.text import reference, texts, tiktoken_model

# On the other small tokenizers, the long texts would test nothing new.
SMALL_WITH_LONG_TEXTS = {"byte level", "nfc", "digits", "classes", "byte fallback"}


def encoder_of(contents):
    tokenizer = Tokenizer.from_buffer(contents)
    return lambda text: tokenizer.encode(text).ids


def digests(encode, long_texts=True):
    """Returns a digest for each group of texts, in order, with the long groups last."""
    groups = texts.short_groups() | (texts.long_groups() if long_texts else {})
    return " ".join(reference.digest([encode(text) for text in group]) for group in groups.values())


def main():
    rows = {
        name: digests(encoder_of(contents), name in SMALL_WITH_LONG_TEXTS)
        for name, contents in reference.small_files()
    }
    rows |= {
        name: digests(encoder_of(contents)) for name, contents in sorted(reference.corpus_files())
    }
    real = Path(hf_hub_download(REAL_MODEL, "tokenizer.json"))
    rows[REAL_MODEL] = digests(encoder_of(real.read_bytes()))
    rows[tiktoken_model.NAME] = digests(tiktoken_model.encoder())
    reference.FILE.write_text(json.dumps(rows, indent=0) + "\n")


if __name__ == "__main__":
    main()
