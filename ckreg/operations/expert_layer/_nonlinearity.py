"""What lies between an expert's two products: how it is spelt, and what it computes."""

import math
import numbers
from typing import Any, NamedTuple

import numpy as np

from ckreg._errors import ArgumentError
from ckreg.contracts._activations import activate, activation_names, is_activation
from ckreg.contracts._elementwise import Array, Gate, gate_and_up

# The fields that each sets, from the numbers that follow it.
MODIFIERS = {
    "alpha": ("alpha",),
    "softcap": ("gate_cap", "up_cap"),
    "clamp": ("clamp",),
    "clamp_after": ("clamp_after",),
    "shift": ("shift",),
    "square": (),
}
NEED_A_GATE = "softcap", "clamp", "clamp_after", "shift"
NEED_SILU = "alpha", "softcap"
_LEAST, _MOST = 2.0**-60, 2.0**60  # so that a number and its reciprocal are normal in float32


class Nonlinearity(NamedTuple):
    """An activation, perhaps as a gate. docs/api.md gives the order in which the rest apply."""

    op: str
    gate: Gate | None = None
    alpha: float = 1.0
    gate_cap: float = math.inf
    up_cap: float = math.inf
    clamp: float = math.inf
    clamp_after: float = math.inf
    shift: float = 0.0
    square: bool = False

    @property
    def is_modified(self) -> bool:
        """Whether it is more than the step of an epilogue."""
        return self != Nonlinearity(self.op, self.gate)


def parse(spelling: Any) -> Nonlinearity:
    def mistake(rule: str) -> ArgumentError:
        return ArgumentError(f"activation is {spelling!r}, but {rule}")

    words = list(spelling) if isinstance(spelling, list | tuple) and spelling else [spelling]
    if not all(isinstance(word, str | numbers.Real) for word in words):
        raise mistake("it must be a name, or a flat list of names and numbers")
    gate: Any = None
    if words[0] == "gated":
        if len(words) < 3 or words[2] not in ("halves", "interleaved"):
            raise mistake(
                "gated takes an activation and then halves or interleaved, "
                "as in ['gated', 'silu', 'halves']"
            )
        gate, words = words[2], [words[1], *words[3:]]
    op, *words = words
    if not is_activation(op):
        raise mistake(f"{op!r} is not an activation; allowed: {', '.join(activation_names())}")

    fields: dict[str, Any] = {}
    seen = set()
    while words:
        if (name := words.pop(0)) not in MODIFIERS or name in seen:
            raise mistake(f"{name!r} cannot follow; allowed, each once: {', '.join(MODIFIERS)}")
        if name in NEED_A_GATE and not gate:
            raise mistake(f"{name} needs a gate")
        if name in NEED_SILU and op != "silu":
            raise mistake(f"{name} goes only with silu")
        seen.add(name)
        count, least = len(MODIFIERS[name]), -_MOST if name == "shift" else _LEAST
        values, words = words[:count], words[count:]
        if len(values) < count or any(
            isinstance(v, str) or not least <= v <= _MOST for v in values
        ):
            kind = "number(s) within ±2**60" if least < 0 else "number(s) from 2**-60 to 2**60"
            raise mistake(f"{name} takes {count} {kind}")
        fields |= dict(zip(MODIFIERS[name], map(float, values), strict=True))
    return Nonlinearity(op, gate, **fields, square="square" in seen)


def evaluate(f: Nonlinearity, x: Array, error: Any, eps: float) -> tuple[Array, Array]:
    """The exact value, and a bound on the error of one that is computed from an `x` that is off by
    `error`, in arithmetic that is off by `eps` at each operation."""
    if not f.gate:
        return _opened(f, x, error, eps)
    gates, ups = gate_and_up(f.gate, x.shape[1])
    error = np.broadcast_to(error + f.is_modified * eps * abs(x), x.shape)  # limits are rounded
    opened, opened_error = _opened(f, np.minimum(x[:, gates], f.clamp), error[:, gates], eps)
    opened = np.minimum(opened, f.clamp_after)
    limit = min(f.clamp, f.clamp_after)
    up, up_error = _capped(np.clip(x[:, ups], -limit, limit), f.up_cap), error[:, ups]
    if f.is_modified:
        up_error = up_error + eps * (16 * abs(up) + 2 * abs(f.shift))
        up = up + f.shift
    y = opened * up
    return y, opened_error * (abs(up) + up_error) + abs(opened) * up_error + 2 * eps * abs(y)


def _opened(f: Nonlinearity, x: Array, error: Any, eps: float) -> tuple[Array, Any]:
    if f.alpha == 1 and f.gate_cap == math.inf:
        y, error = activate(f.op, x, error, eps)
    else:  # whose slope is under 1.25
        y = _capped(x, f.gate_cap) / (1 + np.exp(-f.alpha * x))
        error = 1.25 * error + 24 * eps * abs(x)
    if f.square:
        return y * y, error * (2 * abs(y) + error) + eps * y * y
    return y, error


def _capped(x: Array, cap: float) -> Array:
    return x if cap == math.inf else np.asarray(cap * np.tanh(x / cap))
