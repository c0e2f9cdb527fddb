"""The texts on which ids are compared with the tokenizers library's."""

import random
import unicodedata

WRITTEN = {
    "empty": "",
    "english": "The KV cache isn't small: it's 1,234,567 bytes, and we'll see that THEY'VE grown.",
    "german": "Zwölf große Boxkämpfer überqueren die Straße, während Jürgen frühstückt.",
    "french": "« Où est l’œuf ? » demanda-t-elle, déçue, à 18\u202fh\u00a030.",
    "russian": "Кэш ключей растёт с каждым токеном, а память — нет.",
    "greek": "ΟΔΟΣ και οδός: η μνήμη γεμίζει σιγά σιγά.",
    "arabic": "تكبر الذاكرة مَعَ كُلِّ كلمة ١٢٣٤٥، שלום עולם.",
    "hindi": "हर नए शब्द के साथ स्मृति बढ़ती है, १२३४ बार।",
    "thai": "หน่วยความจำเพิ่มขึ้นทุกคำ ๑๒๓",
    "chinese": "每生成一个词，缓存就变大一点。共2048页（约３成）。",
    "japanese": "キャッシュは少しずつ大きくなる。ﾊﾝｶｸもある〜！",
    "korean": "캐시는 점점 커진다 \u1112\u1161\u11ab\u1100\u1173\u11af \uac00\u11a7",
    "emoji": "👩\u200d👩\u200d👧 🇳🇴 👍🏽 1\ufe0f\u20e3 \U0001fa77!! \U0001fae9.",
    "marks": "e\u0301 a\u0301\u0323 \u212b \u0301x o\u0345\u1df8\u0334 \U00011935\U00011930 ﬁ",
    "numbers": "1 22 333 4444 55555 3.14159 -1e10 0x7fff ½ ² Ⅻ ①",
    "case": "I'M he'S she'Ll it'ſ x'K 'RE'Ve",
    "c": 'int main(void) {\n\tprintf("%d\\n", a[i]->b++);\r\n    return 0; /* x */\n}\n',
    "python": "def f(x):\n    if x:\n        return {'a': [1, 2]}\n\n\n  # done   \n",
    "html": '<table> <tr><td>1</td> </tr></table> <a href="/a?b=c&d">e</a>',
    "spaces": "  a  b   \n\n \t c\r\n\r\n \n   ",
    "odd spaces": "a \u180e b\x85\x85c \x1c\x1f d\u2028\u2029 \u3000\u3000e\u200b \ufeff\x0b\x0cf",
    "controls": "a\0b\0\0 \x01\x7f\x9f\xad \ufffd\uffff\U0010ffff",
    "spellings": "▁a ▁▁b Ġc <0x41> ▁",
    "added": "<s>a</s> <s> b <|im_start|>user\n<|im_end|>  <|end|> \n c<|endoftext|><bos><unk",
    "small added": "<a><a>b <ab> <l> \t<l>x <r> \n<r>  y word sword word_ word. é <n> n n",
}

ATOMS = [
    *"aeihnstT019 '.,<>/_▁é語\n\t\r\u00a0\u0301\u0323😀",
    *["  ", "the", "'s", "'LL", "word", "<a>", "<ab>", "<l>", "<r>", "<s>", "<|end|>", "n n"],
]


def mixtures(count=100):
    """Returns short, seeded random mixes of the strings that the components treat specially."""
    generator = random.Random(1)

    def below(limit):
        return int(generator.random() * limit)  # the one method that Python keeps stable

    return ["".join(ATOMS[below(len(ATOMS))] for _ in range(below(30))) for _ in range(count)]


def characters():
    """Returns a text in which each character follows a letter, a digit and a punctuation mark.

    It has only characters whose category will not change: those of Unicode 3.2 (sampled where they
    are many and alike) and some of Unicode 15 and 16.
    """
    codes = [*range(0x3400), *range(0x3400, 0x20000, 16)]
    category = unicodedata.ucd_3_2_0.category
    codes = [code for code in codes if category(chr(code)) not in ("Cn", "Cs")]
    codes += [0x897, 0x1C89, 0x2FFC, 0x10D40, 0x11B00, 0x11F41, 0x1CC00, 0x1FA75, 0x2EBF0, 0x31350]
    return "".join(f"a{chr(code)}1{chr(code)}!{chr(code)}" for code in codes)


def short_groups():
    """Maps each group's name to its list of texts."""
    return {**{name: [text] for name, text in WRITTEN.items()}, "mixtures": mixtures()}


def long_groups():
    units = ["a", " ", "7", " \n", "\u0301\u0323"]
    return {"characters": [characters()], "runs": [unit * (131072 // len(unit)) for unit in units]}
