"""How long the direct core takes. direct.json explains each attribute of `c`."""

import math
from pathlib import Path
from typing import NamedTuple

from ckreg.cores._codes import DTYPES
from ckreg.cores._constants import Constants
from ckreg.cores._gemm import Gemm, K, once_for_each

_CONSTANTS = Constants(Path(__file__).with_name("direct.json"))
_SECTOR, _ROW, _BLOCK = 32, 128, 2**16  # bytes: a good row, and a block's shared memory
_REUSE = 16  # of an operand's element, which a box should allow


class _Work(NamedTuple):
    """`crowding` is the shared memory that a box with good rows in every tensor would need, as a
    share of a block's. The more it is, the shorter the rows become."""

    size: int  # of A's or B's elements, whichever is less
    read: float  # bytes, with the gaps that share their sectors
    written: float
    runs: float  # of contiguous bytes, in the tensors themselves
    crowding: float
    ragged: bool  # whether the result's rows start within sectors
    stacked: bool  # whether its fastest index is one that A and B both have
    stacked_read: bool  # the same of an operand
    unpaired: bool  # whether 16-bit terms are read one by one
    unaligned: float  # bytes that are read in rows which do not start on 16
    results: int
    finishes: float  # elements that are handled one by one, times the steps and Ds of each
    loads: float  # from shared memory, into registers or fragments
    sums: bool
    split: bool


def seconds(gemm: Gemm, multiprocessors: int) -> float:
    c, work = _CONSTANTS.on(gemm.device), _work(gemm)
    shortened = work.crowding**c.crowding_power
    moving = work.read * (1 + c.crowded_read * shortened) + c.run * work.runs
    moving += work.written * (c.write + (c.crowded_write + c.ragged * work.ragged) * shortened)
    slowness = 1 + c.crowded_load * shortened + c.unpaired * work.unpaired
    slowness += work.ragged * (c.ragged_load + c.ragged_stacked_load * work.stacked_read)
    working = (
        c.byte * (work.read + work.written)
        + c.result * work.results
        + c.step * work.finishes
        + getattr(c, f"load_{work.size}") * work.loads * slowness
    )
    moving += c.unaligned * work.unaligned
    # Past a block's memory the rows shrink to a few elements, and a result's are the dearest.
    excess = math.log1p(work.crowding) * (c.stacked * work.stacked + c.ragged_excess * work.ragged)
    moving += excess * work.written
    times = moving / c.bytes_per_second, working / multiprocessors
    both = sum(time**c.smoothness for time in times) ** (1 / c.smoothness)
    both *= 1 + c.mode * max(sum(gemm.ranks) - 4, 0) / work.size
    draining = work.sums * c.summing * both / (both + c.summing_seconds)
    return float(c.start + draining + c.second_pass * work.split + both)


@once_for_each
def _work(gemm: Gemm) -> _Work:
    extents, kept = gemm.extents[0].tolist(), gemm.modes(K).start
    a, b, *_, e = strides = gemm.strides[0].tolist()
    sizes = [DTYPES[dtype].size for dtype in gemm.dtypes]
    walks = [_walk(extents, own, size) for own, size in zip(strides, sizes, strict=True)]
    moved = [walk.moved for walk in walks]
    box = [1] * len(extents)
    for walk in walks[0], walks[1], walks[-1]:
        # A small tensor can afford short rows.
        _cover(box, extents, walk.order, _ROW * (walk.moved / max(moved)) ** 0.5 / walk.size)
    rows = [mode for mode in walks[0].order if mode < kept and not b[mode]]
    columns = [mode for mode in walks[1].order if mode < kept and not a[mode]]
    m, n = (max(math.prod(extents[mode] for mode in modes), 1) for modes in (rows, columns))
    results, depth = math.prod(extents[:kept]), math.prod(extents[kept:])
    for modes, uses in (rows, min(n, depth)), (columns, min(m, depth)):
        if uses > 1:
            _cover(box, extents, modes, min(_REUSE, 2 * uses))
    if depth > 1:
        _cover(box, extents, list(range(kept, len(box))), min(m, n, _REUSE // 2))

    held = [walk.pitch * math.prod(box[mode] for mode in walk.order) for walk in walks]
    size = min(sizes[:2])
    by_mma = size != 4 and sizes[0] == sizes[1] and depth > 2
    wide, narrow = (32, 16) if by_mma else (8, 4)
    return _Work(
        size=size,
        read=sum(moved[:-1]),
        written=moved[-1],
        runs=sum(walk.runs for walk in walks),
        crowding=(2 * (held[0] + held[1]) + held[-1]) / _BLOCK,
        ragged=_is_ragged(e, walks[-1], _SECTOR),
        stacked=any(a[mode] and b[mode] for mode in walks[-1].order[:1]),
        stacked_read=any(m < kept and a[m] and b[m] for w in walks[:2] for m in w.order[:1]),
        unpaired=size == 2 and depth > 1 and not all(_is_paired(own, kept) for own in (a, b)),
        unaligned=sum(
            w.moved for own, w in zip((a, b), walks, strict=False) if _is_ragged(own, w, 16)
        ),
        results=results,
        finishes=_finishes(gemm, results, walks),
        loads=results * depth * (1 / min(max(m, n), wide) + 1 / min(m, n, narrow)),
        sums=depth > 1,
        split=results < 2**16 and depth > 2**11,
    )


def _finishes(gemm: Gemm, results: int, walks: list["_Walk"]) -> float:
    a, b, *ds, e = gemm.dtypes
    copied = e in (a, b) or (e == "float32" and a != "float64")
    if copied and [step.op for step in gemm.epilogue] in ([], ["add"], ["bilinear"]):
        return 2 * walks[2].moved / walks[2].size if ds else 0  # only the D's own elements
    return results * (1 + len(gemm.epilogue) + len(ds))


class _Walk(NamedTuple):
    size: int
    pitch: int  # the bytes that an element takes in a box, with the gap after it
    order: list[int]  # a tensor's modes, the fastest first
    moved: float
    runs: float


def _walk(extents: list[int], strides: list[int], size: int) -> _Walk:
    order = sorted((mode for mode, s in enumerate(strides) if s), key=lambda m: abs(strides[m]))
    run, runs = size, 1
    for mode in order:
        if runs == 1 and 0 < strides[mode] * size <= run + _SECTOR // 2:
            run += max(extents[mode] - 1, 0) * strides[mode] * size
        else:
            runs *= extents[mode]
    pitch = min(abs(strides[order[0]]) * size, _SECTOR // 2) if order else size
    return _Walk(size, pitch, order, max(run, _SECTOR) * max(runs, 1), runs)


def _cover(box: list[int], extents: list[int], modes: list[int], wanted: float) -> None:
    """Grows the box until it has `wanted` elements of the modes, taken in order."""
    for mode in modes:
        if wanted <= 1:
            return
        box[mode] = max(box[mode], min(extents[mode], math.ceil(wanted)))
        wanted /= box[mode]


def _is_paired(strides: list[int], first_summed: int) -> bool:
    return 1 in strides[first_summed:] and sum(stride % 2 for stride in strides) == 1


def _is_ragged(strides: list[int], walk: _Walk, unit: int) -> bool:
    pitches = (abs(strides[mode]) * walk.size for mode in walk.order)
    return any(pitch % unit for pitch in pitches if pitch > _ROW)
