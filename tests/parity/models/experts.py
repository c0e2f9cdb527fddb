"""Mixtral and Qwen3-MoE."""

from tests.parity.models import tensors
from tests.parity.models.model import Model, decoder_config, setting_mistakes

# The first prompt leaves make_routes.py enough to choose from.
ROUTED_PROMPT_TOKENS = (3, 14, 43, 90)


def routed_mlp(config, experts):
    hidden, inner = config["hidden_size"], config["moe_intermediate_size"]
    yield from tensors.linear("mlp.gate", experts, hidden)
    for expert in range(experts):
        yield from tensors.gated_mlp(f"mlp.experts.{expert}", hidden, inner)


def fused_experts(name, experts, hidden, inner):
    """One tensor for all the experts' gate and up projections, and one for their down ones."""
    yield tensors.Tensor(f"{name}.gate_up_proj", (experts, 2 * inner, hidden), 0, hidden**-0.5)
    yield tensors.Tensor(f"{name}.down_proj", (experts, hidden, inner), 0, inner**-0.5)


def _fused_routed_mlp(config, experts):
    hidden, inner = config["hidden_size"], config["moe_intermediate_size"]
    yield from tensors.linear("mlp.gate", experts, hidden)
    yield from fused_experts("mlp.experts", experts, hidden, inner)


def mixtral_mlp(config):
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    yield from tensors.linear("gate", config["num_local_experts"], hidden)
    for expert in range(config["num_local_experts"]):
        yield from tensors.linear(f"experts.{expert}.w1", inner, hidden)
        yield from tensors.linear(f"experts.{expert}.w2", hidden, inner)
        yield from tensors.linear(f"experts.{expert}.w3", inner, hidden)


def _mixtral_layer(config, _):
    return tensors.llama_layer(config, tensors.within("block_sparse_moe.", mixtral_mlp(config)))


def _qwen_layer(config, index):
    skipped = (index + 1) % config.get("decoder_sparse_step", 1)
    if skipped or index in config.get("mlp_only_layers", ()):
        return tensors.llama_layer(config, tensors.dense_mlp(config))
    if "num_local_experts" in config:  # transformers 5 has saved it
        return tensors.llama_layer(config, _fused_routed_mlp(config, config["num_local_experts"]))
    return tensors.llama_layer(config, routed_mlp(config, config["num_experts"]))


def _qwen(mistakes, **settings):
    return Model(
        decoder_config("Qwen3Moe", model_type="qwen3_moe", **settings),
        lambda model: tensors.decoder(model, _qwen_layer),
        prompt_tokens=ROUTED_PROMPT_TOKENS,
        mistakes=mistakes,
    )


MODELS = {
    # Leaves the RoPE base and the experts of a token to this family's defaults.
    "mixtral": Model(
        decoder_config(
            "Mixtral",
            hidden=84,
            heads=6,
            intermediate=76,
            num_key_value_heads=2,
            num_local_experts=5,
            sliding_window=27,
        ),
        lambda model: tensors.decoder(model, _mixtral_layer),
        shards=2,
        prompt_tokens=ROUTED_PROMPT_TOKENS,
        mistakes=setting_mistakes(num_experts_per_tok=1, rope_theta=1e4, sliding_window=None),
    ),
    "qwen3-moe": _qwen(
        hidden=66,
        heads=6,
        intermediate=100,
        head_dim=24,
        num_key_value_heads=3,
        num_hidden_layers=3,
        mlp_only_layers=[1],
        moe_intermediate_size=44,
        num_experts=7,
        num_experts_per_tok=2,
        norm_topk_prob=True,
        mistakes=setting_mistakes(norm_topk_prob=False, num_experts_per_tok=3),
    ),
    # As transformers 5 saves it, with fused experts. One is too narrow for three ranks to share.
    "qwen3-moe-every-other": _qwen(
        hidden=60,
        heads=6,
        intermediate=52,
        num_key_value_heads=2,
        decoder_sparse_step=2,
        moe_intermediate_size=28,
        num_local_experts=19,
        num_experts_per_tok=5,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
        mistakes=setting_mistakes(norm_topk_prob=True, num_experts_per_tok=2),
    ),
}
