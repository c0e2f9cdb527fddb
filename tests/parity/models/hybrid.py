"""Qwen3-Next and Qwen3.5, in which Gated DeltaNet layers alternate with gated attention."""

from tests.parity.models import experts, fp8, packings, tensors
from tests.parity.models.model import (
    Model,
    decoder_config,
    nested_mistakes,
    omissions,
    setting_mistakes,
)
from tests.parity.models.packings import Scheme
from tests.parity.models.tensors import Tensor, linear

LINEAR, FULL = "linear_attention", "full_attention"


def _delta_net(config):
    hidden, value_heads = config["hidden_size"], config["linear_num_value_heads"]
    keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
    values = value_heads * config["linear_value_head_dim"]
    if config["model_type"] == "qwen3_next":
        projections = {"qkvz": 2 * keys + 2 * values, "ba": 2 * value_heads}
    else:
        projections = {"qkv": 2 * keys + values, "z": values, "b": value_heads, "a": value_heads}
    for name, rows in projections.items():
        yield from linear(f"in_proj_{name}", rows, hidden)
    taps = config.get("linear_conv_kernel_dim", 4)
    yield Tensor("conv1d.weight", (2 * keys + values, 1, taps), 0, 0.5)
    # Some heads forget within a few tokens, and others remember a whole prompt.
    yield Tensor("A_log", (value_heads,), -2.5, 1.3, "F32")
    yield Tensor("dt_bias", (value_heads,), -0.5, 0.7)
    yield from tensors.norms(config["linear_value_head_dim"], "norm")
    yield from linear("out_proj", hidden, values, 1.5)


def _gated_attention(config):
    for tensor in tensors.attention(config, config["head_dim"]):
        rows, *columns = tensor.shape
        yield tensor._replace(shape=(2 * rows, *columns)) if "q_proj" in tensor.name else tensor
    yield from _less_one(tensors.head_norms(config["head_dim"]))


def _mlp(config, is_dense, is_fused):
    if is_dense or "num_experts" not in config:
        yield from tensors.dense_mlp(config)
        return
    hidden, count = config["hidden_size"], config["num_experts"]
    if is_fused:
        yield from linear("mlp.gate", count, hidden)
        yield from experts.fused_experts(
            "mlp.experts", count, hidden, config["moe_intermediate_size"]
        )
    else:
        yield from experts.routed_mlp(config, count)
    width = config["shared_expert_intermediate_size"]
    yield from tensors.gated_mlp("mlp.shared_expert", hidden, width)
    yield from linear("mlp.shared_expert_gate", 1, hidden, 2)


def _less_one(gains):
    """These families store a gain of 1 + w as w."""
    return (gain._replace(mean=gain.mean - 1) for gain in gains)


def _layer(config, index):
    if "layer_types" in config:
        is_linear = config["layer_types"][index] == LINEAR
    else:
        is_linear = (index + 1) % config["full_attention_interval"]
    if is_linear:
        yield from tensors.within("linear_attn.", _delta_net(config))
    else:
        yield from _gated_attention(config)
    is_dense = index in config.get("mlp_only_layers", ())
    yield from _mlp(config, is_dense, is_fused=config["model_type"] != "qwen3_next")
    yield from _less_one(tensors.layer_norms(config))


def _mtp_head(config):
    """As in Qwen3-Next and Qwen3.5, its experts are not fused."""
    hidden = config["hidden_size"]
    yield from linear("fc", hidden, 2 * hidden)
    yield from _less_one(tensors.norms(hidden, "pre_fc_norm_embedding", "pre_fc_norm_hidden"))
    yield from _less_one([tensors.final_gain("norm", hidden, 1)])
    yield from tensors.within("layers.0.", _gated_attention(config))
    yield from tensors.within("layers.0.", _mlp(config, is_dense=False, is_fused=False))
    yield from tensors.within("layers.0.", _less_one(tensors.layer_norms(config)))


def _layout(model):
    is_multimodal = "text_config" in model.config
    prefix = "model.language_model." if is_multimodal else "model."
    for tensor in tensors.decoder(model, _layer, prefix):
        yield from _less_one([tensor]) if tensor.name == f"{prefix}norm.weight" else [tensor]
    if is_multimodal:
        yield Tensor("model.visual.merger.norm.weight", (8,), 1, 0.3)
    if "quantization_config" not in model.config:
        yield from tensors.within("mtp.", _mtp_head(model.text_config))


def _delta_net_sizes(key_heads, value_heads, key_width, value_width):
    return {
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": key_width,
        "linear_value_head_dim": value_width,
    }


def _multimodal(family, model_type, layer_types, rope_theta=1e4, **settings):
    rope = {"rope_type": "default", "rope_theta": rope_theta, "partial_rotary_factor": 0.25}
    text = decoder_config(
        family,
        model_type=f"{model_type}_text",
        layer_types=layer_types,
        num_hidden_layers=len(layer_types),
        mtp_num_hidden_layers=1,
        rope_parameters=rope | {"mrope_interleaved": True, "mrope_section": [2, 1, 1]},
        **settings,
    )
    del text["architectures"]
    return {
        "model_type": model_type,
        "architectures": [f"{family}ForConditionalGeneration"],
        "tie_word_embeddings": text.get("tie_word_embeddings", False),
        "text_config": text,
    }


# Three and five ranks cut a key head's group of value heads.
_NEXT = decoder_config(
    "Qwen3Next",
    model_type="qwen3_next",
    hidden=72,
    heads=6,
    intermediate=52,
    num_key_value_heads=2,
    head_dim=24,
    num_hidden_layers=3,
    full_attention_interval=2,
    mlp_only_layers=[1],
    num_experts=5,
    num_experts_per_tok=2,
    moe_intermediate_size=36,
    shared_expert_intermediate_size=70,
    **_delta_net_sizes(2, 6, 24, 20),
)
# Of five ranks, two have no DeltaNet head. The convolution is short.
_DENSE = _multimodal(
    "Qwen3_5",
    "qwen3_5",
    [LINEAR, LINEAR, FULL, LINEAR],
    hidden=60,
    heads=5,
    intermediate=76,
    num_key_value_heads=1,
    head_dim=32,
    tie_word_embeddings=True,
    linear_conv_kernel_dim=3,
    **_delta_net_sizes(3, 3, 32, 48),
)
# Its heads are as wide as the published ones.
_MOE = _multimodal(
    "Qwen3_5Moe",
    "qwen3_5_moe",
    [LINEAR, FULL],
    rope_theta=1e7,
    hidden=40,
    heads=6,
    intermediate=1,
    num_key_value_heads=2,
    head_dim=256,
    attention_bias=True,
    num_experts=4,
    num_experts_per_tok=2,
    moe_intermediate_size=44,
    shared_expert_intermediate_size=28,
    **_delta_net_sizes(2, 4, 128, 128),
)
_DELTA_NET_MISTAKES = omissions("A_log", "dt_bias", "linear_attn.norm.weight", "conv1d.weight")
_WHOLE_ROPE = _DENSE["text_config"]["rope_parameters"] | {"partial_rotary_factor": 1.0}

MODELS = {
    "qwen3-next": Model(
        _NEXT,
        _layout,
        shards=2,
        prompt_tokens=experts.ROUTED_PROMPT_TOKENS,
        mistakes=_DELTA_NET_MISTAKES
        | omissions("shared_expert_gate.weight")
        | setting_mistakes(norm_topk_prob=False, rope_theta=100.0),
    ),
    "qwen3.5": Model(
        _DENSE,
        _layout,
        mistakes=_DELTA_NET_MISTAKES
        | {"whole RoPE": {"text_config": _DENSE["text_config"] | {"rope_parameters": _WHOLE_ROPE}}},
    ),
    "qwen3.5-moe": Model(
        _MOE,
        _layout,
        prompt_tokens=experts.ROUTED_PROMPT_TOKENS,
        mistakes=omissions("A_log", "shared_expert_gate.weight")
        | nested_mistakes("text_config", _MOE["text_config"], num_experts_per_tok=1),
    ),
}

# Quantised checkpoints leave the small projections of b and a in bf16.
_UNQUANTISED = ["in_proj_a", "in_proj_b", "in_proj_ba", "lm_head"]
_FP8 = fp8.BLOCKS | {"modules_to_not_convert": _UNQUANTISED}
_AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "modules_to_not_convert": _UNQUANTISED}
_GPTQ = {
    "quant_method": "gptq",
    "bits": 4,
    "group_size": 32,
    "desc_act": True,
    "sym": False,
    "dynamic": {"-:.*in_proj_[ab]$": {}},
}
_W4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": True}
_W4A16 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": _W4}},
    "ignore": ["lm_head", "re:.*in_proj_ba$", "re:.*mlp.gate$", "re:.*shared_expert_gate$"],
}


def _packed_with(pack):
    return lambda tensor: [tensor] if tensor.name.split(".")[-2] in _UNQUANTISED else pack(tensor)


_QWEN3_5_SIZES = {"hidden": 160, "heads": 5, "intermediate": 96, "num_key_value_heads": 1}
_NEXT_SIZES = {"hidden_size": 96, "intermediate_size": 64, "head_dim": 16}
QUANTISED_MODELS = {
    "qwen3.5-fp8": Model(
        _multimodal(
            "Qwen3_5",
            "qwen3_5",
            [LINEAR, FULL],
            head_dim=32,
            **_QWEN3_5_SIZES | _delta_net_sizes(2, 4, 48, 64),
        )
        | {"quantization_config": _FP8},
        _layout,
        packing=_packed_with(lambda tensor: fp8.quantised(tensor, _FP8)),
    ),
    "qwen3-next-awq": Model(
        _NEXT
        | _NEXT_SIZES
        | _delta_net_sizes(2, 4, 20, 24)
        | {"mlp_only_layers": [0, 1, 2], "quantization_config": _AWQ},
        _layout,
        packing=_packed_with(lambda tensor: packings.awq(tensor, Scheme(32))),
    ),
    "qwen3.5-gptq": Model(
        _multimodal(
            "Qwen3_5",
            "qwen3_5",
            [LINEAR, FULL],
            head_dim=32,
            **_QWEN3_5_SIZES | _delta_net_sizes(2, 4, 16, 32),
        )
        | {"quantization_config": _GPTQ},
        _layout,
        packing=_packed_with(lambda tensor: packings.gptq(tensor, Scheme(32, order="input"))),
    ),
    "qwen3-next-w4a16": Model(
        _NEXT
        | _NEXT_SIZES
        | _delta_net_sizes(2, 4, 16, 32)
        | {"num_hidden_layers": 2, "moe_intermediate_size": 64}
        | {"shared_expert_intermediate_size": 96, "quantization_config": _W4A16},
        _layout,
        prompt_tokens=experts.ROUTED_PROMPT_TOKENS,
        packing=_packed_with(
            lambda tensor: packings.compressed_int4(tensor, Scheme(32, zero_points=False))
        ),
    ),
    # Its heads are whole blocks, which stay whole although other projections lie between them.
    "qwen3-next-fp8": Model(
        _NEXT
        | {"hidden_size": 128, "num_attention_heads": 5, "num_key_value_heads": 1, "head_dim": 128}
        | _delta_net_sizes(2, 4, 128, 128)
        | {"num_hidden_layers": 2, "mlp_only_layers": [0, 1], "quantization_config": _FP8},
        _layout,
        packing=_packed_with(lambda tensor: fp8.quantised(tensor, _FP8)),
    ),
}
