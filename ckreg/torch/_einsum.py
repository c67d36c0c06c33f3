"""torch.einsum, as a series of ckreg's contractions, which have derivatives."""

import functools
from typing import Any

import torch
from torch import Tensor

from ckreg._einsum._steps import Shapes, frozen, spec_and_operands, steps_for, subscripts_of
from ckreg._errors import ArgumentError
from ckreg.torch._functions import _tensors, contract


def einsum(*arguments: Any, optimize: Any = True) -> Tensor:
    """As torch.einsum, but operands of several dtypes are promoted."""
    spec, operands = spec_and_operands(arguments)
    if len(operands) == 1 and isinstance(operands[0], (list, tuple)):
        operands = operands[0]
    if not (tensors := _tensors("operands", operands)):
        raise ArgumentError("einsum needs an operand")
    dtype = functools.reduce(torch.promote_types, [x.dtype for x in tensors])
    if len(tensors) == 1 or not (dtype.is_floating_point or dtype.is_complex):
        return torch.einsum(spec, *[x.to(dtype) for x in tensors])

    part = _PARTS.get(dtype, dtype)
    tensors = [x.to(dtype if x.is_complex() else part) for x in tensors]
    if len(tensors) == 2:
        return contract(spec, *tensors)
    # The order depends on the sizes, so a compiled graph is made for each.
    shapes = tuple([tuple([_known(size) for size in x.shape]) for x in tensors])
    for left, right, own in _steps(spec, shapes, frozen(optimize)):
        tensors.append(contract(own, tensors[left], tensors[right]))
        tensors[left] = tensors[right] = None
    return tensors[-1]


_PARTS = {torch.complex64: torch.float32, torch.complex128: torch.float64}


def _known(size: Any) -> int:
    if torch.compiler.is_compiling() or isinstance(size, torch.SymInt):
        return torch.fx.experimental.symbolic_shapes.guard_scalar(size)
    return size


def _steps(spec: str, shapes: Shapes, optimize: tuple[Any, ...]) -> Any:
    return tuple(map(tuple, steps_for(subscripts_of(spec, shapes), shapes, optimize)))


# As torch.compiler.assume_constant_result does, whose import of the compiler takes seconds.
_steps._dynamo_marked_constant = True  # type: ignore[attr-defined]
