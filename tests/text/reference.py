"""The tokenizers library's ids, kept as a short digest for each tokenizer and group of texts."""

import hashlib
import json
import tarfile
from pathlib import Path

from tests.support.program import CORPUS
from tests.text import small

FILE = Path(__file__).with_name("reference.json")
ARCHIVE = CORPUS / "tokenizers.tar.xz"


def digest(id_lists):
    return hashlib.sha256(json.dumps(id_lists).encode()).hexdigest()[:8]


def small_files():
    """Returns a (name, bytes of tokenizer.json) pair for each small tokenizer."""
    return [(name, json.dumps(file).encode()) for name, file in small.tokenizers().items()]


def corpus_files():
    with tarfile.open(ARCHIVE, "r|xz") as archive:
        for member in archive:
            path = Path(member.name)
            if path.name == "tokenizer.json":
                yield path.parent.name, archive.extractfile(member).read()
