"""Times the CPU back end away from the usual case: python3 -m tests.benchmarks.breadth [PART...]

It prints the tables of docs/speed.md. The shapes are the published configs in ../shared/.
"""

import json
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.benchmarks.timing import bench, output_of, print_head, print_row
from tests.support.program import CORPUS, command, real_model

SMALL = CORPUS / "configs" / "HuggingFaceTB--SmolLM2-135M"
WIDE_VOCABULARY = CORPUS / "configs" / "Qwen--Qwen2.5-0.5B"

# Enough layers to have each kind, and to be far larger than the processor's caches.
FAMILY_LAYERS = {
    "openai-community--gpt2": 12,
    "Qwen--Qwen2.5-0.5B": 12,
    "Qwen--Qwen3-0.6B": 12,
    "meta-llama--Meta-Llama-3.1-8B": 1,
    "mistralai--Mistral-7B-v0.1": 1,
    "microsoft--Phi-3-mini-128k-instruct": 2,
    "google--gemma-2-9b": 2,
    "google--gemma-3-1b-it": 6,
    "google--gemma-4-E2B-it": 5,
    "WizardLMTeam--WizardCoder-15B-V1.0": 1,
    "mistralai--Mixtral-8x7B-v0.1": 1,
    "Qwen--Qwen3-30B-A3B": 3,
    "Qwen--Qwen3-32B-FP8": 1,
    "deepseek-ai--DeepSeek-V2-Lite": 3,
    "openbmb--MiniCPM3-4B": 3,
}
# A whole vocabulary would outweigh so few layers.
SHRUNK = {"vocab_size": 4096, "vocab_size_per_layer_input": 4096, "num_kv_shared_layers": 0}
# Each is what a config declares, and the options that go with it.
WEIGHT_FORMATS = {
    "bf16": ({}, ()),
    "FP8": ({}, ("--weights", "fp8")),
    "INT4": ({}, ("--weights", "int4")),
    "INT4 in activation order": (
        {
            "quantization_config": {
                "quant_method": "gptq",
                "bits": 4,
                "group_size": 128,
                "desc_act": True,
            }
        },
        (),
    ),
    "MXFP4": ({"quantization_config": {"quant_method": "mxfp4"}}, ()),
}


def decode(model: Path, context: int, batch: int, *options: object, ranks: int = 1) -> dict:
    cell = ["--context", context, "--batch", batch, "--decode-only", "--new-tokens", 8]
    return bench(model, *cell, *options, ranks=ranks)[0]


def prefill(model: Path, context: int, *options: object, ranks: int = 1) -> dict:
    cell = ["--context", context, "--batch", 1, "--new-tokens", 1, "--repeats", 1]
    return bench(model, *cell, *options, ranks=ranks)[0]


def print_shares(name: str, model: Path, *options: object) -> None:
    decoded = [decode(model, *cell, *options) for cell in [(300, 1), (3000, 6)]]
    shares = [row["decode_limit_share"] for row in decoded]
    shares.append(prefill(model, 700, *options)["prefill_limit_share"])
    print_row(name, *(f"{share:.0%}" for share in shares))


@contextmanager
def shrunk_model(name: str, **changes: object) -> Iterator[Path]:
    config = json.loads((CORPUS / "configs" / name / "config.json").read_text())
    config.get("text_config", config).update(SHRUNK, **changes)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        yield Path(folder)


def families() -> None:
    print_head("Share of the limit", "300 x 1", "3,000 x 6", "Prefill 700")
    for name, layers in FAMILY_LAYERS.items():
        with shrunk_model(name) as model:
            print_shares(name.partition("--")[2], model, "--layers", layers)


def weights() -> None:
    print_head("Tokens/s, and share of the limit", "128 x 1", "128 x 8", "Prefill 512")
    for name in ("meta-llama--Meta-Llama-3.1-8B", "Qwen--Qwen3-30B-A3B"):
        for format_name, (declared, options) in WEIGHT_FORMATS.items():
            with shrunk_model(name, num_hidden_layers=4, **declared) as model:
                rows = [("decode", decode(model, 128, batch, *options)) for batch in (1, 8)]
                rows.append(("prefill", prefill(model, 512, *options)))
            cells = [
                f"{row[f'{phase}_tokens_per_s']:,.0f} ({row[f'{phase}_limit_share']:.0%})"
                for phase, row in rows
            ]
            print_row(f"{name.partition('--')[2]}, {format_name}", *cells)


def caches() -> None:
    print_head("Share of the limit", "300 x 1", "3,000 x 6", "Prefill 700")
    for kind in ("bf16", "fp8", "int8"):
        print_shares(f"`{kind}` cache", SMALL, "--kv-dtype", kind)


def layouts() -> None:
    print_head("Two ranks over one of two threads", "Replicated", "Striped")
    for context, batch in [(128, 1), (128, 8), (2048, 1), (2048, 8), (8192, 1)]:
        alone = decode(SMALL, context, batch, "--threads", 2)
        pairs = [
            decode(SMALL, context, batch, "--threads", 1, "--kv-layout", layout, ranks=2)
            for layout in ("replicate", "stripe")
        ]
        ratios = [pair["decode_tokens_per_s"] / alone["decode_tokens_per_s"] for pair in pairs]
        print_row(f"{context:,} x {batch}", *(f"{ratio:.0%}" for ratio in ratios))


def sharing() -> None:
    print_head("Tokens/s", "Distinct", "One prefix", "Ratio")
    for context, batch in [(1000, 5), (8192, 32)]:
        apart, shared = (
            decode(SMALL, context + 1, batch, *options)["decode_tokens_per_s"]
            for options in ([], ["--shared-prefix", context])
        )
        print_row(
            f"{context:,} x {batch}", f"{apart:.0f}", f"{shared:.0f}", f"{shared / apart:.1f}"
        )


def sampling() -> None:
    print_head("Top-p over 151,936 tokens", "For a sequence", "Of the step")
    for batch in (1, 32):
        row = decode(WIDE_VOCABULARY, 128, batch, "--temperature", 1, "--top-p", 0.9)
        share = row["sampling_s"] / row["between_tokens_s"]
        print_row(f"Batch {batch}", f"{row['sampling_s'] / batch * 1e6:.0f} µs", f"{share:.1%}")


def growth() -> None:
    print_head("Ten times the load", "A step", "Then", "Ratio")
    for cells in [((8000, 1), (80000, 1)), ((256, 32), (256, 320))]:
        before, after = (decode(SMALL, *cell)["between_tokens_s"] for cell in cells)
        name = " to ".join(f"{context:,} x {batch}" for context, batch in cells)
        print_row(name, f"{before * 1e3:.0f} ms", f"{after * 1e3:.0f} ms", f"{after / before:.1f}")


def generate_seconds(model: str, context: int, batch: int, new_tokens: int) -> float:
    fields = {"max_tokens": new_tokens, "temperature": 0, "ignore_eos": True, "detokenize": True}
    with tempfile.NamedTemporaryFile("w") as file:
        for _ in range(batch):
            prompt = random.choices(range(100, 40000), k=context)
            print(json.dumps({"prompt": prompt, **fields}), file=file, flush=True)
        start = time.monotonic()
        output_of(*command("generate", model, "--input", file.name, back_end="cpu"))
        return time.monotonic() - start


def program() -> None:
    model = real_model()
    start_s = min(generate_seconds(model, 1, 1, 1) for _ in range(3))
    print_head("`generate`", "Figure")
    print_row("Starting, loading and one token", f"{start_s:.2f} s")
    for context, batch, new_tokens in [(30, 1, 400), (300, 20, 50)]:
        [row] = bench(model, "--context", context, "--batch", batch, "--new-tokens", new_tokens)
        least_s = context / row["prefill_tokens_per_s"] + new_tokens / row["decode_tokens_per_s"]
        share = (
            batch * least_s / (generate_seconds(model, context, batch, new_tokens + 1) - start_s)
        )
        print_row(f"Then {context} x {batch}, against `bench`", f"{share:.0%}")


PARTS = {
    part.__name__: part
    for part in (families, weights, caches, layouts, sharing, sampling, growth, program)
}

if __name__ == "__main__":
    if not set(sys.argv[1:]) <= set(PARTS):
        sys.exit(f"The parts are: {' '.join(PARTS)}")
    for name in sys.argv[1:] or PARTS:
        PARTS[name]()
