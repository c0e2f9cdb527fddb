"""Finds beam searches whose outcome does not hang on rounding, for make_reference.py.

A search is kept if transformers gives the same beams in the same order in fp32, in bf16, and in
every one of TRIALS runs in fp32 with noise on all logits. The noise is as large as the tolerance
for the root mean square error, so an engine that is well within it has no excuse for other beams.
"""

import itertools
from dataclasses import dataclass

import torch

from tests.parity.reference import BEAM_WIDTH
from tests.support.program import REAL_MODEL

TRIALS = 24
PAGE_TOKENS = 16


@dataclass(frozen=True)
class Scenario:
    """The kind of beam search that a test wants."""

    prompt_tokens: int
    max_tokens: int
    length_penalty: float = 1.0
    # How many of the results end in a stop token. With all, the search itself must end early.
    stopped: tuple = (0,)

    def is_met(self, beams, stop_tokens):
        longest = max(map(len, beams))
        # The last token is never cached.
        crosses_an_edge = -self.prompt_tokens % PAGE_TOKENS < longest - 1
        stopped = sum(beam[-1] in stop_tokens for beam in beams)
        ends_early = longest < self.max_tokens - 1
        return (
            stopped in self.stopped
            and (crosses_an_edge or self.prompt_tokens + self.max_tokens < PAGE_TOKENS)
            and (ends_early or self.stopped != (BEAM_WIDTH,))
        )


SOME = tuple(range(1, BEAM_WIDTH))
TINY_SCENARIOS = (
    Scenario(43, 10),
    Scenario(12, 10, stopped=SOME),
    Scenario(32, 6, stopped=SOME),
    Scenario(29, 10, length_penalty=0.0, stopped=SOME),
    Scenario(14, 12, length_penalty=0.0, stopped=(BEAM_WIDTH,)),
    Scenario(60, 8, length_penalty=2.0, stopped=SOME),
)
REAL_SCENARIOS = (
    Scenario(2, 2),  # short enough for the emulator
    Scenario(14, 5, stopped=SOME),
    Scenario(15, 5, length_penalty=0.0, stopped=(*SOME, BEAM_WIDTH)),
    Scenario(31, 4, length_penalty=2.0, stopped=SOME),
)
SHORT_SCENARIOS = (Scenario(46, 5), Scenario(31, 3))
SCENARIOS = {
    "llama-linear-biases": TINY_SCENARIOS,
    "llama3": TINY_SCENARIOS,
    "deepseek-dense": SHORT_SCENARIOS,
    "gemma2": SHORT_SCENARIOS,
    "qwen3.5": SHORT_SCENARIOS,
    REAL_MODEL: REAL_SCENARIOS,
}


def _search(network, request, noise=0.0, seed=0):
    """The beams, best first, and their scores."""
    generator, stop_tokens = torch.Generator().manual_seed(seed), request["stop_token_ids"]

    def disturb(_, logprobs):
        return (logprobs + noise * torch.randn(logprobs.shape, generator=generator)).log_softmax(-1)

    network.generation_config.eos_token_id = stop_tokens or None
    prompt = torch.tensor([request["prompt"]])
    output = network.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=False,
        num_beams=BEAM_WIDTH,
        num_return_sequences=BEAM_WIDTH,
        length_penalty=request["length_penalty"],
        max_new_tokens=request["max_tokens"],
        logits_processor=[disturb],
        pad_token_id=0,
        output_scores=True,
        return_dict_in_generate=True,
    )
    lengths = (output.beam_indices >= 0).sum(-1).tolist()
    padded = output.sequences[:, prompt.shape[1] :].tolist()
    beams = [beam[:length] for beam, length in zip(padded, lengths, strict=True)]
    return beams, output.sequences_scores.tolist()


def _find_search(scenario, network, bf16_network, noise, random_prompt, rng):
    while True:
        request = {
            "prompt": random_prompt(scenario.prompt_tokens),
            "max_tokens": scenario.max_tokens,
            "length_penalty": scenario.length_penalty,
            "stop_token_ids": [],
        }
        if 0 not in scenario.stopped:  # so they must be tokens that the search really meets
            met = sorted({token for beam in _search(network, request)[0] for token in beam[1:]})
            request["stop_token_ids"] = rng.sample(met, min(len(met), 1 + min(scenario.stopped)))
        beams, scores = _search(network, request)
        trials = itertools.chain(
            (_search(network, request, noise, seed) for seed in range(TRIALS)),
            map(_search, [bf16_network], [request]),
        )
        if scenario.is_met(beams, request["stop_token_ids"]) and all(
            found == beams for found, _ in trials
        ):
            print("found", scenario, flush=True)
            return request | {
                "beams": [
                    {"tokens": beam, "score": round(score, 6)}
                    for beam, score in zip(beams, scores, strict=True)
                ]
            }


def find(scenarios, network, bf16_network, noise, random_prompt, rng):
    """For each scenario, the first random search that meets it and is kept."""
    return [
        _find_search(scenario, network, bf16_network, noise, random_prompt, rng)
        for scenario in scenarios
    ]
