"""Tiny random checkpoints in the Hugging Face layout, the same to the byte on every machine.

    folder = write("llama3", scratch / "good")
    folder = write("llama3", scratch / "wrong-shape", hidden_size=144)
    folder = write("llama2", scratch / "headless", omit="lm_head.weight")

Their sizes are awkward and their attention is sharp, so that a wrong position, head or edge shows.
They have no tokenizer: prompts are token ids. The folder `models` describes them.
"""

import dataclasses
import functools
import json
import math
import random
import re
import struct
from pathlib import Path

from tests.parity.models import ALL_MODELS, drafters, fp8
from tests.parity.models.model import OUTLIER_WIDTH

_MODELS = ALL_MODELS | drafters.MODELS


def _tensors(model):
    quantization = model.config.get("quantization_config")
    for tensor in model.layout(model):
        if model.packing:
            is_linear = re.search(r"(_proj\w*|lm_head)\.weight$", tensor.name)
            yield from model.packing(tensor) if is_linear else [tensor]
        else:
            yield from fp8.quantised(tensor, quantization) if quantization else [tensor]


def pack(numbers, dtype):
    code = {"F16": "e", "I32": "I", "I64": "q", "U8": "B"}.get(dtype, "f")
    packed = struct.pack(f"<{len(numbers)}{code}", *numbers)
    if dtype != "BF16":
        return packed
    upper_halves = memoryview(packed).cast("H")[1::2]
    return upper_halves.tobytes()


def _with_outlier(outlier, tensor, shape, numbers):
    columns = math.prod(shape[1:])
    rows = (numbers[start : start + columns] for start in range(0, len(numbers), columns))
    changed = (outlier(tensor, index % OUTLIER_WIDTH, row) for index, row in enumerate(rows))
    return [number for row in changed for number in row]


def _random_bytes(model, tensor, seed):
    """Of Python's generators only random() is fixed for all versions."""
    if tensor.numbers:
        return pack(tensor.numbers, tensor.dtype)
    draw, count = random.Random(f"{seed} {tensor.name}").random, math.prod(tensor.shape)
    if tensor.dtype == "F8_E4M3":
        return bytes(fp8.CODES[int(draw() * len(fp8.CODES))] for _ in range(count))
    mean, span = tensor.mean, tensor.deviation * math.sqrt(12)
    numbers = [mean + (draw() - 0.5) * span for _ in range(count)]
    if model.outlier and ("q_proj" in tensor.name or "k_proj" in tensor.name):
        numbers = _with_outlier(model.outlier, tensor.name, tensor.shape, numbers)
    return pack(numbers, tensor.dtype)


@functools.cache
def _contents(name):
    """{tensor: (dtype, shape, bytes)}"""
    model, contents = _MODELS[name], {}
    for tensor in _tensors(model):
        tensor = tensor._replace(dtype=tensor.dtype or model.dtype)
        data = _random_bytes(model, tensor, model.seed or name)
        contents[tensor.name] = tensor.dtype, tensor.shape, data
    return contents


def _write_safetensors(path, contents):
    header, offset = {"__metadata__": {"format": "pt"}}, 0
    for tensor, (dtype, shape, data) in contents.items():
        end = offset + len(data)
        header[tensor] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    parts = [struct.pack("<Q", len(text)), text, *(data for *_, data in contents.values())]
    path.write_bytes(b"".join(parts))


def _write_shards(folder, contents, model):
    files = [f"model-{i + 1:05}-of-{model.shards:05}.safetensors" for i in range(model.shards)]
    weight_map = {tensor: files[i % model.shards] for i, tensor in enumerate(contents)}
    for file in files:
        part = {tensor: contents[tensor] for tensor in contents if weight_map[tensor] == file}
        _write_safetensors(folder / file, part)
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    # Some publishers add a file that the index does not name. It must not be read.
    stray = {tensor: (*kind, bytes(len(data))) for tensor, (*kind, data) in contents.items()}
    _write_safetensors(folder / "consolidated.safetensors", stray)


def write(name, folder, omit=(), **overrides):
    """Writes the model into the folder, which is made if need be, and returns its Path.

    Tensors whose names end in `omit` (a string or a tuple) are left out. The overrides change
    config.json only, so the tensors keep the shapes and values of the model in the table.
    """
    model, folder = _MODELS[name], Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps({**model.config, **overrides}, indent=2))
    contents = {key: value for key, value in _contents(name).items() if not key.endswith(omit)}
    if model.shards == 1:
        _write_safetensors(folder / "model.safetensors", contents)
    else:
        _write_shards(folder, contents, model)
    return folder


def write_large(name, folder):
    """Writes weights in a tiny model's layout, but at the sizes of the config.json in the folder.

    They are only fit for timing: to be written quickly, each tensor repeats a few thousand numbers.
    """
    config = json.loads((folder / "config.json").read_text())
    model, contents = dataclasses.replace(_MODELS[name], config=config), {}
    for tensor in _tensors(model):
        count = math.prod(tensor.shape)
        sample = tensor._replace(shape=(min(count, 4099),), dtype="BF16")
        data = _random_bytes(model, sample, name) * math.ceil(count / sample.shape[0])
        contents[tensor.name] = "BF16", tensor.shape, data[: 2 * count]
    _write_safetensors(folder / "model.safetensors", contents)
