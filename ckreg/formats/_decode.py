"""What quantized values mean."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckreg.formats._format import Format
from ckreg.formats._pieces import dtype_in, from_blocks, in_blocks, library_of, pieces

_E2M1 = 0, 0.5, 1, 1.5, 2, 3, 4, 6


@np.errstate(over="ignore", invalid="ignore")
def decode(format: Format, values: Any, scales: Any, zeros: Any = None) -> Any:
    """[...,N,K] in float32. Bytes may have any dtype of their size."""
    xp, device = library_of(values), values.device
    shape = *values.shape[:-1], values.shape[-1] * format.per_byte
    result = xp.empty(shape, dtype=xp.float32, device=device)
    for rows, blocks in pieces(shape, format.block, device):
        codes = _codes(format.name, values[rows])
        x = in_blocks(codes, format.block)
        if format.name == "int4":
            x -= 8 if zeros is None else zeros[blocks].view(xp.uint8)[..., None, :, None]
        own = look_up("e8m0", scales[blocks]) if format.name == "mxfp4" else scales[blocks]
        x *= xp.asarray(own, dtype=xp.float32, device=device)[..., None, :, None]
        result[rows] = from_blocks(x, *codes.shape[-2:])
    return result


def _codes(name: str, values: Any) -> Any:
    xp = library_of(values)
    if name == "int8":
        return xp.asarray(values, dtype=xp.float32, device=values.device)
    return look_up(name, values).reshape(*values.shape[:-1], -1)


def look_up(table: str, codes: Any) -> Any:
    xp = library_of(codes)
    if xp is np:
        return _table(table).take(codes.view(np.uint8), axis=0)
    own = xp.asarray(_table(table), device=codes.device)
    found = own.index_select(0, codes.view(xp.uint8).int().reshape(-1))
    return found.reshape(*codes.shape, *own.shape[1:])


@functools.cache
@np.errstate(over="ignore")
def _table(name: str) -> NDArray[np.float32]:
    """The value of each byte, or its two values."""
    each = np.arange(256, dtype=np.uint8)
    if name == "e8m0":
        return np.asarray(2.0 ** (each - 127.0), np.float32)
    if name == "fp8":
        return np.asarray(each.view(dtype_in(np, "float8_e4m3fn")), np.float32)
    nibbles = np.outer([1.0, -1.0], _E2M1).ravel() if name == "mxfp4" else np.arange(16)
    return np.asarray(nibbles[np.stack([each & 15, each >> 4], axis=1)], np.float32)
