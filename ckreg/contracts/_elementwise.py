"""Epilogue steps and operand combinations: how they are spelt and what they compute."""

import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckreg._errors import ArgumentError, ArgumentTypeError
from ckreg.contracts._activations import BUILT_IN, activate, activation_names, is_activation
from ckreg.memory._dtypes import COMPLEX

# Each op and the count of numbers after it.
OPS = {"add": 0, "multiply": 0, "bilinear": 2, "scale": 1, **dict.fromkeys(BUILT_IN, 0)}
ACTIVATIONS = tuple(BUILT_IN)
_AFFINE = ("add", "multiply", "bilinear", "scale")
_EXACT = (*_AFFINE, "relu")  # on integers

Array = NDArray[Any]
Gate = Literal["halves", "interleaved"]


class Step(NamedTuple):
    op: str
    alpha: float = 1.0
    beta: float = 1.0

    @property
    def reads_tensor(self) -> bool:
        return self.op in ("add", "multiply", "bilinear")


def without_unread(epilogue: Sequence[Step]) -> tuple[tuple[Step, ...], list[int]]:
    """As in BLAS, a beta of zero does not read its D. The steps, and the Ds that they do read."""
    read = [i for i, step in enumerate(s for s in epilogue if s.reads_tensor) if step.beta]
    return tuple(step if step.beta else Step("scale", step.alpha) for step in epilogue), read


def _split(what: str, spelling: Any, counts: dict[str, int]) -> tuple[str, list[float]]:
    op, *values = spelling if isinstance(spelling, list | tuple) and spelling else [spelling]
    if not isinstance(op, str) or op not in counts:
        raise ArgumentError(f"{what} is {spelling!r}; allowed: {', '.join(counts)}")
    finite = all(isinstance(v, numbers.Real) and _is_finite(v) for v in values)
    if len(values) != counts[op] or not finite:
        example = [op, *[0.5] * counts[op]] if counts[op] else op
        raise ArgumentError(
            f"{what} is {spelling!r}, but {op} takes {counts[op]} finite number(s), "
            f"as in the step {example!r}"
        )
    return op, [float(value) for value in values]


def _is_finite(value: numbers.Real) -> bool:
    try:
        return math.isfinite(value)
    except OverflowError:
        return False


def parse_epilogue(epilogue: Any, d_count: int, accumulator: str) -> tuple[Step, ...]:
    if not isinstance(epilogue, list | tuple):
        raise ArgumentTypeError(f"epilogue is {epilogue!r}; expected a list of steps")
    steps = []
    for index, spelling in enumerate(epilogue):
        if _is_gated(spelling):
            raise ArgumentError(
                f"epilogue[{index}] is {spelling!r}, but a gate can only be the last step of "
                "grouped_gemm_fixed_nk, spelt as ['gated', 'silu', 'halves']"
            )
        op = _op_of(spelling)
        known = OPS if op in OPS else OPS | dict.fromkeys(activation_names(), 0)
        op, values = _split(f"epilogue[{index}]", spelling, known)
        whole = all(value.is_integer() and abs(value) < 2**31 for value in values)
        if accumulator == "int32" and (op not in _EXACT or not whole):
            raise ArgumentError(
                f"epilogue[{index}] is {spelling!r}, but int8 x int8 has an int32 epilogue: "
                "add, multiply, relu, and scale or bilinear by whole numbers"
            )
        if accumulator in COMPLEX and op not in _AFFINE:
            raise ArgumentError(
                f"epilogue[{index}] is {spelling!r}, but complex numbers have no activation; "
                f"allowed: {', '.join(_AFFINE)}"
            )
        steps.append(Step(op, *values))
    consumed = sum(step.reads_tensor for step in steps)
    if consumed != d_count:
        raise ArgumentError(f"the epilogue consumes {consumed} D tensor(s), but ds has {d_count}")
    return tuple(steps)


def _op_of(spelling: Any) -> str | None:
    op = spelling[0] if isinstance(spelling, list | tuple) and spelling else spelling
    return op if isinstance(op, str) else None


def _is_gated(spelling: Any) -> bool:
    return _op_of(spelling) == "gated"


def split_gate(epilogue: Any) -> tuple[Any, Gate | None]:
    """The epilogue with a gated last step reduced to its activation, and where the gates lie."""
    if not (isinstance(epilogue, list | tuple) and epilogue and _is_gated(epilogue[-1])):
        return epilogue, None
    step = epilogue[-1]
    if len(step) == 3 and is_activation(step[1]) and step[2] in ("halves", "interleaved"):
        return [*epilogue[:-1], step[1]], step[2]
    raise ArgumentError(
        f"epilogue[{len(epilogue) - 1}] is {epilogue[-1]!r}, but gated takes an activation "
        f"({', '.join(activation_names())}) and then halves or interleaved, "
        "as in the step ['gated', 'silu', 'halves']"
    )


def gate_and_up(gate: str, n: int) -> tuple[slice, slice]:
    """The two parts of `n` columns."""
    if gate == "halves":
        return slice(n // 2), slice(n // 2, None)
    return slice(0, None, 2), slice(1, None, 2)


def parse_combination(side: str, spelling: Any, members: int) -> tuple[Step, ...]:
    """One step for each member after the first."""
    if spelling is None and members == 1:
        return ()
    if spelling is None or members == 1:
        raise ArgumentError(
            f"{side} has {members} tensor(s) and {side}_op is {spelling!r}; several tensors "
            "go with an op that combines them: add, multiply or add_scale"
        )
    op, scales = _split(f"{side}_op", spelling, {"add": 0, "multiply": 0, "add_scale": members})
    if op != "add_scale":
        return (Step(op),) * (members - 1)
    return (Step("bilinear", *scales[:2]), *(Step("bilinear", 1.0, s) for s in scales[2:]))


def evaluate(
    steps: Sequence[Step], x: Array, tensors: Iterable[Array], error: Any = 0.0, eps: float = 0.0
) -> tuple[Array, Any]:
    """Apply the steps exactly. Also carry a bound on the error of `x` through them, for
    arithmetic that is off by `eps` at each operation."""
    remaining = iter(tensors)
    for op, alpha, beta in steps:
        if x.dtype.kind == "i":
            alpha, beta = int(alpha), int(beta)
        if op == "multiply":
            d = next(remaining)
            x = x * d
            error = error * abs(d) + eps * abs(x)
        elif op in ("add", "bilinear", "scale"):
            left = alpha * x
            right: Any = 0 if op == "scale" else beta * next(remaining)
            error = abs(alpha) * error + 2 * eps * (abs(left) + abs(right))
            x = left + right
        else:
            x, error = activate(op, x, error, eps)
    return x, error


def evaluate_gated(
    gate: Gate, steps: Sequence[Step], x: Array, tensors: Iterable[Array], error: Any, eps: float
) -> tuple[Array, Array]:
    """As `evaluate`, but only the gate columns get the last step, and then multiply the others."""
    x, error = evaluate(steps[:-1], x, tensors, error, eps)
    error = np.broadcast_to(error, x.shape)
    gates, ups = gate_and_up(gate, x.shape[1])
    opened, opened_error = evaluate(steps[-1:], x[:, gates], (), error[:, gates], eps)
    up, up_error = x[:, ups], error[:, ups]
    x = opened * up
    return x, opened_error * (abs(up) + up_error) + abs(opened) * up_error + eps * abs(x)
