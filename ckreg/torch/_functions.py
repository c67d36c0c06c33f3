"""ckreg's one-call functions on torch tensors, with gradients, autocast and torch.compile."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ckreg._errors import ArgumentError, ArgumentTypeError
from ckreg.memory._dtypes import dtype_name, library_name
from ckreg.torch import _contraction, _fixed_nk, _grouped
from ckreg.torch._operator import any_complex, autocast
from ckreg.torch._rules import is_known
from ckreg.torch._steps import epilogue_text, step_text


def grouped_gemm(
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    *,
    ds: Sequence[Sequence[Tensor]] = (),
    epilogue: Sequence[Any] = (),
    out_dtype: Any = None,
    k_batch: int = 1,
    instance: str | None = None,
) -> list[Tensor]:
    """The list of E_g = epilogue(a[g] @ b[g], d[g] for each d in ds)."""
    a, b = _tensors("a", a), _tensors("b", b)
    if not any_complex(a[:1] + b[:1]):
        a, b = [autocast(x) for x in a], [autocast(w) for w in b]
    flat: list[Tensor] = []
    for index, d in enumerate(ds):
        flat += _tensors(f"ds[{index}]", d)
        if len(d) != len(a):
            raise ArgumentError(f"ds[{index}] has {len(d)} arrays, but a has {len(a)}")
    return _grouped.call(a, b, flat, epilogue_text(epilogue), _dtype(out_dtype), k_batch, instance)


def grouped_gemm_fixed_nk(
    a: Tensor | Sequence[Tensor],
    b: Tensor | Sequence[Tensor],
    offsets: Tensor | Sequence[int],
    *,
    a_op: Any = None,
    b_op: Any = None,
    ds: Sequence[Tensor] = (),
    epilogue: Sequence[Any] = (),
    out_dtype: Any = None,
    k_batch: int = 1,
    instance: str | None = None,
) -> Tensor:
    """The rows of a[rows,K] up to each of the G `offsets`, times that group's b[G,K,N].
    With b[K,N], the offsets cut K, and the result is the G products of those parts."""
    if isinstance(offsets, (list, tuple, range)):
        offsets = torch.tensor(offsets, dtype=None if len(offsets) else torch.int64, device="cpu")
        if not torch.compiler.is_compiling():
            vars(offsets)["_from_a_list"] = True  # so a CUDA graph may capture it
    return _fixed_nk.call(
        _members("a", a),
        _members("b", b),
        _tensor("offsets", offsets),
        _tensors("ds", ds),
        step_text(a_op),
        step_text(b_op),
        epilogue_text(epilogue),
        _dtype(out_dtype),
        k_batch,
        instance,
    )


def contract(
    spec: str,
    a: Tensor,
    b: Tensor,
    *,
    ds: Sequence[Tensor] = (),
    epilogue: Sequence[Any] = (),
    out_dtype: Any = None,
    k_batch: int = 1,
    instance: str | None = None,
) -> Tensor:
    """epilogue(torch.einsum(spec, a, b), *ds)."""
    a, b, ds = _tensor("a", a), _tensor("b", b), _tensors("ds", ds)
    if not any_complex((a, b)):
        a, b = autocast(a), autocast(b)
    text, dtype = epilogue_text(epilogue), _dtype(out_dtype)
    return _contraction.call(spec, a, b, ds, text, dtype, k_batch, instance)


def grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """torch's grouped_mm in its four forms, for any strides. `bias` is [G,N]."""
    ds, steps = [], []
    if bias is not None:
        if _tensor("bias", bias).ndim != 2:
            raise ArgumentError(f"bias has shape {list(bias.shape)}; expected [G,N]")
        ds, steps = [bias.unsqueeze(1)], ["add"]
    if _tensor("mat_a", mat_a).ndim == 3:
        if _tensor("mat_b", mat_b).ndim == 3 and offs is None:
            (groups, _, k), (b_groups, b_k, _) = mat_a.shape, mat_b.shape
            if is_known(groups != b_groups) or is_known(k != b_k):  # `contract` would broadcast
                raise ArgumentError(
                    f"mat_a has shape {list(mat_a.shape)} and mat_b has shape "
                    f"{list(mat_b.shape)}; expected [G,M,K] and [G,K,N]"
                )
            return contract(
                "gmk,gkn->gmn", mat_a, mat_b, ds=ds, epilogue=steps, out_dtype=out_dtype
            )
        if mat_b.ndim == 2:
            if bias is not None:
                raise ArgumentError("bias is [G,N], so it needs offs that do not cut N")
            return grouped_gemm_fixed_nk(mat_b.mT, mat_a.mT, offs, out_dtype=out_dtype).mT
    return grouped_gemm_fixed_nk(mat_a, mat_b, offs, ds=ds, epilogue=steps, out_dtype=out_dtype)


def _dtype(dtype: Any) -> torch.dtype | None:
    if dtype is None or isinstance(dtype, torch.dtype):
        return dtype
    return getattr(torch, library_name(dtype_name(dtype)))


def _members(name: str, operand: Any) -> list[Tensor]:
    if isinstance(operand, Tensor):
        return [autocast(operand)]
    several = isinstance(operand, (list, tuple)) and len(operand) > 0
    first, *later = _tensors(name, operand) if several else [_tensor(name, operand)]
    return [autocast(first), *later]


def _tensors(name: str, items: Any) -> list[Tensor]:
    if not isinstance(items, (list, tuple)):
        raise ArgumentTypeError(f"{name} is a {type(items).__name__}; expected a list of tensors")
    for index, item in enumerate(items):
        if not isinstance(item, Tensor):
            _tensor(f"{name}[{index}]", item)
    return list(items)


def _tensor(name: str, item: Any) -> Tensor:
    if not isinstance(item, Tensor):
        if isinstance(item, torch.fx.Proxy):
            raise ArgumentTypeError(
                f"{name} is a Proxy of torch.fx; call this function through the module "
                "ckreg.torch, or name it in torch.fx.wrap"
            )
        raise ArgumentTypeError(f"{name} is a {type(item).__name__}; expected a torch tensor")
    return item
