"""The functions that an epilogue may apply to each element."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckreg import _names
from ckreg._errors import ArgumentError

Array = NDArray[Any]

_STEEPEST_SLOPE = 1.13  # of silu and both forms of gelu
_erfc = np.vectorize(math.erfc, otypes=[np.float64])


@dataclass(frozen=True)
class Activation:
    """`reference` gives its exact value at each element of a float64 array."""

    name: str
    reference: Callable[[Array], Array]


def _sigmoid(x: Array) -> Any:
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-x))


def _fast_gelu(x: Array) -> Any:
    """(1 + tanh(u)) / 2 is the sigmoid of 2u."""
    return x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))


BUILT_IN = {
    each.name: each
    for each in [
        Activation("relu", lambda x: np.maximum(x, 0)),
        Activation("silu", lambda x: x * _sigmoid(x)),
        Activation("gelu", lambda x: x * (0.5 * _erfc(-x / math.sqrt(2)))),
        Activation("fast_gelu", _fast_gelu),
    ]
}


def is_activation(name: object) -> bool:
    return isinstance(name, str) and (name in BUILT_IN or name in _names.added("activations"))


def activation_names() -> list[str]:
    return [*BUILT_IN, *_names.added("activations")]


def activate(name: str, x: Array, error: Any, eps: float) -> tuple[Array, Any]:
    """The exact value, and a bound on the error of one that is computed, from an `x` that is off by
    `error`, in arithmetic that is off by `eps` at each operation."""
    if name in BUILT_IN:
        smooth = name != "relu"
        error = _STEEPEST_SLOPE * error + 8 * eps * abs(x) if smooth else error
        return BUILT_IN[name].reference(x), error
    if (activation := _names.added("activations").get(name)) is None:
        raise ArgumentError(f"the activation {name} has left with its plugin")
    # Its slope is not known, so look at how far it moves within the error.
    reach = error + 2 * eps * abs(x)
    with np.errstate(all="ignore"):
        y, below, above = (
            np.asarray(activation.reference(np.array(at)), np.float64)
            for at in (x, x - reach, x + reach)
        )
        moved = np.nan_to_num(np.fmax(abs(below - y), abs(above - y)), posinf=np.inf)
        return y, moved + 8 * eps * (abs(y) + 1)
