"""The two other functions that opt_einsum and cotengra ask of a backend."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ckreg._einsum._arrays import library_of
from ckreg._einsum._function import einsum
from ckreg._errors import ArgumentError, ArgumentTypeError
from ckreg.memory._libraries import is_torch
from ckreg.operations.contraction._einsum import spelt


def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    """As numpy.tensordot."""
    library = library_of((a, b))
    a, b = library.take(a), library.take(b)
    try:
        if hasattr(axes, "__index__") and not getattr(axes, "ndim", 0):
            if (count := operator.index(axes)) < 0:
                raise ArgumentError(f"axes is {count}; a count of axes cannot be negative")
            left, right = tuple(range(-count, 0)), tuple(range(count))
        else:
            left, right = map(_as_axes, axes)
    except ArgumentError:
        raise
    except (TypeError, ValueError):
        raise ArgumentTypeError(f"axes is {axes!r:.60}; expected a count, or two lists") from None
    spec = _tensordot_spec(a.ndim, b.ndim, left, right)
    for i, j in zip(left, right, strict=True):
        if a.shape[i] != b.shape[j]:  # an einsum would broadcast
            raise ArgumentError(
                f"axis {i} of a has size {a.shape[i]}, and axis {j} of b has size {b.shape[j]}"
            )
    x = einsum(spec, a, b, order="C")
    return np.asarray(x) if library.like is None else library.give(x)


def transpose(a: Any, axes: Sequence[int] | None = None) -> Any:
    """As numpy.transpose: a view, where the library has views."""
    x = a if hasattr(a, "transpose") else library_of([a]).take(a)
    order = range(x.ndim)[::-1] if axes is None else _within("a", x.ndim, _as_axes(axes))
    if len(order) != x.ndim:
        raise ArgumentError(f"axes has {len(order)} entries, but a has {x.ndim} axes")
    return x.permute(tuple(order)) if is_torch(x) else x.transpose(tuple(order))


def _as_axes(axes: Any) -> tuple[int, ...]:
    return tuple(map(operator.index, axes if np.iterable(axes) else [axes]))


def _within(name: str, rank: int, axes: tuple[int, ...]) -> list[int]:
    places = [axis % rank for axis in axes if -rank <= axis < rank]
    if len(set(places)) < len(axes):
        raise ArgumentError(f"the axes {list(axes)} must be distinct ones of {name}'s {rank}")
    return places


@functools.lru_cache(maxsize=4096)
def _tensordot_spec(a_rank: int, b_rank: int, left: tuple[int, ...], right: tuple[int, ...]) -> str:
    if len(left) != len(right):
        raise ArgumentError(f"axes pairs {len(left)} of a's with {len(right)} of b's")
    summed = dict(zip(_within("b", b_rank, right), _within("a", a_rank, left), strict=True))
    a, b = range(a_rank), [summed.get(axis, a_rank + axis) for axis in range(b_rank)]
    return spelt((a, b), [label for label in (*a, *b) if label not in summed.values()])
