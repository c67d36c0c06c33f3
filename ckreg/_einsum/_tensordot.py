"""The two other functions that opt_einsum and cotengra ask of a backend."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ckreg._einsum._arrays import library_of
from ckreg._einsum._function import einsum
from ckreg._einsum._pairs import are_ready, contract_pair
from ckreg._errors import ArgumentError, ArgumentTypeError
from ckreg.memory._libraries import is_torch
from ckreg.operations.contraction._einsum import spelt

Shape = tuple[int, ...]


def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    """As numpy.tensordot."""
    if are_ready(a, b):
        return contract_pair(_spec(a.shape, b.shape, axes), a, b)
    library = library_of((a, b))
    a, b = library.take(a), library.take(b)
    x = einsum(_spec(a.shape, b.shape, axes), a, b, order="C")
    return np.asarray(x) if library.like is None else library.give(x)


def transpose(a: Any, axes: Sequence[int] | None = None) -> Any:
    """As numpy.transpose: a view, where the library has views."""
    x = a if hasattr(a, "transpose") else library_of([a]).take(a)
    order = range(x.ndim)[::-1] if axes is None else _within("a", x.ndim, _as_axes(axes))
    if len(order) != x.ndim:
        raise ArgumentError(f"axes has {len(order)} entries, but a has {x.ndim} axes")
    return x.permute(tuple(order)) if is_torch(x) else x.transpose(tuple(order))


def _as_axes(axes: Any) -> tuple[int, ...]:
    return tuple(map(operator.index, axes if type(axes) is tuple or np.iterable(axes) else [axes]))


def _within(name: str, rank: int, axes: tuple[int, ...]) -> list[int]:
    places = [axis % rank for axis in axes if -rank <= axis < rank]
    if len(set(places)) < len(axes):
        raise ArgumentError(f"the axes {list(axes)} must be distinct ones of {name}'s {rank}")
    return places


def _spec(a: Shape, b: Shape, axes: Any) -> str:
    try:
        if hasattr(axes, "__index__") and not getattr(axes, "ndim", 0):
            if (count := operator.index(axes)) < 0:
                raise ArgumentError(f"axes is {count}; a count of axes cannot be negative")
            axes = range(-count, 0), range(count)
        left, right = map(_as_axes, axes)
    except ArgumentError:
        raise
    except (TypeError, ValueError):
        raise ArgumentTypeError(f"axes is {axes!r:.60}; expected a count, or two lists") from None
    spec = _spelt(len(a), len(b), left, right)
    for i, j in zip(left, right, strict=True):
        if a[i] != b[j]:  # an einsum would broadcast
            raise ArgumentError(f"axis {i} of a has size {a[i]}, and axis {j} of b has size {b[j]}")
    return spec


@functools.lru_cache(maxsize=4096)
def _spelt(a_rank: int, b_rank: int, left: Shape, right: Shape) -> str:
    if len(left) != len(right):
        raise ArgumentError(f"axes pairs {len(left)} of a's with {len(right)} of b's")
    summed = dict(zip(_within("b", b_rank, right), _within("a", a_rank, left), strict=True))
    a, b = range(a_rank), [summed.get(axis, a_rank + axis) for axis in range(b_rank)]
    return spelt((a, b), [label for label in (*a, *b) if label not in summed.values()])
