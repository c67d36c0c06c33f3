"""Orders, merges and splits indices so that a tile is contiguous in as many tensors as can be."""

import math
from collections.abc import Sequence
from typing import NamedTuple

_A, _B, _E = 0, 1, -1
_BOX = 64  # rows that the GPU's copy engine fetches at once


class Mode(NamedTuple):
    extent: int
    strides: tuple[int, ...]  # in A, B, each D and E

    def reordered(self, order: Sequence[int]) -> "Mode":
        return Mode(self.extent, tuple(self.strides[tensor] for tensor in order))

    def split(self, run: int) -> tuple["Mode", "Mode"]:
        """The longest run of at most `run` that divides the extent, and the rest."""
        low = max(size for size in range(1, run + 1) if self.extent % size == 0)
        return Mode(low, self.strides), Mode(self.extent // low, self.strides_at(low))

    def strides_at(self, index: int) -> tuple[int, ...]:
        return tuple(stride * index for stride in self.strides)


def arrange(kept: list[Mode], summed: list[Mode], tensors: int, on_gpu: bool) -> list[list[Mode]]:
    """The modes of batch, M, N and K, the fastest first. B runs along the result's innermost."""
    batch = _merged([mode for mode in kept if mode.strides[_A] and mode.strides[_B]], _E)
    m = _merged([mode for mode in kept if not mode.strides[_B]], _A)
    n = _merged([mode for mode in kept if mode.strides[_B] and not mode.strides[_A]], _E)
    k = _merged(summed, _A if _contiguous(summed, _A) is not None else _B)

    if on_gpu:
        if _contiguous(m, _A) is None:
            m.sort(key=lambda mode: mode.extent % _BOX != 0)
        n, k = _interleaved(n, _B, _E, run=16), _interleaved(k, _A, _B, run=8)
    else:
        rows, columns, depth = (math.prod(mode.extent for mode in axis) for axis in (m, n, k))
        # A is best read in place, and E is read before it is written.
        weights = 1.5 * rows * depth, columns * depth, 3.0 * rows * columns
        batch, m, n = (_by_locality(axis, weights, run=64) for axis in (batch, m, n))
        k = _by_locality(k, weights, run=32)
    return [axis or [Mode(1, (0,) * tensors)] for axis in (batch, m, n, k)]


def _merged(modes: list[Mode], by: int) -> list[Mode]:
    merged: list[Mode] = []
    for mode in sorted(modes, key=lambda mode: abs(mode.strides[by]) or float("inf")):
        if merged and mode.strides == merged[-1].strides_at(merged[-1].extent):
            merged[-1] = Mode(merged[-1].extent * mode.extent, merged[-1].strides)
        else:
            merged.append(mode)
    return merged


def _contiguous(modes: list[Mode], tensor: int) -> int | None:
    return next((i for i, mode in enumerate(modes) if mode.strides[tensor] == 1), None)


def _interleaved(modes: list[Mode], first: int, second: int, run: int) -> list[Mode]:
    """When two tensors are contiguous along different modes, a short run of each goes first."""
    i, j = _contiguous(modes, first), _contiguous(modes, second)
    if i is None or j is None or i == j:
        return modes
    lows, highs = zip(modes[i].split(run), modes[j].split(run), strict=True)
    others = [mode for place, mode in enumerate(modes) if place not in (i, j)]
    return [mode for mode in (*lows, *highs, *others) if mode.extent != 1]


def _by_locality(modes: list[Mode], weights: tuple[float, float, float], run: int) -> list[Mode]:
    """First the modes along which the most memory shares cache lines, by the `weights` of A, B and
    E. If another tensor is contiguous along the second, a short run of the first brings it into
    the same tile."""
    if len(modes) < 2:
        return modes

    def locality(mode: Mode) -> float:
        strides = (abs(mode.strides[tensor]) for tensor in (_A, _B, _E))
        return sum(w / stride for w, stride in zip(weights, strides, strict=True) if stride)

    first, second, *others = sorted(modes, key=locality, reverse=True)
    if 1 not in (second.strides[tensor] for tensor in (_A, _B, _E)):
        return [first, second, *others]
    low, high = first.split(run)
    if 4 * low.extent < run or high.extent == 1 or locality(first) > 32 * locality(second):
        return [first, second, *others]
    return [low, second, high, *others]
