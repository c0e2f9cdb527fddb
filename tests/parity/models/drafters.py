"""EAGLE-3 heads in the published layouts, and the models that they draft for."""

import random

from tests.parity.models import tensors
from tests.parity.models.model import Model, decoder_config
from tests.parity.models.tensors import Tensor, linear, norms


def layer_config(config):
    return config.get("transformer_layer_config", config)


def target_layers(config, layers):
    """The layers of the target whose inputs a head reads."""
    key = "eagle_aux_hidden_state_layer_ids"
    if outputs := config.get("eagle_config", {}).get(key):
        return [layer + 1 for layer in outputs]
    return config.get(key, [2, layers // 2, layers - 3])


def _first_layer(config):
    hidden = config["hidden_size"]
    for tensor in tensors.llama_layer(config, tensors.dense_mlp(config)):
        if tensor.name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")):
            shape, deviation = (tensor.shape[0], 2 * hidden), tensor.deviation / 2**0.5
            tensor = tensor._replace(shape=shape, deviation=deviation)
        yield tensor
    yield from norms(hidden, "hidden_norm")


def _token_map(draft_tokens, vocabulary):
    """Of Python's generators only random() is fixed for all versions."""
    draw = random.Random(0).random
    kept = sorted(sorted(range(vocabulary), key=lambda _: draw())[:draft_tokens])
    offsets = [token - index for index, token in enumerate(kept)]
    yield Tensor("d2t", (draft_tokens,), dtype="I64", numbers=offsets)
    yield Tensor("t2d", (vocabulary,), dtype="U8", numbers=[i in kept for i in range(vocabulary)])


def _layout(model):
    config, layers = model.config, layer_config(model.config)
    hidden, vocabulary = layers["hidden_size"], layers["vocab_size"]
    target_hidden = config.get("target_hidden_size") or hidden
    parts = len(target_layers(config, 0))
    is_from_speculators = "transformer_layer_config" in config
    if is_from_speculators or target_hidden != hidden:
        yield Tensor("embed_tokens.weight", (vocabulary, hidden), 0, 1)
    yield from linear("fc", hidden, parts * target_hidden)
    if config.get("norm_before_fc"):
        yield from norms(parts * target_hidden, "input_norm")
    if config.get("fc_norm"):
        yield from norms(target_hidden, *(f"fc_norm.{part}" for part in range(parts)))
    first = "layers.0." if is_from_speculators else "midlayer."
    yield from tensors.within(first, _first_layer(layers))
    for index in range(1, layers["num_hidden_layers"]):
        layer = tensors.llama_layer(layers, tensors.dense_mlp(layers))
        yield from tensors.within(f"layers.{index}.", layer)
    yield from norms(hidden, "norm")
    yield from linear("lm_head", config["draft_vocab_size"], hidden, tensors.LOGIT_DEVIATION)
    if config["draft_vocab_size"] < vocabulary:
        yield from _token_map(config["draft_vocab_size"], vocabulary)


def _llama(hidden, heads, kv_heads, layers, **rest):
    sizes = {"num_key_value_heads": kv_heads, "num_hidden_layers": layers}
    return decoder_config("Llama", hidden, heads, intermediate=56, **sizes | rest)


_QWEN3_LAYERS = _llama(72, 2, 1, 2, model_type="qwen3", head_dim=24, rope_theta=500.0)
del _QWEN3_LAYERS["architectures"]

TARGETS = {
    "llama-8-layers": Model(_llama(72, 6, 2, layers=8)),
    "llama-3-layers": Model(_llama(64, 4, 1, layers=3)),
}
HEADS = {
    "eagle3-authors": Model(_llama(72, 6, 3, 1, draft_vocab_size=200), _layout),
    "eagle3-speculators": Model(
        {
            "architectures": ["Eagle3DraftModel"],
            "speculators_model_type": "eagle3",
            "transformer_layer_config": _QWEN3_LAYERS,
            "draft_vocab_size": 331,
            "eagle_aux_hidden_state_layer_ids": [0, 3, 4, 8],
            "norm_before_residual": True,
            "fc_norm": True,
            "norm_output": True,
            "target_hidden_size": None,
        },
        _layout,
    ),
    "eagle3-specforge": Model(
        _llama(
            64,
            4,
            2,
            1,
            architectures=["LlamaForCausalLMEagle3"],
            draft_vocab_size=130,
            eagle_config={"eagle_aux_hidden_state_layer_ids": [0, 1], "use_aux_hidden_state": True},
            norm_before_fc=True,
        ),
        _layout,
    ),
    # The speculators library cannot run this one, which is narrower than its target.
    "eagle3-narrow": Model(
        _llama(40, 4, 2, 1, draft_vocab_size=331, target_hidden_size=72), _layout
    ),
}
MODELS = TARGETS | HEADS
