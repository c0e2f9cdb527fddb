"""gpt-oss, in bf16 as fine-tunes are saved, and in MXFP4 as it is published."""

import math

from tests.parity.models import packings, tensors
from tests.parity.models.experts import ROUTED_PROMPT_TOKENS
from tests.parity.models.model import (
    Model,
    decoder_config,
    nested_mistakes,
    omissions,
    setting_mistakes,
)
from tests.parity.models.tensors import Tensor


def _experts_projection(config, name, rows, columns, gain, bias_deviation):
    experts, deviation = config["num_local_experts"], gain / math.sqrt(columns)
    if "quantization_config" in config:
        first = Tensor(f"mlp.experts.0.{name}.weight", (rows, columns), 0, deviation)
        yield from packings.mxfp4_blocks(first, experts)
    else:
        yield Tensor(f"mlp.experts.{name}", (experts, columns, rows), 0, deviation)
    yield Tensor(f"mlp.experts.{name}_bias", (experts, rows), 0, bias_deviation)


def _layer(config, _):
    """The gate and up projections deviate by most of the limit, so that it clamps many of them."""
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    gain = 0.8 * config.get("swiglu_limit", 7)
    yield from tensors.attention(config, config["head_dim"])
    yield Tensor("self_attn.sinks", (config["num_attention_heads"],), 4, 2)
    yield from tensors.linear("mlp.router", config["num_local_experts"], hidden, 1, biased=True)
    yield from _experts_projection(config, "gate_up_proj", 2 * inner, hidden, gain, gain / 2)
    yield from _experts_projection(config, "down_proj", hidden, inner, 1.5 / gain**2, 0.5)
    yield from tensors.layer_norms(config)


def _model(mistakes, **settings):
    return Model(
        decoder_config("GptOss", model_type="gpt_oss", attention_bias=True, **settings),
        lambda model: tensors.decoder(model, _layer),
        packing=lambda tensor: [tensor],  # _layer has packed the experts, and nothing else is
        prompt_tokens=ROUTED_PROMPT_TOKENS,
        mistakes=mistakes
        | omissions("sinks", "router.bias", "gate_up_proj_bias", "down_proj_bias", "o_proj.bias")
        | setting_mistakes(swiglu_limit=1e9),
    )


YARN = {
    "rope_type": "yarn",
    "factor": 8.0,
    "original_max_position_embeddings": 32,
    "truncate": False,
}

MODELS = {
    # As in the real model, the down projection is square, so its shape hides that it is transposed.
    "gpt-oss": _model(
        hidden=76,
        heads=6,
        intermediate=76,
        head_dim=16,
        num_key_value_heads=2,
        num_local_experts=5,
        num_experts_per_tok=2,
        sliding_window=21,
        swiglu_limit=2.0,
        rope_theta=1000.0,
        rope_scaling=YARN,
        mistakes=setting_mistakes(swiglu_alpha=1.0, sliding_window=20)
        | nested_mistakes("rope_scaling", YARN, truncate=True)
        | {"windows swapped": {"layer_types": ["full_attention", "sliding_attention"]}},
    ),
    # Leaves RoPE, the limit and the experts of a token to this family's defaults.
    "gpt-oss-mxfp4": _model(
        hidden=96,
        heads=5,
        intermediate=96,
        head_dim=32,
        num_key_value_heads=1,
        num_local_experts=6,
        max_position_embeddings=131072,
        sliding_window=40,
        quantization_config={
            "quant_method": "mxfp4",
            "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router"],
        },
        mistakes=setting_mistakes(rope_theta=1e4),
    ),
}
