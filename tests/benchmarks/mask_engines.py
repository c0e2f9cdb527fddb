"""Lockstep's matcher and llguidance's behind the same calls, for masks.py and for a test."""

import ctypes
from pathlib import Path

import llguidance

from tests.support.program import BUILD

POINTER = ctypes.c_void_p


class Engine:
    """Compiles one grammar at a time. `compile` and `fill_mask` raise ValueError if they fail."""

    def __init__(self, vocabulary_size: int) -> None:
        self.vocabulary_size = vocabulary_size
        self.mask = (ctypes.c_uint8 * ((vocabulary_size + 31) // 32 * 4))()
        self.mask_address = ctypes.addressof(self.mask)

    def allows(self, token: int) -> bool:
        return bool(self.mask[token // 8] >> token % 8 & 1)


class Llguidance(Engine):
    def __init__(self, folder: Path) -> None:
        self.tokenizer = llguidance.LLTokenizer(str(folder / "tokenizer.json"))
        super().__init__(self.tokenizer.vocab_size)

    def compile(self, kind: str, source: str) -> None:
        grammar = getattr(llguidance.LLMatcher, f"grammar_from_{kind}")(source)
        self.initial = llguidance.LLMatcher(self.tokenizer, grammar, log_level=0)
        if self.initial.is_error():
            raise ValueError(self.initial.get_error())

    def release(self) -> None:
        self.initial = self.matcher = None

    def start(self) -> None:
        self.matcher = self.initial.deep_copy()

    def fill_mask(self) -> None:
        self.matcher.unsafe_compute_mask_ptr(self.mask_address, len(self.mask))

    def advance(self, token: int) -> None:
        self.matcher.consume_token(token)


class Lockstep(Engine):
    def __init__(self, folder: Path, vocabulary_size: int, end_token: int) -> None:
        super().__init__(vocabulary_size)
        self.end_token = end_token
        self.error = ctypes.create_string_buffer(1024)
        self.grammar = self.matcher = None
        self.library = ctypes.PyDLL(str(BUILD / "tests" / "libmasks.so"))
        for name, result, arguments in [
            ("ls_tokenizer_open", POINTER, [POINTER] * 2),
            ("ls_grammar_from_json_schema", POINTER, [POINTER] * 3),
            ("ls_grammar_from_regex", POINTER, [POINTER] * 3),
            ("ls_grammar_release", None, [POINTER]),
            ("start", POINTER, [POINTER, ctypes.c_int32]),
            ("fill_mask", ctypes.c_bool, [POINTER, POINTER, ctypes.c_int, POINTER]),
            ("advance", ctypes.c_bool, [POINTER, ctypes.c_int32]),
            ("stop", None, [POINTER]),
        ]:
            function = getattr(self.library, name)
            function.restype, function.argtypes = result, arguments
        self.tokenizer = self.checked(self.library.ls_tokenizer_open(bytes(folder), self.error))
        # The first grammar builds the token trie, as llguidance's tokenizer does when it loads.
        self.compile("regex", "a")
        self.release()

    def checked(self, result: int | None) -> int:
        if not result:
            raise ValueError(self.error.value.decode(errors="replace"))
        return result

    def compile(self, kind: str, source: str) -> None:
        function = getattr(self.library, f"ls_grammar_from_{kind}")
        self.grammar = self.checked(function(self.tokenizer, source.encode(), self.error))

    def release(self) -> None:
        self.library.stop(self.matcher)
        self.library.ls_grammar_release(self.grammar)
        self.grammar = self.matcher = None

    def start(self) -> None:
        self.library.stop(self.matcher)
        self.matcher = self.library.start(self.grammar, self.end_token)

    def fill_mask(self) -> None:
        if not self.library.fill_mask(
            self.matcher, self.mask_address, self.vocabulary_size, self.error
        ):
            self.checked(None)

    def advance(self, token: int) -> None:
        self.library.advance(self.matcher, token)


def load_both(folder: Path) -> tuple[Lockstep, Llguidance]:
    peer = Llguidance(folder)
    return Lockstep(folder, peer.vocabulary_size, peer.tokenizer.eos_token), peer
