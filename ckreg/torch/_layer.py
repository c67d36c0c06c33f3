"""A module's experts in one call of `ckreg.expert_layer`, where nothing needs their parts."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import profiler
from torch.nn import Parameter
from torch.utils.flop_counter import register_flop_formula

import ckreg
from ckreg.memory._dtypes import FLOATS, HALVES
from ckreg.problems import Dtypes, ExpertLayerProblem
from ckreg.torch import _gates
from ckreg.torch._operator import LIBRARY, autocast, cast, is_traced, needs_gradient
from ckreg.torch._routing import is_transformed
from ckreg.torch._steps import read_step, step_text


class Projection(NamedTuple):
    weight: Tensor
    scale: Tensor | None  # of int8 weights
    bias: Tensor | None


def run(
    module: Any,
    up: Projection,
    down: Projection,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    dtype: torch.dtype,
) -> Tensor | None:
    """None if the parts must run."""
    if not (x.is_cpu or x.is_cuda) or getattr(module, "has_post_expert_norm", False):
        return None
    tensors = [t for t in (x, ids, weights, *up, *down) if t is not None]
    if needs_gradient(tensors) or not (weights.is_floating_point() and dtype.is_floating_point):
        return None
    # The op has no derivative. torch.compile guards on the need for one, and an export cannot.
    compiles = torch.compiler.is_dynamo_compiling() and not torch.compiler.is_exporting()
    if compiles:
        if is_transformed() or any(type(t) not in (Tensor, Parameter) for t in tensors):
            return None
    elif is_traced(tensors):
        return None
    if not _has_kernel(x.dtype, x.device):
        return None
    turned = getattr(module, "is_transposed", False)
    if down.weight.shape[2 if turned else 1] != x.shape[1]:
        return None
    if not (activation := _gates.usual(module) or (() if compiles else _gates.own(module))):
        return None
    first, second = (autocast(p.weight if turned else p.weight.mT) for p in (up, down))
    ids = ids if ids.dtype == torch.int32 else cast(ids, torch.int64)
    operands = x, first, up.scale, up.bias, second, down.scale, down.bias, ids, weights
    if compiles or profiler._is_profiler_enabled:
        return _OP(*operands, step_text(activation), dtype)
    return _launch(*operands, activation, dtype)


def _has_kernel(dtype: torch.dtype, device: torch.device) -> bool:
    """A catalog, or a choice of plugins, may leave only the parts' kernels."""
    factory = ckreg.default_factory()
    return _is_listed(factory, factory.registry.instances, dtype, device)


# As torch.compiler.assume_constant_result does, without importing the compiler.
_has_kernel._dynamo_marked_constant = True  # type: ignore[attr-defined]


@functools.lru_cache(maxsize=8)
def _is_listed(factory: ckreg.Factory, _installed: object, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether a kernel takes every layer of this dtype, by one with odd sizes and all features."""
    if (name := str(dtype).removeprefix("torch.")) not in FLOATS:
        return False
    types = Dtypes(name, "int8" if name in HALVES else None)
    sizes: dict[str, Any] = {"tokens": 3, "hidden": 3, "intermediate": 3, "experts": 3, "top_k": 3}
    hardest = ExpertLayerProblem(dtype=types, activation=["relu", "square"], **sizes)
    found = factory.resolve(hardest.describe(str(device)))
    # On AMD no instance is known to be faster than the parts.
    return any(e.plugin != "vendor" and not e.target.name.startswith("gfx") for e in found)


def _launch(*inputs: Any) -> Tensor:
    x, up, up_scale, up_bias, down, down_scale, down_bias, ids, weights, activation, dtype = inputs
    return ckreg.expert_layer(
        x,
        up if up_scale is None else (up, up_scale),
        down if down_scale is None else (down, down_scale),
        ids,
        weights,
        activation=activation,
        up_bias=up_bias,
        down_bias=down_bias,
        out_dtype=dtype,
    )


def _kernel(*inputs: Any) -> Tensor:
    with torch.no_grad():
        return _launch(*inputs[:-2], read_step(inputs[-2]), inputs[-1])


def _flops(*inputs: Any, out_val: Tensor) -> int:
    up, down, ids = inputs[1], inputs[4], inputs[7]
    return 2 * ids.numel() * up.shape[1] * (up.shape[2] + down.shape[1])


LIBRARY.define(
    "expert_layer(Tensor x, Tensor up, Tensor? up_scale, Tensor? up_bias, Tensor down, "
    "Tensor? down_scale, Tensor? down_bias, Tensor ids, Tensor weights, str activation, "
    "ScalarType dtype) -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag],
)
_OP = torch.ops.ckreg.expert_layer.default
LIBRARY.impl("expert_layer", torch._disable_dynamo(_kernel), "CompositeExplicitAutograd")
torch.library.register_fake(_OP, lambda x, *rest: x.new_empty(x.shape, dtype=rest[-1]), lib=LIBRARY)
register_flop_formula(torch.ops.ckreg.expert_layer, get_raw=True)(_flops)
