"""GLM-4.5 and MiniMax-M2, which have DeepSeek-V3's router but not its attention."""

from tests.parity.models import experts, latent, tensors
from tests.parity.models.model import Model, decoder_config, omissions, setting_mistakes


def _glm_layer(config, index):
    width = config["head_dim"]
    for tensor in tensors.attention(config, width):
        if not tensor.name.endswith("o_proj.bias"):
            yield tensor
    yield from tensors.head_norms(width)
    yield from latent.after_attention(config, index)


def _minimax_layer(config, _):
    bias = tensors.Tensor("e_score_correction_bias", (config["num_local_experts"],), 0, 0.15, "F32")
    mlp = tensors.within("block_sparse_moe.", [bias, *experts.mixtral_mlp(config)])
    yield from tensors.llama_layer(config, mlp)
    yield from tensors.norms_across_heads(config)


MODELS = {
    "glm4-moe": Model(
        decoder_config(
            "Glm4Moe",
            model_type="glm4_moe",
            hidden=62,
            heads=6,
            intermediate=70,
            num_key_value_heads=2,
            head_dim=24,
            attention_bias=True,
            use_qk_norm=True,
            first_k_dense_replace=1,
            num_nextn_predict_layers=1,
            moe_intermediate_size=36,
            n_routed_experts=6,
            n_shared_experts=1,
            num_experts_per_tok=2,
            routed_scaling_factor=2.5,
        ),
        lambda model: tensors.decoder(model, _glm_layer),
        prompt_tokens=experts.ROUTED_PROMPT_TOKENS,
        mistakes={
            **setting_mistakes(use_qk_norm=False, attention_bias=False, partial_rotary_factor=1.0),
            **setting_mistakes(norm_topk_prob=False, routed_scaling_factor=1.0),
            **omissions("e_score_correction_bias"),
        },
    ),
    # On three and on five ranks some share a KV head, which its norm must count once.
    "minimax-m2": Model(
        decoder_config(
            "MiniMaxM2",
            model_type="minimax_m2",
            hidden=58,
            heads=6,
            intermediate=40,
            num_key_value_heads=2,
            head_dim=24,
            rotary_dim=12,
            num_local_experts=5,
            num_experts_per_tok=2,
            bos_token_id=1,
            eos_token_id=2,
        ),
        lambda model: tensors.decoder(model, _minimax_layer),
        prompt_tokens=experts.ROUTED_PROMPT_TOKENS,
        mistakes={
            **setting_mistakes(rotary_dim=24, rope_theta=1e4),
            **omissions("q_norm.weight", "k_norm.weight", "e_score_correction_bias"),
        },
    ),
}
