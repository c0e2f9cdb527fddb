"""The tensors of a 4-bit matrix in each packing.

Their bits are random. Nothing here says what they mean: unpacking.py asks each packing's makers.
"""

import math
import random
import re
from typing import NamedTuple

from tests.parity.models.tensors import Tensor

ZERO_SCALES = 0.04  # of all scales; real checkpoints have some
INT4_RMS, SYMMETRIC_INT4_RMS, E2M1_RMS = 6.5, 4.6, 2.9  # of random elements less their zero points


class Scheme(NamedTuple):
    group: int = 0  # 0: a whole row
    zero_points: bool = True
    # Of the columns: "" leaves them, "input" gives one order to the modules that share an input, as
    # GPTQ does, and "module" gives each module its own.
    order: str = ""


def _draws(seed, count, limit):
    draw = random.Random(seed).random
    return [int(draw() * limit) for _ in range(count)]


def _words(name, shape, nibbles=16):
    """32-bit words of random 4-bit numbers below `nibbles`."""
    digits = "".join(f"{digit:x}" for digit in _draws(name, 8 * math.prod(shape), nibbles))
    words = [int(digits[start : start + 8], 16) for start in range(0, len(digits), 8)]
    return Tensor(name, shape, dtype="I32", numbers=words)


def _bytes(name, shape):
    return Tensor(name, shape, dtype="U8", numbers=_draws(name, math.prod(shape), 256))


def _scales(name, shape, size, dtype):
    """They differ widely, so that a wrong one shows, and a few are zero or negative."""
    draw = random.Random(name).random
    signs = (
        0 if draw() < ZERO_SCALES else -1 if draw() < 0.1 else 1 for _ in range(math.prod(shape))
    )
    return Tensor(
        name, shape, dtype=dtype, numbers=[sign * size * (0.4 + 1.2 * draw()) for sign in signs]
    )


def _exponents(name, shape, size):
    """MXFP4's scales. The smallest exponent is what a group of zeros gets."""
    middle, draw = 127 + round(math.log2(size)), random.Random(name).random
    numbers = [
        0 if draw() < ZERO_SCALES else middle - 2 + int(draw() * 3.5)
        for _ in range(math.prod(shape))
    ]
    return Tensor(name, shape, dtype="U8", numbers=numbers)


def _group_indices(name, columns, scheme):
    places = list(range(columns))
    if scheme.order:
        shared = re.sub(r"\.([qkv]|gate|up)_proj|\.in_proj_\w+", "", name)
        keys = _draws(shared if scheme.order == "input" else name, columns, 2**32)
        places.sort(key=keys.__getitem__)
    groups = [place // (scheme.group or columns) for place in places]
    return Tensor(name, (columns,), dtype="I32", numbers=groups)


def _sizes(tensor, scheme):
    """Returns the module, and its rows, columns and groups."""
    rows, columns = tensor.shape
    groups = math.ceil(columns / (scheme.group or columns))
    return tensor.name.removesuffix(".weight"), rows, columns, groups


def awq(tensor, scheme):
    module, rows, columns, groups = _sizes(tensor, scheme)
    yield _words(f"{module}.qweight", (columns, rows // 8))
    yield _words(f"{module}.qzeros", (groups, rows // 8))
    yield _scales(f"{module}.scales", (groups, rows), tensor.deviation / INT4_RMS, "F16")


def gptq(tensor, scheme):
    module, rows, columns, groups = _sizes(tensor, scheme)
    yield _words(f"{module}.qweight", (columns // 8, rows))
    # Of AutoGPTQ's two layers, the one that follows g_idx does not wrap a stored 15 round to 0.
    yield _words(f"{module}.qzeros", (groups, rows // 8), nibbles=15 if scheme.order else 16)
    yield _scales(f"{module}.scales", (groups, rows), tensor.deviation / INT4_RMS, "F16")
    yield _group_indices(f"{module}.g_idx", columns, scheme)


def compressed_int4(tensor, scheme):
    module, rows, columns, groups = _sizes(tensor, scheme)
    size = tensor.deviation / (INT4_RMS if scheme.zero_points else SYMMETRIC_INT4_RMS)
    yield _words(f"{module}.weight_packed", (rows, math.ceil(columns / 8)))
    yield _scales(f"{module}.weight_scale", (rows, groups), size, "BF16")
    yield Tensor(f"{module}.weight_shape", (2,), dtype="I64", numbers=[rows, columns])
    if scheme.zero_points:
        yield _words(f"{module}.weight_zero_point", (math.ceil(rows / 8), groups))
    if scheme.order:
        yield _group_indices(f"{module}.weight_g_idx", columns, scheme)


def compressed_mxfp4(tensor):
    module, rows, columns, groups = _sizes(tensor, Scheme(32))
    yield _bytes(f"{module}.weight_packed", (rows, columns // 2))
    yield _exponents(f"{module}.weight_scale", (rows, groups), tensor.deviation / E2M1_RMS)


def mxfp4_blocks(tensor, experts=0):
    """With experts, the first one's tensor stands for them all."""
    module, rows, _, groups = _sizes(tensor, Scheme(32))
    shape = (experts, rows, groups) if experts else (rows, groups)
    if not experts or ".experts.0." in module:
        module = module.replace(".experts.0.", ".experts.")
        yield _bytes(f"{module}_blocks", (*shape, 16))
        yield _exponents(f"{module}_scales", shape, tensor.deviation / E2M1_RMS)
