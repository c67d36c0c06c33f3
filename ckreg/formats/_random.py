"""Random members of a quantized array, for checking and tuning."""

import math
from typing import NamedTuple

from ckreg.formats._format import Format

# The powers of two that the largest codes are near.
_BITS = {"int8": 7, "fp8": 8, "mxfp4": 2, "int4": 3}
_EVERY_BYTE = bytes(range(256))


class Codes(NamedTuple):
    """The bytes to draw from: any that are valid, or those that mean small whole numbers."""

    valid: bytes
    whole: bytes


def _pairs(*nibbles: int) -> bytes:
    return bytes(low | high << 4 for low in nibbles for high in nibbles)


_VALUES = {
    "int8": None,
    "fp8": Codes(_EVERY_BYTE.translate(None, b"\x7f\xff"), b"\x00\x38\x40\x44\xb8\xc0\xc4"),
    "mxfp4": Codes(_EVERY_BYTE, _pairs(0, 2, 4, 5, 10, 12, 13)),
    "int4": Codes(_EVERY_BYTE, _pairs(*range(5, 12))),
}
# A zero may be any byte, but large ones would hide the codes.
_ZEROS = Codes(bytes([*range(17)] * 8 + [130, 255]), bytes([7, 8, 9]))


def random_members(format: Format, size: float) -> list[tuple[Codes | None, float]]:
    """For each member its codes, or else the factor of its random values, so that the elements
    are about as large as `size`, which is a power of two."""
    scale = size * 2.0 ** -_BITS[format.name]
    exponent = 127 + round(math.log2(scale))
    powers = Codes(bytes(range(exponent - 3, exponent + 1)), bytes([exponent, exponent + 1]))
    scales = (powers, 1.0) if format.name == "mxfp4" else (None, scale)
    return [(_VALUES[format.name], 1.0), scales, (_ZEROS, 1.0)][: 2 + format.has_zeros]
