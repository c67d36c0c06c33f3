"""Calls of ckreg.torch, each beside the same function in torch's own operators."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import functional

from ckreg import torch as ck

ENDS = [2, 2, 5]  # of six: one group is empty, and one row is unused


class Case(NamedTuple):
    ours: Callable
    theirs: Callable
    shapes: list

    def inputs(self, device="cpu", seed=0, dtype=torch.float64):
        generator = torch.Generator().manual_seed(seed)
        return tuple(torch.randn(s, generator=generator).to(device, dtype) for s in self.shapes)


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *xs):
        return self.function(*xs)


def ends(like):
    return torch.tensor(ENDS, dtype=torch.int32, device=like.device)


def members(like):
    """[6,3]: whether each row is in each group."""
    rows = [[1, 0, 0]] * 2 + [[0, 0, 1]] * 3 + [[0, 0, 0]]
    return torch.tensor(rows, dtype=like.dtype, device=like.device)


def by_rows(x, w):
    return torch.einsum("mg,mk,gkn->mn", members(x), x, w)


def by_k(x, w):
    return torch.einsum("kg,mk,kn->gmn", members(x), x, w)


def gated(x, w, scale, bias, residual):
    steps = ["add", ("bilinear", 0.5, -2), ("gated", "silu", "halves")]
    return ck.grouped_gemm_fixed_nk(
        x, (w.mT, scale), ends(x), b_op="multiply", ds=[bias, residual], epilogue=steps
    )


def gated_in_torch(x, w, scale, bias, residual):
    y = 0.5 * (by_rows(x, w.mT * scale) + members(x) @ bias[:, 0]) - 2 * residual
    return functional.silu(y[:, :2]) * y[:, 2:] * members(x).sum(1, keepdim=True)


def ragged(x, shift, w, d):
    return ck.grouped_gemm_fixed_nk(
        (x, shift), w, ends(x), a_op=("add_scale", 2, -1), ds=[d], epilogue=["multiply", "gelu"]
    )


def grouped(a0, a1, b0, b1, d0, d1):
    es = ck.grouped_gemm([a0, a1], [b0, b1], ds=[[d0, d1]], epilogue=["add", "silu"])
    return torch.cat(es)


def grouped_in_torch(a0, a1, b0, b1, d0, d1):
    return functional.silu(torch.cat([a0 @ b0 + d0, a1 @ b1 + d1]))


def fused(a, b, d, e):
    steps = ["multiply", "fast_gelu", "add", ("scale", 3), "relu"]
    return ck.contract("...ik,jk->j...i", a, b, ds=[d, e], epilogue=steps)


def fused_in_torch(a, b, d, e):
    y = functional.gelu(torch.einsum("...ik,jk->j...i", a, b) * d, approximate="tanh")
    return (3 * (y + e)).relu()


CASES = {
    "contract": Case(
        lambda a, b: ck.contract("gik,kj->jgi", a, b),
        lambda a, b: torch.einsum("gik,kj->jgi", a, b),
        [(2, 3, 4), (4, 2)],
    ),
    "diagonal": Case(
        lambda a, b: ck.contract("ixij,jy->i", a, b),
        lambda a, b: torch.einsum("ixij,jy->i", a, b),
        [(2, 3, 2, 1), (2, 3)],
    ),
    "fused": Case(fused, fused_in_torch, [(2, 3, 4), (2, 4), (3,), (2, 1, 1)]),
    "rows": Case(lambda x, w: ck.grouped_mm(x, w, ends(x)), by_rows, [(6, 3), (3, 3, 2)]),
    "gated": Case(gated, gated_in_torch, [(6, 3), (3, 4, 3), (3, 1, 4), (3, 1, 4), (6, 4)]),
    "ragged": Case(
        ragged,
        lambda x, shift, w, d: functional.gelu(by_k(2 * x - shift, w) * d),
        [(2, 6), (6,), (6, 3), (3, 1, 3)],
    ),
    "groups": Case(
        lambda a0, a1, b0, b1: torch.cat(ck.grouped_gemm([a0, a1], [b0, b1])),
        lambda a0, a1, b0, b1: torch.cat([a0 @ b0, a1 @ b1]),
        [(2, 3), (3, 2), (3, 2), (2, 2)],
    ),
    "grouped": Case(grouped, grouped_in_torch, [(2, 3), (3, 2), (3, 2), (2, 2), (2,), (3, 1)]),
}
