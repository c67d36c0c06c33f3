"""Epilogues and operand combinations for torch: as text in a schema, and their derivatives."""

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import functional

from ckreg._errors import ArgumentTypeError, UnsupportedError
from ckreg.contracts._elementwise import (
    OPS,
    Gate,
    Step,
    gate_and_up,
    parse_combination,
    parse_epilogue,
    split_gate,
)
from ckreg.torch._rules import conjugate, is_known, once, real_like


def _through_silu(grad: Tensor, x: Tensor) -> Tensor:
    if not torch.is_grad_enabled() and forward_ad._current_level < 0:
        return torch.ops.aten.silu_backward(grad, x)  # which has no derivative of its own
    share = x.sigmoid()
    return grad * share * (1 + x * (1 - share))


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "fast_gelu": functools.partial(functional.gelu, approximate="tanh"),
}
_THROUGH: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "relu": functools.partial(torch.ops.aten.threshold_backward, threshold=0),
    "silu": _through_silu,
    "gelu": torch.ops.aten.gelu_backward,
    "fast_gelu": functools.partial(torch.ops.aten.gelu_backward, approximate="tanh"),
}


def step_text(step: Any) -> str:
    """Such as "scale 0.5", since a schema has no type for a list of words and numbers."""
    if isinstance(step, (list, tuple)):
        return " ".join([f"{word}" if isinstance(word, str) else _number(word) for word in step])
    return "" if step is None else f"{step}"


def _number(value: Any) -> str:
    if isinstance(value, Tensor):
        raise ArgumentTypeError("a step takes numbers, not a tensor; multiply by it as one of ds")
    if torch.compiler.is_compiling() or isinstance(value, (torch.SymInt, torch.SymFloat)):
        value = torch.fx.experimental.symbolic_shapes.guard_scalar(value)  # it may be a symbol
    elif type(value) not in (int, float) and isinstance(value, numbers.Real):
        value = float(value)  # the text of a Fraction or a NumPy float32 is not its exact value
    return f"{value}"


def epilogue_text(epilogue: Any) -> str:
    if not isinstance(epilogue, (list, tuple)):
        raise ArgumentTypeError(f"epilogue is {epilogue!r}; expected a list of steps")
    return ",".join([step_text(step) or "None" for step in epilogue]) if epilogue else ""


@functools.lru_cache(1024)
def read_step(text: str) -> tuple[str | float, ...] | None:
    return tuple(map(_read_word, text.split())) or None


def _read_word(word: str) -> str | float:
    try:
        return float(word)
    except ValueError:
        return word


@functools.lru_cache(1024)
def read_epilogue(text: str) -> tuple[Any, ...]:
    return tuple(map(read_step, text.split(","))) if text else ()


@functools.lru_cache(1024)
def is_affine(epilogue: str) -> bool:
    """Whether the derivatives are free of the values of the product and of the Ds."""
    return all(step and step[0] in ("add", "bilinear", "scale") for step in read_epilogue(epilogue))


def _differentiable(epilogue: str, d_count: int) -> tuple[tuple[Step, ...], Gate | None]:
    spelling, gate = split_gate(read_epilogue(epilogue))
    steps = parse_epilogue(spelling, d_count, "float32")
    for step in steps:
        if step.op not in OPS:
            raise UnsupportedError(
                f"the activation {step.op} comes from a plugin, and has no derivative; "
                "apply it to the result with torch"
            )
    return steps, gate


def epilogue_gradients(
    epilogue: str,
    product: Callable[[torch.dtype], Tensor],
    ds: Sequence[Tensor],
    wanted: Sequence[bool],
    grad: Tensor,
) -> tuple[Tensor, list[Tensor | None]]:
    """The gradients of the product and of each wanted D, all in the product's shape. The product
    was never stored, so it is computed again if they depend on it."""
    if not epilogue:
        return grad, []
    steps, gate = _differentiable(epilogue, len(ds))
    exact = exact_dtype(grad.dtype)
    if not gate:
        return _gradients(steps, lambda: product(exact), ds, wanted, grad)

    *steps_before, (activation, _, _) = steps
    sums = product(exact)
    wide = _values(steps_before, sums, ds)[-1]
    gates, ups = (wide[:, part] for part in gate_and_up(gate, wide.shape[1]))
    parts = _THROUGH[activation](grad * ups, gates), grad * ACTIVATIONS[activation](gates)
    grad = torch.stack(parts, 1 if gate == "halves" else 2).reshape(wide.shape)
    return _gradients(steps_before, lambda: sums, ds, wanted, grad)


def epilogue_tangent(
    epilogue: str,
    product: Callable[[torch.dtype], Tensor],
    terms: Sequence[Tensor],
    ds: Sequence[Tensor],
    d_tangents: Sequence[Tensor | None],
    like: tuple[Sequence[int], torch.dtype],
) -> Tensor:
    """The tangent of a result with the shape and dtype `like`. The product's is the sum of
    `terms`, which are in `exact_dtype`."""
    shape, dtype = like
    tangent = functools.reduce(_plus, terms, None)
    if tangent is not None and not epilogue:
        return tangent.to(dtype)
    (steps, gate), exact = _differentiable(epilogue, len(ds)), exact_dtype(dtype)
    values = once(lambda: _values(steps[:-1], product(exact), ds))
    remaining = zip(ds, d_tangents, strict=True)
    for index, step in enumerate(steps):
        d, change = next(remaining) if step.reads_tensor else (None, None)
        if step.op == "multiply":
            left = None if tangent is None else tangent * d
            tangent = _plus(left, None if change is None else values()[index] * change)
        elif step.op not in ACTIVATIONS:
            left = None if tangent is None else _times(step.alpha, tangent)
            right = (
                _times(step.beta, change.to(exact)) if change is not None and step.beta else None
            )
            tangent = _plus(left, right)
        elif tangent is not None:
            x, last = values()[index], index == len(steps) - 1
            tangent = _activated(step.op, gate if last else None, x, tangent.to(x.dtype))
    if tangent is None:
        return ds[0].new_zeros(shape, dtype=dtype)
    return tangent.to(dtype).expand(shape).clone()  # it may be a D's own


def _activated(activation: str, gate: str | None, x: Tensor, tangent: Tensor) -> Tensor:
    tangent = tangent.expand(x.shape)
    if not gate:
        return _THROUGH[activation](tangent, x)
    gates, ups = gate_and_up(gate, x.shape[1])
    opening = _THROUGH[activation](tangent[:, gates], x[:, gates])
    return opening * x[:, ups] + ACTIVATIONS[activation](x[:, gates]) * tangent[:, ups]


def exact_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def member_tangents(
    op: str, members: Sequence[Tensor], tangents: Sequence[Tensor | None]
) -> list[list[Tensor]]:
    """Lists of members whose combinations by `op` add up to the operand's tangent. Kernels
    combine them as they load, so int8 weights are not expanded."""
    changed = [place for place, tangent in enumerate(tangents) if tangent is not None]
    if op == "multiply":
        return [[*members[:place], tangents[place], *members[place + 1 :]] for place in changed]
    if not changed:
        return []
    pairs = zip(members, tangents, strict=True)
    return [[m.new_zeros(()).expand(m.shape) if t is None else t for m, t in pairs]]


def member_gradients(
    op: str, members: Sequence[Tensor], wanted: Sequence[bool], grad: Tensor
) -> list[Tensor | None]:
    """Given the gradient of the operand that `op` makes of the members."""
    if not op:  # the one member is the operand
        return [grad]
    steps = parse_combination("a", read_step(op), len(members))
    first, later = _gradients(
        steps, lambda: members[0].to(grad.dtype), members[1:], wanted[1:], grad
    )
    return list(map(summed_like, [first if wanted[0] else None, *later], members))


def summed_like(grad: Tensor | None, tensor: Tensor) -> Tensor | None:
    """The gradient of a tensor that was broadcast."""
    if grad is None:
        return None
    grad, sizes = real_like(grad, tensor), zip(grad.shape, tensor.shape, strict=False)
    if grad.ndim != tensor.ndim or not all(is_known(own == size) for own, size in sizes):
        grad = grad.to(torch.promote_types(grad.dtype, tensor.dtype)).sum_to_size(tensor.shape)
    return grad.to(tensor.dtype)


def _values(steps: Sequence[Step], x: Tensor, ds: Sequence[Tensor]) -> list[Tensor]:
    """What goes into each step, and what comes out of the last."""
    values, remaining = [x], iter(ds)
    for op, alpha, beta in steps:
        if op in ACTIVATIONS:
            x = ACTIVATIONS[op](x)
        elif op == "multiply":
            x = x * next(remaining)
        elif op == "scale":
            x = x * alpha
        elif beta == 0:  # D is not read, so it may hold anything
            x, _ = _times(alpha, x), next(remaining)
        else:
            x = torch.add(_times(alpha, x), next(remaining).to(x.dtype), alpha=beta)
        values.append(x)
    return values


def _gradients(
    steps: Sequence[Step],
    start: Callable[[], Tensor],
    ds: Sequence[Tensor],
    wanted: Sequence[bool],
    grad: Tensor,
) -> tuple[Tensor, list[Tensor | None]]:
    values = once(lambda: _values(steps[:-1], start(), ds))
    d_grads: list[Tensor | None] = [None] * len(ds)
    d = len(ds)
    for index, step in reversed(list(enumerate(steps))):
        d -= step.reads_tensor
        if step.op in ACTIVATIONS:
            x = values()[index]
            grad = _THROUGH[step.op](grad.to(x.dtype), x)
        elif step.op == "multiply":
            d_grads[d] = grad * conjugate(values()[index]) if wanted[d] else None
            grad = grad * conjugate(ds[d])
        else:
            if step.reads_tensor and wanted[d]:
                d_grads[d] = _times(step.beta, grad) if step.beta else torch.zeros_like(grad)
            grad = _times(step.alpha, grad)
    return grad, d_grads


def _plus(x: Tensor | None, y: Tensor | None) -> Tensor | None:
    return y if x is None else x if y is None else x + y


def _times(factor: float, x: Tensor) -> Tensor:
    return x if factor == 1 else x * factor
