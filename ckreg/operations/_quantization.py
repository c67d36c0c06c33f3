"""How a description names a format."""

from collections.abc import Sequence
from typing import Any, Literal

import msgspec

from ckreg._errors import ArgumentError
from ckreg.contracts._arrays import Arrays
from ckreg.contracts._draw import Draw
from ckreg.formats._format import (
    FORMATS,
    Format,
    check_zeros,
    checked_block,
    shape_of_scales,
    shape_of_values,
)
from ckreg.formats._quantized import Quantized
from ckreg.formats._random import random_members
from ckreg.memory._dtypes import HALVES, dtype_name
from ckreg.memory._tensor import view
from ckreg.operations._quantized import SUFFIXES

FormatName = Literal["int8", "fp8", "mxfp4", "int4"]

# A `layout` that was left out. msgspec omits a field only if it is the very same object.
PLAIN_LAYOUT = "".join("R" for _ in "abe")


class Quantization(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    name: FormatName
    block: tuple[int, int] | None = None  # the format's default
    zeros: bool = False
    scales: str | None = None  # their dtype: float32, or for int4 16 bits


Spelt = FormatName | Quantization | None


def settled_layout(layout: str, format: Spelt) -> str:
    """Quantized weights lie along K unless it says otherwise, as checkpoints have them."""
    if layout is PLAIN_LAYOUT:
        return "RCR" if format else layout
    return PLAIN_LAYOUT if layout.upper() == PLAIN_LAYOUT and not format else layout.upper()


def quantized_input(
    arrays: Arrays,
    name: str,
    spelt: FormatName | Quantization,
    tokens: str,
    shape: Sequence[int],
    order: Sequence[int],
    *,
    weights: bool,
    size: float = 1.0,
) -> Quantized:
    """Of random elements about as large as `size`, for tokens of that dtype. The `shape` and
    `order` of weights are those of [...,K,N], but their members are made as [...,N,K]."""
    given = Quantization(spelt) if isinstance(spelt, str) else spelt
    if weights:
        axes = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
        shape, order = [shape[axis] for axis in axes], [axes[axis] for axis in order]
    if given.zeros:
        check_zeros(given.name)
    if given.name == "mxfp4" and given.scales:
        raise ArgumentError("the format mxfp4 has a byte for each scale, so they have no dtype")
    format = Format(given.name, checked_block(given.name, given.block, shape[-1]), given.zeros)
    narrow = tokens if tokens in HALVES else "bfloat16"
    scales = given.scales or {"mxfp4": "int8", "int4": narrow}.get(given.name, "float32")
    blocks = shape_of_scales(shape, format.block)
    kinds = (
        ("int8", shape_of_values(given.name, shape)),
        (dtype_name(scales), blocks),
        ("int8", blocks),
    )
    values, scale, *zeros = (
        view(name, arrays._drawn(name + suffix, dtype, own, order, *drawn))
        for suffix, (dtype, own), drawn in zip(
            SUFFIXES, kinds, random_members(format, size), strict=False
        )
    )
    made = Quantized(given.name, values, scale, zeros[0] if zeros else None, format.block)
    return made.mT if weights else made


def sample_format(draw: Draw, name: str, *, weights: bool = True) -> Spelt:
    blocks = FORMATS[name].blocks
    block = (
        draw.choice([None, *blocks]) if weights or name != "fp8" or draw.chance(0.2) else (1, 128)
    )
    odd_scales = name != "mxfp4" and draw.chance(0.15 if draw.aligned else 0.5)
    scales = draw.choice(FORMATS[name].scales) if odd_scales else None
    known: Any = name
    format = Quantization(known, block, name == "int4" and draw.chance(0.5), scales)
    return known if format == Quantization(known) else format


def sample_tokens(draw: Draw) -> str:
    return draw.choice(["bfloat16", *HALVES, "float32"])


def sample_depth(draw: Draw, k: int) -> int:
    """Even, and when aligned mostly of whole blocks, or of half of the last."""
    unit = draw.choice([128, 128, 64, 32]) if draw.aligned else 2
    return -(-k // unit) * unit
