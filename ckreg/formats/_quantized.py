"""An array of narrow codes, with a scale for each block of them."""

import functools
import math
from typing import Any

import numpy as np

from ckreg._errors import ArgumentError, ArgumentTypeError
from ckreg.formats._decode import decode
from ckreg.formats._format import (
    Block,
    Format,
    check_zeros,
    checked_block,
    either,
    rules_of,
    shape_of_scales,
    usual_blocks,
)
from ckreg.memory._dtypes import numpy_name
from ckreg.memory._libraries import is_torch
from ckreg.memory._tensor import Tensor, view_as_it_is, view_bytes

Facts = tuple[Any, tuple[int, ...], Any]  # an array's dtype, shape and device


class Quantized:
    """[...,N,K] as `values` with `scales`, whose blocks run along K. Nothing is copied.

    The block is found from the shape of the scales. `mT` is the same as [...,K,N], which is how a
    product takes its weights; its `values`, `scales`, `zeros` and `block` stay as they are stored.
    """

    __slots__ = ("block", "format", "scales", "transposed", "values", "zeros")

    def __init__(
        self, format: str, values: Any, scales: Any, zeros: Any = None, block: Any = None
    ) -> None:
        rules_of(format)
        facts = [_facts("values", values), _facts("scales", scales)]
        if format == "mxfp4" and facts[0][1] == (*facts[1][1], 16):
            facts[0] = _facts("values", values := _without_blocks(values))
        if zeros is not None:
            facts.append(_facts("zeros", zeros))
        self.format, self.values, self.scales, self.zeros = format, values, scales, zeros
        self.block, self.transposed = _checked(format, block, *facts), False

    @property
    def shape(self) -> tuple[int, ...]:
        *leading, n, k = _facts("values", self.values)[1]
        k *= rules_of(self.format).per_byte
        return (*leading, k, n) if self.transposed else (*leading, n, k)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def device(self) -> Any:
        return _facts("values", self.values)[2]

    @property
    def nbytes(self) -> int:
        sizes = {"float32": 4, "float16": 2, "bfloat16": 2}
        facts = (_facts("", member) for member in self._members())
        return sum(math.prod(shape) * sizes.get(_name(dtype), 1) for dtype, shape, _ in facts)

    @property
    def mT(self) -> "Quantized":
        other = object.__new__(Quantized)
        other.format, other.block, other.transposed = self.format, self.block, not self.transposed
        other.values, other.scales, other.zeros = self.values, self.scales, self.zeros
        return other

    @property
    def T(self) -> "Quantized":
        if self.ndim != 2:
            raise ArgumentError(f"T is for a matrix, and the shape is {list(self.shape)}; use mT")
        return self.mT

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> "Quantized":
        """Of the leading axes, such as one expert."""
        parts = index if isinstance(index, tuple) else (index,)
        if len(parts) > self.ndim - 2 or any(part is ... for part in parts):
            raise ArgumentError(
                f"only the leading axes of a Quantized can be indexed, and its shape is "
                f"{list(self.shape)}; index its values and scales to take a part of a matrix"
            )
        values, scales, *zeros = (member[index] for member in self._members())
        part = Quantized(self.format, values, scales, zeros[0] if zeros else None, self.block)
        return part.mT if self.transposed else part

    def dequantize(self) -> Any:
        """What it means, in float32."""
        format, values = self._checked(), self.values
        if all(map(is_torch, members := self._members())):
            result = decode(format, *(member.detach() for member in members))
        else:
            result = decode(format, *(view_bytes("a member", each).numpy() for each in members))
        result = result.swapaxes(-1, -2) if self.transposed else result
        if isinstance(values, np.ndarray) or not hasattr(values, "__array_namespace__"):
            return result
        return values.__array_namespace__().asarray(result, device=values.device)

    def __repr__(self) -> str:
        zeros = ", with zeros" * (self.zeros is not None)
        return f"<Quantized {self.format} {list(self.shape)}, block {self.block}{zeros}>"

    def _members(self) -> tuple[Any, ...]:
        members = self.values, self.scales
        return members if self.zeros is None else (*members, self.zeros)

    def _checked(self) -> Format:
        """Its arrays may have changed in place since it was made."""
        now = Quantized(self.format, self.values, self.scales, self.zeros, self.block)
        return Format(now.format, now.block, now.zeros is not None)


def _facts(name: str, array: Any) -> Facts:
    """A torch tensor need have no memory."""
    if is_torch(array) or isinstance(array, np.ndarray):
        return array.dtype, tuple(array.shape), array.device
    tensor = view_as_it_is(name, array)
    as_bytes = isinstance(array, Tensor) and tensor.dtype == "int8"
    return "bytes" if as_bytes else tensor.dtype, tensor.shape, tensor.device


def _name(dtype: Any) -> str:
    return numpy_name(dtype) if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")


def _without_blocks(values: Any) -> Any:
    """gpt-oss stores [...,N,K/32,16]."""
    *leading, blocks, _ = values.shape
    torch = is_torch(values)
    if torch or isinstance(values, np.ndarray):
        *_, outer, inner = values.stride() if torch else values.strides
        if outer == 16 * inner or blocks < 2 or not all(leading):
            return values.reshape(*leading, 16 * blocks)
    raise ArgumentError(
        f"values has shape {list(values.shape)}; reshape it to {[*leading, 16 * blocks]}"
    )


def _checked(format: str, block: Any, *facts: Facts) -> Block:
    if block is None or (type(block) is tuple and set(map(type, block)) == {int}):
        return _remembered(format, block, *facts)
    return _block_of(format, block, *facts)


def _block_of(format: str, block: Any, values: Facts, scales: Facts, *zeros: Facts) -> Block:
    rules = rules_of(format)
    if zeros:
        check_zeros(format)
    members = {"values": values, "scales": scales} | ({"zeros": zeros[0]} if zeros else {})
    allowed = {"values": rules.values, "scales": rules.scales, "zeros": ("uint8",)}
    for name, (dtype, _, device) in members.items():
        _check_dtype(name, _name(dtype), format, allowed[name])
        if str(device) != str(values[2]):
            raise ArgumentError(f"{name} is on {device}, but values is on {values[2]}")
    if len(values[1]) < 2:
        raise ArgumentError(f"values has shape {list(values[1])}; expected [...,N,K]")

    *leading, k = values[1]
    shape = *leading, (k := k * rules.per_byte)
    blocks = usual_blocks(format, k) if block is None else [checked_block(format, block, k)]
    shapes = {each: shape_of_scales(shape, each) for each in blocks}
    found = next((each for each in blocks if shapes[each] == scales[1]), None)
    if found is None:
        expected = either([f"{list(shapes[each])} for a block of {each}" for each in blocks])
        raise ArgumentError(
            f"scales has shape {list(scales[1])}; {format} of shape {list(shape)} needs {expected}"
        )
    if zeros and zeros[0][1] != scales[1]:
        raise ArgumentError(
            f"zeros has shape {list(zeros[0][1])}; it needs one byte for each scale, "
            f"{list(scales[1])}"
        )
    return found


# A model makes the same few at every call.
_remembered = functools.lru_cache(maxsize=256)(_block_of)


def _check_dtype(name: str, dtype: str, format: str, allowed: tuple[str, ...]) -> None:
    if dtype in allowed or (dtype == "bytes" and "float32" not in allowed):
        return
    hint = ""
    if (name, format, dtype) == ("values", "int4", "int32"):
        hint = ". If they are packed along K, lowest bits first, view them as uint8"
    raise ArgumentTypeError(f"{name} is {dtype}; those of {format} must be {either(allowed)}{hint}")
