"""Converts each convertible tiny model by both methods, and checks parity with transformers.

    python -m tests.convert.against_transformers [FOLDER...]

Given folders, it checks those instead. It needs PyTorch, and uses the parity tests' tolerance.
"""

import random
import re
import sys
import tempfile
from pathlib import Path

import torch
import transformers

from tests.parity import checkpoints, make_reference, reference
from tests.parity.models import ALL_MODELS, tensors
from tests.support import program


def judge(folder, prompts, steps, draw_prompt):
    def generate(requests):
        return program.answer("generate", folder, requests, "--threads", 1, back_end="cpu")

    expected = make_reference.measure(folder, prompts, steps, (), draw_prompt, None)
    verdicts = reference.judge(expected, generate), reference.judge_prompts(expected, generate)
    print(f"{folder.name}: error / tolerance {max(v.ratio for v in verdicts):.2f}", flush=True)


def judge_tiny(name, scratch):
    model, rng = ALL_MODELS[name], random.Random(name)
    config, heads = model.text_config, tensors.kv_heads(model.text_config)
    if heads == 1 or "quantization_config" in model.config or "linear_num_key_heads" in config:
        return

    def draw_prompt(length):
        return rng.choices(range(config["vocab_size"]), k=length)

    source = checkpoints.write(name, scratch / name)
    count = 1 if heads % 2 or "n_head" in config else heads // 2
    methods = {"mean": (), "aligned": ("--calibration-tokens", 1024)}
    for method in methods:
        folder = scratch / f"{name}-{method}-{count}"
        options = "--kv-heads", count, "--threads", 1, "--method", method, *methods[method]
        done = program.run("convert", source, folder, *options)
        if re.search("cannot be (converted|aligned)", done.stderr):
            print(f"{folder.name}: refused", flush=True)
            continue
        assert done.returncode == 0, done.stderr
        prompts = [draw_prompt(length) for length in model.prompt_tokens]
        judge(folder, prompts, make_reference.TINY_STEPS, draw_prompt)


@torch.inference_mode()
def main(folders):
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for folder in map(Path, folders):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        judge(folder, [tokenizer.encode(text) for text in make_reference.REAL_PROMPTS], 8, None)
    for name in [] if folders else ALL_MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            judge_tiny(name, Path(scratch))


if __name__ == "__main__":
    main(sys.argv[1:])
