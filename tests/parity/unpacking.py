"""Dequantises a checkpoint's matrices to fp32, each 4-bit packing with its makers' own code.

    pip install --no-deps autoawq auto-gptq
    pip install compressed-tensors

AutoGPTQ also installs a package `tests`, which hides this one. Delete it from site-packages.
"""

import functools
import importlib.util
import re
from pathlib import Path

import torch

from tests.parity.models import fp8


@functools.cache
def _makers_file(package, path):
    """Imports one file, since the whole of AutoAWQ or AutoGPTQ needs an older transformers."""
    folder = Path(importlib.util.find_spec(package).origin).parent
    spec = importlib.util.spec_from_file_location(f"{package}_{Path(path).stem}", folder / path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _awq(parts, quantization):
    dequantise = _makers_file("awq", "utils/packing_utils.py").dequantize_gemm
    group = len(parts["qweight"]) // len(parts["scales"])
    return dequantise(
        parts["qweight"], parts["qzeros"], parts["scales"].float(), quantization["bits"], group
    ).T


def _gptq(parts, quantization):
    """Runs AutoGPTQ's layer on the identity matrix."""
    columns, rows = 8 * len(parts["qweight"]), parts["qweight"].shape[1]
    consecutive = torch.arange(columns, dtype=torch.int32) // quantization["group_size"]
    group_indices, zeros = parts.get("g_idx", consecutive), parts["qzeros"]
    if quantization.get("checkpoint_format") == "gptq_v2":  # AutoGPTQ stores each zero point less 1
        zeros = sum((((zeros >> shift) - 1) & 15) << shift for shift in range(0, 32, 4))
    group = int((group_indices == 0).sum())
    is_plain = torch.equal(group_indices, torch.arange(columns) // group) and columns % group == 0
    name = "qlinear_cuda_old" if is_plain else "qlinear_cuda"
    layer = _makers_file("auto_gptq", f"nn_modules/qlinear/{name}.py").QuantLinear(
        4, group, columns, rows, bias=False
    )
    layer.qweight, layer.qzeros = parts["qweight"], zeros
    layer.scales, layer.g_idx = parts["scales"].float(), group_indices
    return layer(torch.eye(columns)).T


def _compressed_int4(parts):
    from compressed_tensors.compressors.pack_quantized import base, helpers
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    shape, groups = torch.Size(parts["weight_shape"]), parts["weight_scale"].shape[1]
    size = {"group_size": shape[1] // groups} if groups > 1 else {"strategy": "channel"}
    weights = QuantizationArgs(num_bits=4, symmetric="weight_zero_point" not in parts, **size)
    # The package no longer reads g_idx. It used to sort the columns by it, and unsort the result.
    order = parts.get("weight_g_idx", torch.arange(shape[1])).argsort()
    elements = helpers.unpack_from_int32(parts["weight_packed"], 4, shape)[:, order]
    parts = parts | {
        "weight_packed": helpers.pack_to_int32(elements, 4),
        "weight_scale": parts["weight_scale"].float(),
    }
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    return base.PackedQuantizationCompressor.decompress(parts, scheme)["weight"][:, order.argsort()]


def _compressed_mxfp4(parts):
    from compressed_tensors.compressors.mxfp4.base import MXFP4PackedCompressor
    from compressed_tensors.quantization import preset_name_to_scheme

    scheme = preset_name_to_scheme("MXFP4A16", ["Linear"])
    return MXFP4PackedCompressor.decompress(parts, scheme)["weight"]


def _fp8(parts, quantization):
    """Activations are not quantised, so input scales go."""
    weight, scales = (
        parts["weight"].float(),
        parts.get("weight_scale_inv", parts.get("weight_scale")),
    )
    if scales is None:
        return weight
    block = fp8.block_shape(quantization, weight.shape)
    rows, columns = (torch.arange(weight.shape[axis]) // block[axis] for axis in (0, 1))
    scales = torch.atleast_1d(scales.float())
    return weight * scales.reshape(len(scales), -1)[rows][:, columns]


def _matrix(parts, quantization):
    if "qweight" in parts:
        return (_awq if quantization["quant_method"] == "awq" else _gptq)(parts, quantization)
    if "weight_packed" in parts:
        return (_compressed_int4 if "weight_shape" in parts else _compressed_mxfp4)(parts)
    return _fp8(parts, quantization)


def _mxfp4_blocks(module, blocks, scales, is_fused):
    """Yields a module's matrix, its fused experts, or else each of its experts' matrices."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors as dequantise

    if is_fused:
        yield module, dequantise(blocks, scales, dtype=torch.float32)
        return
    if blocks.dim() == 3:
        yield f"{module}.weight", dequantise(blocks[None], scales[None], dtype=torch.float32)[0].T
        return
    for expert, matrix in enumerate(dequantise(blocks, scales, dtype=torch.float32)):
        yield f"{module.replace('.experts.', f'.experts.{expert}.')}.weight", matrix.T


def dequantise(stored, quantization):
    """Returns the tensors of the same model without quantisation."""
    weights, modules = {}, {}
    is_fused = any(name.endswith("gate_up_proj_blocks") for name in stored)
    for name, tensor in stored.items():
        module, _, part = name.rpartition(".")
        if name.endswith("_blocks"):
            module = name.removesuffix("_blocks")
            weights |= _mxfp4_blocks(module, tensor, stored[f"{module}_scales"], is_fused)
        elif re.fullmatch(r"weight.*|qweight|qzeros|scales|g_idx", part):
            modules.setdefault(module, {})[part] = tensor
        elif "_scale" not in name:
            weights[name] = tensor
    for module, parts in modules.items():
        if parts.keys() & {"weight", "qweight", "weight_packed"}:
            weights[f"{module}.weight"] = _matrix(parts, quantization)
    return {name: tensor.float().contiguous() for name, tensor in weights.items()}
