"""The families with multi-head latent attention: DeepSeek, Kimi-K2, GLM-4.7-Flash and MiniCPM3."""

from tests.parity.models import fp8, tensors
from tests.parity.models.experts import ROUTED_PROMPT_TOKENS, routed_mlp
from tests.parity.models.model import (
    Model,
    decoder_config,
    long_rope,
    long_rope_mistakes,
    nested_mistakes,
    omissions,
    setting_mistakes,
    wrapped,
)
from tests.parity.models.tensors import Tensor, linear, norms

SHARPNESS = 1.25  # YaRN and LongRoPE add the rest


def _attention(config):
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    latent, query_rank = config["kv_lora_rank"], config["q_lora_rank"]
    plain, rotary = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    value = config.get("v_head_dim", hidden // heads)
    if query_rank:
        yield from linear("q_a_proj", query_rank, hidden)
        yield from norms(query_rank, "q_a_layernorm")
        yield from linear("q_b_proj", heads * (plain + rotary), query_rank, SHARPNESS)
    else:
        yield from linear("q_proj", heads * (plain + rotary), hidden, SHARPNESS)
    yield from linear("kv_a_proj_with_mqa", latent + rotary, hidden, SHARPNESS)
    yield from norms(latent, "kv_a_layernorm")
    yield from linear("kv_b_proj", heads * (plain + value), latent, SHARPNESS)
    yield from linear("o_proj", hidden, heads * value)


def _experts(config):
    experts = config["n_routed_experts"]
    yield from routed_mlp(config, experts)
    if config.get("topk_method", "noaux_tc") == "noaux_tc":
        yield Tensor("mlp.gate.e_score_correction_bias", (experts,), 0, 0.15, "F32")
    shared = config["n_shared_experts"] * config["moe_intermediate_size"]
    yield from tensors.gated_mlp("mlp.shared_experts", config["hidden_size"], shared)


def _next_token_predictor(config):
    """The extra tensors of the multi-token prediction layer."""
    hidden = config["hidden_size"]
    yield from norms(hidden, "enorm", "hnorm", "shared_head.norm")
    yield from linear("eh_proj", hidden, 2 * hidden)
    for name in ("embed_tokens", "shared_head.head"):
        yield from linear(name, config["vocab_size"], hidden)


def after_attention(config, index):
    """The rest of a layer's tensors, which GLM-4.5 has too."""
    yield from tensors.layer_norms(config)
    dense = index < config.get("first_k_dense_replace", config["num_hidden_layers"])
    yield from tensors.dense_mlp(config) if dense else _experts(config)
    if index >= config["num_hidden_layers"]:
        yield from _next_token_predictor(config)


def _layer(config, index):
    yield from tensors.within("self_attn.", _attention(config))
    yield from after_attention(config, index)


def _layout(model):
    return tensors.decoder(model, _layer)


def _config(family, hidden, heads, intermediate, query_rank, latent, plain, rotary, **rest):
    return decoder_config(
        family,
        hidden,
        heads,
        intermediate,
        num_key_value_heads=heads,
        q_lora_rank=query_rank,
        kv_lora_rank=latent,
        qk_nope_head_dim=plain,
        qk_rope_head_dim=rotary,
        **rest,
    )


def _deepseek(version, mistakes, shards=1, prompt_tokens=ROUTED_PROMPT_TOKENS, **settings):
    usual = {
        "model_type": f"deepseek_v{version}",
        "first_k_dense_replace": 1,
        "moe_layer_freq": 1,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": version == 3,
        "scoring_func": "sigmoid" if version == 3 else "softmax",
        "topk_method": "noaux_tc" if version == 3 else "greedy",
        "rope_theta": 10000,
    }
    config = _config(f"DeepseekV{version}", **usual | settings)
    return Model(config, _layout, shards=shards, prompt_tokens=prompt_tokens, mistakes=mistakes)


def _yarn(mscale, **rest):
    return {
        "type": "yarn",
        "factor": 8,
        "original_max_position_embeddings": 32,
        "beta_fast": 32,
        "beta_slow": 1,
        "mscale": mscale,
        "mscale_all_dim": mscale,
        **rest,
    }


_V2_YARN = _yarn(1.5, mscale_all_dim=0.707)
_KIMI_YARN = _yarn(1.0, beta_fast=1.0, beta_slow=1.0, original_max_position_embeddings=64)
_LONG_ROPE = long_rope(pairs=6, original_max_position_embeddings=48)

_ROUTED = {
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 36,
    "n_routed_experts": 5,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
}
_KIMI_INSIDE = wrapped(
    "KimiK25",
    _config("DeepseekV3", 50, 5, 44, 24, 40, 12, 8, v_head_dim=12, **_ROUTED)
    | {"model_type": "kimi_k2", "num_nextn_predict_layers": 0, "rope_scaling": _KIMI_YARN},
    model_type="kimi_k25",
    tie_word_embeddings=False,
    projection_hidden_size=16,
    vision_config={
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_attention_heads": 1,
        "num_hidden_layers": 1,
    },
)

MODELS = {
    "deepseek-v2": _deepseek(
        2,
        hidden=70,
        heads=5,
        intermediate=90,
        query_rank=44,
        latent=88,
        plain=14,
        rotary=12,
        v_head_dim=10,
        moe_intermediate_size=36,
        n_routed_experts=12,
        n_shared_experts=2,
        num_experts_per_tok=4,
        topk_method="group_limited_greedy",
        n_group=4,
        topk_group=2,
        routed_scaling_factor=4.0,
        rope_scaling=_V2_YARN,
        mistakes={
            **setting_mistakes(topk_method="greedy", n_group=3, routed_scaling_factor=1.0),
            **nested_mistakes("rope_scaling", _V2_YARN, mscale=0.707, mscale_all_dim=1.5),
            **omissions("q_a_layernorm.weight", "kv_a_layernorm.weight"),
        },
    ),
    "deepseek-v2-lite": _deepseek(
        2,
        hidden=69,
        heads=3,
        intermediate=50,
        query_rank=None,
        latent=64,
        plain=16,
        rotary=16,
        v_head_dim=24,
        first_k_dense_replace=0,
        moe_intermediate_size=72,
        n_routed_experts=5,
        n_shared_experts=2,
        num_experts_per_tok=2,
        rope_scaling=_yarn(0.707),
        mistakes={
            **setting_mistakes(num_experts_per_tok=1, rope_scaling=None),
            **omissions("shared_experts.down_proj.weight"),
        },
    ),
    "deepseek-v3": _deepseek(
        3,
        hidden=77,
        heads=7,
        intermediate=110,
        query_rank=52,
        latent=72,
        plain=20,
        rotary=8,
        v_head_dim=12,
        num_nextn_predict_layers=1,
        moe_intermediate_size=40,
        n_routed_experts=12,
        n_shared_experts=1,
        num_experts_per_tok=3,
        n_group=3,
        topk_group=2,
        routed_scaling_factor=2.5,
        rope_scaling=_yarn(1.0),
        shards=3,
        mistakes={
            **setting_mistakes(
                topk_group=3, norm_topk_prob=False, routed_scaling_factor=1.0, rope_interleave=False
            ),
            **omissions("e_score_correction_bias", "shared_experts.down_proj.weight"),
        },
    ),
    # Every projection is FP8, and the edges of its blocks fall inside heads.
    "kimi-k2-fp8": _deepseek(
        3,
        model_type="kimi_k2",
        hidden=136,
        heads=4,
        intermediate=300,
        query_rank=140,
        latent=176,
        plain=48,
        rotary=16,
        v_head_dim=48,
        num_nextn_predict_layers=0,
        moe_intermediate_size=272,
        n_routed_experts=5,
        n_shared_experts=1,
        num_experts_per_tok=2,
        routed_scaling_factor=2.827,
        rope_theta=50000.0,
        rope_scaling=_KIMI_YARN,
        quantization_config=fp8.BLOCKS,
        mistakes={
            **fp8.BLOCK_MISTAKES,
            **nested_mistakes("rope_scaling", _KIMI_YARN, beta_fast=32),
            **omissions("e_score_correction_bias"),
        },
    ),
    # The heads of the real models. Without experts, any prompt and any beam is fair.
    "deepseek-dense": _deepseek(
        3,
        hidden=48,
        heads=3,
        intermediate=56,
        query_rank=40,
        latent=512,
        plain=128,
        rotary=64,
        v_head_dim=128,
        first_k_dense_replace=2,
        rope_interleave=False,
        mistakes=setting_mistakes(rope_interleave=True),
    ),
    # The large epsilon does not hold for the norms inside attention.
    "minicpm3": Model(
        _config(
            "MiniCPM3",
            hidden=90,
            heads=5,
            intermediate=84,
            query_rank=36,
            latent=80,
            plain=12,
            rotary=12,
            rms_norm_eps=0.5,
            rope_scaling=_LONG_ROPE,
            scale_emb=8,
            scale_depth=2.0,
            dim_model_base=32,
        ),
        _layout,
        tied=True,
        embedding_scale=1 / 8,
        mistakes={
            **setting_mistakes(scale_emb=12, scale_depth=1.4, dim_model_base=90, rms_norm_eps=1e-6),
            **long_rope_mistakes(_LONG_ROPE),
        },
    ),
    # As in the real model, a value is wider than a key's part without RoPE. The large epsilon does
    # not hold for the norms inside attention.
    "glm4-flash": Model(
        _config("Glm4MoeLite", 55, 5, 48, 28, 48, 24, 8, v_head_dim=32, **_ROUTED)
        | {"model_type": "glm4_moe_lite", "num_nextn_predict_layers": 1, "rms_norm_eps": 0.25},
        _layout,
        prompt_tokens=ROUTED_PROMPT_TOKENS,
        mistakes={
            **setting_mistakes(routed_scaling_factor=1.0, rope_interleave=False, rms_norm_eps=1e-6),
            **omissions("e_score_correction_bias"),
        },
    ),
    "kimi-k25": Model(
        _KIMI_INSIDE,
        lambda model: tensors.as_language_model(_layout(model)),
        prompt_tokens=ROUTED_PROMPT_TOKENS,
        mistakes=nested_mistakes(
            "text_config", _KIMI_INSIDE["text_config"], rope_scaling=None, norm_topk_prob=False
        ),
    ),
}

# Three ranks have 17 heads each, the fewest that hopper_mla.cu takes, and one rank has 51.
MANY_HEADED_MODELS = {
    "deepseek-51-heads": _deepseek(
        3,
        hidden=48,
        heads=51,
        intermediate=56,
        query_rank=24,
        latent=512,
        plain=8,
        rotary=64,
        v_head_dim=8,
        num_hidden_layers=1,
        prompt_tokens=(3, 58),  # decoding crosses the edge of that kernel's steps, at 64 keys
        mistakes=setting_mistakes(rope_interleave=False),
    ),
}
