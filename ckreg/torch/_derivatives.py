"""Puts an operation in autograd's graph, for both modes, as torch does with its own operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ckreg.torch._rules import Inputs, Rules, flatten, nest


class _Outline:
    """Stands for an operand whose values no gradient needs, so that it may be freed or changed."""

    __slots__ = ("_strides", "dtype", "ndim", "shape")

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.dtype, self._strides = tensor.shape, tensor.dtype, tensor.stride()
        self.ndim = len(self._strides)

    def stride(self, axis: int) -> int:
        return self._strides[axis]


def recorder(rules: Rules) -> Callable[..., Any]:
    """A function of (run, inputs, *tensors) that records `run(*inputs)`, and gives its result."""
    operands = rules.operands

    def forward(ctx: Any, run: Callable[..., Any], inputs: Inputs, *tensors: Tensor) -> Any:
        result = run(*inputs)
        ctx.form = form = rules.form(inputs)
        ctx.before, ctx.after = inputs[: operands.start], inputs[operands.stop :]
        ctx.wanted = nest(form, ctx.needs_input_grad[2:])
        ctx.set_materialize_grads(False)
        ctx.save_for_forward(*tensors)
        saved: Any = tensors
        ctx.outlines = None
        if not all(read := rules.read(inputs, ctx.wanted)):
            kept = flatten(r if n is None else [r] * n for r, n in zip(read, form, strict=True))
            ctx.outlines = [None if k else _Outline(t) for k, t in zip(kept, tensors, strict=True)]
            saved = [t if k else None for k, t in zip(kept, tensors, strict=True)]
        ctx.save_for_backward(*saved)
        return tuple(result) if rules.gives_list else result

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        dense = [g if g is None or g.layout is torch.strided else g.to_dense() for g in grads]
        if dense[0] is None and all(grad is None for grad in dense):
            return (None,) * len(ctx.needs_input_grad)
        saved = ctx.saved_tensors
        if ctx.outlines:
            saved = [o if t is None else t for t, o in zip(saved, ctx.outlines, strict=True)]
        inputs = *ctx.before, *nest(ctx.form, saved), *ctx.after
        return None, None, *flatten(rules.gradients(inputs, ctx.wanted, *dense))

    def jvp(ctx: Any, _run: None, _inputs: None, *tangents: Tensor | None) -> Any:
        # Left off, as torch leaves it here, an outer jvp would take this tangent for a constant.
        with forward_ad._set_fwd_grad_enabled(True):
            primals = [
                saved if tangent is None else forward_ad.unpack_dual(saved, level=0).primal
                for saved, tangent in zip(ctx.saved_tensors, tangents, strict=True)
            ]
            changes = [
                t if t is None else t.to(p.dtype) for t, p in zip(tangents, primals, strict=True)
            ]
            inputs = *ctx.before, *nest(ctx.form, primals), *ctx.after
            result = rules.tangent(inputs, nest(ctx.form, changes))
        return tuple(result) if rules.gives_list else result

    methods = {method.__name__: staticmethod(method) for method in (forward, backward, jvp)}
    function: Any = type(rules.name.title().replace("_", ""), (torch.autograd.Function,), methods)
    # Function.apply hands itself to torch.func, which cannot functionalize or compile the result.
    # The method beneath it records at one level, and the dispatcher brings each level here.
    return super(torch.autograd.Function, function).apply


def autograd_kernel(rules: Rules, op: Any, record: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(keys: Any, *inputs: Any) -> Any:
        reverse, forward = torch.is_grad_enabled(), forward_ad._is_fwd_grad_enabled()

        def below(*inputs: Any) -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return op.redispatch(keys & torch._C._after_autograd_keyset, *inputs)

        def outer_levels(*inputs: Any) -> Any:
            with torch.set_grad_enabled(reverse), forward_ad._set_fwd_grad_enabled(forward):
                return below(*inputs)

        if torch._C._are_functorch_transforms_active():
            with torch._functorch.utils.enable_single_level_autograd_function():
                return record(outer_levels, inputs, *rules.tensors(inputs))
        if not forward and not reverse:
            return below(*inputs)
        return record(below, inputs, *rules.tensors(inputs))

    return kernel
