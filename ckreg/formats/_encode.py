"""Rounds an array to a format, a piece at a time."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ckreg._errors import ArgumentError, ArgumentTypeError
from ckreg.formats._decode import look_up
from ckreg.formats._format import (
    check_zeros,
    checked_block,
    rules_of,
    shape_of_scales,
    shape_of_values,
)
from ckreg.formats._pieces import dtype_in, from_blocks, in_blocks, library_of, pieces
from ckreg.formats._quantized import Quantized
from ckreg.memory._dtypes import FLOATS
from ckreg.memory._libraries import is_torch
from ckreg.memory._tensor import view


@np.errstate(over="ignore", invalid="ignore")
def quantize(array: Any, format: str, block: Any = None, *, zeros: bool = False) -> Quantized:
    """`array` [...,N,K] rounded to the nearest values of a format, on its own device. With `zeros`,
    each block of int4 gets a zero of its own. A block that is not all finite becomes NaN."""
    rules = rules_of(format)
    if not isinstance(zeros, bool):
        raise ArgumentTypeError(f"zeros is a {type(zeros).__name__}; expected True or False")
    if zeros:
        check_zeros(format)
    array, dtype = _floating(array)
    xp, shape, device = library_of(array), tuple(array.shape), array.device
    block = checked_block(format, block, shape[-1])
    # 32 bits for every 32 values of int4 would add a ninth to its size.
    narrow = "float16" if dtype == "float16" else "bfloat16"
    scale_type = dtype_in(xp, narrow if format == "int4" else rules.scales[0])
    value_type = dtype_in(xp, rules.values[0])

    values = xp.empty(shape_of_values(format, shape), dtype=value_type, device=device)
    others = [
        xp.zeros(shape_of_scales(shape, block), dtype=each, device=device)
        for each in [scale_type, xp.uint8][: 1 + zeros]
    ]
    encode = _int4_with_zeros if zeros else _ENCODERS[format]
    for rows, blocks in pieces(shape, block, device):
        piece = xp.asarray(array[rows], dtype=xp.float32, device=device, copy=True)
        x = in_blocks(piece, block)
        low, high = (edge(x, axis=(-3, -1), keepdims=True) for edge in (xp.amin, xp.amax))
        codes, *found = encode(x, xp.clip(0 - low, 0, None), xp.clip(high, 0, None), scale_type)
        codes = from_blocks(codes, *piece.shape[-2:])
        values[rows] = codes if rules.per_byte == 1 else codes[..., ::2] + 16 * codes[..., 1::2]
        for whole, own in zip(others, found, strict=True):
            whole[blocks] = own[..., 0, :, 0]
    return Quantized(format, values, others[0], others[1] if zeros else None, block)


def _floating(array: Any) -> tuple[Any, str]:
    """As NumPy's or torch's, and its dtype."""
    if is_torch(array):
        array, dtype = array.detach(), str(array.dtype).removeprefix("torch.")
    elif (tensor := view("the array", array)).device == "cpu":
        array, dtype = tensor.numpy(), tensor.dtype
    else:
        raise ArgumentTypeError(
            f"the array is a {type(array).__name__} on a GPU; wrap it with torch.from_dlpack"
        )
    if dtype not in FLOATS:
        raise ArgumentTypeError(f"the array is {dtype}; quantize takes {', '.join(FLOATS)}")
    if array.ndim < 2:
        raise ArgumentError(f"the array has shape {list(array.shape)}; expected [...,N,K]")
    return array, dtype


# An encoder may change its blocks, and is told how far below and above zero each reaches. It gives
# the codes, as floats, then the scales and any zeros.


def _int8(x: Any, below: Any, above: Any, scale_type: Any) -> tuple[Any, ...]:
    scales = _divide(x, library_of(x).maximum(below, above) / 127, scale_type)
    return _nearest(x, -127, 127), scales


def _fp8(x: Any, below: Any, above: Any, scale_type: Any) -> tuple[Any, ...]:
    xp = library_of(x)
    scales = _divide(x, xp.maximum(below, above) / 448, scale_type)
    return xp.clip(x, -448, 448, out=x), scales


def _int4(x: Any, below: Any, above: Any, scale_type: Any) -> tuple[Any, ...]:
    scales = _divide(x, library_of(x).maximum(below / 8, above / 7), scale_type)
    x += 8
    return _nearest(x, 0, 15), scales


def _int4_with_zeros(x: Any, below: Any, above: Any, scale_type: Any) -> tuple[Any, ...]:
    scales = _divide(x, below / 15 + above / 15, scale_type)
    _divide(below, scales, scale_type)
    x += (zeros := _nearest(below, 0, 15))
    return _nearest(x, 0, 15), scales, zeros


def _mxfp4(x: Any, below: Any, above: Any, scale_type: Any) -> tuple[Any, ...]:
    xp = library_of(x)
    largest = xp.maximum(below, above)
    # The least power of two that brings a block to at most 7, which is as near to 6 as 5 is.
    exponents = xp.clip(((largest.view(xp.int32) + 0x1FFFFF) >> 23) - 2, 0, 252)
    exponents = xp.where(xp.isfinite(largest), xp.where(largest > 0, exponents, 127), 255)
    scales = xp.asarray(exponents, dtype=scale_type, device=x.device)
    _divide(x, look_up("e8m0", scales), xp.float32)
    # Codes are half a unit apart up to 2, then one unit up to 4, and then two.
    size = abs(x)
    codes = _nearest(xp.minimum(xp.minimum(2 * size, size + 2), size / 2 + 4), 0, 7)
    codes += 4 - 4 * xp.copysign(xp.ones_like(largest), x)
    return codes, scales


def _divide(x: Any, scales: Any, scale_type: Any) -> Any:
    """In place, by the scales as they are stored, which it returns."""
    xp, device = library_of(x), x.device
    scales = xp.asarray(scales, dtype=xp.float32, device=device)
    stored = xp.where(xp.isfinite(scales), scales, math.nan)
    if scale_type is xp.float16:  # a subnormal one is rounded up, or its block would be clipped
        stored += 0.49 * 2.0**-24
    stored = xp.asarray(stored, dtype=scale_type, device=device)
    scales = xp.asarray(stored, dtype=xp.float32, device=device)
    x /= xp.where(scales == 0, 1, scales)
    if xp is np:
        x[np.isnan(x)] = 0
    else:
        x.nan_to_num_(0)
    return stored


def _nearest(x: Any, least: int, most: int) -> Any:
    xp = library_of(x)
    return xp.clip(xp.round(x, out=x), least, most, out=x)


_ENCODERS: dict[str, Callable[..., tuple[Any, ...]]] = {
    "int8": _int8,
    "fp8": _fp8,
    "mxfp4": _mxfp4,
    "int4": _int4,
}
