"""A module's experts in one call of `ckreg.expert_layer`, where nothing needs their parts."""

import functools
from collections.abc import Sequence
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
from ckreg.torch._weights import Holder, Weight


class Projection(NamedTuple):
    weight: Weight
    bias: Tensor | None
    adapters: Sequence[tuple[Tensor, Tensor, float]]  # [E,K,r], [E,r,N] and their scaling

    @property
    def tensors(self) -> list[Tensor]:
        return self.weight.tensors if self.bias is None else [*self.weight.tensors, self.bias]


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
    if up.adapters or down.adapters or up.weight.format != down.weight.format:
        return None
    tensors = [x, ids, weights, *up.tensors, *down.tensors]
    if needs_gradient(tensors) or not (weights.is_floating_point() and dtype.is_floating_point):
        return None
    # The op has no derivative. torch.compile guards on the need for one, and an export cannot.
    # In torch 2.11 `is_exporting()` is true under torch.compile too.
    compiles = torch.compiler.is_dynamo_compiling() and not torch.compiler._is_exporting_flag
    if compiles:
        if is_transformed() or any(type(t) not in (Tensor, Parameter) for t in tensors):
            return None
    elif is_traced(tensors):
        return None
    if not _has_kernel(x.dtype, x.device, up.weight.format):
        return None
    if down.weight.shape[1] != x.shape[1]:
        return None
    if not (activation := _gates.usual(module) or (() if compiles else _gates.own(module))):
        return None
    first, second = (
        w if w.format else Weight(autocast(w.values), turned=w.turned)
        for w in (up.weight, down.weight)
    )
    ids = ids if ids.dtype == torch.int32 else cast(ids, torch.int64)
    rounding = module._activations if isinstance(module, Holder) else None
    if compiles or profiler._is_profiler_enabled:
        rest = up.bias, down.bias, ids, weights, step_text(activation), rounding, dtype
        return _OP(x, *first, *second, *rest)
    return _launch(x, first, second, up.bias, down.bias, ids, weights, activation, rounding, dtype)


def _has_kernel(dtype: torch.dtype, device: torch.device, format: str) -> bool:
    """A catalog, or a choice of plugins, may leave only the parts' kernels."""
    factory = ckreg.default_factory()
    return _is_listed(factory, factory.registry.instances, dtype, device, format)


# As torch.compiler.assume_constant_result does, without importing the compiler.
_has_kernel._dynamo_marked_constant = True  # type: ignore[attr-defined]


@functools.lru_cache(maxsize=32)
def _is_listed(
    factory: ckreg.Factory,
    _installed: object,
    dtype: torch.dtype,
    device: torch.device,
    format: str,
) -> bool:
    """Whether a kernel takes every layer of this dtype, by one with odd sizes and all features."""
    if (name := str(dtype).removeprefix("torch.")) not in FLOATS:
        return False
    sizes: dict[str, Any] = {"tokens": 3, "hidden": 3, "intermediate": 3, "experts": 3, "top_k": 3}
    if format in ("", "int8"):
        sizes |= {"dtype": Dtypes(name, "int8" if name in HALVES else None)}
    else:
        sizes |= {"dtype": name, "format": format, "hidden": 6, "intermediate": 6}
    hardest = ExpertLayerProblem(activation=["relu", "square"], **sizes)
    found = factory.resolve(hardest.describe(str(device)))
    # On AMD no instance is known to be faster than the parts.
    return any(e.plugin != "vendor" and not e.target.name.startswith("gfx") for e in found)


def _launch(x: Tensor, up: Weight, down: Weight, *others: Any) -> Tensor:
    up_bias, down_bias, ids, weights, activation, activations, dtype = others
    return ckreg.expert_layer(
        x,
        up.operand(),
        down.operand(),
        ids,
        weights,
        activation=activation,
        activations=activations,
        up_bias=up_bias,
        down_bias=down_bias,
        out_dtype=dtype,
    )


def _kernel(x: Tensor, *inputs: Any) -> Tensor:
    up, down, (*tensors, activation, activations, dtype) = inputs[:5], inputs[5:10], inputs[10:]
    with torch.no_grad():
        options = read_step(activation), activations, dtype
        return _launch(x, Weight(*up), Weight(*down), *tensors, *options)


def _flops(_: Tensor, *inputs: Any, out_val: Tensor) -> int:
    (_, n, k), down, ids = Weight(*inputs[:5]).shape, Weight(*inputs[5:10]), inputs[12]
    return 2 * ids.numel() * k * (n + down.shape[2])


_WEIGHT = "Tensor {0}, Tensor? {0}_scales, Tensor? {0}_zeros, str {0}_format, bool {0}_turned"
LIBRARY.define(
    f"expert_layer(Tensor x, {_WEIGHT.format('up')}, {_WEIGHT.format('down')}, Tensor? up_bias, "
    "Tensor? down_bias, Tensor ids, Tensor weights, str activation, str? activations, "
    "ScalarType dtype) -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag],
)
_OP = torch.ops.ckreg.expert_layer.default
LIBRARY.impl("expert_layer", torch._disable_dynamo(_kernel), "CompositeExplicitAutograd")
torch.library.register_fake(_OP, lambda x, *rest: x.new_empty(x.shape, dtype=rest[-1]), lib=LIBRARY)
register_flop_formula(torch.ops.ckreg.expert_layer, get_raw=True)(_flops)
