"""Writes references/*.json with PyTorch and transformers 5, which the tests then do without.

    python -m tests.parity.make_reference [MODEL...]

It also makes each of a tiny model's listed mistakes in transformers, and fails unless the tests
would clearly notice. A reference records by how many tolerances each mistake moves the logprobs.
"""

import json
import math
import random
import sys
import tempfile
from pathlib import Path

import torch
import transformers

from tests.parity import checkpoints, make_routes, make_searches, reference
from tests.parity.models import ALL_MODELS
from tests.parity.networks import load, load_rounded
from tests.support.program import REAL_MODEL

CLEARLY_NOTICED = 3  # tolerances

TINY_STEPS = 12

REAL_PROMPTS = (
    "The KV cache is",
    'def merge(left, right):\n    """Merges two sorted lists."""\n',
    "Le phare se dresse au bout de la jetée, et chaque soir le gardien",
    "<|im_start|>user\nA ferry leaves the island at nine and takes fifty minutes to cross. The bus "
    "to town leaves the harbour every half hour, starting at a quarter past six, and the ride "
    "lasts twenty minutes. I have one heavy bag, and I walk slowly. Explain when I can expect to "
    "be in town, and what I should do if the ferry is late.<|im_end|>\n<|im_start|>assistant\n",
)
REAL_STEPS = 24


def greedy_path(network, prompt, steps):
    tokens = []
    for _ in range(steps):
        logits = network(torch.tensor([prompt + tokens]), use_cache=False, logits_to_keep=1).logits
        tokens.append(int(logits.argmax()))
    return {"prompt": prompt, "tokens": tokens}


def original_length(network):
    """Past it, LongRoPE and dynamic RoPE rotate the whole sequence anew. Otherwise infinite."""
    rope = getattr(network.config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "dynamic":
        return network.config.max_position_embeddings
    is_long = rope.get("rope_type") == "longrope"
    return rope["original_max_position_embeddings"] if is_long else math.inf


def distributions(network, path):
    """Logprobs [step][vocabulary] along the path, whichever tokens the network would prefer."""
    inputs, steps = torch.tensor([path["prompt"] + path["tokens"][:-1]]), len(path["tokens"])
    logits = network(inputs, use_cache=False, logits_to_keep=steps).logits[0]
    # A step sees the factors of the length that the sequence has then; a prompt has one length.
    short_steps = original_length(network) - len(path["prompt"]) + 1
    if 0 < short_steps < steps and not path.get("is_prompt"):
        short = inputs[:, : original_length(network)]
        logits[:short_steps] = network(short, use_cache=False, logits_to_keep=short_steps).logits[0]
    return logits.double().log_softmax(-1)


def logprobs(network, path):
    return distributions(network, path)[range(len(path["tokens"])), path["tokens"]].tolist()


def errors(network, paths):
    return [
        error
        for path in paths
        for error in reference.differences(logprobs(network, path), path["logprobs"])
    ]


def score(paths, network, bf16_network):
    """Gives the paths their logprobs, and returns the error of the bf16 network on them."""
    for path in paths:
        path["logprobs"] = [round(logprob, 5) for logprob in logprobs(network, path)]
    sizes = reference.sizes(errors(bf16_network, paths))
    return {key: round(size, 5) for key, size in sizes.items()}


def score_prompts(paths, *networks):
    """As paths that start from their first token."""
    prompts = [
        {"prompt": path["prompt"][:1], "tokens": path["prompt"][1:], "is_prompt": True}
        for path in paths
    ]
    bf16_error = score([prompt for prompt in prompts if prompt["tokens"]], *networks)
    for path, prompt in zip(paths, prompts, strict=True):
        path["prompt_logprobs"] = prompt.get("logprobs", [])
    return bf16_error


def score_beams(searches, *networks):
    beams = [(search, beam) for search in searches for beam in search["beams"]]
    paths = [{"prompt": search["prompt"], "tokens": beam["tokens"]} for search, beam in beams]
    bf16_error = score(paths, *networks)
    for (_, beam), path in zip(beams, paths, strict=True):
        beam["logprobs"] = path["logprobs"]
    return bf16_error


def near_ties(network, path, tolerance):
    """[step, token, logprob] of the tokens that come within the tolerance of a step's best."""
    table = distributions(network, path)
    close = table >= table.amax(-1, keepdim=True) - tolerance
    return [
        [step, token, round(float(table[step, token]), 5)]
        for step, token in close.nonzero().tolist()
        if token != path["tokens"][step]
    ]


def measure(model, prompts, steps, scenarios, random_prompt, rng):
    """The last three arguments are for make_searches.py and make_routes.py."""
    networks = load(model), load_rounded(model)
    prompts = make_routes.stabilise(prompts, steps, *networks, random_prompt)
    paths = [greedy_path(networks[0], prompt, steps) for prompt in prompts]
    bf16_error = score(paths, *networks)
    tolerance = {key: reference.BF16_ERRORS_ALLOWED * size for key, size in bf16_error.items()}
    for path in paths:
        path["near_ties"] = near_ties(networks[0], path, tolerance["largest"])
    result = {
        "made_with": f"transformers {transformers.__version__}, torch {torch.__version__}",
        "bf16_error": bf16_error,
        "prompt_bf16_error": score_prompts(paths, *networks),
        "paths": paths,
    }
    if scenarios:
        searches = make_searches.find(scenarios, *networks, tolerance["rms"], random_prompt, rng)
        result |= {"beam_bf16_error": score_beams(searches, *networks), "searches": searches}
    return result


def measure_tiny(name, scratch):
    model, rng = ALL_MODELS[name], random.Random(name)
    vocabulary = range(model.text_config["vocab_size"])

    def random_prompt(length):
        return rng.choices(vocabulary, k=length)

    prompts = [random_prompt(length) for length in model.prompt_tokens]
    prompts[-1][-2:] = vocabulary[0], vocabulary[-1]
    folder = checkpoints.write(name, scratch / name)
    scenarios = make_searches.SCENARIOS.get(name, ())
    result = measure(folder, prompts, TINY_STEPS, scenarios, random_prompt, rng)
    result |= {"checkpoint": reference.digest(folder), "mistakes": {}}
    for mistake, arguments in model.mistakes.items():
        misread = checkpoints.write(name, scratch / f"{name} {mistake}", **arguments)
        mistaken = load(misread, whole=False)
        moved = errors(mistaken, result["paths"])
        ratio = reference.ratio_to_tolerance(moved, result["bf16_error"])
        result["mistakes"][mistake] = round(ratio, 1)
    return result


def measure_real(model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    prompts, rng = [tokenizer.encode(text) for text in REAL_PROMPTS], random.Random(model)
    text = [token for prompt in prompts for token in prompt]

    def random_prompt(length):
        start = rng.randrange(len(text) - length)
        return text[start : start + length]

    scenarios = make_searches.SCENARIOS.get(model, ())
    return measure(model, prompts, REAL_STEPS, scenarios, random_prompt, rng)


def save(model, result):
    """One line for each field, and for each path and search."""
    lists = {key: value for key, value in result.items() if isinstance(value, list)}
    fields = [f'"{key}": {json.dumps(value)}' for key, value in result.items() if key not in lists]
    for key, items in lists.items():
        lines = ",\n".join(json.dumps(item, separators=(",", ":")) for item in items)
        fields.append(f'"{key}": [\n{lines}]')
    text = ",\n".join(fields)
    reference.FOLDER.mkdir(exist_ok=True)
    reference.file_of(model).write_text(f"{{{text}}}\n")


@torch.inference_mode()
def main(models):
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    unclear = []
    for model in models or [*ALL_MODELS, REAL_MODEL, reference.REAL_GPT2, reference.REAL_PYTHIA]:
        with tempfile.TemporaryDirectory() as scratch:
            is_tiny = model in ALL_MODELS
            result = measure_tiny(model, Path(scratch)) if is_tiny else measure_real(model)
        mistakes = result.get("mistakes", {})
        print(model, result["bf16_error"], mistakes, flush=True)
        if min(mistakes.values(), default=CLEARLY_NOTICED) < CLEARLY_NOTICED:
            unclear.append(model)
        else:
            save(model, result)
    if unclear:
        sys.exit(f"{', '.join(unclear)}: a mistake could go unnoticed; make its effect larger")


if __name__ == "__main__":
    main(sys.argv[1:])
