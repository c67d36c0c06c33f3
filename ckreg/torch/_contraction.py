"""torch.ops.ckreg.contract."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import ckreg
from ckreg.operations.contraction._einsum import Einsum, Labels, parse, spelt
from ckreg.torch import _steps
from ckreg.torch._fake import same_size
from ckreg.torch._operator import cast, define
from ckreg.torch._rules import (
    Axes,
    Inputs,
    Rules,
    conjugate,
    factor_dtype,
    is_known,
    real_like,
    result_dtype,
)


def call(
    spec: str,
    a: Tensor,
    b: Tensor,
    ds: Sequence[Tensor] = (),
    epilogue: str = "",
    out_dtype: torch.dtype | None = None,
    k_batch: int = 1,
    instance: str | None = None,
) -> Tensor:
    return _call((spec, a, b, list(ds), epilogue, out_dtype, k_batch, instance), [a, b, *ds])


def _launch(
    spec: str,
    a: Tensor,
    b: Tensor,
    ds: list[Tensor],
    epilogue: str,
    out_dtype: torch.dtype | None,
    k_batch: int,
    instance: str | None,
) -> Tensor:
    steps = _steps.read_epilogue(epilogue)
    return ckreg.contract(
        spec, a, b, ds=ds, epilogue=steps, out_dtype=out_dtype, k_batch=k_batch, instance=instance
    )


def _describe(spec: str, a: Any, b: Any, ds: list[Any], *options: Any) -> None:
    epilogue, out_dtype, k_batch, _ = options
    steps = _steps.read_epilogue(epilogue)
    ckreg.Contraction(spec, a, b, ds=ds, epilogue=steps, out_dtype=out_dtype, k_batch=k_batch)


def _parse(spec: str, a_shape: Sequence[int], b_shape: Sequence[int]) -> Einsum:
    """Also for symbolic sizes. One that depends on data is taken not to broadcast."""
    shapes = (*a_shape, *b_shape)
    if all(type(size) is int for size in shapes):
        return parse(spec, a_shape, b_shape)
    einsum = parse(spec, [1] * len(a_shape), [1] * len(b_shape))
    for label, size in zip(einsum.a + einsum.b, shapes, strict=True):
        if is_known(einsum.sizes[label] == 1):
            einsum.sizes[label] = size
        elif not is_known(size == 1):
            same_size(f"index {label!r}", einsum.sizes[label], size)
    return einsum


def _shapes(spec: str, a: Tensor, b: Tensor, *_: Any) -> list[Sequence[int]]:
    einsum = _parse(spec, a.shape, b.shape)
    return [[einsum.sizes[label] for label in einsum.e]]


def _flops(spec: str, a: Tensor, b: Tensor, *_: Any) -> int:
    return 2 * math.prod(_parse(spec, a.shape, b.shape).sizes.values())


def _read(inputs: Inputs, wanted: Sequence[Any]) -> tuple[bool, ...]:
    a_wanted, b_wanted, ds_wanted = wanted
    if _steps.is_affine(inputs[4]):
        return b_wanted, a_wanted, not ds_wanted
    return True, True, True


def _gradients(inputs: Inputs, wanted: Sequence[Any], grad: Tensor) -> Sequence[Any]:
    (spec, a, b, ds, epilogue, *_), (a_wanted, b_wanted, ds_wanted) = inputs, wanted
    grad, d_grads = _steps.epilogue_gradients(
        epilogue, lambda exact: call(spec, a, b, out_dtype=exact), ds, ds_wanted, grad
    )
    g, einsum = cast(grad, factor_dtype(a, b)).contiguous(), _parse(spec, a.shape, b.shape)
    return (
        _operand_gradient(einsum, g, a, einsum.a, b, einsum.b) if a_wanted else None,
        _operand_gradient(einsum, g, b, einsum.b, a, einsum.a) if b_wanted else None,
        list(map(_steps.summed_like, d_grads, ds)),
    )


def _operand_gradient(
    einsum: Einsum, g: Tensor, x: Tensor, own: Labels, other: Tensor, others: Labels
) -> Tensor:
    sizes = dict(zip(own, x.shape, strict=True))
    # An index of size one in x is summed. Along one that only x has, the gradient is constant.
    elsewhere = (*einsum.e, *others)
    kept = [label for label in sizes if label in elsewhere and not is_known(sizes[label] == 1)]
    grad = real_like(call(spelt((einsum.e, others), kept), g, conjugate(other)), x)
    for axis, label in enumerate(sizes):
        if label not in kept:
            grad = grad.unsqueeze(axis)
    grad = grad.expand(list(sizes.values()))
    for axis, label in enumerate(own):
        if (first := own.index(label)) != axis:
            grad = grad.movedim(first, -1).diag_embed(dim1=first, dim2=axis)
    return grad


def _tangent(inputs: Inputs, tangents: Sequence[Any]) -> Tensor:
    (spec, a, b, ds, epilogue, out_dtype, *_), (da, db, d_tangents) = inputs, tangents
    (shape,), dtype = _shapes(*inputs), result_dtype(a, b, out_dtype)
    exact = _steps.exact_dtype(dtype)
    pairs = [(x, w) for x, w in [(da, b), (a, db)] if x is not None and w is not None]
    terms = [call(spec, x, w, out_dtype=exact) for x, w in pairs]
    return _steps.epilogue_tangent(
        epilogue, lambda to: call(spec, a, b, out_dtype=to), terms, ds, d_tangents, (shape, dtype)
    )


def _batch(inputs: Inputs, batched: Sequence[Any], size: int) -> Tensor:
    """The batch is one more index."""
    (spec, a, b, ds, *options), (in_a, in_b, in_ds) = inputs, batched
    if not in_a and not in_b:
        a, in_a = a.expand(size, *a.shape), True
    einsum, batch = _parse(spec, a.shape[in_a:], b.shape[in_b:]), ("batch",)
    spec = spelt((batch * in_a + einsum.a, batch * in_b + einsum.b), batch + einsum.e)
    ds = [d if has else d.unsqueeze(0) for d, has in zip(ds, in_ds, strict=True)]
    ds = [d.reshape(d.shape[0], *[1] * (len(einsum.e) + 1 - d.ndim), *d.shape[1:]) for d in ds]
    return call(spec, a, b, ds, *options)


def _axes(
    spec: str, a: Tensor, b: Tensor, ds: list[Tensor], epilogue: str, *_: Any
) -> tuple[list[Axes], Axes]:
    einsum = _parse(spec, a.shape, b.shape)

    def splits(label: str) -> bool:
        on_diagonal = einsum.a.count(label) > 1 or einsum.b.count(label) > 1
        return not on_diagonal and (label in einsum.e or not epilogue)  # which needs whole sums

    in_a, in_b, in_e = (
        [label if splits(label) else None for label in term]
        for term in (einsum.a, einsum.b, einsum.e)
    )
    return [in_a, in_b, *[in_e] * len(ds)], in_e


_call = define(
    Rules(
        name="contract",
        operands=slice(1, 4),
        launch=_launch,
        describe=_describe,
        shapes=_shapes,
        flops=_flops,
        read=_read,
        gradients=_gradients,
        tangent=_tangent,
        batch=_batch,
        factors=lambda *_: (0, 1),
        axes=_axes,
    )
)
