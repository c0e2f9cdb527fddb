"""A small tokenizer in the form of Kimi-K2's."""

import base64
import hashlib
import json

from tests.text import texts

NAME = "tiktoken"
NAMED = {0: "<s>", 1: "</s>", 4: "<|im_end|>", 9: "<ab>"}  # by their place after the ranks
CASED = r"\p{Lu}\p{Lt}", r"\p{Ll}"


def ranks():
    """All bytes, and then short pieces of the test's texts in a random order."""
    data = "".join([*texts.WRITTEN.values(), *texts.mixtures(), "a!1a" * 2, "aaaa"]).encode()
    pieces = {data[i : i + size] for size in (2, 3, 4) for i in range(len(data) - 3)}
    pieces |= {first + bytes([byte]) for first in (b"a", b"1", b"!") for byte in range(256)}
    pieces |= {bytes([byte]) + last for last in (b"a", b"1", b"!") for byte in range(256)}
    pieces -= {name.encode() for name in NAMED.values()}
    ordered = sorted(pieces, key=lambda piece: hashlib.sha256(piece).digest())
    return {token: rank for rank, token in enumerate([*(bytes([b]) for b in range(256)), *ordered])}


def write(folder, tokenizer_class="TikTokenTokenizer"):
    tokens = ranks()
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in tokens.items())
    (folder / "tiktoken.model").write_text("".join(lines))
    decoder = {len(tokens) + i: {"content": name, "special": i < 9} for i, name in NAMED.items()}
    config = {"tokenizer_class": tokenizer_class, "added_tokens_decoder": decoder}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"eos_token": "</s>"}))


def encoder():
    """The tiktoken library's function from text to ids, with the words of Kimi's tokenizer."""
    import tiktoken

    capital, small = (rf"[{cased}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cased in CASED)
    lead, contraction = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    words = [r"\p{Han}+", f"{lead}{capital}*{small}+{contraction}"]
    words += [f"{lead}{capital}+{small}*{contraction}", r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*"]
    words += [r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"]
    tokens = ranks()
    specials = {name: len(tokens) + i for i, name in NAMED.items()}
    encoding = tiktoken.Encoding(
        NAME, pat_str="|".join(words), mergeable_ranks=tokens, special_tokens=specials
    )
    return lambda text: encoding.encode(text, allowed_special="all")
