"""Grammars, bad_words and min_tokens, through the whole program.

The models are random and have a token for each byte, so only the masks keep them in line.
"""

import json
import re

from tests.program import test_determinism as determinism
from tests.program.scratch import ScratchCase
from tests.support import program

EOS = 260
RECORD = r'\{"name": "[ab]{1,4}", "age": [0-9]\}'
COMMON = {"prompt": [7, 3, 250] * 4, "max_tokens": 32, "logprobs": True, "detokenize": True}


def favouring(text, bias=50):
    return {ord(letter): bias for letter in text}


REQUESTS = {
    "record": {"guided_regex": RECORD, "temperature": 1, "n": 2, "top_logprobs": 2},
    "masked": {"guided_regex": "[ABC]{9}", "temperature": 3, "top_k": 2, "frequency_penalty": 1},
    "biased": {
        "logit_bias": favouring("ABC"),
        "temperature": 3,
        "top_k": 2,
        "frequency_penalty": 1,
        "max_tokens": 9,
    },
    "bad words": {
        "logit_bias": favouring("AB") | favouring("C", 70),
        "bad_words": ["C", "AA", "BBB"],
        "temperature": 1,
        "max_tokens": 16,
    },
    "min tokens": {"logit_bias": {EOS: 90} | favouring("A"), "min_tokens": 7, "temperature": 0},
    "stop string": {
        "guided_regex": "(xy)+!",
        "logit_bias": favouring("x"),
        "stop": "yx",
        "min_tokens": 4,
        "include_stop_str_in_output": True,
        "temperature": 0,
    },
}


class Cpu(determinism.Trials, ScratchCase):
    back_end = "cpu"
    # Each is a rank count and options. The small cache makes sequences preempt one another.
    setups = (
        (3, ["--draft", "ngram", "--draft-tokens", 5]),
        (1, ["--draft", "ngram", "--max-context", 48, "--kv-memory", "SMALL"]),
        (2, ["--draft", "ngram", "--replicas", 2]),
        (1, ["--draft", "ITSELF", "--draft-tokens", 3]),
    )

    def model_with_eos(self):
        model = self.model(tokenizer=True)
        (model / "generation_config.json").write_text(json.dumps({"eos_token_id": EOS}))
        return model

    def answers(self, model, options, ranks=1):
        requests = [{"id": name, "seed": 5, **COMMON, **kind} for name, kind in REQUESTS.items()]
        return self.generate(
            model, requests, ["--deterministic", "--max-batch", 4, *options], ranks
        )

    def check_answers(self, answers):
        for choice in answers["record"]["choices"]:
            self.assertTrue(re.fullmatch(RECORD, choice["text"]), choice["text"])
            self.assertEqual((choice["finish_reason"], choice["token_ids"][-1]), ("stop", EOS))
        # A mask applies before top-k, and leaves the logprobs alone, as a bias does.
        for field in "token_ids", "logprobs":
            self.assertEqual(answers["masked"][field][:9], answers["biased"][field])
        self.assertRegex(answers["bad words"]["text"], "^(?!.*AA)(?!.*BBB)[AB]{16}$")
        self.assertEqual(answers["min tokens"]["token_ids"], [ord("A")] * 7 + [EOS])
        self.assertEqual(answers["stop string"]["text"], "xyxyx")

    def test_constraints_hold_and_give_the_same_bits_in_every_setup(self):
        model = self.model_with_eos()
        expected = self.answers(model, ["--draft", "off"])
        self.check_answers(expected)
        plan = json.loads(
            program.run("plan", model, "--json", "--context", 16, "--ranks", 1).stdout
        )
        small_cache = 64 * plan["ranks"][0]["kv_bytes_per_token"]
        for ranks, options in self.setups:
            options = [{"SMALL": small_cache, "ITSELF": model}.get(word, word) for word in options]
            answers = self.answers(model, options, ranks)
            self.assertFalse(
                determinism.differences(answers, expected), f"{ranks} ranks, {options}"
            )
        self.assertGreater(self.seen["accepted"], 0)
        self.assertGreater(self.seen["rejected"], 0)
        if self.back_end == "cpu":
            self.assertGreater(self.seen["preemptions"], 0)

    def test_a_dead_end_fails_only_its_own_request(self):
        requests = [
            {"guided_regex": "abc", "bad_words": ["bc"]},
            {"guided_regex": "abc", "beam_width": 2},
            {"guided_regex": "abc"},
        ]
        requests = [{**COMMON, **request} for request in requests]
        how = {"status": 1, "ranks": 2, "back_end": self.back_end}
        options = ["--replicas", 2, "--max-batch", 2]
        stuck, beams, fine = program.answer(
            "generate", self.model(tokenizer=True), requests, *options, **how
        )
        self.assertIn("every token that the grammar allows next is forbidden", str(stuck["error"]))
        self.assertIn("beam search takes no grammar", str(beams["error"]))
        # This model has no EOS token.
        self.assertEqual((fine["text"], fine["finish_reason"]), ("abc", "stop"))


class Emulated(Cpu):
    back_end = "emulated"
    setups = ((2, ["--draft", "ngram", "--draft-tokens", 3]),)


class Gpu(Cpu):
    back_end = "gpu"
