"""torch.ops.ckreg.quantized_mm: rows times a quantized weight, which is a constant to autograd.
The product with the weight's transpose is its other form, and they are each other's gradients."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import ckreg
from ckreg._errors import ArgumentError
from ckreg.formats._format import FORMATS
from ckreg.torch import _fixed_nk, _steps
from ckreg.torch._batching import samples
from ckreg.torch._fake import same_size
from ckreg.torch._operator import cast, define
from ckreg.torch._rules import Inputs, Rules, flatten
from ckreg.torch._weights import Weight

_TILE = 2**24  # weights that a backward pass expands at once, unless 128 of K hold more
_ADD = ("add",)


def call(
    x: Tensor,
    weight: Weight,
    ends: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """x[M,K] times an [N,K] weight, or the rows up to each of `ends` times one of [E,N,K]."""
    w, offsets, ds = weight.tensors, [] if ends is None else [ends], [] if bias is None else [bias]
    return _call((x, w, offsets, ds, out_dtype, weight.format, False), [x, *w, *offsets, *ds])


def _again(x: Tensor, w: list[Tensor], offsets: list[Tensor], *options: Any) -> Tensor:
    return _call((x, w, offsets, [], *options), [x, *w, *offsets])


def _weight(w: Sequence[Tensor], format: str) -> Weight:
    return Weight(w[0], w[1], w[2] if len(w) > 2 else None, format)


def _launch(
    x: Tensor,
    w: list[Tensor],
    offsets: list[Tensor],
    ds: list[Tensor],
    out_dtype: torch.dtype | None,
    format: str,
    backward: bool,
) -> Tensor:
    if backward:
        return _by_tiles(x, _weight(w, format), offsets, out_dtype)
    b, steps = _weight(w, format).operand(), _ADD if ds else ()
    if offsets:
        return ckreg.grouped_gemm_fixed_nk(
            x, b, offsets[0], ds=ds, epilogue=steps, out_dtype=out_dtype
        )
    return ckreg.grouped_gemm([x], [b], ds=[ds] if ds else (), epilogue=steps, out_dtype=out_dtype)[
        0
    ]


def _by_tiles(
    grad: Tensor, weight: Weight, offsets: list[Tensor], out_dtype: torch.dtype | None
) -> Tensor:
    """No kernel sums across a format's blocks of rows, so a few columns are expanded at a time.
    A tile has every expert, and so the offsets are not read on the host."""
    q, (*rows, k) = weight.quantized(), weight.shape
    width = 128 * max(1, _TILE // max(1, 128 * math.prod(rows)))
    packing = FORMATS[weight.format].per_byte
    result = grad.new_empty(grad.shape[0], k, dtype=out_dtype)
    for start in range(0, k, width):
        stop, depth = start + width, q.block[1]
        blocks = ..., slice(start // depth, -(-stop // depth))
        tile = ckreg.Quantized(
            q.format,
            q.values[..., start // packing : stop // packing],
            q.scales if q.format == "int8" else q.scales[blocks],
            None if q.zeros is None else q.zeros[blocks],
        )
        b, out = tile.dequantize().to(grad.dtype), result[:, start:stop]
        if offsets:
            ckreg.grouped_gemm_fixed_nk(grad, b, offsets[0], out=out)
        else:
            ckreg.contract("mn,nk->mk", grad, b, out=out)
    return result


def _shapes(x: Tensor, w: list[Tensor], *others: Any) -> list[Sequence[int]]:
    *_, format, backward = others
    n, k = _weight(w, format).shape[-2:]
    same_size("K", x.shape[1], n if backward else k)
    return [(x.shape[0], k if backward else n)]


def _gradients(inputs: Inputs, wanted: Sequence[Any], grad: Tensor) -> Sequence[Any]:
    x, w, offsets, ds, _, format, backward = inputs
    x_grad, d_grads = None, [None] * len(ds)
    if wanted[0]:
        x_grad = _again(cast(grad, x.dtype), w, offsets, None, format, not backward)
    if any(wanted[3]) and offsets:
        d_grads = [_fixed_nk.Rows(offsets[0], grad).gathered(grad, ds[0])]
    elif any(wanted[3]):
        d_grads = [_steps.summed_like(grad, ds[0])]
    return x_grad, [None] * len(w), [None] * len(offsets), d_grads


def _tangent(inputs: Inputs, tangents: Sequence[Any]) -> Tensor:
    (x, w, offsets, _, *options), (dx, _, _, ds) = inputs, tangents
    dx, ds = torch.zeros_like(x) if dx is None else dx, [d for d in ds if d is not None]
    return _call((dx, w, offsets, ds, *options), [dx, *w, *offsets, *ds])


def _batch(inputs: Inputs, batched: Sequence[Any], size: int) -> Tensor:
    """A batch of rows alone becomes more rows."""
    (x, w, offsets, ds, *options), flags = inputs, flatten(batched)
    if not any(flags[1:]):
        rows, ends = x.transpose(0, 1).flatten(0, 1), [each.long() * size for each in offsets]
        y = _call((rows, w, ends, ds, *options), [rows, *w, *ends, *ds])
        return y.unflatten(0, (x.shape[1], size)).movedim(1, 0)
    each = samples(_RULES.tensors(inputs), flags, size)
    return torch.stack([_call(_RULES.with_tensors(inputs, tensors), tensors) for tensors in each])


def _axes(*_: Any) -> Any:
    raise ArgumentError("a quantized weight takes no DTensors; shard experts with ExpertParallel")


_RULES = Rules(
    name="quantized_mm",
    operands=slice(0, 4),
    launch=_launch,
    describe=lambda *_: None,  # only modules call it, and `_shapes` checks their input
    shapes=_shapes,
    flops=lambda x, *others: 2 * x.numel() * _shapes(x, *others)[0][1],
    read=lambda *_: (False, True, True, False),
    gradients=_gradients,
    tangent=_tangent,
    batch=_batch,
    factors=lambda *_: (0,),
    axes=_axes,
)
_call = define(_RULES)
