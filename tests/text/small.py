"""Small tokenizer.json files that, between them, use every supported component."""

import collections
import functools
import itertools

from tests.text.texts import ATOMS, WRITTEN

WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}{1,3}"
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
ALPHABET = [chr(0x100 + UNPRINTABLE.index(b) if b in UNPRINTABLE else b) for b in range(256)]
TRAINING_TEXT = "".join([*WRITTEN.values(), *ATOMS, *reversed(ATOMS)])


@functools.cache
def train_merges(text, count=120):
    """Trains BPE merges. They cross word boundaries, so a wrong split changes the ids."""
    symbols, merges = list(text), []
    for _ in range(count):
        pair = collections.Counter(itertools.pairwise(symbols)).most_common(1)[0][0]
        merges.append(pair)
        merged = []
        for symbol in symbols:
            if merged and (merged[-1], symbol) == pair:
                merged[-1] += symbol
            else:
                merged.append(symbol)
        symbols = merged
    return merges


def bpe(letters, merges, **settings):
    tokens = dict.fromkeys([*letters, *("".join(pair) for pair in merges)])
    vocab = {token: number for number, token in enumerate(tokens)}
    return {"type": "BPE", "vocab": vocab, "merges": [list(pair) for pair in merges], **settings}


def byte_model(**settings):
    merges = train_merges("".join(ALPHABET[byte] for byte in TRAINING_TEXT.encode()))
    return bpe([*ALPHABET, "Ġword"], merges, **settings)


def piece_model(byte_count=256, **settings):
    text = "".join(c for c in TRAINING_TEXT.replace(" ", "▁") if "\0" < c < "\u0400" or c in "▁語")
    letters = ["<unk>", "<s>", *(f"<0x{byte:02X}>" for byte in range(byte_count)), *text]
    settings = {"unk_token": "<unk>", "byte_fallback": True, "fuse_unk": True, **settings}
    return bpe(letters, train_merges(text), **settings)


def component(kind, **fields):
    return {"type": kind, **fields}


def byte_level(prefix=False, regex=True):
    return component("ByteLevel", add_prefix_space=prefix, use_regex=regex, trim_offsets=True)


def split(pattern, behavior="Isolated", invert=False, kind="Regex"):
    return component("Split", pattern={kind: pattern}, behavior=behavior, invert=invert)


def replace(old, new, kind="String"):
    return component("Replace", pattern={kind: old}, content=new)


def metaspace(**fields):
    return component("Metaspace", replacement="▁", **fields)


def template(*items):
    single = [{"Sequence" if i == "A" else "SpecialToken": {"id": i, "type_id": 0}} for i in items]
    ids = {"begin": [1], "end": [2, 3]}
    special = {n: {"id": n, "ids": ids[n], "tokens": [n] * len(ids[n])} for n in ids}
    return component("TemplateProcessing", single=single, pair=single, special_tokens=special)


def added(content, *flags):
    names = ["single_word", "lstrip", "rstrip", "normalized", "special"]
    return {"id": 0, "content": content, **{name: name in flags for name in names}}


ADDED = [
    added("<s>", "special"),
    added("<a>"),
    added("<a>b"),
    added("<ab>", "normalized", "special"),
    added("<l>", "lstrip"),
    added("<r>", "rstrip"),
    added("word", "single_word"),
    added("n n", "normalized"),
    added("e\u0301", "normalized", "lstrip", "rstrip"),
]


def byte_tokenizer(*steps, **sections):
    """After the given pre-tokenizers, each piece gets a leading space, which reveals the splits."""
    splits = component("Sequence", pretokenizers=[*steps, byte_level(prefix=True, regex=False)])
    return {"model": byte_model(), "pre_tokenizer": splits, "decoder": byte_level(), **sections}


def piece_tokenizer(**sections):
    strip = component("Strip", content=" ", start=1, stop=0)
    decoders = [replace("▁", " "), component("ByteFallback"), component("Fuse"), strip]
    return {"model": piece_model(), "decoder": component("Sequence", decoders=decoders), **sections}


def tokenizers():
    """Maps each tokenizer's name to the contents of its tokenizer.json."""
    space_markers = component(
        "Sequence", normalizers=[component("Prepend", prepend="▁"), replace(" ", "▁")]
    )
    both_ends = component("Sequence", processors=[byte_level(), template("begin", "A", "end")])
    lines = byte_model()
    lines["merges"] = [" ".join(pair) for pair in lines["merges"]]
    behaviors = ["Isolated", "Removed", "MergedWithPrevious", "MergedWithNext", "Contiguous"]
    return {
        "byte level": byte_tokenizer(pre_tokenizer=byte_level(), model=lines),
        "whole words": byte_tokenizer(split(WORDS), model=byte_model(ignore_merges=True)),
        "nfc": byte_tokenizer(split(WORDS), normalizer=component("NFC"), added_tokens=ADDED),
        "single digits": byte_tokenizer(component("Digits", individual_digits=True)),
        "digits": byte_tokenizer(component("Digits", individual_digits=False)),
        "classes": byte_tokenizer(split(r"[^\S\n]+|\d\D|\p{Lu}\P{L}|(?<=a).")),
        "literal": byte_tokenizer(split(".", kind="String"), post_processor=both_ends),
        **{
            name + " inverted" * invert: byte_tokenizer(split(r"[ e]|\p{N}+", name, invert))
            for name in behaviors
            for invert in (False, True)
        },
        "byte fallback": piece_tokenizer(
            normalizer=space_markers, added_tokens=ADDED, post_processor=template("begin", "A")
        ),
        "regex replace": piece_tokenizer(normalizer=replace(r"\s+", "▁", "Regex")),
        "some bytes": piece_tokenizer(model=piece_model(byte_count=0xE0)),
        "unfused": piece_tokenizer(model=piece_model(byte_fallback=False, fuse_unk=False)),
        "no unknown": piece_tokenizer(model=piece_model(byte_fallback=False, unk_token=None)),
        "old metaspace": piece_tokenizer(
            pre_tokenizer=metaspace(add_prefix_space=True), decoder=metaspace()
        ),
        **{
            f"metaspace {scheme}": piece_tokenizer(
                pre_tokenizer=metaspace(prepend_scheme=scheme, split=scheme == "never"),
                added_tokens=ADDED,
            )
            for scheme in ("always", "first", "never")
        },
    }
