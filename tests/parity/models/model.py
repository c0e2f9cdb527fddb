"""The description of a tiny test model, and shorthands for writing one."""

from collections.abc import Callable
from dataclasses import dataclass, field

from tests.parity.models import tensors

SLIDING, FULL = "sliding_attention", "full_attention"
OUTLIER_WIDTH = 64  # of the heads of a model with an outlier


@dataclass(frozen=True)
class Model:
    config: dict
    layout: Callable = tensors.llama  # model -> its tensors
    dtype: str = "BF16"  # as safetensors spells it
    shards: int = 1
    tied: bool = False  # without the config saying so
    stores_tied_head: bool = False
    embedding_scale: float = 1.0
    seed: str = ""  # of the tensors, if not the model's name
    # Changes a head's channel: (tensor, channel, its row or its one bias) -> the new numbers.
    outlier: Callable | None = None
    # Quantises a projection or the head: its tensor -> the tensors that the checkpoint has for it.
    packing: Callable | None = None
    # Decoding crosses page edges, and starts before, inside and far past every window.
    prompt_tokens: tuple = (1, 14, 43, 90)
    # Ways to misread the model, which the parity tests must notice: arguments for `write`.
    mistakes: dict = field(default_factory=dict)

    @property
    def text_config(self):
        return self.config.get("text_config", self.config)

    @property
    def query_heads(self):
        return tensors.query_heads(self.text_config)

    def stripes_on(self, ranks):
        """Tells whether that many ranks share a KV head, so that the two KV layouts differ."""
        config = self.text_config
        layers = config.get("per_layer_config", {}).values()
        kv_heads = [layer.get("num_key_value_heads") for layer in layers]
        kv_heads += [config.get("num_global_key_value_heads"), tensors.kv_heads(config)]
        return min(filter(None, kv_heads)) % ranks != 0


def decoder_config(family, hidden, heads, intermediate, **rest):
    return {
        "model_type": family.lower(),
        "architectures": [f"{family}ForCausalLM"],
        "hidden_act": "silu",
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "max_position_embeddings": 256,
        "num_attention_heads": heads,
        "num_hidden_layers": 2,
        "vocab_size": 331,
        **rest,
    }


def wrapped(family, text_config, **rest):
    """The config of a multimodal model around a text model."""
    return {
        "model_type": family.lower(),
        "architectures": [f"{family}ForConditionalGeneration"],
        "text_config": {key: text_config[key] for key in text_config if key != "architectures"},
        **rest,
    }


def long_rope(pairs, **rest):
    return {
        "type": "longrope",
        "short_factor": [1 + pair / 4 for pair in range(pairs)],
        "long_factor": [1.25 + pair for pair in range(pairs)],
        **rest,
    }


def setting_mistakes(**changes):
    return {f"{name} {value}": {name: value} for name, value in changes.items()}


def nested_mistakes(key, settings, **changes):
    return {f"{name} {value}": {key: {**settings, name: value}} for name, value in changes.items()}


def long_rope_mistakes(rope):
    return {
        "always short": {"rope_scaling": rope | {"long_factor": rope["short_factor"]}},
        "always long": {"rope_scaling": rope | {"short_factor": rope["long_factor"]}},
        **nested_mistakes("rope_scaling", rope, attention_factor=1.0),
    }


def omissions(*endings):
    return {f"no {ending}": {"omit": ending} for ending in endings}
