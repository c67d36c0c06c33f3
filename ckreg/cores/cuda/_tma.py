"""What Hopper's copy engine can describe. native/src/cuda_tma_maps.cu does the describing."""

import dataclasses
import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckreg.cores._codes import DTYPES
from ckreg.cores._gemm import BATCH, Gemm, K, M, N, once_for_each
from ckreg.memory._dtypes import HALVES

BOX = 64  # rows that one copy moves
_MOST_DIMENSIONS = 5


def boxed(gemm: Gemm) -> Gemm:
    """A box cannot run past the end of a mode, so the modes that follow may join the batch."""
    return _rearranged(gemm) or gemm


@once_for_each
def _rearranged(gemm: Gemm) -> Gemm | None:
    if gemm.ranks[M] == gemm.ranks[N] == 1:
        return None
    axes = _axes(gemm)
    for axis, operand in (M, 0), (N, gemm.b):
        kept = len(axes[axis])
        # E can be stored without TMA, which is worth it where tiles would otherwise be slivers.
        for tensor, least in [(operand, 1), (-1, BOX // 2)][: 2 if axis == M else 1]:
            first = _runs(gemm, tensor, axis)[0]
            if (extent := gemm.extents[0, first].prod()) % BOX and extent >= least:
                kept = min(kept, len(first))
        axes[BATCH][:0], axes[axis] = axes[axis][kept:], axes[axis][:kept]
    return _with_axes(gemm, axes)


@once_for_each
def stacked(gemm: Gemm) -> Gemm | None:
    """With B's contiguous index as N, and E's first in the batch. None unless both are of N."""
    if gemm.ranks[N] == 1:
        return None
    gemm = _rejoined(gemm)
    batch, (m, *others), n, k = _axes(gemm)
    column, layer = (next((i for i in n if gemm.strides[0, t, i] == 1), None) for t in (gemm.b, -1))
    if column is None or layer is None or column == layer:
        return None
    rest = [
        i for i in (*n, *others, *batch) if i not in (column, layer) and gemm.extents[0, i] != 1
    ]
    return _with_axes(gemm, [[layer, *rest], [m], [column], k])


def in_order_of_result(gemm: Gemm) -> Gemm:
    """With the modes of M and of N sorted by E's strides."""
    gemm = _rejoined(gemm)
    axes, strides = _axes(gemm), gemm.strides[0, -1].tolist()
    for axis in M, N:
        axes[axis].sort(key=lambda mode: abs(strides[mode]))
    return _with_axes(gemm, axes)


def _rejoined(gemm: Gemm) -> Gemm:
    """Undoes the lowering's cutting of short runs from the modes of N."""
    extents, strides = gemm.extents[0].copy(), gemm.strides[0]
    axes = _axes(gemm)
    for low, high in itertools.combinations(axes[N], 2):
        follows = (strides[:, high] == strides[:, low] * extents[low]).all()
        if follows and {low, high} <= {*axes[N]}:
            extents[low] *= extents[high]
            axes[N].remove(high)
    return _with_axes(dataclasses.replace(gemm, extents=extents[None]), axes)


def _axes(gemm: Gemm) -> list[list[int]]:
    """The modes of batch, M, N and K."""
    return [[*range(gemm.extents.shape[1])[gemm.modes(axis)]] for axis in range(4)]


def _with_axes(gemm: Gemm, axes: list[list[int]]) -> Gemm:
    order = [mode for axis in axes for mode in axis]
    return dataclasses.replace(
        gemm,
        ranks=(len(axes[BATCH]), len(axes[M]), len(axes[N]), len(axes[K])),
        extents=gemm.extents[:, order],
        strides=gemm.strides[:, :, order],
    )


@once_for_each
def refusal(gemm: Gemm) -> str | None:
    """For a problem within the core's capabilities, so that B's later members are scales."""
    for member in () if gemm.b_format else range(gemm.b + 1, gemm.first_d):
        along_k = gemm.strides[:, member, gemm.modes(K)].any(axis=1)
        if reason := said_of(gemm, member, np.asarray(along_k), "must be constant along K"):
            return reason
    if gemm.ranks[K] > 1:
        return f"TMA needs K to merge into one index, and it merges into {gemm.ranks[K]}"
    gemm = boxed(gemm)
    longest = max(gemm.extents[:, gemm.modes(axis)].prod(axis=1).max() for axis in range(4))
    if longest >= 2**31 - 1024:
        return f"TMA needs the batch, M, N and K to be under 2**31, and one is {longest}"
    reason = _operand_refusal(gemm, 0, M) or _operand_refusal(gemm, gemm.b, N)
    if reason is None and gemm.gate and (n := gemm.extents[0, N]) % 16:
        return f"a gate needs N to be a multiple of 16, and it is {n}"
    # A box can start anywhere but along its contiguous dimension.
    rule = "must be contiguous along K"
    if gemm.ragged:
        reason = reason or said_of(gemm, 0, transposed(gemm, 0, M), f"{rule}, as offsets cut M")
    if gemm.gate:
        reason = reason or said_of(gemm, gemm.b, transposed(gemm, gemm.b, N), f"{rule} for a gate")
    for tensor, axis in [(0, M), (gemm.b, N)] if gemm.ragged_k else []:
        scattered = (gemm.strides[:, tensor, axis] != 1) & (gemm.extents[:, axis] > 1)
        rule = f"must be contiguous along {'BMN'[axis]}, as offsets cut K"
        reason = reason or said_of(gemm, tensor, scattered, rule)
    return reason


@once_for_each
def stores_hot(gemm: Gemm) -> bool:
    """Whether most of E is likely to leave by TMA. Only the cost model asks."""
    if not _is_hot(gemm):
        return False
    for axis, box in (M, BOX), (N, 16):
        first, *others = _runs(gemm, -1, axis)
        if others and gemm.extents[0, first].prod() % box:
            return False
    strides, column = gemm.strides[:, -1], gemm.modes(N).start
    aligned = (strides[:, column] == 1) & ((strides % 8 != 0).sum(axis=1) == 1)
    aligned &= gemm.work.n % 8 == 0
    return bool(aligned.mean() > 0.5) and _dimensions(gemm, -1, M, N) <= _MOST_DIMENSIONS


@once_for_each
def stores_unaligned(gemm: Gemm) -> bool:
    """Whether the warps can store E nearly as quickly, if TMA cannot."""
    matrix = all(len(_runs(gemm, -1, axis)) == 1 for axis in (M, N))
    rows = matrix and gemm.strides[0, -1, gemm.modes(N).start] == 1
    return bool(rows and _is_hot(gemm) and not gemm.gate)


def _is_hot(gemm: Gemm) -> bool:
    hot_dtypes = HALVES if gemm.a_format else gemm.dtypes[:1]
    return gemm.dtypes[-1] in hot_dtypes and gemm.folds and not gemm.varies_along(M)


def transposed(gemm: Gemm, tensor: int, axis: int) -> NDArray[Any]:
    """For each group, whether the operand is loaded with its rows contiguous, and not K."""
    row, k = gemm.modes(axis).start, gemm.modes(K).start
    strides = gemm.strides[:, tensor]
    rows_first = (strides[:, k] != 1) & ((gemm.extents[:, k] != 1) | (strides[:, row] == 1))
    return np.asarray(rows_first | gemm.ragged_k)


def said_of(gemm: Gemm, tensor: int, broken: NDArray[Any], rule: str) -> str | None:
    """The rule, said of the first group that breaks it. Empty groups are never loaded."""
    broken = broken & gemm.extents.all(axis=1)
    if not broken.any():
        return None
    offender = gemm.tensor(int(broken.argmax()), tensor)
    facts = f"its strides are {list(offender.strides)}"
    if offender.address % 16:
        facts += f" and it starts {offender.address % 16} bytes past a boundary"
    return f"{offender.name} {rule}; {facts}"


def _operand_refusal(gemm: Gemm, tensor: int, axis: int) -> str | None:
    """Whether one tensor map can describe the operand of every group."""
    if (count := _dimensions(gemm, tensor, axis, K)) > _MOST_DIMENSIONS:
        return (
            f"TMA takes five indices, and {gemm.tensor(0, tensor).name} has {count} after merging"
        )
    row, k = gemm.modes(axis).start, gemm.modes(K).start
    strides = gemm.strides[:, tensor] * DTYPES[gemm.dtypes[tensor]].size
    groups, inner = np.arange(len(strides)), np.where(transposed(gemm, tensor, axis), row, k)
    scattered = (gemm.strides[groups, tensor, inner] != 1) & (gemm.extents[groups, inner] > 1)
    repeated = ((strides == 0) & (gemm.extents > 1))[:, [row, k]].any(axis=1)
    for mode in _runs(gemm, tensor, axis)[0][1:]:
        strides[:, mode] = 0  # merged into the first
    strides[groups, inner] = 0
    rules = {
        "must be contiguous along K or along its rows": scattered,
        "must not be broadcast": repeated,
        "must start on a 16-byte boundary": gemm.addresses[:, tensor] % 16 != 0,
        "must have strides that are positive multiples of 16 bytes, under 2**36": (
            (strides % 16 != 0) | (strides < 0) | (strides >= 2**36)
        ).any(axis=1),
    }
    reasons = (said_of(gemm, tensor, broken, rule) for rule, broken in rules.items())
    return next(filter(None, reasons), None)


def _runs(gemm: Gemm, tensor: int, axis: int) -> list[list[int]]:
    """An axis's modes, in runs that this tensor can treat as one."""
    extents, strides = gemm.extents[0], gemm.strides[0, tensor]
    runs: list[list[int]] = []
    for mode in range(len(extents))[gemm.modes(axis)]:
        if runs and strides[mode] == strides[mode - 1] * extents[mode - 1]:
            runs[-1].append(mode)
        else:
            runs.append([mode])
    return runs


def _dimensions(gemm: Gemm, tensor: int, *axes: int) -> int:
    count = 0
    for axis in (*axes, BATCH):
        runs = _runs(gemm, tensor, axis)
        unmoved = not gemm.strides[0, tensor, runs[-1]].any() and (axis == BATCH or len(runs) > 1)
        count += len(runs) - unmoved
    return count
