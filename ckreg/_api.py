"""One call for each operation: describe, select, launch."""

import functools
import os
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from ckreg import _names
from ckreg.contracts._argument import Argument
from ckreg.dispatch._calls import Calls
from ckreg.dispatch._factory import Factory
from ckreg.operations.contraction._argument import Contraction
from ckreg.operations.expert_layer._argument import SWIGLU, ExpertLayer
from ckreg.operations.fixed_nk._argument import GroupedGemmFixedNK, constant_offsets
from ckreg.operations.grouped._argument import GroupedGemm


@functools.cache
def default_factory() -> Factory:
    """The factory behind the one-call functions. When it is first used it finds the plugins, and
    reads the catalog that $CKREG_CATALOG names."""
    return Factory(catalog=os.environ.get("CKREG_CATALOG") or None)


_names.load_installed = default_factory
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

    def describe(a: Any, b: Any, ds: Any, out: Any) -> Argument:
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
    if isinstance(offsets, (list, tuple, range)):
        offsets = _as_array(offsets)

    def describe(a: Any, b: Any, ds: Any, offsets: Any, out: Any) -> Argument:
        return GroupedGemmFixedNK(
            a,
            b,
            offsets,
            a_op=a_op,
            b_op=b_op,
            ds=ds,
            epilogue=epilogue,
            out=out,
            out_dtype=out_dtype,
            k_batch=k_batch,
        )

    options = GroupedGemmFixedNK.kind, a_op, b_op, epilogue, out_dtype, k_batch, instance
    return _calls().run(describe, (a, b, ds, offsets, out), options, instance)


def _as_array(offsets: Sequence[Any]) -> Any:
    """Or the offsets as they are, if GroupedGemmFixedNK will have something to say of them."""
    try:
        integers = all(issubclass(kind, int | np.integer) for kind in set(map(type, offsets)))
        return constant_offsets(offsets) if integers else offsets
    except struct.error:
        return offsets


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
    """epilogue(numpy.einsum(spec, a, b), *ds)."""

    def describe(a: Any, b: Any, ds: Any, out: Any) -> Argument:
        return Contraction(
            spec, a, b, ds=ds, epilogue=epilogue, out=out, out_dtype=out_dtype, k_batch=k_batch
        )

    options = Contraction.kind, spec, epilogue, out_dtype, k_batch, instance
    return _calls().run(describe, (a, b, ds, out), options, instance)


def expert_layer(
    x: Any,
    up: Any,
    down: Any,
    ids: Any,
    weights: Any,
    *,
    activation: Any = SWIGLU,
    up_bias: Any = None,
    down_bias: Any = None,
    activations: str | None = None,
    out: Any = None,
    out_dtype: Any = None,
    instance: str | None = None,
) -> Any:
    """For each token of x[T,H], the sum over its experts e = ids[t,j] of weights[t,j] times
    activation(x[t] @ up[e] + up_bias[e]) @ down[e] + down_bias[e]. `activations` is "fp8" or
    "int8" to let a kernel round the rows of both products to that."""

    def describe(*operands: Any) -> Argument:
        *required, up_bias, down_bias, out = operands
        return ExpertLayer(
            *required,
            activation=activation,
            up_bias=up_bias,
            down_bias=down_bias,
            activations=activations,
            out=out,
            out_dtype=out_dtype,
        )

    operands = x, up, down, ids, weights, up_bias, down_bias, out
    options = ExpertLayer.kind, activation, activations, out_dtype, instance
    return _calls().run(describe, operands, options, instance)
