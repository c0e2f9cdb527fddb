"""Finds prompts whose choice of experts does not hang on rounding, for make_reference.py.

A near tie between experts flips under any rounding, and would also swell the error of bf16, which
is the tolerance. So a path is kept only if each of its tokens goes to the same experts in fp32, in
bf16, and in every one of TRIALS runs of a router with noise on its input. The noise is to bf16's
error on that input as the tolerance is to bf16's error on the logprobs.
"""

import torch

from tests.parity.reference import BF16_ERRORS_ALLOWED

TRIALS = 48
TAIL_TOKENS = 3  # of a prompt, resampled until the routing after it is stable


def _routers(network):
    return [module for module in network.modules() if type(module).__name__.endswith("Router")]


def _run(network, tokens):
    """The next token, and each router's input [token][hidden]."""
    inputs = []

    def record(router, arguments):
        router.other_arguments = arguments[1:]  # MiniMax's is given its bias
        inputs.append(arguments[0].reshape(len(tokens), -1))

    hooks = [router.register_forward_pre_hook(record) for router in _routers(network)]
    logits = network(torch.tensor([tokens]), use_cache=False, logits_to_keep=1).logits
    for hook in hooks:
        hook.remove()
    return int(logits.argmax()), inputs


def _experts(router, inputs):
    return router(inputs, *router.other_arguments)[2].sort().values.reshape(*inputs.shape[:-1], -1)


class _Judge:
    def __init__(self, network, bf16_network, sample):
        self.network, self.bf16_network = network, bf16_network
        generator, self.noises = torch.Generator().manual_seed(0), []
        inputs = _run(network, sample)[1], _run(bf16_network, sample)[1]
        for exact, rounded in zip(*inputs, strict=True):
            # The median passes over the tokens whose experts flipped in an earlier layer.
            error = (exact - rounded).square().mean(-1).sqrt().median()
            noise = torch.randn(TRIALS, 1, exact.shape[-1], generator=generator)
            self.noises.append(BF16_ERRORS_ALLOWED * error * noise)

    def run(self, tokens):
        """The next token, and the positions at which noise changes the experts."""
        best, inputs = _run(self.network, tokens)
        unstable = torch.zeros(len(tokens), dtype=torch.bool)
        for router, exact, noise in zip(_routers(self.network), inputs, self.noises, strict=True):
            unstable |= (_experts(router, exact + noise) != _experts(router, exact)).any(-1).any(0)
        return best, unstable.nonzero().flatten().tolist()

    def bf16_flips(self, tokens):
        exact, rounded = (
            torch.cat(list(map(_experts, _routers(network), _run(network, tokens)[1])), -1)
            for network in (self.network, self.bf16_network)
        )
        return (exact != rounded).any(-1).nonzero().flatten().tolist()

    def faults(self, prompt, steps):
        """Returns the first unstable positions found. The last token is never an input."""
        tokens = list(prompt)
        for _ in range(steps):
            best, unstable = self.run(tokens)
            if unstable:
                return unstable
            tokens.append(best)
        return self.bf16_flips(tokens[:-1])


def stabilise(prompts, steps, network, bf16_network, random_prompt):
    """Returns the prompts, with tokens resampled until their greedy paths route stably."""
    if not _routers(network):
        return prompts
    judge, prompts = _Judge(network, bf16_network, max(prompts, key=len)), list(map(list, prompts))
    for prompt in prompts:
        while faults := judge.faults(prompt, steps):
            inside = [position for position in faults if position < len(prompt)]
            for position in inside or range(-TAIL_TOKENS, 0):
                prompt[position] = random_prompt(1)[0]
    return prompts
