"""One expert in double precision, a few columns at a time, since its weights may be huge."""

import math
from typing import Any, NamedTuple

import numpy as np

from ckreg.contracts._elementwise import Array
from ckreg.formats._format import Format
from ckreg.operations._quantized import dequantized, few_columns, rows_of
from ckreg.operations.expert_layer._nonlinearity import Nonlinearity, evaluate

_FP8_SUMS = 2.0**-7  # the error of a block's sum, of which fp8's instructions keep about 13 bits


class Linear(NamedTuple):
    """Of one expert: [K,N], [1,N] and [N], unless it has a format."""

    weight: Array
    scale: Array | None
    bias: Array | None
    zeros: Array | None
    format: Format | None

    def columns(self, columns: slice) -> Array:
        if self.format:
            members = [each.T for each in (self.weight, self.scale, self.zeros) if each is not None]
            return dequantized(self.format, rows_of(self.format, members, columns)).T
        weight = self.weight[:, columns].astype(np.float64)
        if self.scale is not None:
            weight *= self.scale[:, columns].astype(np.float64)
        return weight


class Precision(NamedTuple):
    """Two `finfo`s, and the format to which the rows of each product may be rounded."""

    sums: Any
    stored: Any
    activations: str | None

    def after_rounding(self, x: Array, error: Any) -> Any:
        unit, least = float(self.stored.eps) / 2, float(self.stored.smallest_normal)
        return error + unit * (abs(x) + error + least)

    def in_eight_bits(self, x: Array, error: Any) -> Any:
        """No block's scale is larger than that of its row."""
        size = abs(x) + error
        largest = size.max(axis=1, keepdims=True, initial=0)
        if self.activations == "int8":
            return self.after_rounding(x, error + largest / 254)
        return self.after_rounding(x, error + (2**-4 + _FP8_SUMS) * size + largest / 448 * 2**-10)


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
    k, n = x.shape[1], linear.weight.shape[1]
    y, error = np.empty((len(x), n)), np.zeros((len(x), n))
    if precision:
        if precision.activations:
            x_error = precision.in_eight_bits(x, 0.0 if x_error is None else x_error)
        # Rounding errors mostly cancel, except that matrix instructions truncate their sums.
        slack = float(precision.sums.eps) * (4 + 2 * math.sqrt(k) + k / 16) * abs(x)
        slack = slack if x_error is None else slack + x_error
    for columns in few_columns(k, n):
        weight = linear.columns(columns)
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
