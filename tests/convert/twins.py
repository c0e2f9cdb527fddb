"""Tiny models in which some KV heads are copies (twins) of others, so merging is lossless."""

import json
import math
import struct

from tests.parity import checkpoints
from tests.parity.models import ALL_MODELS, tensors

KEY, VALUE = 1, 2  # their places in a fused tensor


def stored(folder):
    """{tensor: (file, dtype, shape, its slice of the file)}"""
    result = {}
    for file in folder.glob("model*.safetensors"):
        data = file.read_bytes()
        start = 8 + struct.unpack("<Q", data[:8])[0]
        for name, entry in json.loads(data[8:start]).items():
            if name != "__metadata__":
                place = slice(*(start + offset for offset in entry["data_offsets"]))
                result[name] = file, entry["dtype"], entry["shape"], place
    return result


def read_rows(file, dtype, shape, place):
    data, count = file.read_bytes()[place], math.prod(shape)
    if dtype == "BF16":
        wide = bytearray(4 * count)
        wide[2::4], wide[3::4] = data[::2], data[1::2]
        data = wide
    numbers = struct.unpack(f"<{count}{'e' if dtype == 'F16' else 'f'}", data)
    return [numbers[at : at + count // shape[0]] for at in range(0, count, count // shape[0])]


def write_rows(file, dtype, _shape, place, rows):
    with file.open("r+b") as output:
        output.seek(place.start)
        output.write(checkpoints.pack([number for row in rows for number in row], dtype))


def _times(factor, row):
    return [factor * number for number in row]


def _disguised(config, part, rows, seed):
    """Returns the head in another basis, of a kind that queries or outputs can compensate."""
    factors = [(-2, 0.5, 1, -1, 2)[(seed + i) % 5] for i in range(len(rows))]
    if part == VALUE or "n_head" in config:
        return list(map(_times, factors, rows[seed:] + rows[:seed]))
    pairs, result = int(len(rows) * config.get("partial_rotary_factor", 1)) // 2, list(rows)
    for i, factor in enumerate(factors[:pairs]):
        first, second = rows[i], rows[pairs + i]
        if config["model_type"].startswith(("qwen3", "gemma3")):  # whose keys have a norm
            factor = math.copysign(2, factor)
        elif (seed + i) % 2:
            first, second = _times(-1, second), first
        result[i], result[pairs + i] = _times(factor, first), _times(factor, second)
    result[2 * pairs :] = reversed(rows[2 * pairs :])
    return result


def _heads(config, tensor, row_count):
    """{KEY or VALUE: the rows of each head}"""
    queries = tensors.query_heads(config)
    count, module = tensors.kv_heads(config), tensor.split(".")[-2]
    if module in ("k_proj", "v_proj"):
        total, numbers = count, {KEY if module == "k_proj" else VALUE: range(count)}
    elif config["model_type"] == "gpt_bigcode":
        total, numbers = 3 * count, {part: range(part, 3 * count, 3) for part in (KEY, VALUE)}
    else:
        total = queries + 2 * count
        numbers = {KEY: range(queries, total - count), VALUE: range(total - count, total)}
    width = row_count // total
    return {part: [slice(n * width, (n + 1) * width) for n in numbers[part]] for part in numbers}


def write(name, folder, groups, disguised):
    """Writes a model that has only `groups` distinct KV heads.

    Twins are adjacent and equal. If `disguised`, they are interleaved, each in its own basis.
    """
    config = ALL_MODELS[name].text_config
    for tensor, entry in stored(checkpoints.write(name, folder)).items():
        kv_modules = ("k_proj.", "v_proj.", "c_attn.")
        if "vision" in tensor or not any(module in tensor for module in kv_modules):
            continue
        transposed = config["model_type"] == "gpt2" and tensor.endswith("weight")
        rows = list(zip(*read_rows(*entry), strict=True)) if transposed else read_rows(*entry)
        for part, heads in _heads(config, tensor, len(rows)).items():
            kinds = [rows[head] for head in heads[:groups]]
            for i, head in enumerate(heads):
                kind = kinds[i % groups if disguised else i * groups // len(heads)]
                rows[head] = _disguised(config, part, kind, i) if disguised else kind
        write_rows(*entry, zip(*rows, strict=True) if transposed else rows)
    return folder
