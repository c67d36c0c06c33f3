"""Chooses the order in memory of a result that may have any.

With little arithmetic, permuting the result can take longer than computing it.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ckreg._api import default_factory
from ckreg._memo import Memo
from ckreg.operations.contraction._argument import Contraction
from ckreg.operations.contraction._einsum import Labels, spelt

_LEAST_BYTES = 2**20  # of a result whose order repays ranking it several times
_WORTH_LEAVING = 1.02  # how much slower row-major must be expected to be
_REMEMBERED_SHAPES = 1024


class Order(NamedTuple):
    spec: str  # with the result's indices as they lie
    axes: tuple[int, ...] = ()  # which bring them back, or none if it is row-major


_orders: Memo[Order] = Memo(_REMEMBERED_SHAPES)


def quickest_order(spec: str, a: Any, b: Any) -> Order:
    try:
        key = spec, *_facts(a), *_facts(b)
    except (AttributeError, RuntimeError):  # its library may have no views, or it has no strides
        return Order(spec)
    if (order := _orders.get(key)) is None:
        _orders.put(key, order := _quickest(Contraction(spec, a, b), a, b))
    return order


def _facts(x: Any) -> tuple[Any, ...]:
    if type(x) is np.ndarray:
        return x.shape, x.strides, x.dtype
    return x.shape, x.stride(), x.dtype, x.device


def _quickest(given: Contraction, a: Any, b: Any) -> Order:
    in_a, in_b, in_e, sizes = given.einsum
    best = Order(given.spec)
    if given.e.size * given.e.itemsize < _LEAST_BYTES:
        return best
    units = tuple(label for label in in_e if sizes[label] == 1)
    following, matrices = _likely(given)
    if tuple(label for label in in_e if label not in units) in following:
        return best
    least = _seconds(given) / _WORTH_LEAVING
    for order in (units + each for each in dict.fromkeys(following + matrices)):
        spec = spelt((in_a, in_b), order)
        if (seconds := _seconds(Contraction(spec, a, b))) < least:
            best, least = Order(spec, tuple(map(order.index, in_e))), seconds
    return best


def _likely(given: Contraction) -> tuple[list[Labels], list[Labels]]:
    """The larger operand's order with the other's indices put into it, and the two orders of a
    batch of matrices."""
    sizes, strides = given.einsum.sizes, given.index_strides()
    kept = [label for label in given.einsum.e if sizes[label] > 1]
    large = int(given.b.size > given.a.size)

    def within(side: int) -> list[str]:
        own = [label for label in kept if strides[label][side]]
        return sorted(own, key=lambda label: -abs(strides[label][side]))

    first = within(large)
    second = [label for label in within(1 - large) if label not in first]
    second = [label for label in kept if label not in first + second] + second
    batch = [label for label in first if strides[label][1 - large]]
    rest = [label for label in first if label not in batch]
    following = [(*first, *second), (*second, *first)]
    matrices = [(*batch, *rest, *second), (*batch, *second, *rest)]
    return (following + matrices, []) if first == batch + rest else (following, matrices)


def _seconds(argument: Contraction) -> float:
    ranked, _ = default_factory()._ask(argument, None)
    return ranked[0].estimate if ranked else math.inf
