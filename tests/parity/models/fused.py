"""The families that store projections fused: GPT-2, GPTBigCode, GPT-NeoX, Phi-3 and Phi-4."""

import functools

from tests.parity.models import tensors
from tests.parity.models.model import (
    Model,
    decoder_config,
    long_rope,
    long_rope_mistakes,
    omissions,
    setting_mistakes,
)
from tests.parity.models.tensors import SHARPNESS, Tensor, linear


def _gpt_layer(config):
    hidden = config["n_embd"]
    inner = config.get("n_inner") or 4 * hidden
    kv_rows = tensors.kv_heads(config) * hidden // config["n_head"]
    for name in ("ln_1", "ln_2"):
        yield from tensors.norms(hidden, name)
        yield Tensor(f"{name}.bias", (hidden,), 0, 0.3)
    for name, rows, columns, gain in [
        ("attn.c_attn", hidden + 2 * kv_rows, hidden, SHARPNESS),
        ("attn.c_proj", hidden, hidden, 1 / SHARPNESS),
        ("mlp.c_fc", inner, hidden, 1),
        ("mlp.c_proj", hidden, inner, 1),
    ]:
        for tensor in linear(name, rows, columns, gain, biased=True):
            transposed = config["model_type"] == "gpt2"
            yield tensor._replace(shape=tensor.shape[::-1]) if transposed else tensor
    if config["model_type"] == "gpt2":  # the causal mask, which nobody reads
        yield Tensor("attn.bias", (1, 1, config["n_positions"], config["n_positions"]), 1, 0)


def _gpt(model, prefix):
    config, hidden = model.config, model.config["n_embd"]
    yield Tensor(f"{prefix}wte.weight", (config["vocab_size"], hidden), 0, 1)
    yield Tensor(f"{prefix}wpe.weight", (config["n_positions"], hidden), 0, 0.7)
    for index in range(config["n_layer"]):
        yield from tensors.within(f"{prefix}h.{index}.", _gpt_layer(config))
    gain = tensors.final_gain(f"{prefix}ln_f", hidden, 1)
    yield gain
    yield Tensor(f"{prefix}ln_f.bias", (hidden,), 0, 0.3 * gain.deviation)


def _gpt_config(model_type, architecture, **rest):
    return {
        "model_type": model_type,
        "architectures": [architecture],
        "n_layer": 2,
        "n_positions": 102,  # the longest path needs them all
        "vocab_size": 331,
        "bos_token_id": 0,
        "eos_token_id": 0,
        **rest,
    }


def _bigcode(dtype, mistakes, **settings):
    config = _gpt_config("gpt_bigcode", "GPTBigCodeForCausalLM", **settings)
    return Model(config, functools.partial(_gpt, prefix="transformer."), dtype, mistakes=mistakes)


def _neox_layer(config):
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    biased = config.get("attention_bias", True)
    for name in ("input_layernorm", "post_attention_layernorm"):
        yield from tensors.norms(hidden, name)
        yield Tensor(f"{name}.bias", (hidden,), 0, 0.3)
    yield from linear("attention.query_key_value", 3 * hidden, hidden, SHARPNESS, biased)
    yield from linear("attention.dense", hidden, hidden, 1 / SHARPNESS, biased)
    yield from linear("mlp.dense_h_to_4h", inner, hidden, biased=True)
    yield from linear("mlp.dense_4h_to_h", hidden, inner, biased=True)
    # Pythia stores its causal mask, which nobody reads.
    yield Tensor("attention.bias", (1, 1, 2, 2), dtype="U8", numbers=(1, 0, 1, 1))
    yield Tensor("attention.masked_bias", (), -1e4, 0)


def _neox_layout(model):
    config, hidden = model.config, model.config["hidden_size"]
    yield Tensor("gpt_neox.embed_in.weight", (config["vocab_size"], hidden), 0, 1)
    for index in range(config["num_hidden_layers"]):
        yield from tensors.within(f"gpt_neox.layers.{index}.", _neox_layer(config))
    gain = tensors.final_gain("gpt_neox.final_layer_norm", hidden, 1)
    yield gain
    yield Tensor("gpt_neox.final_layer_norm.bias", (hidden,), 0, 0.3 * gain.deviation)
    yield Tensor("embed_out.weight", (config["vocab_size"], hidden), 0, 1)


def _neox(mistakes, **settings):
    config = decoder_config("GPTNeoX", model_type="gpt_neox", hidden_act="gelu", **settings)
    return Model(config, _neox_layout, mistakes=mistakes)


def _phi_layer(config, _):
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    kv_rows = tensors.kv_heads(config) * tensors.head_width(config)
    yield from linear("self_attn.qkv_proj", hidden + 2 * kv_rows, hidden, SHARPNESS)
    yield from linear("self_attn.o_proj", hidden, hidden, 1 / SHARPNESS)
    yield from linear("mlp.gate_up_proj", 2 * inner, hidden)
    yield from linear("mlp.down_proj", hidden, inner)
    yield from tensors.layer_norms(config)


def _phi(mistakes, **settings):
    config = decoder_config("Phi3", eos_token_id=2, pad_token_id=2, **settings)
    return Model(config, lambda model: tensors.decoder(model, _phi_layer), mistakes=mistakes)


_LONG_ROPE = long_rope(pairs=10)

MODELS = {
    "gpt2-tiny": Model(
        _gpt_config("gpt2", "GPT2LMHeadModel", n_embd=70, n_head=5, activation_function="gelu_new"),
        functools.partial(_gpt, prefix=""),
        dtype="F32",
        mistakes={
            **omissions("wpe.weight", "ln_1.bias", "ln_f.bias", "c_attn.bias", "c_fc.bias"),
            **omissions("attn.c_proj.bias", "mlp.c_proj.bias"),
            **setting_mistakes(scale_attn_by_inverse_layer_idx=True, activation_function="silu"),
        },
    ),
    "bigcode-multi-query": _bigcode(
        "F16",
        n_embd=126,
        n_head=7,
        n_inner=150,
        multi_query=True,
        activation_function="gelu",
        layer_norm_epsilon=0.5,
        mistakes={**omissions("c_attn.bias"), **setting_mistakes(layer_norm_epsilon=1e-5)},
    ),
    "bigcode-multi-head": _bigcode(
        "BF16",
        n_embd=72,
        n_head=4,
        n_inner=None,
        multi_query=False,
        activation_function="gelu_pytorch_tanh",
        mistakes={**omissions("c_attn.bias"), **setting_mistakes(n_head=3)},
    ),
    # Two paths stay below the original length, one crosses it while decoding, one starts past it.
    "phi3": _phi(
        hidden=80,
        heads=4,
        intermediate=92,
        original_max_position_embeddings=48,
        rope_scaling=_LONG_ROPE,
        sliding_window=262144,
        mistakes={
            **long_rope_mistakes(_LONG_ROPE),
            **setting_mistakes(original_max_position_embeddings=47),
            **setting_mistakes(original_max_position_embeddings=49),
        },
    ),
    "phi4": _phi(
        hidden=320,
        heads=20,
        intermediate=44,
        num_key_value_heads=10,
        partial_rotary_factor=0.75,
        rope_theta=250000,
        sliding_window=None,
        tie_word_embeddings=True,
        mistakes=setting_mistakes(partial_rotary_factor=1.0, rope_theta=1e4),
    ),
    "gpt-neox": _neox(
        hidden=100,
        heads=5,
        intermediate=70,
        rotary_pct=0.5,
        rotary_emb_base=300,
        layer_norm_eps=0.25,
        mistakes={
            **setting_mistakes(use_parallel_residual=False, rotary_pct=1.0, rotary_emb_base=1e4),
            **setting_mistakes(layer_norm_eps=1e-5),
            **omissions("dense.bias", "dense_4h_to_h.bias", "post_attention_layernorm.bias"),
        },
    ),
    "gpt-neox-sequential": _neox(
        hidden=80,
        heads=5,
        intermediate=44,
        use_parallel_residual=False,
        attention_bias=False,
        mistakes=setting_mistakes(use_parallel_residual=True, rotary_pct=0.5),
    ),
}
