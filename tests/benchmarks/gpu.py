"""Measures each of the speed targets for one H100, and prints it beside its target and PyTorch.

    python3 -m tests.benchmarks.gpu [--dry-run] [--no-peer] [--rows FILE] [--weights | --drafts]

A figure that misses its target is no failure, but one that cannot be measured is.
"""

import argparse
import importlib.util
import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tests.benchmarks.timing import bench, output_of
from tests.support.program import command, helper_program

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
# The 8B shape's quantised forms: as checkpoints have them, and as --weights makes them. Each has
# its quantization_config, its --weights, and its target in tokens/s at 128 x 1.
FP8_BLOCKS = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
QUANTISED = {
    "FP8 blocks": (FP8_BLOCKS, "auto", 310),
    "AWQ": (AWQ, "auto", 480),
    "--weights int4": (None, "int4", 480),
}
WEIGHT_BATCHES = (1, 8, 16, 32, 64, 128)
BF16_TARGET = 88  # % of the roofline, at every batch up to 64
FP8_PREFILL_TARGET = 1.2  # times bf16's
QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
}
TINY_EXPERTS = {"hidden_size": 64, "moe_intermediate_size": 32, "num_experts": 8}
TINY_EXPERTS |= {"num_hidden_layers": 1, "num_attention_heads": 4, "head_dim": 32}
EXPERTS_PREFILL_TARGET = 60000  # tokens/s
VERIFY_TARGET = 1.08  # steps of one token that verifying 4 tokens may cost
EAGLE_TARGET = 450  # tokens/s, at 3 tokens a step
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
        """`name` is one of LLAMAS, "experts", "EAGLE-3", or one of QUANTISED."""
        if name == "experts":
            common = {"vocab_size": self.size(151936, 256), "max_position_embeddings": 40960}
            return QWEN3_30B_A3B | common | (TINY_EXPERTS if self.dry else {})
        if name == "EAGLE-3":
            head = {"num_hidden_layers": 1, "draft_vocab_size": self.size(32000, 128)}
            return self.config("8B") | head
        if name in QUANTISED:
            quantisation = QUANTISED[name][0]
            return self.config("8B") | (
                {"quantization_config": quantisation} if quantisation else {}
            )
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
        return self.bench_batches(name, context, [batch], *options)[batch]

    def bench_batches(
        self, name: str, context: int, batches: Sequence[int], *options: object
    ) -> dict[int, dict]:
        """The row of each batch size, from one loading of the model."""
        sizes = {batch: self.size(batch, min(batch, 2)) for batch in batches}
        listed = ",".join(map(str, sorted(set(sizes.values()))))
        cell = ["--context", self.size(context, 66), "--batch", listed]
        cell += ["--new-tokens", self.size(64, 1), "--repeats", self.size(3, 1)]
        cell += ["--max-step-tokens", 32] * self.dry
        measured = bench(self.model(name), *cell, *options, back_end=self.back_end)
        with self.rows.open("a") as rows:
            rows.writelines(json.dumps(row) + "\n" for row in measured)
        by_size = {row["batch"]: row for row in measured}
        return {batch: by_size[size] for batch, size in sizes.items()}

    def show(self, cell: str, figure: float, unit: str, target: float, beside: str):
        met = figure <= target if unit in ("µs", "steps") else figure >= target
        result = "dry run" if self.dry else "met" if met else "MISSED"
        number = f"{figure:,.2f}" if unit in ("times", "steps") else f"{figure:,.1f}"
        print(f"| {cell} | {unit} | {number} | {target:,} | {result} | {beside} |", flush=True)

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
        program = helper_program(f"time_attention_{self.back_end}")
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

    def weight_formats(self):
        bf16 = self.bench_batches("8B", 128, WEIGHT_BATCHES, "--decode-only")
        for batch in WEIGHT_BATCHES[:-1]:
            share, rate = bf16[batch]["decode_limit_share"], bf16[batch]["decode_tokens_per_s"]
            cell = f"Decode, 8B, bf16, 128 x {batch}"
            self.show(cell, 100 * share, "% of roofline", BF16_TARGET, f"{rate:,.1f} tokens/s")
        for name, (_, weights, target) in QUANTISED.items():
            rows = self.bench_batches(
                name, 128, WEIGHT_BATCHES, "--decode-only", "--weights", weights
            )
            for batch, row in rows.items():
                rate, cell = row["decode_tokens_per_s"], f"Decode, 8B, {name}, 128 x {batch}"
                beside = f"{100 * row['decode_limit_share']:.0f}% of roofline"
                if batch == 1:
                    self.show(cell, rate, "tokens/s", target, beside)
                else:
                    speed_up = rate / bf16[batch]["decode_tokens_per_s"]
                    self.show(
                        f"{cell}, to bf16", speed_up, "times", 1, f"{rate:,.1f} tokens/s, {beside}"
                    )

    def fp8_prefill(self):
        bf16, fp8 = (
            self.bench(name, 4096, 1)["prefill_tokens_per_s"] for name in ("8B", "FP8 blocks")
        )
        beside = f"{fp8:,.1f} tokens/s against {bf16:,.1f}"
        self.show(
            "Prefill, 8B, FP8 blocks, 4,096, to bf16",
            fp8 / bf16,
            "times",
            FP8_PREFILL_TARGET,
            beside,
        )

    def experts_prefill(self):
        row = self.bench("experts", 4096, 1)
        beside = f"decodes {row['decode_tokens_per_s']:,.1f} tokens/s"
        rate = row["prefill_tokens_per_s"]
        self.show("Prefill, Qwen3-30B-A3B, 4,096", rate, "tokens/s", EXPERTS_PREFILL_TARGET, beside)

    def with_drafts(self, context: int, drafter: object, *options: object) -> dict:
        """The 8B shape's row when 3 tokens are drafted for each step."""
        drafts = ["--draft", drafter, "--draft-tokens", 3, "--new-tokens", self.size(256, 4)]
        return self.bench("8B", context, 1, *drafts, *options)

    def verifying(self):
        plain = self.bench("8B", 4096, 1, "--decode-only")["decode_tokens_per_s"]
        row = self.with_drafts(4096, "ngram", "--decode-only", "--draft-acceptance", 1)
        steps_per_s = row["decode_tokens_per_s"] / row["tokens_per_step"]
        beside = f"{row['tokens_per_draft']:.1f} draft tokens, and {plain:,.1f} tokens/s without"
        cell = "Verifying 4 tokens, 8B, 4,096 x 1"
        self.show(cell, plain / steps_per_s, "steps", VERIFY_TARGET, beside)

    def eagle(self):
        # 1 + p + p^2 + p^3 = 3. The rate is scaled to exactly that many tokens a step.
        row = self.with_drafts(128, self.model("EAGLE-3"), "--draft-acceptance", 0.8105)
        rate = 3 * row["decode_tokens_per_s"] / row["tokens_per_step"]
        beside = f"{row['decode_tokens_per_s']:,.1f} at {row['tokens_per_step']:.2f} tokens a step"
        self.show("EAGLE-3, 8B, 128 x 1, 3 tokens a step", rate, "tokens/s", EAGLE_TARGET, beside)

    def cells(self, subject: str | None) -> list[tuple]:
        """Each cell's method and its arguments."""
        if subject == "drafts":
            return [(self.verifying,), (self.eagle,)]
        if subject == "weights":
            return [(self.weight_formats,), (self.fp8_prefill,), (self.experts_prefill,)]
        cells = [(self.decode, name) for name in DECODE_TARGETS]
        cells += [(self.attention, *shape) for shape in ATTENTION_TARGETS]
        cells += [(self.attention_flops, *shape) for shape in COMPUTE_TARGETS]
        cells += [(self.prefill,), (self.shared_prefix,)]
        cells += [(self.shard, n, layout) for n in (4, 6, 8) for layout in ("replicate", "stripe")]
        return cells

    def run(self, subject: str | None):
        print("| Cell | Unit | Lockstep | Target | Result | Beside it |\n" + "|---" * 6 + "|")
        for measure, *arguments in self.cells(subject):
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
    for subject, whose in ("weights", "the weight formats'"), ("drafts", "speculative decoding's"):
        parser.add_argument(
            f"--{subject}",
            dest="subject",
            action="store_const",
            const=subject,
            help=f"measures {whose} targets instead",
        )
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        campaign = Campaign(given, Path(folder))
        campaign.run(given.subject)
    sys.exit(campaign.failures > 0)


if __name__ == "__main__":
    main()
