"""torch.ops.ckreg.grouped_gemm. Its `ds` is one list: the first D of every group, then the next."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import ckreg
from ckreg._errors import ArgumentError
from ckreg.torch import _steps
from ckreg.torch._batching import samples
from ckreg.torch._fake import same_size
from ckreg.torch._operator import cast, define
from ckreg.torch._rules import (
    Axes,
    Inputs,
    Rules,
    conjugate,
    factor_dtype,
    flatten,
    once,
    real_like,
    result_dtype,
)


def call(
    a: list[Tensor],
    b: list[Tensor],
    ds: Sequence[Tensor] = (),
    epilogue: str = "",
    out_dtype: torch.dtype | None = None,
    k_batch: int = 1,
    instance: str | None = None,
) -> list[Tensor]:
    if len(a) != len(b):
        raise ArgumentError(f"b has {len(b)} arrays, but a has {len(a)}")
    if not a:
        return []
    return list(_call((a, b, list(ds), epilogue, out_dtype, k_batch, instance), [*a, *b, *ds]))


def _launch(
    a: list[Tensor],
    b: list[Tensor],
    ds: list[Tensor],
    epilogue: str,
    out_dtype: torch.dtype | None,
    k_batch: int,
    instance: str | None,
) -> list[Tensor]:
    return ckreg.grouped_gemm(
        a,
        b,
        ds=_by_role(ds, len(a)),
        epilogue=_steps.read_epilogue(epilogue),
        out_dtype=out_dtype,
        k_batch=k_batch,
        instance=instance,
    )


def _by_role(ds: list[Any], groups: int) -> list[list[Any]]:
    return [ds[start : start + groups] for start in range(0, len(ds), groups or 1)]


def _describe(a: list[Any], b: list[Any], ds: list[Any], *options: Any) -> None:
    epilogue, out_dtype, k_batch, _ = options
    steps, roles = _steps.read_epilogue(epilogue), _by_role(ds, len(a))
    ckreg.GroupedGemm(a, b, ds=roles, epilogue=steps, out_dtype=out_dtype, k_batch=k_batch)


def _shapes(a: list[Tensor], b: list[Tensor], *_: Any) -> list[Sequence[int]]:
    for x, w in zip(a, b, strict=True):
        if x.ndim != 2 or w.ndim != 2:
            raise ArgumentError(
                f"a group has shapes {list(x.shape)} and {list(w.shape)}; expected [M,K] and [K,N]"
            )
        same_size("K", x.shape[1], w.shape[0])
    return [(x.shape[0], w.shape[1]) for x, w in zip(a, b, strict=True)]


def _flops(a: list[Tensor], b: list[Tensor], *_: Any) -> int:
    return sum(2 * x.numel() * w.shape[1] for x, w in zip(a, b, strict=True))


def _read(inputs: Inputs, wanted: Sequence[Any]) -> tuple[bool, ...]:
    a_wanted, b_wanted, ds_wanted = wanted
    if _steps.is_affine(inputs[3]):
        return any(b_wanted), any(a_wanted), not ds_wanted
    return True, True, True


def _gradients(inputs: Inputs, wanted: Sequence[Any], *grads: Tensor | None) -> Sequence[Any]:
    (a, b, ds, epilogue, *_), (a_wanted, b_wanted, ds_wanted) = inputs, wanted
    products = once(lambda exact: call(a, b, out_dtype=exact))

    gs: dict[int, Tensor] = {}  # of the groups whose results were used
    d_grads: list[Tensor | None] = [None] * len(ds)
    for group, grad in enumerate(grads):
        if grad is None:
            continue
        own = slice(group, None, len(a))

        def product(exact: torch.dtype, group: int = group) -> Tensor:
            return products(exact)[group]

        grad, wide = _steps.epilogue_gradients(epilogue, product, ds[own], ds_wanted[own], grad)
        d_grads[own] = list(map(_steps.summed_like, wide, ds[own]))
        gs[group] = cast(grad, factor_dtype(a[0], b[0])).contiguous()
    a_grads = _products({g: (gs[g], conjugate(b[g]).mT) for g in gs if a_wanted[g]}, len(a))
    b_grads = _products({g: (conjugate(a[g]).mT, gs[g]) for g in gs if b_wanted[g]}, len(a))
    like = next(iter(gs.values()))
    return [
        real_like(grad, x)
        if grad is not None
        else like.new_zeros(x.shape, dtype=x.dtype)
        if wants
        else None
        for x, wants, grad in zip(
            a + b + ds, flatten(wanted), a_grads + b_grads + d_grads, strict=True
        )
    ]


def _products(
    pairs: dict[int, tuple[Tensor, Tensor]], groups: int, dtype: torch.dtype | None = None
) -> list[Tensor | None]:
    """In one launch. A group that has no pair gets None."""
    a, b = [x for x, _ in pairs.values()], [w for _, w in pairs.values()]
    results = dict(zip(pairs, call(a, b, out_dtype=dtype), strict=True))
    return list(map(results.get, range(groups)))


def _tangent(inputs: Inputs, tangents: Sequence[Any]) -> list[Tensor]:
    (a, b, ds, epilogue, out_dtype, *_), (da, db, d_tangents) = inputs, tangents
    dtype, groups = result_dtype(a[0], b[0], out_dtype), len(a)
    exact = _steps.exact_dtype(dtype)
    products = once(lambda: call(a, b, out_dtype=exact))
    lefts = _products({g: (x, b[g]) for g, x in enumerate(da) if x is not None}, groups, exact)
    rights = _products({g: (a[g], w) for g, w in enumerate(db) if w is not None}, groups, exact)

    def of_group(group: int, shape: Sequence[int]) -> Tensor:
        own = slice(group, None, groups)
        terms = [term for term in (lefts[group], rights[group]) if term is not None]
        if not terms and not ds:
            return a[group].new_zeros(shape, dtype=dtype)
        return _steps.epilogue_tangent(
            epilogue, lambda _: products()[group], terms, ds[own], d_tangents[own], (shape, dtype)
        )

    return [of_group(group, shape) for group, shape in enumerate(_shapes(*inputs))]


def _batch(inputs: Inputs, batched: Sequence[Any], size: int) -> list[Tensor]:
    """Each sample of a group is one more group."""
    a, b, ds, *options = inputs
    tensors, flags, groups = a + b + ds, flatten(batched), len(a)
    problems = [
        samples(tensors[g::groups], flags[g::groups], size if any(flags[g::groups]) else 1)
        for g in range(groups)
    ]
    a, b, *roles = map(list, zip(*flatten(problems), strict=True))
    results = iter(call(a, b, flatten(roles), *options))
    return [torch.stack([next(results) for _ in own] * (size // len(own))) for own in problems]


def _axes(
    a: list[Tensor], b: list[Tensor], ds: list[Tensor], epilogue: str, *_: Any
) -> tuple[list[Axes], Axes]:
    k = None if epilogue else "k"  # an epilogue needs whole sums
    return [("m", k), (k, "n"), *[("m", "n")] * (len(ds) // len(a))], ("m", "n")


_call = define(
    Rules(
        name="grouped_gemm",
        operands=slice(0, 3),
        launch=_launch,
        describe=_describe,
        shapes=_shapes,
        flops=_flops,
        read=_read,
        gradients=_gradients,
        tangent=_tangent,
        batch=_batch,
        factors=lambda a, b, *_: range(len(a) + len(b)),
        axes=_axes,
        gives_list=True,
    )
)
