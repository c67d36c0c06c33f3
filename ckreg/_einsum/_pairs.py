"""Contracts arrays two at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ckreg._api import contract, default_factory
from ckreg._einsum._order import quickest_order
from ckreg._einsum._small import NAMES, SmallPairs
from ckreg._einsum._steps import Step
from ckreg.memory._libraries import is_torch

_small: SmallPairs | None = None


def are_ready(a: Any, b: Any) -> bool:
    """Whether they can be contracted as they are. Finding what to convert takes as long as a small
    contraction, and a tensor network has hundreds of those."""
    if type(a) is not type(b):
        return False
    if type(a) is np.ndarray:
        return bool(a.dtype in NAMES and a.dtype == b.dtype)
    return is_torch(a) and a.dtype is b.dtype and (a.dtype.is_complex or a.dtype.is_floating_point)


def in_pairs(
    pair: Callable[..., Any], steps: list[Step], arrays: list[Any], out: Any, **last: bool
) -> Any:
    """The result is `out`, if that is given and lies apart from the last pair. `last` are
    options for that pair."""
    for left, right, spec in steps[:-1]:
        arrays.append(pair(spec, arrays[left], arrays[right]))
        arrays[left] = arrays[right] = None  # which frees an intermediate result
    left, right, spec = steps[-1]
    if out is not None and not any(_may_overlap(out, x) for x in (arrays[left], arrays[right])):
        return contract(spec, arrays[left], arrays[right], out=out)
    return pair(spec, arrays[left], arrays[right], **last)


def contract_pair(spec: str, a: Any, b: Any, any_order: bool = False) -> Any:
    global _small
    if type(a) is np.ndarray and type(b) is np.ndarray:
        small, factory = _small, default_factory()
        if not small or small.factory is not factory or small.plugins != factory.registry.plugins:
            small = _small = SmallPairs(factory)
        if (e := small.contract(spec, a, b)) is not None:
            return e
    spec, axes = quickest_order(spec, a, b) if any_order else (spec, ())
    e = contract(spec, a, b)
    if not axes:
        return e
    return e.permute(axes) if is_torch(e) else e.transpose(axes)


def _may_overlap(out: Any, x: Any) -> bool:
    if is_torch(out):
        return bool(out.untyped_storage().data_ptr() == x.untyped_storage().data_ptr())
    return not isinstance(out, np.ndarray) or np.may_share_memory(out, x)
