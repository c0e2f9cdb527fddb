"""Checkpoints with FP8 weights, in both published formats."""

import math

from tests.parity.models.model import Model, decoder_config, nested_mistakes
from tests.parity.models.tensors import Tensor

# An FP8 tensor draws evenly from all finite codes, subnormal ones too.
CODES = bytes(code for code in range(256) if code & 0x7F != 0x7F)
CODE_RMS = 100

BLOCKS = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}
BLOCK_MISTAKES = {
    **nested_mistakes("quantization_config", BLOCKS, weight_block_size=[160, 128]),
    **nested_mistakes("quantization_config", BLOCKS, weight_block_size=[128, 160]),
}


def _compressed(strategy, *ignored):
    numbers = {"type": "float", "num_bits": 8, "symmetric": True, "dynamic": False}
    dynamic_inputs = {"strategy": "token", "dynamic": True}
    group = {
        "targets": ["Linear"],
        "weights": numbers | {"strategy": strategy},
        "input_activations": numbers
        | (dynamic_inputs if strategy == "channel" else {"strategy": "tensor"}),
        "output_activations": None,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head", *ignored],
        "kv_cache_scheme": None,
    }


def block_shape(quantization, shape):
    """The rows and columns that share a scale."""
    if quantization["quant_method"] == "fp8":
        return quantization["weight_block_size"] or shape
    for group in quantization.get("config_groups", {}).values():
        weights = group["weights"]
        if weights["num_bits"] == 8 and weights["strategy"] != "tensor":
            return weights.get("block_structure", (1, shape[1]))
    return shape


def quantised(tensor, quantization):
    """Yields the FP8 tensor and its scales, which differ widely so that a wrong one shows."""
    module = tensor.name.removesuffix(".weight")
    if "_proj" not in module or len(tensor.shape) != 2 or module in quantization.get("ignore", ()):
        yield tensor
        return
    yield tensor._replace(dtype="F8_E4M3")
    block, scale = block_shape(quantization, tensor.shape), tensor.deviation / CODE_RMS
    grid = tuple(math.ceil(size / edge) for size, edge in zip(tensor.shape, block, strict=True))
    if quantization["quant_method"] == "fp8" and not quantization["weight_block_size"]:
        yield Tensor(f"{module}.weight_scale_inv", (), scale, scale / 4)
        yield Tensor(f"{module}.activation_scale", (), 0.02, 0.005)
    elif quantization["quant_method"] == "fp8":
        yield Tensor(f"{module}.weight_scale_inv", grid, scale, scale / 4, "F32")
    elif block == tensor.shape:
        yield Tensor(f"{module}.weight_scale", (1,), scale, scale / 4)
        yield Tensor(f"{module}.input_scale", (1,), 0.02, 0.005)
    else:
        yield Tensor(f"{module}.weight_scale", grid, scale, scale / 4)


MODELS = {
    # Two and three ranks cut the MLP between blocks, and the heads inside them.
    "qwen3-fp8-blocks": Model(
        decoder_config(
            "Qwen3",
            hidden=150,
            heads=6,
            intermediate=420,
            num_key_value_heads=3,
            head_dim=48,
            quantization_config=BLOCKS,
        ),
        shards=2,
        mistakes=BLOCK_MISTAKES,
    ),
    "llama-fp8-channels": Model(
        decoder_config(
            "Llama",
            hidden=84,
            heads=6,
            intermediate=170,
            num_key_value_heads=2,
            quantization_config=_compressed("channel", "model.layers.1.mlp.down_proj"),
        ),
        mistakes={"one scale": {"quantization_config": _compressed("tensor")}},
    ),
    # Of two projections that run as one, one is not quantised.
    "qwen2-fp8-tensors": Model(
        decoder_config(
            "Qwen2",
            hidden=108,
            heads=6,
            intermediate=140,
            num_key_value_heads=3,
            quantization_config=_compressed("tensor", "model.layers.0.self_attn.k_proj"),
        ),
        mistakes={"no k_proj.weight_scale": {"omit": "k_proj.weight_scale"}},
    ),
}

# Twelve blocks for eight ranks.
WIDE_MODELS = {
    "llama-fp8-1536": Model(
        decoder_config(
            "Llama",
            hidden=40,
            heads=8,
            intermediate=1536,
            num_key_value_heads=2,
            head_dim=32,
            quantization_config=BLOCKS,
        ),
        mistakes=BLOCK_MISTAKES,
    ),
}
