"""One call for each operation: describe, select, launch."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from ckreg._argument import Argument
from ckreg._calls import Calls
from ckreg._factory import Factory
from ckreg._tensor import is_torch, view
from ckreg.operations.contraction import Contraction
from ckreg.operations.fixed_nk import GroupedGemmFixedNK, constant_offsets
from ckreg.operations.grouped import GroupedGemm


@functools.cache
def default_factory() -> Factory:
    """The factory behind the one-call functions. When it is first used it finds the plugins, and
    reads the catalog that $CKREG_CATALOG names."""
    return Factory(catalog=os.environ.get("CKREG_CATALOG") or None)


_remembered: Calls | None = None


def _calls() -> Calls:
    global _remembered
    calls, factory = _remembered, default_factory()
    if calls is None or calls.factory is not factory or calls.state != factory._state():
        calls = _remembered = Calls(factory)
    return calls


def grouped_gemm(
    a: Sequence[Any],
    b: Sequence[Any],
    *,
    ds: Sequence[Sequence[Any]] = (),
    epilogue: Sequence[Any] = (),
    out: Sequence[Any] | None = None,
    out_dtype: Any = None,
    k_batch: int = 1,
    instance: str | None = None,
) -> Any:
    """The list of E_g = epilogue(a[g] @ b[g], d[g] for each d in ds)."""

    def describe() -> Argument:
        return GroupedGemm(
            a, b, ds=ds, epilogue=epilogue, out=out, out_dtype=out_dtype, k_batch=k_batch
        )

    options = GroupedGemm.kind, epilogue, out_dtype, k_batch, instance
    return _calls().run(describe, (a, b, ds, out), options, instance)


def grouped_gemm_fixed_nk(
    a: Any,
    b: Any,
    offsets: Any,
    *,
    a_op: Any = None,
    b_op: Any = None,
    ds: Sequence[Any] = (),
    epilogue: Sequence[Any] = (),
    out: Any = None,
    out_dtype: Any = None,
    k_batch: int = 1,
    instance: str | None = None,
) -> Any:
    """The rows of a[rows,K] up to each of the G `offsets`, times that group's b[G,K,N].
    With b[K,N], the offsets cut K, and the result is the G products of those parts."""
    ends = _checked_offsets(offsets, a, b)

    def describe() -> Argument:
        return GroupedGemmFixedNK(
            a,
            b,
            offsets if ends is None else ends,
            a_op=a_op,
            b_op=b_op,
            ds=ds,
            epilogue=epilogue,
            out=out,
            out_dtype=out_dtype,
            k_batch=k_batch,
        )

    if ends is None:
        argument = describe()
        return default_factory().select(argument, instance).launch(argument)
    options = GroupedGemmFixedNK.kind, a_op, b_op, epilogue, out_dtype, k_batch, instance
    return _calls().run(describe, (a, b, ds, ends, out), options, instance)


def _checked_offsets(offsets: Any, a: Any, b: Any) -> Any:
    """The offsets as an array, if they are on a GPU or plainly valid. A remembered launch reads
    no values, so the rest are left to GroupedGemmFixedNK."""
    try:
        if isinstance(offsets, (list, tuple, range)):
            ends = list(offsets)
            if not all(issubclass(kind, int | np.integer) for kind in set(map(type, ends))):
                return None
            offsets = constant_offsets(ends)
        elif getattr(offsets, "is_cuda", False):
            return offsets
        elif isinstance(offsets, np.ndarray) or (is_torch(offsets) and _has_memory(offsets)):
            ends = offsets.tolist()
        elif (tensor := view("offsets", offsets)).device == "cpu":
            ends = tensor.numpy().tolist()
        else:
            return offsets
        x = a[0] if isinstance(a, (list, tuple)) else a
        w = b[0] if isinstance(b, (list, tuple)) else b
        rows = (w if len(w.shape) == 2 else x).shape[0]
        return offsets if ends[0] >= 0 and ends[-1] <= rows and ends == sorted(ends) else None
    except Exception:
        return None


def _has_memory(offsets: Any) -> bool:
    """`tolist` reads past the end of a storage that has shrunk."""
    last = offsets.storage_offset() + (offsets.numel() - 1) * offsets.stride(0)
    return bool(last * offsets.itemsize < offsets.untyped_storage().nbytes())


def contract(
    spec: str,
    a: Any,
    b: Any,
    *,
    ds: Sequence[Any] = (),
    epilogue: Sequence[Any] = (),
    out: Any = None,
    out_dtype: Any = None,
    k_batch: int = 1,
    instance: str | None = None,
) -> Any:
    """epilogue(numpy.einsum(spec, a, b), *ds), with no transposed copies."""

    def describe() -> Argument:
        return Contraction(
            spec, a, b, ds=ds, epilogue=epilogue, out=out, out_dtype=out_dtype, k_batch=k_batch
        )

    options = Contraction.kind, spec, epilogue, out_dtype, k_batch, instance
    return _calls().run(describe, (a, b, ds, out), options, instance)
