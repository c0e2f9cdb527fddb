"""The shapes of the published models that families.py times, as configs for --dummy-weights.

A setting that is left out has its family's default.
"""

import json
from pathlib import Path
from typing import NamedTuple


class Shape(NamedTuple):
    config: dict
    cpu_layers: int  # enough to have each kind of layer, and to exceed the processor's caches
    gpu_layers: int | None = None  # if the whole model does not fit in 80 GB


def config(model_type: str, layers: int, hidden: int, heads: tuple, **others: object) -> dict:
    query_heads, kv_heads, head_width = heads
    return {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": query_heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_width,
        **others,
    }


def experts(count: int, active: int, width: int) -> dict:
    return {"num_experts": count, "num_experts_per_tok": active, "moe_intermediate_size": width}


def gated_delta(value_heads: int) -> dict:
    return {
        "linear_num_key_heads": 16,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "full_attention_interval": 4,
    }


GEMMA_4 = {
    "vocab_size": 262144,
    "attention_k_eq_v": True,
    "global_head_dim": 512,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
}
MXFP4_EXPERTS = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"],
}

# fmt: off
SHAPES = {
    "Qwen3.5-0.8B": Shape(config(
        "qwen3_5_text", 24, 1024, (8, 2, 256), **gated_delta(16),
        intermediate_size=3584, vocab_size=248320, tie_word_embeddings=True), 12),
    "Qwen3.5-27B": Shape(config(
        "qwen3_5_text", 64, 5120, (24, 4, 256), **gated_delta(48),
        intermediate_size=17408, vocab_size=248320), 4),
    "Qwen3.5-35B-A3B": Shape(config(
        "qwen3_5_moe_text", 40, 2048, (16, 2, 256), **gated_delta(32), **experts(256, 8, 512),
        shared_expert_intermediate_size=512, vocab_size=248320), 4),
    "gpt-oss-20b": Shape(config(
        "gpt_oss", 24, 2880, (64, 8, 64), num_local_experts=32, num_experts_per_tok=4,
        intermediate_size=2880, vocab_size=201088, quantization_config=MXFP4_EXPERTS), 4),
    "Gemma 4 26B-A4B": Shape(config(
        "gemma4_text", 30, 2816, (16, 8, 256), **GEMMA_4, num_global_key_value_heads=2,
        enable_moe_block=True, num_experts=128, top_k_experts=8, moe_intermediate_size=704,
        intermediate_size=2112), 3),
    "Gemma 4 31B": Shape(config(
        "gemma4_text", 60, 5376, (32, 16, 256), **GEMMA_4, num_global_key_value_heads=4,
        intermediate_size=21504), 2),
    "GLM-4.5-Air": Shape(config(
        "glm4_moe", 46, 4096, (96, 8, 128), **experts(128, 8, 1408), n_shared_experts=1,
        first_k_dense_replace=1, attention_bias=True, intermediate_size=10944,
        vocab_size=151552), 2, gpu_layers=12),
    "GLM-4.7-Flash": Shape(config(
        "glm4_moe_lite", 47, 2048, (20, 20, 64), **experts(64, 4, 1536),
        intermediate_size=10240, vocab_size=154880), 3),
    "MiniMax-M2": Shape(config(
        "minimax_m2", 62, 3072, (48, 8, 128), intermediate_size=1536, rotary_dim=64,
        vocab_size=200064), 1, gpu_layers=8),
    "Devstral Small 2": Shape(config(
        "ministral3", 40, 5120, (32, 8, 128), intermediate_size=32768, vocab_size=131072), 1),
    "SmolLM3-3B": Shape(config(
        "smollm3", 36, 2048, (16, 4, 128), intermediate_size=11008, vocab_size=128256), 4),
    "Granite 3.3 8B": Shape(config(
        "granite", 40, 4096, (32, 8, 128), intermediate_size=12800, vocab_size=49159,
        embedding_multiplier=12, residual_multiplier=0.22, logits_scaling=16,
        tie_word_embeddings=True), 2),
    "OLMo 3.1 32B": Shape(config(
        "olmo3", 64, 5120, (40, 8, 128), intermediate_size=27648, vocab_size=100278), 1),
    "Pythia-1.4B": Shape(config(
        "gpt_neox", 24, 2048, (16, 16, 128), intermediate_size=8192, vocab_size=50304), 6),
}
# fmt: on


def write_config(folder: Path, name: str, **changes: object) -> Path:
    """Writes a shape's config.json into a new subfolder, and returns that."""
    model = folder / name
    model.mkdir()
    (model / "config.json").write_text(json.dumps(SHAPES[name].config | changes))
    return model
