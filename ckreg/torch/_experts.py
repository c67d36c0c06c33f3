"""Runs a module that stores its experts as transformers' do."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parametrize

from ckreg._errors import ArgumentError, ArgumentTypeError
from ckreg.torch import _fixed_nk, _gates, _layer, _product, _weights
from ckreg.torch._layer import Projection
from ckreg.torch._operator import autocast, cast, in_16_bits, needs_gradient
from ckreg.torch._routing import Routing, combine, route, spread
from ckreg.torch._steps import step_text
from ckreg.torch._weights import Weight

_CODES = {"int8": torch.int8, "fp8": torch.uint8, "mxfp4": torch.uint8, "int4": torch.uint8}


def projections(module: Any) -> tuple[str, str]:
    """The names of the two weights. Each may have a `_bias`, a `_scale` and `_zeros`."""
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def holds_experts(module: Any) -> bool:
    weights = [getattr(module, name, None) for name in projections(module)]
    return all(isinstance(weight, Tensor) and weight.ndim == 3 for weight in weights)


def is_parallel(module: Any) -> bool:
    """Whether it is an ExpertParallel, for the modules beneath that one."""
    return "_experts_class" in vars(module)


def read(module: Any) -> list[Projection]:
    """The two projections, if their tensors mean what we take them to mean."""
    has_bias, turned = getattr(module, "has_bias", False), getattr(module, "is_transposed", False)
    formats, buffers, found = _weights.formats(module), module._buffers, []
    for name in projections(module):
        values, scales = getattr(module, name), buffers.get(f"{name}_scale")
        format = formats.get(name, "" if scales is None else "int8")
        if format:
            zeros, adapters = buffers.get(f"{name}_zeros"), getattr(module, "_adapters", {})
            weight = Weight(values, scales, zeros, format, turned and format == "int8")
            is_usual = scales is not None and values.dtype == _CODES[format]
        else:
            weight, adapters = Weight(values, turned=turned), {}
            is_usual = values.is_floating_point()
        if not is_usual or type(values) is not torch.nn.Parameter:
            _check_weight(module, name, weight)
        bias = getattr(module, f"{name}_bias") if has_bias else None
        found.append(Projection(weight, bias, adapters.get(name, ())))
    return found


def _check_weight(module: Any, name: str, weight: Weight) -> None:
    kind, dtype, format = type(weight.values), weight.values.dtype, weight.format
    # torch's own subclasses are those of its tracers. Another library's look for torch's products.
    if kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ and (
        kind.__module__.partition(".")[0] != "torch"
    ):
        fault = f"is a {kind.__name__}, which ckreg cannot multiply; expected an ordinary tensor"
    elif format and parametrize.is_parametrized(module, name):
        fault = f"holds {format} codes, which a parametrization cannot change; dequantize it first"
    elif format and dtype != _CODES[format]:
        fault = f"has the scales of {format} weights, but is {dtype}; was it cast?"
    elif weight.scales is None and dtype in _CODES.values():
        fault = f"is {dtype}, but has no buffer {name}_scale; convert it with quantize_experts"
    else:
        return
    raise ArgumentTypeError(f"{name} of {type(module).__name__} {fault}")


def forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """[T,H], [T,k] and [T,k] to [T,H]. An id that names no expert contributes nothing."""
    check_choices(hidden_states, top_k_index, top_k_weights)
    up, down = read(module)
    x, dtype = as_input(hidden_states, down), hidden_states.dtype
    if (y := _layer.run(module, up, down, x, top_k_index, top_k_weights, dtype)) is not None:
        return y
    routing = route(top_k_index, down.weight.values.shape[0])
    y = run(module, up, down, spread(x, routing), routing)
    return combine(y, top_k_weights, routing, dtype)


def check_choices(x: Tensor, ids: Tensor, weights: Tensor) -> None:
    if x.ndim != 2 or ids.ndim != 2 or ids.shape != weights.shape or ids.shape[0] != x.shape[0]:
        raise ArgumentError(
            f"hidden_states has shape {list(x.shape)}, top_k_index {list(ids.shape)} and "
            f"top_k_weights {list(weights.shape)}; expected [T,H], [T,k] and [T,k]"
        )
    if ids.is_floating_point():
        raise ArgumentTypeError(f"top_k_index is {ids.dtype}; expected integers")


def as_input(x: Tensor, projection: Projection) -> Tensor:
    """In the dtype that the experts multiply in."""
    weight = projection.weight
    return in_16_bits(autocast(x)) if weight.format else autocast(cast(x, weight.values.dtype))


def run(
    module: Any,
    up: Projection,
    down: Projection,
    x: Tensor,
    routing: Routing,
    first_expert: int = 0,
) -> Tensor:
    """Each row through its expert. Rows without one give zeros."""
    # A backward pass needs the activation's input, and storing it is cheaper than a second GEMM.
    trains = torch.is_grad_enabled() and needs_gradient([x, *up.tensors, *down.tensors])
    fuses = not trains and not up.adapters and up.weight.format in ("", "int8")
    if step := _fused_step(module) if fuses else "":
        x = _project(up, x, routing.ends, step)
    else:
        x = cast(_activate(module, _project(up, x, routing.ends)), x.dtype)
    y = _project(down, x, routing.ends)
    if getattr(module, "has_post_expert_norm", False):
        return _normed(module, y, routing, first_expert)
    return y


def _project(projection: Projection, x: Tensor, ends: Tensor, last_step: str = "") -> Tensor:
    weight, bias, adapters = projection
    bias = None if bias is None else bias.unsqueeze(1)
    if weight.format in ("", "int8"):
        values = autocast(weight.values)
        b, b_op = [values if weight.turned else values.mT], ""
        if weight.scales is not None:
            b, b_op = [*b, weight.scales], "multiply"
        ds = [] if bias is None else [bias]
        epilogue = ",".join(["add"] * len(ds) + ([last_step] if last_step else []))
        y = _fixed_nk.call([x], b, ends, ds, b_op=b_op, epilogue=epilogue)
    else:
        y = _product.call(x, weight, ends, bias)
    for first, second, scaling in adapters:
        low = _fixed_nk.call([x], [cast(first, x.dtype)], ends)
        step = step_text(("bilinear", scaling, 1))
        y = _fixed_nk.call([low], [cast(second, x.dtype).contiguous()], ends, [y], epilogue=step)
    return y


def _normed(module: Any, y: Tensor, routing: Routing, first_expert: int) -> Tensor:
    ids, count = routing.experts.long(), routing.ends.shape[0]
    if hasattr(module, "_apply_post_expert_norm"):
        normed = module._apply_post_expert_norm(y, ids.clamp(max=count - 1) + first_expert)
    else:  # before transformers 5.26
        normed = module.post_expert_norm(y)
    return torch.where(ids[:, None] < count, normed, 0)


def _activate(module: Any, x: Tensor) -> Tensor:
    if not getattr(module, "has_gate", True):
        return module.act_fn(x)
    if hasattr(module, "_apply_gate"):
        return module._apply_gate(x)
    gate, up = x.chunk(2, dim=-1)
    return module.act_fn(gate) * up


def _fused_step(module: Any) -> str:
    """The epilogue step that does what `_activate` does, if one is known to."""
    words = _gates.usual(module)
    plain = len(words) == (3 if getattr(module, "has_gate", True) else 1)
    return " ".join(map(str, words)) if plain else ""
