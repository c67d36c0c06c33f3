"""Runs a module that stores its experts as transformers' do."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parametrize

from ckreg._errors import ArgumentError, ArgumentTypeError
from ckreg.torch import _fixed_nk, _gates, _layer
from ckreg.torch._layer import Projection
from ckreg.torch._operator import autocast, cast, needs_gradient
from ckreg.torch._routing import Routing, combine, route, spread


def projections(module: Any) -> tuple[str, str]:
    """The names of the two weights. Each may have a `_bias` and a `_scale`."""
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def holds_experts(module: Any) -> bool:
    weights = [getattr(module, name, None) for name in projections(module)]
    return all(isinstance(weight, Tensor) and weight.ndim == 3 for weight in weights)


def is_quantized(module: Any, name: str) -> bool:
    return f"{name}_scale" in module._buffers


def is_parallel(module: Any) -> bool:
    """Whether it is an ExpertParallel, for the modules beneath that one."""
    return "_sharded_names" in vars(module)


def read(module: Any) -> list[Projection]:
    """The two projections, if their tensors mean what we take them to mean."""
    has_bias, found = getattr(module, "has_bias", False), []
    for name in projections(module):
        weight, scaled = getattr(module, name), is_quantized(module, name)
        if type(weight) is not torch.nn.Parameter or scaled != (weight.dtype == torch.int8):
            _check_weight(module, name, weight)
        scale = getattr(module, f"{name}_scale") if scaled else None
        found.append(
            Projection(weight, scale, getattr(module, f"{name}_bias") if has_bias else None)
        )
    return found


def _check_weight(module: Any, name: str, weight: Tensor) -> None:
    kind, scaled = type(weight), is_quantized(module, name)
    # torch's own subclasses are those of its tracers. Another library's look for torch's products.
    if kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ and (
        kind.__module__.partition(".")[0] != "torch"
    ):
        fault = f"is a {kind.__name__}, which ckreg cannot multiply; expected an ordinary tensor"
    elif scaled and parametrize.is_parametrized(module, name):
        fault = "holds int8 codes, which a parametrization cannot change; merge it, then quantize"
    elif scaled and weight.dtype != torch.int8:
        fault = f"has the scales of int8 weights, but is {weight.dtype}; was it cast?"
    elif not scaled and weight.dtype == torch.int8:
        fault = f"is int8, but has no buffer {name}_scale; convert it with quantize_experts"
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
    routing = route(top_k_index, down.weight.shape[0])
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
    dtype = projection.weight.dtype
    if dtype == torch.int8:
        x = autocast(x)
        return x if x.dtype == torch.float16 else x.to(torch.bfloat16)
    return autocast(cast(x, dtype))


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
    trains = torch.is_grad_enabled() and needs_gradient(t for t in (x, *up, *down) if t is not None)
    if step := "" if trains else _fused_step(module):
        x = _project(module, up, x, routing.ends, step)
    else:
        x = cast(_activate(module, _project(module, up, x, routing.ends)), x.dtype)
    y = _project(module, down, x, routing.ends)
    if getattr(module, "has_post_expert_norm", False):
        return _normed(module, y, routing, first_expert)
    return y


def _project(
    module: Any, projection: Projection, x: Tensor, ends: Tensor, last_step: str = ""
) -> Tensor:
    weight = autocast(projection.weight)
    b = [weight if getattr(module, "is_transposed", False) else weight.mT]
    b_op, ds, steps = "", [], [last_step] if last_step else []
    if projection.scale is not None:
        b, b_op = [*b, projection.scale], "multiply"
    if projection.bias is not None:
        ds, steps = [projection.bias.unsqueeze(1)], ["add", *steps]
    epilogue = ",".join(steps)
    return _fixed_nk.call([x], b, ends, ds, b_op=b_op, epilogue=epilogue)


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
