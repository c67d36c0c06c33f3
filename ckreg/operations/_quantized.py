"""A Quantized as an operand. Its members are its values, its scales and perhaps its zeros, whose
axes are in the operand's order and count bytes and blocks."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ckreg._errors import ArgumentError, ArgumentTypeError
from ckreg.contracts._argument import Index
from ckreg.contracts._elementwise import Array, Step
from ckreg.contracts._sampling import ALL
from ckreg.formats._decode import decode
from ckreg.formats._format import Format, usual_blocks
from ckreg.formats._quantized import Quantized
from ckreg.memory._dtypes import HALVES
from ckreg.memory._tensor import Tensor, transposed, view, view_bytes

WEIGHTS_AT_ONCE = 2**22
SUFFIXES = "", "_scale", "_zeros"  # of the members' names


class Viewed(NamedTuple):
    members: list[Tensor]
    format: Format | None


def view_operand(name: str, operand: Any, *, weights: bool) -> Viewed:
    """Weights are [...,K,N], and anything else is [...,K]."""
    if not isinstance(operand, Quantized):
        return Viewed([view(name, operand)], None)
    if operand.transposed != weights:
        remedy = "quantize weights as [...,N,K] and pass their mT" if weights else "leave out mT"
        raise ArgumentError(
            f"the blocks of {name} run along {'N' if weights else 'its rows'}, "
            f"and they must run along K; {remedy}"
        )
    format = operand._checked()
    pairs = zip(SUFFIXES, operand._members(), strict=False)
    members = [view_bytes(name + suffix, member) for suffix, member in pairs]
    if format.block not in usual_blocks(format.name, operand.shape[-1 - weights]):
        format = format._replace(block=(1, 128))  # the one scale of a row is broadcast
    return Viewed(list(map(transposed, members)) if weights else members, format)


def shape_of(values: Tensor, format: Format | None, *, weights: bool) -> tuple[int, ...]:
    """With K in elements."""
    shape = list(values.shape)
    if format:
        shape[-1 - weights] *= format.per_byte
    return tuple(shape)


def check_formats(a: Tensor, a_format: Format | None, b: Tensor, b_format: Format | None) -> None:
    if a_format and not b_format:
        raise ArgumentTypeError(f"{a.name} is quantized, so {b.name} must be too")
    if b_format and not a_format and a.dtype not in (*HALVES, "float32"):
        raise ArgumentTypeError(
            f"{a.name} is {a.dtype}; with {b.name} in {b_format.name} it must be "
            "float16, bfloat16 or float32"
        )


def steps_of(format: Format, a: str) -> tuple[Step, ...]:
    """That fold the later members into the values, when A's first member has the dtype `a`."""
    if format.name == "int8" and a in HALVES:
        return (Step("multiply"),)
    return Step(f"dequantize_{format.name}", *format.block), *[Step("zeros")] * format.has_zeros


def key_words(name: str, format: Format | None, a: str) -> list[str]:
    """int8 weights for 16-bit tokens keep the key that they have as a pair of arrays."""
    if not format or (format.name == "int8" and a in HALVES):
        return []
    block = "" if format.name == "int8" else "/{}x{}".format(*format.block)
    return [f"{name}={format.name}{block}{'+zeros' * format.has_zeros}"]


def rows_of(format: Format | None, members: list[Array], rows: slice = ALL) -> list[Array]:
    """Of [N,K], each with scales of its own. An axis of theirs with one element is broadcast."""
    if not format:
        return members
    values, *others = members
    blocks = np.arange(len(values))[rows] // format.block[0]
    return [values[rows], *(each.take(blocks, axis=0, mode="clip") for each in others)]


def dequantized(format: Format, rows: Sequence[Array]) -> Array:
    """What `rows_of` gave, in float64."""
    return np.asarray(decode(format._replace(block=(1, format.block[1])), *rows), np.float64)


def few_columns(k: int, n: int) -> Iterator[slice]:
    step = max(WEIGHTS_AT_ONCE // max(k, 1), 1)
    return (slice(first, first + step) for first in range(0, n, step))


def thinned_members(format: Format | None, count: int, index: Index, extent: int) -> list[Index]:
    """For each of an operand's members. `index` cuts only its M or N, of `extent`. The format of
    what is left is `by_row(format)`."""
    if not format or format.block[0] == 1:
        return [index] * count
    rows = format.block[0]
    blocks = tuple(p if p is ALL else (np.arange(extent)[p] // rows).tolist() for p in index)
    return [index, *[blocks] * (count - 1)]


def by_row(format: Format | None) -> Format | None:
    return format and format._replace(block=(1, format.block[1]))
