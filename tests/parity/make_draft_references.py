"""Writes the references of test_drafters.py, with transformers 5 and the speculators library.

    python -m tests.parity.make_draft_references [DRAFTER...]

The built program supplies only the tokens, which depend on its sampler's noise and on no logit.
"""

import copy
import importlib.metadata
import json
import sys
import tempfile

import torch
from safetensors.torch import load_file
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from transformers.modeling_layers import MtpLayer, MtpModel

from tests.parity import networks, reference
from tests.parity.models import drafters
from tests.parity.test_drafters import DRAFT_COUNTS, TARGETS, prompt_of, run_drafter, write_pair

HEAD_FLAGS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")


def layer_inputs(target, tokens):
    """The input of each of the target's layers, and then of its final norm."""
    inputs = []
    hooks = [
        module.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
        for module in [*target.model.layers, target.model.norm]
    ]
    target(tokens, use_cache=False)
    for hook in hooks:
        hook.remove()
    return inputs


def load_eagle3(folder, target):
    config = json.loads((folder / "config.json").read_text())
    layers = drafters.target_layers(config, target.config.num_hidden_layers)
    settings = Eagle3SpeculatorConfig(
        transformer_layer_config=drafters.layer_config(config),
        draft_vocab_size=config["draft_vocab_size"],
        eagle_aux_hidden_state_layer_ids=layers,
        **{flag: config[flag] for flag in HEAD_FLAGS if flag in config},
    )
    settings.transformer_layer_config._attn_implementation = "eager"
    head = Eagle3DraftModel(settings)
    stored = load_file(folder / "model.safetensors")
    weights = {name.replace("midlayer.", "layers.0."): value for name, value in stored.items()}
    report = head.load_state_dict(
        {"embed_tokens.weight": target.model.embed_tokens.weight} | weights, strict=False
    )
    assert not report.unexpected_keys and all("verifier" in key for key in report.missing_keys)
    return head.to(target.dtype).eval()


def eagle3_logits(head, target, tokens, depth):
    """The library's steps of training-time test are the drafts, given the tokens before each."""
    inputs, steps = layer_inputs(target, tokens[:, :-1]), []
    hook = head.lm_head.register_forward_hook(lambda _, __, logits: steps.append(logits))
    states = torch.cat([inputs[layer] for layer in head.target_layer_ids], dim=-1)
    head(states, tokens[:, 1:], torch.zeros_like(tokens[:, 1:]), ttt_steps=depth)
    hook.remove()
    return steps[-1][0, -depth]


class HybridMtp(torch.nn.Module):
    """transformers does not load the hybrids' MTP layers, so this builds one from its parts."""

    NAMES = {
        "mtp.pre_fc_norm_embedding.": "enorm.",
        "mtp.pre_fc_norm_hidden.": "hnorm.",
        "mtp.fc.": "eh_proj.",
        "mtp.layers.0.": "mtp_block.",
        "mtp.norm.": "post_norm.",
    }

    def __init__(self, folder, target):
        super().__init__()
        self.body, config = target.model, copy.deepcopy(target.config)
        config.layer_types = ["full_attention"]
        self.layer = MtpLayer(config, type(self.body.layers[0]), type(self.body.norm), 0)
        weights = {
            name.replace(stored, own): value
            for file in folder.glob("model*.safetensors")
            for name, value in load_file(file).items()
            for stored, own in self.NAMES.items()
            if name.startswith(stored)
        }
        if count := getattr(config, "num_experts", 0):
            experts = "mtp_block.mlp.experts"
            gate, up, down = (
                torch.stack([weights.pop(f"{experts}.{i}.{part}.weight") for i in range(count)])
                for part in ("gate_proj", "up_proj", "down_proj")
            )
            weights[f"{experts}.gate_up_proj"] = torch.cat([gate, up], dim=1)
            weights[f"{experts}.down_proj"] = down
        self.layer.load_state_dict(weights)
        self.layer.to(target.dtype).eval()

    def forward_layer(self, _, states, positions, cache, input_ids):
        """As MtpModel's. Text has the same position on all three axes of multimodal RoPE."""
        is_multimodal = hasattr(self.body.rotary_emb, "mrope_section")
        axes = positions.expand(3, -1, -1) if is_multimodal else positions
        rotations = self.body.rotary_emb(states, axes)
        mask = torch.full([positions.shape[1]] * 2, -torch.inf, dtype=states.dtype).triu(1)
        embedded = self.body.embed_tokens(input_ids)
        return self.layer(embedded, states, rotations, mask[None, None], positions, cache)


def load_mtp(folder, target):
    if "linear_attention" in (getattr(target.config, "layer_types", None) or ()):
        return HybridMtp(folder, target)
    target._keys_to_ignore_on_load_unexpected = [rf"layers\.{target.config.num_hidden_layers}\."]
    if target.config.model_type == "glm4_moe_lite":  # its config class describes no MTP layer
        target.config.update({"num_mtp_layers": 1, "mtp_mlp_layer_types": ["sparse"]})
    return MtpModel.from_pretrained(target).to(target.dtype).eval()


def mtp_logits(head, target, tokens, depth):
    """Each draft appends the layer's own last output to the hidden states."""
    states = target.model(tokens[:, :-depth], use_cache=False).last_hidden_state
    for _ in range(depth):
        length = states.shape[1]
        positions = torch.arange(1, length + 1)[None]
        output = head.forward_layer(0, states, positions, None, input_ids=tokens[:, 1 : length + 1])
        states = torch.cat([states, output[:, -1:]], dim=1)
    return target.lm_head(states[0, -1])


def logits_of_steps(name, pair, dtype, tokens, steps):
    load, logits_of = (
        (load_mtp, mtp_logits) if name.endswith("mtp") else (load_eagle3, eagle3_logits)
    )
    target = networks.load(pair[0], dtype)
    head = load(pair[1], target)
    for step in steps:
        known = [*(prompt_of(name) + tokens)[: step["position"] + 1], *step["drafts"][:-1]]
        logits = logits_of(head, target, torch.tensor([known]), len(step["drafts"]))
        yield [round(logit, 4) for logit in logits[: len(step["logits"])].tolist()]


def make(name, scratch):
    pair, steps = write_pair(name, scratch), {}
    for drafts in DRAFT_COUNTS:
        tokens, both = run_drafter(pair, prompt_of(name), drafts)
        tokens, steps[drafts] = tokens[: len(tokens) // 2], both[: len(both) // 2]
    every_step = [step for drafts in DRAFT_COUNTS for step in steps[drafts]]
    exact = list(logits_of_steps(name, pair, torch.float32, tokens, every_step))
    rounded = logits_of_steps(name, pair, torch.bfloat16, tokens, every_step)
    errors = []
    for step, logits, rounded_logits in zip(every_step, exact, rounded, strict=True):
        step["logits"] = logits
        errors += reference.differences(rounded_logits, logits)
    libraries = ["transformers", "torch", *([] if name.endswith("mtp") else ["speculators"])]
    return {
        "made_with": ", ".join(f"{lib} {importlib.metadata.version(lib)}" for lib in libraries),
        "bf16_error": {key: round(size, 5) for key, size in reference.sizes(errors).items()},
        "models": [reference.digest(folder) for folder in pair],
        "tokens": tokens,
        "steps": steps,
    }


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for drafter in sys.argv[1:] or TARGETS:
        with tempfile.TemporaryDirectory() as folder:
            text = json.dumps(make(drafter, folder), separators=(",", ":"))
        reference.file_of(drafter).write_text(text.replace('{"position"', '\n{"position"') + "\n")
