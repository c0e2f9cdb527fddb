"""Dense families that differ from Llama in one or two things: Ministral, SmolLM3, Granite, OLMo."""

from tests.parity.models import tensors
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


def _olmo_layer(config, _):
    yield from tensors.attention(config, tensors.head_width(config))
    yield from tensors.norms_across_heads(config)
    yield from tensors.dense_mlp(config)
    names = ("post_attention_layernorm", "post_feedforward_layernorm")
    yield from tensors.norms(config["hidden_size"], *names)


def _olmo(version, mistakes, **settings):
    config = decoder_config(f"Olmo{version}", eos_token_id=2, **settings)
    return Model(config, lambda model: tensors.decoder(model, _olmo_layer), mistakes=mistakes)


_DYNAMIC = {"rope_type": "dynamic", "factor": 4.0}
_OLMO_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}
_MINISTRAL3_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 16.0,
    "original_max_position_embeddings": 16,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.3,
}
_MINISTRAL3 = wrapped(
    "Mistral3",
    decoder_config(
        "Ministral3",
        60,
        6,
        76,
        num_key_value_heads=2,
        head_dim=20,
        rope_parameters=_MINISTRAL3_ROPE,
    ),
    tie_word_embeddings=False,
    quantization_config={
        "quant_method": "fp8",
        "activation_scheme": "static",
        "weight_block_size": None,
    },
    vision_config={
        "model_type": "pixtral",
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_attention_heads": 1,
        "num_hidden_layers": 1,
        "image_size": 32,
    },
)

MODELS = {
    # Two paths stay below the original length, one crosses it while decoding, one starts past it.
    "llama-dynamic-rope": Model(
        decoder_config(
            "Llama",
            hidden=80,
            heads=5,
            intermediate=44,
            max_position_embeddings=48,
            rope_scaling=_DYNAMIC,
        ),
        mistakes={
            **setting_mistakes(rope_scaling=None, max_position_embeddings=47),
            **nested_mistakes("rope_scaling", _DYNAMIC, factor=3.0),
        },
    ),
    "ministral": Model(
        decoder_config(
            "Ministral",
            hidden=54,
            heads=6,
            intermediate=50,
            num_key_value_heads=3,
            head_dim=16,
            sliding_window=21,
            layer_types=[FULL, SLIDING],
        ),
        mistakes=setting_mistakes(sliding_window=22, layer_types=None),
    ),
    # As published: inside a multimodal model, in FP8 with one scale for each matrix.
    "ministral3-fp8": Model(
        _MINISTRAL3,
        lambda model: tensors.as_language_model(tensors.llama(model)),
        mistakes={
            name: {"text_config": _MINISTRAL3["text_config"] | change}
            for name, change in nested_mistakes(
                "rope_parameters", _MINISTRAL3_ROPE, llama_4_scaling_beta=0.0, factor=2.0
            ).items()
        },
    ),
    # The layer without RoPE has the window.
    "smollm3": Model(
        decoder_config(
            "SmolLM3",
            hidden=72,
            heads=6,
            intermediate=52,
            num_hidden_layers=3,
            num_key_value_heads=2,
            no_rope_layers=[1, 0, 1],
            use_sliding_window=True,
            sliding_window=25,
            pad_token_id=None,
        ),
        tied=True,
        mistakes={
            "RoPE everywhere": {"no_rope_layers": [1, 1, 1], "layer_types": [FULL, SLIDING, FULL]},
            **setting_mistakes(use_sliding_window=False, rope_theta=1e4),
        },
    ),
    "granite": Model(
        decoder_config(
            "Granite",
            hidden=96,
            heads=6,
            intermediate=58,
            num_key_value_heads=2,
            attention_multiplier=0.15,
            embedding_multiplier=6.0,
            residual_multiplier=0.7,
            logits_scaling=1.25,
            tie_word_embeddings=True,
        ),
        embedding_scale=1 / 6,
        mistakes=setting_mistakes(
            attention_multiplier=0.25,
            embedding_multiplier=1.0,
            residual_multiplier=1.0,
            logits_scaling=1.0,
        ),
    ),
    "olmo2": _olmo(
        2,
        hidden=70,
        heads=5,
        intermediate=66,
        mistakes=omissions("q_norm.weight", "k_norm.weight", "post_feedforward_layernorm.weight"),
    ),
    # Only the full layer has YaRN. Two ranks share a KV head, which its norm must count once.
    "olmo3": _olmo(
        3,
        hidden=108,
        heads=9,
        intermediate=48,
        num_key_value_heads=3,
        layer_types=[SLIDING, FULL],
        sliding_window=23,
        rope_theta=500000,
        rope_scaling=_OLMO_YARN,
        mistakes={
            **setting_mistakes(rope_scaling=None, sliding_window=24),
            **omissions("k_norm.weight", "post_attention_layernorm.weight"),
        },
    ),
}
