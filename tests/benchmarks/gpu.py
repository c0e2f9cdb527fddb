"""Measures each of the speed targets for one H100, and prints it beside its target and PyTorch.

    python3 -m tests.benchmarks.gpu [--dry-run] [--no-peer] [--rows FILE]

A figure that misses its target is no failure, but one that cannot be measured is.
"""

import argparse
import importlib.util
import json
import sys
import tempfile
from pathlib import Path

from tests.benchmarks.timing import bench, output_of
from tests.support.program import BUILD, command

LLAMA_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
LLAMAS = {"1B": (2048, 8192, 16, 32), "8B": (4096, 14336, 32, 32), "70B": (8192, 28672, 80, 64)}
TINY_LLAMA = (128, 32, 1, 8)
DECODE_TARGETS = {"1B": 1100, "8B": 185}
# Query heads, KV heads, cache type, context, batch; and the target in GB/s, or for one row in µs.
ATTENTION_TARGETS = {
    (32, 8, "bf16", 4096, 64): 3050,
    (32, 1, "bf16", 4096, 64): 2500,
    (32, 1, "fp8", 4096, 64): 2500,
    (16, "latent", "bf16", 4096, 64): 3000,
    (32, 8, "bf16", 1024, 1): 6,
}
# Query heads, KV heads, context, batch, tokens that each sequence prefills (0: it decodes); and the
# target in TFLOP/s.
COMPUTE_TARGETS = {
    (32, 8, 8192, 1, 4096): 680,
    (128, "latent", 4096, 64, 0): 600,
}
PREFILL_TARGET = 43000  # tokens/s, for the 8B shape and a prompt of 8,192
CACHE_MIB = 512  # ten times an H100's L2
LINK_MICROSECONDS = {"NCCL": 16.7, "windows": 5.3}  # published, for 16 KB on eight H100s


class Campaign:
    def __init__(self, given: argparse.Namespace, folder: Path):
        self.dry, self.folder, self.failures = given.dry_run, folder, 0
        self.back_end = "emulated" if self.dry else "gpu"
        self.rows = Path(given.rows or folder / "rows.jsonl")
        self.peer = None
        if not given.no_peer and all(map(importlib.util.find_spec, ("torch", "transformers"))):
            from tests.benchmarks.pytorch import Peer

            self.peer = Peer("cpu" if self.dry else "cuda")

    def size(self, real: int, tiny: int) -> int:
        return tiny if self.dry else real

    def config(self, name: str) -> dict:
        return {
            **dict(zip(LLAMA_KEYS, TINY_LLAMA if self.dry else LLAMAS[name], strict=True)),
            "model_type": "llama",
            "num_key_value_heads": 8,
            "vocab_size": self.size(128256, 256),
            "tie_word_embeddings": name == "1B",
            "max_position_embeddings": 131072,
        }

    def model(self, name: str) -> Path:
        (self.folder / name).mkdir(exist_ok=True)
        (self.folder / name / "config.json").write_text(json.dumps(self.config(name)))
        return self.folder / name

    def bench(self, name: str, context: int, batch: int, *options: object) -> dict:
        cell = ["--context", self.size(context, 66), "--batch", self.size(batch, min(batch, 2))]
        cell += ["--new-tokens", self.size(64, 1), "--repeats", self.size(3, 1)]
        cell += ["--max-step-tokens", 32] * self.dry
        [row] = bench(self.model(name), *cell, *options, back_end=self.back_end)
        with self.rows.open("a") as rows:
            print(json.dumps(row), file=rows)
        return row

    def show(self, cell: str, figure: float, unit: str, target: float, beside: str):
        met = figure <= target if unit == "µs" else figure >= target
        result = "dry run" if self.dry else "met" if met else "MISSED"
        print(f"| {cell} | {unit} | {figure:,.1f} | {target:,} | {result} | {beside} |", flush=True)

    def ask_peer(self, question) -> str:
        try:
            return question(self.peer) if self.peer else "no PyTorch"
        except Exception as error:  # whatever its versions do, Lockstep's figure still counts
            self.failures += 1
            return f"FAILED: {error!r:.200}"

    def decode(self, name: str):
        row = self.bench(name, 128, 1)
        shape = self.config(name), row["context"], row["new_tokens"]
        beside = self.ask_peer(lambda peer: f"{1 / peer.decode_s(*shape):,.1f}, transformers")
        cell = f"Decode, {name}, 128 x 1"
        self.show(cell, row["decode_tokens_per_s"], "tokens/s", DECODE_TARGETS[name], beside)

    def time_attention(self, *arguments: object, wgmma: bool = True) -> list[float]:
        """A call's seconds, bytes and FLOPs. attention.c describes the arguments."""
        name = f"time_attention_{self.back_end}"
        program = BUILD / name if (BUILD / name).exists() else BUILD / "tests" / name
        prefix = [] if wgmma else ["env", "LOCKSTEP_NO_WGMMA=1"]
        return [float(word) for word in output_of(*prefix, program, *arguments).split()]

    def attention_flops(self, heads: int, kv_heads: int | str, *sizes: int):
        context, batch, chunk = sizes
        shape = self.size(context, 16), self.size(batch, 1), self.size(CACHE_MIB, 0)
        arguments = heads, kv_heads, "bf16", *shape, self.size(chunk, min(chunk, 2))
        rates = []
        for wgmma in True, False:
            seconds, _, flops = self.time_attention(*arguments, wgmma=wgmma)
            rates.append(flops / seconds / 1e12)
        work = f"prefill of {chunk:,} in {context:,}" if chunk else f"{context:,} x {batch}"
        target, beside = COMPUTE_TARGETS[(heads, kv_heads, *sizes)], f"{rates[1]:,.1f}, mma.sync"
        self.show(f"Attention, {heads}/{kv_heads}, {work}", rates[0], "TFLOP/s", target, beside)

    def attention(self, heads: int, kv_heads: int | str, dtype: str, context: int, batch: int):
        target = ATTENTION_TARGETS[heads, kv_heads, dtype, context, batch]
        shape = self.size(context, 16), self.size(batch, 1), self.size(CACHE_MIB, 0)
        seconds, size, _ = self.time_attention(heads, kv_heads, dtype, *shape)

        def figure(call_s: float) -> float:
            return 1e6 * call_s if batch == 1 else size / call_s / 1e9

        def fastest(peer) -> str:
            call_s, method = peer.attention_s(heads, kv_heads, *shape)
            return f"{figure(call_s):,.1f}, {method}" + ", from a bf16 cache" * (dtype != "bf16")

        cell = f"Attention, {heads}/{kv_heads}, {dtype}, {context:,} x {batch}"
        unit = "µs" if batch == 1 else "GB/s"
        self.show(cell, figure(seconds), unit, target, self.ask_peer(fastest))

    def prefill(self):
        row = self.bench("8B", 8192, 1)
        # A decode step's matrices, less the head, for each token; and half of its attention.
        config, tokens = self.config("8B"), row["context"]
        head_flops = 2 * config["hidden_size"] * config["vocab_size"]
        attention_flops = 2 * config["hidden_size"] * (tokens + 1) * row["layers"]
        token_flops = row["matrix_flops"] - head_flops + attention_flops
        rate = token_flops * row["prefill_tokens_per_s"] / 1e12
        beside = f"{rate:,.1f} TFLOP/s, and cuBLAS alone {row['flops_per_s'] / 1e12:,.1f}"
        tokens_per_s = row["prefill_tokens_per_s"]
        self.show("Prefill, 8B, 8,192", tokens_per_s, "tokens/s", PREFILL_TARGET, beside)

    def shard(self, ranks: int, layout: str):
        options = ["--shard-of", ranks, "--kv-layout", layout, "--decode-only"]
        row = self.bench("70B", 4096, 1, *options)
        rates = self.folder / "shard.jsonl"
        rates.write_text(json.dumps(row))
        plan = ["plan", self.model("70B"), "--json", "--rates", rates, "--kv-layout", layout]
        plan += ["--ranks", ranks, "--context", row["context"], "--sequences", 1]
        whole = []
        for link, latency in LINK_MICROSECONDS.items():
            planned = json.loads(output_of(*command(*plan, "--link-latency", latency)))
            whole.append(f"{planned['estimate']['decode_tokens_per_s']:,.1f} with {link}")
        cell = f"70B, one of {ranks} ranks, {layout}, 4,096 x 1"
        beside = f"estimated tokens/s: {', '.join(whole)}"
        self.show(cell, 100 * row["bandwidth_share"], "% of bandwidth", 80, beside)

    def shared_prefix(self):
        apart, shared = (
            self.bench("8B", 8192, 32, "--decode-only", *options)["decode_tokens_per_s"]
            for options in ([], ["--shared-prefix", 8192])
        )
        beside = f"{shared:,.1f} tokens/s against {apart:,.1f}"
        self.show("Shared prefix, 8B, 8,192 x 32", shared / apart, "times", 2, beside)

    def run(self):
        print("| Cell | Unit | Lockstep | Target | Result | Beside it |\n" + "|---" * 6 + "|")
        cells = [(self.decode, name) for name in DECODE_TARGETS]
        cells += [(self.attention, *shape) for shape in ATTENTION_TARGETS]
        cells += [(self.attention_flops, *shape) for shape in COMPUTE_TARGETS]
        cells += [(self.prefill,), (self.shared_prefix,)]
        cells += [(self.shard, n, layout) for n in (4, 6, 8) for layout in ("replicate", "stripe")]
        for measure, *arguments in cells:
            try:
                measure(*arguments)
            except SystemExit as failure:
                print(failure, file=sys.stderr)
                print(f"| {measure.__name__} {arguments} | | | | FAILED | |", flush=True)
                self.failures += 1


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="tiny shapes on the emulator; no figure means a thing",
    )
    parser.add_argument("--no-peer", action="store_true", help="leaves PyTorch out")
    parser.add_argument("--rows", help="adds the rows of `bench` to this file")
    with tempfile.TemporaryDirectory() as folder:
        campaign = Campaign(parser.parse_args(), Path(folder))
        campaign.run()
    sys.exit(campaign.failures > 0)


if __name__ == "__main__":
    main()
