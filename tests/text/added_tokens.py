"""Tokenizers whose added tokens are listed beside tokenizer.json.

Each case is (files, text, ids). The ids are those of AutoTokenizer in transformers 5.27.
"""

from tests.text import small

CONFIG = "tokenizer_config.json"
A, B, SPACE = b"ab "

# A token for each byte, and <e> with the id 256.
TOKENIZER = {
    "added_tokens": [small.added("<e>", "special") | {"id": 256}],
    "model": small.bpe(small.ALPHABET, []),
    "pre_tokenizer": small.byte_level(regex=False),
    "decoder": small.byte_level(),
}


def decoder(tokens):
    return {CONFIG: {"added_tokens_decoder": tokens}}


CASES = {
    "in the order of their ids": (
        decoder({"1000": {"content": "<y>"}, "257": {"content": "<x>", "special": True}}),
        "a<x><y><e>",
        [A, 257, 258, 256],
    ),
    "the config's flags win": (
        decoder({"256": {"content": "<e>", "rstrip": True, "special": True}}),
        "a <e> b",
        [A, SPACE, 256, B],
    ),
    "added_tokens.json": ({"added_tokens.json": {"<y>": 258, "<x>": 257}}, "<x><y>", [257, 258]),
    "the decoder replaces the older files": (
        decoder({})
        | {"added_tokens.json": {"<x>": 257}, "special_tokens_map.json": {"pad_token": "<y>"}},
        "<x><y>",
        list(b"<x><y>"),
    ),
    "special tokens": (
        {
            CONFIG: {
                "additional_special_tokens": ["<x>", "<e>"],
                "image_token": "<i>",
                "pad_token": "<p>",
                "eos_token": "<e>",
                "bos_token": {"__type": "AddedToken", "content": "<b>", "lstrip": True},
            }
        },
        " <b><p><i><x><e>",
        [257, 258, 259, 260, 256],
    ),
    "extra_special_tokens": ({CONFIG: {"extra_special_tokens": ["<x>"]}}, "<x>", [257]),
    "special_tokens_map.json": (
        {
            "special_tokens_map.json": {
                "eos_token": {"content": "<z>"},
                "additional_special_tokens": ["<x>"],
            }
        },
        "<z><x>",
        [257, 258],
    ),
}
