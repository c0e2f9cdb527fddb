"""Writes a GGUF file with random weights in a shape of shapes.py, for peer.py. Needs gguf.

    python -m tests.benchmarks.shape_gguf NAME FOLDER [--layers N] [--vocabulary N]

FOLDER/NAME gets config.json and model.gguf. Matrices are fp16, and gpt-oss's experts MXFP4.
"""

import argparse
import json
from pathlib import Path

import gguf
import numpy as np

from tests.benchmarks.shapes import write_config

MXFP4_BLOCK_BYTES = 17  # an exponent, and 32 elements of 4 bits


class Writer(gguf.GGUFWriter):
    """Adds tensors by llama.cpp's names, with the sizes in NumPy's order."""

    random = np.random.default_rng(0)

    def normal(self, name: str, *sizes: int, dtype: type = np.float16) -> None:
        values = self.random.standard_normal(sizes, dtype=np.float32) * 0.02
        self.add_tensor(name, values.astype(dtype))

    def constant(self, name: str, *sizes: int, value: float = 1) -> None:
        self.add_tensor(name, np.full(sizes, value, dtype=np.float32))

    def mxfp4(self, name: str, experts: int, rows: int, columns: int) -> None:
        sizes = experts, rows, columns // 32, MXFP4_BLOCK_BYTES
        blocks = self.random.integers(256, size=sizes, dtype=np.uint8)
        blocks[..., 0] = 127 - 7
        as_rows = blocks.reshape(experts, rows, -1)
        self.add_tensor(name, as_rows, raw_dtype=gguf.GGMLQuantizationType.MXFP4)


def attention_sizes(config: dict, query_copies: int = 1) -> dict[str, tuple[int, int]]:
    hidden, width = config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * width, config["num_key_value_heads"] * width
    return {
        "attn_q": (query_copies * queries, hidden),
        "attn_k": (keys, hidden),
        "attn_v": (keys, hidden),
        "attn_output": (hidden, queries),
    }


def add_qwen(writer: Writer, config: dict) -> None:
    hidden, mlp = config["hidden_size"], config["intermediate_size"]
    width, taps = config["linear_key_head_dim"], config["linear_conv_kernel_dim"]
    key_heads, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    channels = (2 * key_heads + heads) * width
    writer.add_rope_dimension_count(config["head_dim"] // 4)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_ssm_conv_kernel(taps)
    writer.add_ssm_inner_size(heads * width)
    writer.add_ssm_state_size(width)
    writer.add_ssm_time_step_rank(heads)
    writer.add_ssm_group_count(key_heads)
    for layer in range(config["num_hidden_layers"]):
        matrices = {"ffn_gate": (mlp, hidden), "ffn_up": (mlp, hidden), "ffn_down": (hidden, mlp)}
        if layer % 4 == 3:
            matrices |= attention_sizes(config, query_copies=2)  # the second is the gate
            for name in "attn_q_norm", "attn_k_norm":
                writer.constant(f"blk.{layer}.{name}.weight", config["head_dim"])
        else:
            matrices |= {"attn_qkv": (channels, hidden), "attn_gate": (heads * width, hidden)}
            matrices |= {"ssm_alpha": (heads, hidden), "ssm_beta": (heads, hidden)}
            matrices["ssm_out"] = hidden, heads * width
            writer.normal(f"blk.{layer}.ssm_conv1d.weight", channels, taps, dtype=np.float32)
            writer.constant(f"blk.{layer}.ssm_dt.bias", heads)
            writer.constant(f"blk.{layer}.ssm_a", heads, value=-0.1)
            writer.constant(f"blk.{layer}.ssm_norm.weight", width)
        for name, sizes in matrices.items():
            writer.normal(f"blk.{layer}.{name}.weight", *sizes)


def add_gpt_oss(writer: Writer, config: dict) -> None:
    hidden, mlp = config["hidden_size"], config["intermediate_size"]
    experts = config["num_local_experts"]
    writer.add_expert_count(experts)
    writer.add_expert_used_count(config["num_experts_per_tok"])
    writer.add_expert_feed_forward_length(mlp)
    writer.add_sliding_window(128)
    projections = {"gate": (mlp, hidden), "up": (mlp, hidden), "down": (hidden, mlp)}
    for layer in range(config["num_hidden_layers"]):
        for name, (rows, columns) in attention_sizes(config).items():
            writer.normal(f"blk.{layer}.{name}.weight", rows, columns)
            writer.constant(f"blk.{layer}.{name}.bias", rows, value=0)
        writer.constant(f"blk.{layer}.attn_sinks.weight", config["num_attention_heads"])
        writer.normal(f"blk.{layer}.ffn_gate_inp.weight", experts, hidden, dtype=np.float32)
        writer.constant(f"blk.{layer}.ffn_gate_inp.bias", experts, value=0)
        for name, (rows, columns) in projections.items():
            writer.mxfp4(f"blk.{layer}.ffn_{name}_exps.weight", experts, rows, columns)
            writer.constant(f"blk.{layer}.ffn_{name}_exps.bias", experts, rows, value=0)


ARCHITECTURES = {"Qwen3.5-0.8B": ("qwen35", add_qwen), "gpt-oss-20b": ("gpt-oss", add_gpt_oss)}


def write(name: str, model: Path) -> None:
    config = json.loads((model / "config.json").read_text())
    hidden, vocabulary = config["hidden_size"], config["vocab_size"]
    architecture, add_layers = ARCHITECTURES[name]
    writer = Writer(model / "model.gguf", architecture)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(131072)
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(vocabulary)
    writer.add_tokenizer_model("no_vocab")

    writer.normal("token_embd.weight", vocabulary, hidden)
    writer.constant("output_norm.weight", hidden)
    if not config.get("tie_word_embeddings"):
        writer.normal("output.weight", vocabulary, hidden)
    for layer in range(config["num_hidden_layers"]):
        for norm in "attn_norm", "post_attention_norm":
            writer.constant(f"blk.{layer}.{norm}.weight", hidden)
    add_layers(writer, config)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("name", choices=ARCHITECTURES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, dest="num_hidden_layers", default=argparse.SUPPRESS)
    parser.add_argument("--vocabulary", type=int, dest="vocab_size", default=argparse.SUPPRESS)
    given = vars(parser.parse_args())
    write(given["name"], write_config(**given))
