"""Puts an operation in autograd's graph, for both modes, as torch does with its own operators."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ckreg.torch import _sharding
from ckreg.torch._rules import Form, Inputs, Rules, flatten, nest

_BACKENDS = torch._C.DispatchKey.CPU, torch._C.DispatchKey.CUDA


class _Outline:
    """Stands for an operand whose values no gradient needs, so that it may be freed or changed."""

    __slots__ = ("_strides", "dtype", "ndim", "shape")

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.dtype, self._strides = tensor.shape, tensor.dtype, tensor.stride()
        self.ndim = len(self._strides)

    def stride(self, axis: int) -> int:
        return self._strides[axis]


@functools.lru_cache(1024)
def _unread(form: Form, read: tuple[bool, ...]) -> list[int]:
    places = nest(form, range(sum(1 if length is None else length for length in form)))
    return flatten(own for own, is_read in zip(places, read, strict=True) if not is_read)


def recorder(rules: Rules) -> Callable[..., Any]:
    """A function of (run, inputs, *tensors) that records `run(*inputs)`, and gives its result."""
    start, stop = rules.operands.start, rules.operands.stop

    def forward(ctx: Any, run: Callable[..., Any], inputs: Inputs, *tensors: Tensor) -> Any:
        result = run(*inputs)
        form = rules.form(inputs)
        ctx.set_materialize_grads(False)
        ctx.save_for_forward(*tensors)
        wanted, outlines = nest(form, ctx.needs_input_grad[2:]), {}
        if True in ctx.needs_input_grad:
            saved: list[Any] = list(tensors)
            for place in _unread(form, rules.read(inputs, wanted)):
                outlines[place], saved[place] = _Outline(saved[place]), None
            ctx.save_for_backward(*saved)
        ctx.call = inputs[:start], form, inputs[stop:], wanted, outlines
        return tuple(result) if rules.gives_list else result

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if grads[0] is None and all(grad is None for grad in grads):
            return (None,) * len(ctx.needs_input_grad)
        dense = [g if g is None or g.layout is torch.strided else g.to_dense() for g in grads]
        (before, form, after, wanted, outlines), saved = ctx.call, ctx.saved_tensors
        if outlines:
            saved = [outlines.get(place, tensor) for place, tensor in enumerate(saved)]
        inputs = *before, *nest(form, saved), *after
        if not torch.compiler.is_dynamo_compiling() and torch._C._is_any_autocast_enabled():
            with torch._C._DisableAutocast():  # the forward pass settled the dtypes
                return None, None, *flatten(rules.gradients(inputs, wanted, *dense))
        return None, None, *flatten(rules.gradients(inputs, wanted, *dense))

    def jvp(ctx: Any, _run: None, _inputs: None, *tangents: Tensor | None) -> Any:
        before, form, after, _, _ = ctx.call
        # Left off, as torch leaves it here, an outer jvp would take this tangent for a constant.
        with forward_ad._set_fwd_grad_enabled(True):
            primals = [
                saved if tangent is None else forward_ad.unpack_dual(saved, level=0).primal
                for saved, tangent in zip(ctx.saved_tensors, tangents, strict=True)
            ]
            changes = [
                t if t is None else t.to(p.dtype) for t, p in zip(tangents, primals, strict=True)
            ]
            inputs = *before, *nest(form, primals), *after
            result = rules.tangent(inputs, nest(form, changes))
        return tuple(result) if rules.gives_list else result

    methods = {
        "forward": staticmethod(forward),
        "backward": staticmethod(backward),
        "jvp": staticmethod(jvp),
    }
    function: Any = type(rules.name.title().replace("_", ""), (torch.autograd.Function,), methods)
    # Function.apply hands itself to torch.func, which cannot functionalize or compile the result.
    # The method beneath it records at one level, and the dispatcher brings each level here.
    return super(torch.autograd.Function, function).apply


def autograd_kernel(rules: Rules, op: Any, record: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(keys: Any, *inputs: Any) -> Any:
        keys, tensors = keys & torch._C._after_autograd_keyset, rules.tensors(inputs)
        if keys.highestPriorityTypeId() in _BACKENDS:  # the dispatcher has nothing more to add
            if not torch.is_grad_enabled() and forward_ad._current_level < 0:
                return rules.launch(*inputs)  # as compiled inference calls it
            return record(rules.launch, inputs, *tensors)

        def below(*inputs: Any) -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return op.redispatch(keys, *inputs)

        if not torch._C._are_functorch_transforms_active():
            if any(map(_sharding.is_dtensor, tensors)):
                return _sharding.run(rules, lambda local, _: op(*local), inputs)
            return record(below, inputs, *tensors)
        reverse, forward = torch.is_grad_enabled(), forward_ad._is_fwd_grad_enabled()

        def outer_levels(*inputs: Any) -> Any:
            """They record too, and a Function's forward has turned both modes off."""
            with torch.set_grad_enabled(reverse), forward_ad._set_fwd_grad_enabled(forward):
                return below(*inputs)

        with torch._functorch.utils.enable_single_level_autograd_function():
            return record(outer_levels, inputs, *tensors)

    return kernel
