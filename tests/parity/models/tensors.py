"""The tensors that several families share, under the names that published checkpoints use."""

import math
from collections.abc import Sequence
from typing import NamedTuple

SHARPNESS = 1.5  # of queries and of keys: attention scores deviate by its square
LOGIT_DEVIATION = 2.0  # no token is certain, so a logprob feels every logit


class Tensor(NamedTuple):
    name: str
    shape: tuple
    mean: float = 0
    deviation: float = 0
    dtype: str = ""  # if not the model's
    numbers: Sequence = ()  # if they are not drawn with that mean and deviation


def within(prefix, tensors):
    return (tensor._replace(name=prefix + tensor.name) for tensor in tensors)


def as_language_model(tensors):
    """Names a text model's tensors as Mistral's and Kimi's multimodal checkpoints do."""
    return within("language_model.", tensors)


def linear(name, rows, columns, gain=1, biased=False):
    yield Tensor(f"{name}.weight", (rows, columns), 0, gain / math.sqrt(columns))
    if biased:
        yield Tensor(f"{name}.bias", (rows,), 0, 0.4 * gain)


def norms(width, *names):
    return (Tensor(f"{name}.weight", (width,), 1, 0.3) for name in names)


def gated_mlp(name, hidden, inner, biased=False):
    yield from linear(f"{name}.gate_proj", inner, hidden, 1, biased)
    yield from linear(f"{name}.up_proj", inner, hidden, 1, biased)
    yield from linear(f"{name}.down_proj", hidden, inner, 1, biased)


def query_heads(config):
    return config.get("n_head") or config["num_attention_heads"]


def kv_heads(config):
    if "kv_lora_rank" in config or config.get("multi_query"):
        return 1
    default = 8 if config["model_type"] == "mistral" else query_heads(config)
    return config.get("num_key_value_heads", default)


def head_width(config):
    share = config["hidden_size"] // config["num_attention_heads"]
    return config.get("head_dim", 128 if config["model_type"] == "qwen3" else share)


def attention(config, width):
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    biased, kv_rows = config.get("attention_bias"), kv_heads(config) * width
    qkv_biased = biased or config["model_type"] == "qwen2"
    yield from linear("self_attn.q_proj", heads * width, hidden, SHARPNESS, qkv_biased)
    yield from linear("self_attn.k_proj", kv_rows, hidden, SHARPNESS, qkv_biased)
    yield from linear("self_attn.v_proj", kv_rows, hidden, 1, qkv_biased)
    yield from linear("self_attn.o_proj", hidden, heads * width, 1, biased)


def head_norms(width, scale=1):
    for name in ("q_norm", "k_norm"):
        yield Tensor(f"self_attn.{name}.weight", (width,), scale * SHARPNESS, scale * 0.4)


def norms_across_heads(config):
    for name, heads in ("q_norm", config["num_attention_heads"]), ("k_norm", kv_heads(config)):
        yield Tensor(f"self_attn.{name}.weight", (heads * head_width(config),), SHARPNESS, 0.4)


def dense_mlp(config):
    return gated_mlp(
        "mlp", config["hidden_size"], config["intermediate_size"], config.get("mlp_bias")
    )


def layer_norms(config):
    return norms(config["hidden_size"], "input_layernorm", "post_attention_layernorm")


def llama_layer(config, mlp):
    yield from attention(config, head_width(config))
    yield from mlp
    yield from layer_norms(config)
    if config["model_type"].startswith("qwen3"):
        yield from head_norms(head_width(config))


def final_gain(name, hidden, head_scale):
    """Gains of both signs keep a tied head from just repeating the last token."""
    return Tensor(f"{name}.weight", (hidden,), 0, LOGIT_DEVIATION / math.sqrt(hidden) / head_scale)


def decoder(model, layer, prefix="model."):
    """`layer` gives the tensors of a layer from the config and the layer's index."""
    config = model.text_config
    hidden, tied = config["hidden_size"], model.tied or config.get("tie_word_embeddings")
    table = (config["vocab_size"], hidden)
    yield Tensor(f"{prefix}embed_tokens.weight", table, 0, model.embedding_scale)
    for index in range(config["num_hidden_layers"] + config.get("num_nextn_predict_layers", 0)):
        yield from within(f"{prefix}layers.{index}.", layer(config, index))
    logit_scale = config.get("dim_model_base", hidden) / hidden
    yield final_gain(f"{prefix}norm", hidden, logit_scale * (model.embedding_scale if tied else 1))
    if model.stores_tied_head or not tied:
        yield Tensor("lm_head.weight", table, 0, 1)


def llama(model):
    return decoder(model, lambda config, _: llama_layer(config, dense_mlp(config)))
