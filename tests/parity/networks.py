"""Loads a checkpoint into transformers, for make_reference.py."""

import json
import re
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.parity import reference, unpacking


def _dequantise(folder, config, into):
    """Writes the same model in fp32."""
    quantization, stored = config.pop("quantization_config"), {}
    for file in folder.glob("model*.safetensors"):
        stored |= load_file(file)
    weights = unpacking.dequantise(stored, quantization)
    save_file(weights, into / "model.safetensors", {"format": "pt"})
    if config["model_type"] == "kimi_k2":  # its publisher runs it as this class
        config["model_type"] = "deepseek_v3"
    (into / "config.json").write_text(json.dumps(config))
    return into


def _fix_dynamic_rope(network):
    """Dynamic RoPE remembers the longest sequence so far. This makes it forget before each call,
    and shows it the longest possible sequence before any that is past the original length."""
    original = network.config.max_position_embeddings
    longest = int(original * network.config.rope_parameters["factor"])

    def prepare(rope, arguments, keywords):
        states, positions = arguments[0], keywords["position_ids"]
        for position in 0, (longest - 1 if positions.max() >= original else 0):
            rope.forward(states, torch.tensor([[position]]))

    network.model.rotary_emb.register_forward_pre_hook(prepare, with_kwargs=True)


def load(model, dtype=torch.float32, whole=True):
    """A folder or a hub name. Unless it is `whole`, a missing tensor gets its initial value."""
    config = json.loads((model / "config.json").read_text()) if isinstance(model, Path) else {}
    # Of the attention implementations on a CPU, only this one caps scores.
    options = {"attn_implementation": "eager"} if config.get("attn_logit_softcapping") else {}
    if any("experts" in key for key in config.get("text_config", config)):
        options["experts_implementation"] = "eager"  # the grouped one refuses awkward sizes
    is_only_multimodal = config.get("model_type") in ("kimi_k25", "mistral3")
    auto = "AutoModelForImageTextToText" if is_only_multimodal else "AutoModelForCausalLM"
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        if "quantization_config" in config:
            model = _dequantise(model, config, Path(scratch))
        network, report = getattr(transformers, auto).from_pretrained(
            model, dtype=dtype, output_loading_info=True, **options
        )
    missing = [
        name for name in report["missing_keys"] if not re.search(r"vision|\.mm_|projector", name)
    ]
    assert not (whole and missing), f"{model} lacks {missing}"
    if (config.get("rope_scaling") or {}).get("rope_type") == "dynamic":
        _fix_dynamic_rope(network)
    return network.eval()


def load_rounded(model):
    """The network whose error sets the tolerance, which is usually the model in bf16. Pythia is off
    by whole nats in bf16, so its only error is the rounding of its matrices."""
    if model != reference.REAL_PYTHIA:
        return load(model, torch.bfloat16)
    network = load(model)
    for parameter in network.parameters():
        if parameter.dim() == 2:
            parameter.data = parameter.data.bfloat16().float()
    return network
