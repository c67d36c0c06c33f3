"""One expert in double precision, a few columns at a time, since its weights may be huge."""

import math
from typing import Any, NamedTuple

import numpy as np

from ckreg.contracts._elementwise import Array
from ckreg.formats._format import Format
from ckreg.operations._quantized import dequantized, few_columns, rows_of
from ckreg.operations.expert_layer._nonlinearity import Nonlinearity, evaluate

_FP8_SUMS = 2.0**-7  # the error of a block's sum, of which fp8's instructions keep about 13 bits
_MARGIN = 4  # times the worst error of a rounding is seven of its standard deviations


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
    """Two `finfo`s, and the format to which the rows of each product may be rounded.

    Were every rounding of quantized operands to err the same way, through both products, the error
    would exceed the result, and no result could be wrong. So they are taken to be `independent`.
    """

    sums: Any
    stored: Any
    activations: str | None
    independent: bool

    def after_rounding(self, x: Array, error: Any) -> Any:
        unit, least = float(self.stored.eps) / 2, float(self.stored.smallest_normal)
        return error + unit * (abs(x) + error + least)

    def in_eight_bits(self, x: Array, error: Any) -> Any:
        """No block's scale is larger than that of its row."""
        size = abs(x) + error
        largest = size.max(axis=1, keepdims=True, initial=0)
        own = largest / 254
        if self.activations == "fp8":
            own = (2**-4 + _FP8_SUMS) * size + largest / 448 * 2**-10
        return self.after_rounding(x, error + own)

    def through(self, x: Array, x_error: Array, other: Array) -> Array:
        """What the error of `x` adds to `x @ other`."""
        if not self.independent:
            return np.asarray(x_error @ abs(other))
        # Equal values, or truncation, may still make all err upwards, or all towards zero.
        alike = np.maximum(abs(x_error @ other), abs(np.copysign(x_error, x) @ other))
        return np.asarray(np.maximum(np.sqrt(x_error**2 @ other**2), alike))


def expert(
    x: Array, up: Linear, f: Nonlinearity, down: Linear, precision: Precision | None
) -> tuple[Array, Any]:
    """Its result for the rows `x`. With a `precision`, also how far a kernel's may be from that."""
    eps = float(precision.sums.eps) if precision else 0.0
    hidden, error = evaluate(f, *_apply(up, x.astype(np.float64), None, precision), eps)
    if precision is None:
        return _apply(down, hidden, None, None)
    y, error = _apply(down, hidden, precision.after_rounding(hidden, error), precision)
    return y, precision.after_rounding(y, _MARGIN * error if precision.independent else error)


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
    for columns in few_columns(k, n):
        weight = linear.columns(columns)
        y[:, columns] = x @ weight
        if precision:
            error[:, columns] = slack @ abs(weight)
            rounding: Any = 0.0
            if linear.scale is not None:  # it may be rounded to the matrix instruction's type
                rounding = precision.after_rounding(weight, 0.0)
                error[:, columns] += precision.through(weight.T, rounding.T, x.T).T
            if x_error is not None:
                error[:, columns] += precision.through(
                    x, x_error, weight + np.copysign(rounding, weight)
                )
    if linear.bias is not None:
        bias = linear.bias.astype(np.float64)
        if precision:
            error += 2 * float(precision.sums.eps) * (abs(y) + abs(bias))
        y += bias
    return y, error
