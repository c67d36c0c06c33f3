"""What an operation tells PyTorch about itself, and helpers for saying it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Inputs = Sequence[Any]  # an op's arguments, in the order of its schema
Form = tuple[int | None, ...]  # the length of each operand that is a list
Axes = Sequence[str | None]  # an index for each of the last axes; None must not be split


@dataclass(frozen=True)
class Rules:
    """`wanted`, `tangents` and `batched` have an entry for each tensor of the inputs, and are
    nested as the tensors are. `gradients` returns one for each tensor, nested or not."""

    name: str
    operands: slice  # the inputs that are tensors, or lists of them
    launch: Callable[..., Any]  # (*inputs), whose annotations make the schema
    describe: Callable[..., Any]  # (*inputs), with descriptions for tensors: raises at a mistake
    shapes: Callable[..., list[Sequence[int]]]  # (*inputs): of each result
    flops: Callable[..., int]  # (*inputs)
    read: Callable[..., tuple[bool, ...]]  # (inputs, wanted): the operands that `gradients` reads
    gradients: Callable[..., Sequence[Any]]  # (inputs, wanted, *grads)
    tangent: Callable[..., Any]  # (inputs, tangents)
    batch: Callable[..., Any]  # (inputs, batched, size), with each batch as the first axis
    factors: Callable[..., Iterable[int]]  # (*inputs): the places of the tensors to autocast
    axes: Callable[..., tuple[list[Axes], Axes]]  # (*inputs): of one product's tensors and result
    gives_list: bool = False

    def form(self, inputs: Inputs) -> Form:
        return tuple(
            [len(each) if isinstance(each, list) else None for each in inputs[self.operands]]
        )

    def tensors(self, inputs: Inputs) -> list[Any]:
        return flatten(inputs[self.operands])

    def with_tensors(self, inputs: Inputs, tensors: Sequence[Any]) -> list[Any]:
        replaced = list(inputs)
        replaced[self.operands] = nest(self.form(inputs), tensors)
        return replaced


def flatten(operands: Iterable[Any]) -> list[Any]:
    items = []
    for operand in operands:
        if isinstance(operand, list):
            items += operand
        else:
            items.append(operand)
    return items


def nest(form: Form, items: Sequence[Any]) -> list[Any]:
    operands, items, start = [], list(items), 0
    for length in form:
        if length is None:
            operands.append(items[start])
            start += 1
        else:
            operands.append(items[start : start + length])
            start += length
    return operands


def result_dtype(a: Tensor, b: Tensor, out_dtype: torch.dtype | None) -> torch.dtype:
    return out_dtype or (torch.int32 if a.dtype == torch.int8 else factor_dtype(a, b))


def factor_dtype(a: Tensor, b: Tensor) -> torch.dtype:
    """In which a result's gradient is multiplied."""
    return b.dtype if b.dtype.is_complex else a.dtype


def conjugate(x: Tensor) -> Tensor:
    """`x.conj` takes a microsecond even when it has nothing to do."""
    return x.conj() if x.dtype.is_complex else x


def real_like(grad: Tensor, x: Tensor) -> Tensor:
    """The part of a gradient that a real `x` can follow."""
    return grad.real if grad.dtype.is_complex and not x.dtype.is_complex else grad


def once(compute: Callable[..., Any]) -> Callable[..., Any]:
    """Gives its first result at every call. Compiled autograd cannot trace functools.cache."""
    results: list[Any] = []

    def cached(*arguments: Any) -> Any:
        if not results:
            results.append(compute(*arguments))
        return results[0]

    return cached


def is_known(condition: Any) -> bool:
    """Whether a condition on sizes holds. One that depends on data is taken not to."""
    if isinstance(condition, torch.SymBool) or torch.compiler.is_dynamo_compiling():
        return torch.fx.experimental.symbolic_shapes.guard_or_false(condition)
    return bool(condition)
