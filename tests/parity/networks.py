"""Loads a checkpoint into transformers, for make_reference.py."""

import json
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.parity import unpacking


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


def load(model, dtype=torch.float32, whole=True):
    """A folder or a hub name. Unless it is `whole`, a missing tensor gets its initial value."""
    config = json.loads((model / "config.json").read_text()) if isinstance(model, Path) else {}
    # Of the attention implementations on a CPU, only this one caps scores.
    options = {"attn_implementation": "eager"} if config.get("attn_logit_softcapping") else {}
    if "num_experts_per_tok" in config.get("text_config", config) or "num_local_experts" in config:
        options["experts_implementation"] = "eager"  # the grouped one refuses awkward sizes
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        if "quantization_config" in config:
            model = _dequantise(model, config, Path(scratch))
        network, report = transformers.AutoModelForCausalLM.from_pretrained(
            model, dtype=dtype, output_loading_info=True, **options
        )
    missing = [
        name for name in report["missing_keys"] if "vision" not in name and ".mm_" not in name
    ]
    assert not (whole and missing), f"{model} lacks {missing}"
    return network.eval()
