"""Gemma 2, 3 and 4, alone and inside multimodal checkpoints."""

import math

from tests.parity.models import experts, tensors
from tests.parity.models.model import (
    FULL,
    SLIDING,
    Model,
    decoder_config,
    nested_mistakes,
    omissions,
    setting_mistakes,
    wrapped,
)
from tests.parity.models.tensors import Tensor, linear, norms


def _four_norms(config):
    yield from tensors.layer_norms(config)
    yield from norms(
        config["hidden_size"], "pre_feedforward_layernorm", "post_feedforward_layernorm"
    )


def _layer(config, _):
    yield from tensors.attention(config, config["head_dim"])
    yield from tensors.dense_mlp(config)
    yield from _four_norms(config)
    if config["model_type"] == "gemma3_text":
        yield from tensors.head_norms(config["head_dim"])


def _gemma_2_or_3(model):
    multimodal = "text_config" in model.config
    for tensor in tensors.decoder(
        model, _layer, "language_model.model." if multimodal else "model."
    ):
        is_gain = tensor.name.endswith("norm.weight")  # stored less one
        yield tensor._replace(mean=tensor.mean - 1) if is_gain else tensor
    if multimodal:
        width = model.config["vision_config"]["hidden_size"]
        yield from norms(width, "multi_modal_projector.mm_soft_emb_norm")
        yield from linear(
            "vision_tower.vision_model.encoder.layers.0.self_attn.q_proj", width, width
        )


def _gemma4_experts(config):
    hidden, count = config["hidden_size"], config["num_experts"]
    yield from linear("router.proj", count, hidden, 2)
    yield Tensor("router.scale", (hidden,), hidden**0.5, 0.5 * hidden**0.5)
    yield Tensor("router.per_expert_scale", (count,), 1, 0.5)
    yield from experts.fused_experts("experts", count, hidden, config["moe_intermediate_size"])
    yield from norms(hidden, "pre_feedforward_layernorm_2")
    yield from norms(hidden, "post_feedforward_layernorm_1", "post_feedforward_layernorm_2")


def _gemma4_layer(config, index):
    hidden, input_width = config["hidden_size"], config.get("hidden_size_per_layer_input")
    own = config | config.get("per_layer_config", {}).get(str(index), {})
    width, is_full = own["head_dim"], config["layer_types"][index] == FULL
    if is_full:
        width = config.get("global_head_dim", width)
    shares = index >= config["num_hidden_layers"] - config["num_kv_shared_layers"]
    # Google's files keep a sharing layer's unused tensors; those that transformers saves do not.
    dropped = ("k_proj", "v_proj", "k_norm") if shares and "per_layer_config" in config else ()
    if is_full and config.get("attention_k_eq_v"):
        own["num_key_value_heads"] = own.get("num_global_key_value_heads", tensors.kv_heads(own))
        dropped += ("v_proj",)
    # Scores are not scaled, so the norms must do it.
    for tensor in [
        *tensors.attention(own, width),
        *tensors.head_norms(width, 0.8 * width**-0.25),
    ]:
        if tensor.name.split(".")[1] not in dropped:
            yield tensor
    inner = config["intermediate_size"] * (2 if shares and config["use_double_wide_mlp"] else 1)
    yield from tensors.gated_mlp("mlp", hidden, inner)
    yield from _four_norms(config)
    if config.get("enable_moe_block"):
        yield from _gemma4_experts(config)
    if input_width:
        yield from linear("per_layer_input_gate", input_width, hidden)
        yield from linear("per_layer_projection", hidden, input_width)
        yield from norms(hidden, "post_per_layer_input_norm")
    yield Tensor("layer_scalar", (1,), 1.25 if index % 2 else 0.7, 0.05)


def _gemma4(model):
    config, multimodal = model.text_config, "text_config" in model.config
    prefix = "model.language_model." if multimodal else "model."
    yield from tensors.decoder(model, _gemma4_layer, prefix)
    if not (width := config.get("hidden_size_per_layer_input")):
        return
    rows = config["num_hidden_layers"] * width
    table = (config["vocab_size_per_layer_input"], rows)
    yield Tensor(f"{prefix}embed_tokens_per_layer.weight", table, 0, 1 / math.sqrt(width))
    yield from linear(f"{prefix}per_layer_model_projection", rows, config["hidden_size"])
    yield from norms(width, f"{prefix}per_layer_projection_norm")
    if multimodal:
        yield from linear("model.embed_vision.embedding_projection", config["hidden_size"], 16)
        yield Tensor("model.audio_tower.layers.0.self_attn.q_proj.input_max", (), 10, 1)


def _config(version, **settings):
    model_type = "gemma2" if version == 2 else f"gemma{version}_text"
    config = decoder_config(f"Gemma{version}", model_type=model_type, **settings)
    del config["hidden_act"]
    return config


def _wrapped(version, text_config, **rest):
    return wrapped(f"Gemma{version}", text_config, eos_token_id=[1, 106], **rest)


def _model(config, layout, mistakes, **rest):
    hidden = config.get("text_config", config)["hidden_size"]
    return Model(config, layout, tied=True, embedding_scale=hidden**-0.5, mistakes=mistakes, **rest)


# As sparse as the published one: the pattern of windows and both RoPE bases are defaults.
_GEMMA3_INSIDE = _wrapped(
    3,
    _config(
        3,
        hidden=54,
        heads=6,
        intermediate=44,
        num_hidden_layers=6,
        num_key_value_heads=3,
        head_dim=16,
        query_pre_attn_scalar=40,
        sliding_window=24,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
    ),
    mm_tokens_per_image=1,
    vision_config={
        "model_type": "siglip_vision_model",
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_attention_heads": 1,
        "num_hidden_layers": 1,
        "image_size": 14,
        "patch_size": 14,
    },
)


def _gemma4_ropes(turning):
    full = {"rope_type": "proportional", "partial_rotary_factor": turning, "rope_theta": 1000.0}
    return {FULL: full, SLIDING: {"rope_type": "default", "rope_theta": 10000.0}}


def _gemma4_config(layer_types, **settings):
    return _config(
        4,
        num_hidden_layers=len(layer_types),
        layer_types=layer_types,
        vocab_size_per_layer_input=331,
        rope_parameters=_gemma4_ropes(0.25),
        **settings,
    )


# The last two layers read the caches of the two before them.
_GEMMA4_INSIDE = _wrapped(
    4,
    _gemma4_config(
        [SLIDING, SLIDING, FULL, SLIDING, FULL],
        hidden=76,
        heads=4,
        intermediate=52,
        num_key_value_heads=1,
        head_dim=24,
        global_head_dim=48,
        num_global_key_value_heads=None,
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
        hidden_size_per_layer_input=20,
        sliding_window=19,
        final_logit_softcapping=8.0,
    ),
    tie_word_embeddings=True,
)


def _large_gemma4(layer_types, **settings):
    """The larger models have keys as values, and neither shared caches nor per-layer embeddings."""
    usual = {"attention_k_eq_v": True, "num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
    return _gemma4_config(layer_types, head_dim=16, sliding_window=22, **usual | settings)


def _inside_mistakes(config):
    return {
        **nested_mistakes("text_config", config["text_config"], sliding_window=23),
        **omissions("k_norm.weight", "layer_scalar"),
    }


# On three and on five ranks, they differ in how many heads of a window layer they hold for each
# of a full layer.
_GEMMA4_31B = _wrapped(
    4,
    _large_gemma4(
        [SLIDING, FULL, SLIDING, SLIDING, FULL],
        hidden=52,
        heads=12,
        intermediate=44,
        num_key_value_heads=6,
        num_global_key_value_heads=2,
        global_head_dim=32,
    ),
)
# Its type has no per-layer embeddings, whatever the default of the others.
_GEMMA4_12B = _wrapped(
    "4Unified",
    _large_gemma4(
        [SLIDING, SLIDING, FULL],
        hidden=46,
        heads=8,
        intermediate=40,
        num_key_value_heads=4,
        num_global_key_value_heads=1,
        global_head_dim=48,
    )
    | {"model_type": "gemma4_unified_text"},
    model_type="gemma4_unified",
)
del _GEMMA4_12B["text_config"]["hidden_size_per_layer_input"]

MODELS = {
    "gemma2": _model(
        _config(
            2,
            hidden=78,
            heads=6,
            intermediate=94,
            num_hidden_layers=3,
            num_key_value_heads=2,
            head_dim=20,
            query_pre_attn_scalar=10,
            attn_logit_softcapping=4.0,
            final_logit_softcapping=8.0,
            sliding_window=18,
        ),
        _gemma_2_or_3,
        {
            **setting_mistakes(attn_logit_softcapping=None, final_logit_softcapping=None),
            **setting_mistakes(
                query_pre_attn_scalar=20, sliding_window=19, hidden_activation="silu"
            ),
            "windows swapped": {"layer_types": [FULL, SLIDING, FULL]},
            **omissions("post_attention_layernorm.weight", "post_feedforward_layernorm.weight"),
        },
    ),
    "gemma3": _model(
        _config(
            3,
            hidden=68,
            heads=4,
            intermediate=70,
            num_hidden_layers=4,
            num_key_value_heads=1,
            head_dim=40,
            query_pre_attn_scalar=72,
            rope_theta=50000,
            rope_local_base_freq=200,
            rope_scaling=None,
            sliding_window=20,
            sliding_window_pattern=3,
        ),
        _gemma_2_or_3,
        {
            **setting_mistakes(rope_theta=200, rope_local_base_freq=1e4, query_pre_attn_scalar=40),
            **setting_mistakes(sliding_window=21, sliding_window_pattern=2),
            **omissions("q_norm.weight", "k_norm.weight"),
        },
    ),
    "gemma3-multimodal": _model(
        _GEMMA3_INSIDE,
        _gemma_2_or_3,
        nested_mistakes(
            "text_config",
            _GEMMA3_INSIDE["text_config"],
            rope_scaling=None,
            sliding_window_pattern=7,
        ),
    ),
    # As transformers 5 saves it. A full layer comes before the one whose cache is shared.
    "gemma4": _model(
        _gemma4_config(
            [FULL, SLIDING, FULL, SLIDING, FULL],
            hidden=66,
            heads=6,
            intermediate=60,
            num_key_value_heads=2,
            head_dim=16,
            per_layer_config={str(index): {"head_dim": 32} for index in (0, 2, 4)},
            num_kv_shared_layers=2,
            use_double_wide_mlp=False,
            hidden_size_per_layer_input=12,
            sliding_window=33,
        ),
        _gemma4,
        {
            **setting_mistakes(num_kv_shared_layers=3, sliding_window=16),
            "every pair turns": {"rope_parameters": _gemma4_ropes(1.0)},
            **omissions("layer_scalar", "embed_tokens_per_layer.weight"),
            **omissions("per_layer_projection_norm.weight", "post_per_layer_input_norm.weight"),
        },
    ),
    "gemma4-multimodal": _model(
        _GEMMA4_INSIDE,
        _gemma4,
        {
            **nested_mistakes(
                "text_config",
                _GEMMA4_INSIDE["text_config"],
                final_logit_softcapping=None,
                sliding_window=20,
            ),
            **omissions("layer_scalar", "q_norm.weight"),
        },
    ),
    "gemma4-keys-as-values": _model(_GEMMA4_31B, _gemma4, _inside_mistakes(_GEMMA4_31B)),
    "gemma4-unified": _model(_GEMMA4_12B, _gemma4, _inside_mistakes(_GEMMA4_12B)),
    # As transformers 5 saves it.
    "gemma4-experts": _model(
        _large_gemma4(
            [SLIDING, FULL],
            hidden=56,
            heads=6,
            intermediate=72,
            num_key_value_heads=6,
            per_layer_config={"1": {"head_dim": 32, "num_key_value_heads": 3}},
            enable_moe_block=True,
            num_experts=5,
            top_k_experts=2,
            moe_intermediate_size=40,
        ),
        _gemma4,
        {
            **setting_mistakes(enable_moe_block=False, attention_k_eq_v=False, top_k_experts=1),
            **setting_mistakes(hidden_activation="silu"),
            **omissions("router.scale", "per_expert_scale", "pre_feedforward_layernorm_2.weight"),
            **omissions("layernorm_1.weight", "post_feedforward_layernorm_2.weight"),
        },
        prompt_tokens=experts.ROUTED_PROMPT_TOKENS,
    ),
}
