"""The quantized formats, and the blocks and dtypes that each allows."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

from ckreg._errors import ArgumentError

Block = tuple[int, int]  # how many rows, and how much of K, share a scale


class Format(NamedTuple):
    """How an operand is quantized."""

    name: str
    block: Block
    has_zeros: bool = False

    @property
    def per_byte(self) -> int:
        """Of two values that share a byte, the even k is in its low half."""
        return FORMATS[self.name].per_byte

    @property
    def feature(self) -> str:
        """Which is no word, since a plugin may call a dtype fp8 or int4."""
        return f"format:{self.name}"


class Rules(NamedTuple):
    values: tuple[str, ...]  # dtypes, by the names that array libraries give them
    scales: tuple[str, ...]
    blocks: tuple[Block, ...]  # the default first
    per_byte: int


_FLOATS = "float32", "float16", "bfloat16"
FORMATS = {
    "int8": Rules(("int8",), _FLOATS, (), 1),
    "fp8": Rules(("float8_e4m3fn", "uint8"), _FLOATS, ((128, 128), (1, 128)), 1),
    "mxfp4": Rules(("uint8", "float4_e2m1fn_x2"), ("uint8", "float8_e8m0fnu"), ((1, 32),), 2),
    "int4": Rules(("uint8",), _FLOATS, ((1, 128), (1, 64), (1, 32)), 2),
}
FORMAT_FEATURES = tuple(Format(name, (1, 1)).feature for name in FORMATS)


def rules_of(name: Any) -> Rules:
    if not isinstance(name, str) or name not in FORMATS:
        raise ArgumentError(f"unknown format {name!r}; allowed: {', '.join(FORMATS)}")
    return FORMATS[name]


def usual_blocks(name: str, k: int) -> tuple[Block, ...]:
    return FORMATS[name].blocks or ((1, max(k, 1)),)


def checked_block(name: str, block: Any, k: int) -> Block:
    """Or the default. A whole row may share a scale in every format but MXFP4."""
    allowed = usual_blocks(name, k)
    if block is None:
        return allowed[0]
    if name != "mxfp4":
        allowed = (*allowed, (1, max(k, 1)))
    sizes = tuple(block) if isinstance(block, list | tuple) else ()
    if all(isinstance(size, numbers.Integral) for size in sizes) and sizes in allowed:
        return int(block[0]), int(block[1])
    listed = either([str(each) for each in dict.fromkeys(allowed)])
    raise ArgumentError(f"block is {block!r}; with K = {k}, that of {name} must be {listed}")


def check_zeros(name: str) -> None:
    if name != "int4":
        raise ArgumentError(f"only int4 has zeros, and the format is {name}")


def shape_of_scales(shape: Sequence[int], block: Block) -> tuple[int, ...]:
    """For [...,N,K]. A row that is empty still has a scale if its block is the whole of it."""
    *leading, n, k = shape
    return *leading, -(-n // block[0]), 1 if block[1] == 1 else -(-k // block[1])


def shape_of_values(name: str, shape: Sequence[int]) -> tuple[int, ...]:
    *leading, k = shape
    if k % (per_byte := FORMATS[name].per_byte):
        raise ArgumentError(f"{name} has two values in a byte, so K must be even, and it is {k}")
    return *leading, k // per_byte


def either(names: Sequence[str]) -> str:
    *others, last = names
    return f"{', '.join(others)} or {last}" if others else last
