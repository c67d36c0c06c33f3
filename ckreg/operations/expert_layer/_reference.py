"""One expert in double precision, a few columns at a time, since its weights may be huge."""

import math
from typing import Any, NamedTuple

import numpy as np

from ckreg.contracts._elementwise import Array
from ckreg.operations.expert_layer._nonlinearity import Nonlinearity, evaluate

WEIGHTS_AT_ONCE = 2**22


class Linear(NamedTuple):
    """Of one expert: [K,N], and each [N]."""

    weight: Array
    scale: Array | None
    bias: Array | None


class Precision(NamedTuple):
    """Both are `finfo`s."""

    sums: Any
    stored: Any

    def after_rounding(self, x: Array, error: Any) -> Any:
        unit, least = float(self.stored.eps) / 2, float(self.stored.smallest_normal)
        return error + unit * (abs(x) + error + least)


def expert(
    x: Array, up: Linear, f: Nonlinearity, down: Linear, precision: Precision | None
) -> tuple[Array, Any]:
    """Its result for the rows `x`. With a `precision`, also how far a kernel's may be from that."""
    eps = float(precision.sums.eps) if precision else 0.0
    hidden, error = evaluate(f, *_apply(up, x.astype(np.float64), None, precision), eps)
    if precision is None:
        return _apply(down, hidden, None, None)
    y, error = _apply(down, hidden, precision.after_rounding(hidden, error), precision)
    return y, precision.after_rounding(y, error)


def _apply(
    linear: Linear, x: Array, x_error: Array | None, precision: Precision | None
) -> tuple[Array, Any]:
    k, n = linear.weight.shape
    y, error = np.empty((len(x), n)), np.zeros((len(x), n))
    if precision:
        # Rounding errors mostly cancel, except that matrix instructions truncate their sums.
        slack = float(precision.sums.eps) * (4 + 2 * math.sqrt(k) + k / 16) * abs(x)
        slack = slack if x_error is None else slack + x_error
    step = max(WEIGHTS_AT_ONCE // max(k, 1), 1)
    for columns in (slice(first, first + step) for first in range(0, n, step)):
        weight = linear.weight[:, columns].astype(np.float64)
        if linear.scale is not None:
            weight *= linear.scale[columns].astype(np.float64)
        y[:, columns] = x @ weight
        if precision:
            error[:, columns] = slack @ abs(weight)
            if linear.scale is not None:  # it may be rounded to the matrix instruction's type
                error[:, columns] += (abs(x) + slack) @ precision.after_rounding(weight, 0.0)
    if linear.bias is not None:
        bias = linear.bias.astype(np.float64)
        if precision:
            error += 2 * float(precision.sums.eps) * (abs(y) + abs(bias))
        y += bias
    return y, error
