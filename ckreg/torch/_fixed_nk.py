"""torch.ops.ckreg.grouped_gemm_fixed_nk. Its two forms are each other's gradients."""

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
from ckreg.torch._rules import Axes, Inputs, Rules, flatten, is_known, result_dtype


def call(
    a: list[Tensor],
    b: list[Tensor],
    offsets: Tensor,
    ds: Sequence[Tensor] = (),
    a_op: str = "",
    b_op: str = "",
    epilogue: str = "",
    out_dtype: torch.dtype | None = None,
    k_batch: int = 1,
    instance: str | None = None,
) -> Tensor:
    inputs = a, b, offsets, list(ds), a_op, b_op, epilogue, out_dtype, k_batch, instance
    return _call(inputs, [*a, *b, offsets, *ds])


def _launch(
    a: list[Tensor],
    b: list[Tensor],
    offsets: Tensor,
    ds: list[Tensor],
    a_op: str,
    b_op: str,
    epilogue: str,
    out_dtype: torch.dtype | None,
    k_batch: int,
    instance: str | None,
) -> Tensor:
    return ckreg.grouped_gemm_fixed_nk(
        a[0] if len(a) == 1 else a,
        b[0] if len(b) == 1 else b,
        offsets,
        a_op=_steps.read_step(a_op) if a_op else None,
        b_op=_steps.read_step(b_op) if b_op else None,
        ds=ds,
        epilogue=_steps.read_epilogue(epilogue) if epilogue else (),
        out_dtype=out_dtype,
        k_batch=k_batch,
        instance=instance,
    )


def _describe(a: list[Any], b: list[Any], offsets: Any, ds: list[Any], *options: Any) -> None:
    a_op, b_op, epilogue, out_dtype, k_batch, _ = options
    ckreg.GroupedGemmFixedNK(
        a[0] if len(a) == 1 else a,
        b[0] if len(b) == 1 else b,
        offsets,
        a_op=_steps.read_step(a_op),
        b_op=_steps.read_step(b_op),
        ds=ds,
        epilogue=_steps.read_epilogue(epilogue),
        out_dtype=out_dtype,
        k_batch=k_batch,
    )


def _shapes(
    a: list[Tensor], b: list[Tensor], offsets: Tensor, *options: Any
) -> list[Sequence[int]]:
    x, w, (_, _, _, epilogue, *_) = a[0], b[0], options
    if x.ndim != 2 or w.ndim not in (2, 3):
        raise ArgumentError(
            f"a has shape {list(x.shape)} and b has shape {list(w.shape)}; "
            "expected [rows,K], and [G,K,N] or [K,N]"
        )
    same_size("K", x.shape[1], w.shape[-2])
    shape = x.shape[0], w.shape[-1] // 2 if "gated" in epilogue else w.shape[-1]
    return [(*offsets.shape, *shape) if w.ndim == 2 else shape]


def _flops(a: list[Tensor], b: list[Tensor], *_: Any) -> int:
    """As if the groups took every row, since the offsets may be on a GPU."""
    return 2 * a[0].numel() * b[0].shape[-1]


def _read(inputs: Inputs, wanted: Sequence[Any]) -> tuple[bool, ...]:
    if not _steps.is_affine(inputs[6]) or len(inputs[0]) > 1 or len(inputs[1]) > 1:
        return True, True, True, True
    (a_wanted,), (b_wanted,), _, ds_wanted = wanted
    return b_wanted, a_wanted, True, not ds_wanted


def _gradients(inputs: Inputs, wanted: Sequence[Any], grad: Tensor) -> Sequence[Any]:
    a, b, offsets, ds, a_op, b_op, epilogue, *_ = inputs
    a_wanted, b_wanted, _, ds_wanted = wanted
    ragged_k, dtype = b[0].ndim == 2, a[0].dtype

    def product(exact: torch.dtype) -> Tensor:
        return call(a, b, offsets, a_op=a_op, b_op=b_op, out_dtype=exact)

    d_grads: list[Tensor | None]
    if ragged_k or not ds:
        grad, d_grads = _steps.epilogue_gradients(epilogue, product, ds, ds_wanted, grad)
        d_grads = list(map(_steps.summed_like, d_grads, ds))
    else:
        rows = Rows(offsets, grad)
        spread = ds if _steps.is_affine(epilogue) else list(map(rows.spread, ds))
        grad, d_grads = _steps.epilogue_gradients(epilogue, product, spread, ds_wanted, grad)
        d_grads = list(map(rows.gathered, d_grads, ds))
    g = cast(grad, dtype).contiguous()

    a_grads: list[Tensor | None] = [None] * len(a)
    if any(a_wanted):
        if ragged_k:
            whole = call([b[0].to(dtype), *b[1:]], [g.mT], offsets, a_op=b_op).mT
        else:
            whole = call([g], _transposed(b), offsets, b_op=b_op)
        a_grads = _steps.member_gradients(a_op, a, a_wanted, whole)
    b_grads: list[Tensor | None] = [None] * len(b)
    if any(b_wanted):
        # In b's layout, or autograd would copy it.
        if not ragged_k and is_known(b[0].stride(1) == 1):
            whole = call([g.mT], a, offsets, b_op=a_op).mT
        else:
            whole = call(_transposed(a), [g], offsets, a_op=a_op)
        b_grads = _steps.member_gradients(b_op, b, b_wanted, whole)
    return a_grads, b_grads, None, d_grads


def _transposed(members: Sequence[Tensor]) -> list[Tensor]:
    return [(member if member.ndim > 1 else member.reshape(1, -1)).mT for member in members]


def _tangent(inputs: Inputs, tangents: Sequence[Any]) -> Tensor:
    a, b, offsets, ds, a_op, b_op, epilogue, out_dtype, *_ = inputs
    da, db, _, d_tangents = tangents
    (shape,), dtype = _shapes(*inputs), result_dtype(a[0], b[0], out_dtype)

    def product(exact: torch.dtype, a: list[Tensor] = a, b: list[Tensor] = b) -> Tensor:
        return call(a, b, offsets, a_op=a_op, b_op=b_op, out_dtype=exact)

    exact = _steps.exact_dtype(dtype)
    terms = [product(exact, a=members) for members in _steps.member_tangents(a_op, a, da)]
    terms += [product(exact, b=members) for members in _steps.member_tangents(b_op, b, db)]
    if b[0].ndim == 2 or not ds:
        return _steps.epilogue_tangent(epilogue, product, terms, ds, d_tangents, (shape, dtype))
    rows = Rows(offsets, a[0])
    ds, d_tangents = ([d if d is None else rows.spread(d) for d in own] for own in (ds, d_tangents))
    tangent = _steps.epilogue_tangent(epilogue, product, terms, ds, d_tangents, (shape, dtype))
    return rows.masked(tangent)


def _batch(inputs: Inputs, batched: Sequence[Any], size: int) -> Tensor:
    """A batch of A alone becomes more rows, and one of a ragged B alone more columns: a Jacobian
    needs no other. The rest take a launch for each sample, which copies no weights."""
    (a, b, offsets, ds, *options), flags = inputs, flatten(batched)
    x, w, alone = a[0], b[0], sum(flags) == 1
    by_row = any(d.ndim > 1 and not is_known(d.shape[-2] == 1) for d in ds)
    if alone and batched[0] == [True] and x.ndim == 3 and not by_row:
        rows = x.transpose(0, 1).flatten(0, 1)
        if w.ndim == 3:
            offsets = offsets.to(torch.promote_types(offsets.dtype, torch.int64)) * size
        e = call([rows], b, offsets, ds, *options)
        return e.unflatten(-2, (x.shape[1], size)).movedim(-2, 0)
    if alone and batched[1] == [True] and w.ndim == 3 and not ds:
        e = call(a, [w.transpose(0, 1).flatten(1)], offsets, ds, *options)
        return e.unflatten(-1, (size, w.shape[2])).movedim(-2, 0)
    each = samples(_RULES.tensors(inputs), flags, size)
    return torch.stack([call(*_RULES.with_tensors(inputs, tensors)) for tensors in each])


def _axes(
    a: list[Tensor], b: list[Tensor], offsets: Tensor, ds: list[Tensor], *options: Any
) -> tuple[list[Axes], Axes]:
    """What the offsets cut stays whole. So do the sums of an epilogue, and the pairs of a gate."""
    _, _, epilogue, *_ = options
    ragged_k = b[0].ndim == 2
    m = "m" if ragged_k else None
    k = None if ragged_k or epilogue else "k"
    n = None if "gated" in epilogue else "n"
    return [*[(m, k)] * len(a), *[(k, n)] * len(b), (), *[(m, n)] * len(ds)], (m, n)


class Rows:
    """Relates the Ds to the rows of the result, without reading the offsets on the host."""

    def __init__(self, offsets: Tensor, like: Tensor) -> None:
        self._offsets, self._like = offsets, like

    def _groups(self) -> Tensor:
        """Of each row. It is G after the last offset."""
        ends = self._offsets.to(self._like.device).contiguous()
        rows = torch.arange(self._like.shape[0], dtype=ends.dtype, device=ends.device)
        return torch.searchsorted(ends, rows, right=True)

    def spread(self, d: Tensor) -> Tensor:
        """A D that broadcasts to [rows,N]."""
        if d.ndim < 3:
            return d
        table = d[:, 0].expand(self._offsets.shape[0], -1)
        return torch.nn.functional.pad(table, (0, 0, 0, 1)).index_select(0, self._groups())

    def masked(self, x: Tensor) -> Tensor:
        """With zeros after the last offset."""
        return torch.where(self._groups()[:, None] < self._offsets.shape[0], x, 0)

    def gathered(self, grad: Tensor | None, d: Tensor) -> Tensor | None:
        """The gradient of a D, from that of its value at each element."""
        if grad is None:
            return None
        if d.ndim < 3:
            return _steps.summed_like(self.masked(grad), d)
        ones = grad.new_ones(1, grad.shape[0])
        return _steps.summed_like(call([ones], [grad], self._offsets, out_dtype=d.dtype), d)


_RULES = Rules(
    name="grouped_gemm_fixed_nk",
    operands=slice(0, 4),
    launch=_launch,
    describe=_describe,
    shapes=_shapes,
    flops=_flops,
    read=_read,
    gradients=_gradients,
    tangent=_tangent,
    batch=_batch,
    factors=lambda a, *_: (0, len(a)),
    axes=_axes,
)
_call = define(_RULES)
