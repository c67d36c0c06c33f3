"""Rewrites a Gemm as several that are each quicker: sums and copies, around one product.

Every Gemm of a recipe has the original's tensors and then the temporaries that it knows, and the
product has them all. One with `b_is_one` is a sum or a copy.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from ckreg.cores._codes import DTYPES
from ckreg.cores._gemm import BATCH, Gemm, Integers, K, M, N
from ckreg.memory._tensor import Tensor

Recipe = list[Gemm]
Mask = NDArray[Any]  # of the groups
Axes = list[list[int]]  # the modes of batch, M, N and K, the fastest first

_VECTOR, _LINE = 16, 128  # bytes
_COLUMNS = 8  # of 16 bits, in a vector
_WORTHWHILE_RUN = 64  # bytes, for a core that gathers
_BOX, _MOST_DIMENSIONS = 64, 5  # of the copy engine


def _axes(gemm: Gemm) -> Axes:
    modes = range(gemm.extents.shape[1])
    return [list(modes[gemm.modes(axis)]) for axis in range(4)]


def by_stride(gemm: Gemm, place: int, modes: Sequence[int]) -> list[int]:
    strides = gemm.strides[0, place].tolist()
    return sorted(modes, key=lambda mode: abs(strides[mode]) or math.inf)


def with_axes(gemm: Gemm, axes: Axes) -> Gemm:
    """Of one group. Neighbours that every tensor can treat as one are merged."""
    extents, strides = gemm.extents[0].tolist(), gemm.strides[0].T.tolist()
    kept: list[list[tuple[int, list[int]]]] = []
    for axis in axes:
        own: list[tuple[int, list[int]]] = []
        for mode in (mode for mode in axis if extents[mode] != 1):
            if own and strides[mode] == [stride * own[-1][0] for stride in own[-1][1]]:
                own[-1] = own[-1][0] * extents[mode], own[-1][1]
            else:
                own.append((extents[mode], strides[mode]))
        kept.append(own or [(1, [0] * len(strides[0]))])
    modes = [mode for axis in kept for mode in axis]
    return dataclasses.replace(
        gemm,
        ranks=(len(kept[BATCH]), len(kept[M]), len(kept[N]), len(kept[K])),
        extents=np.array([[extent for extent, _ in modes]], np.int64),
        strides=np.array([own for _, own in modes], np.int64).T[None],
    )


def _extents_of(gemm: Gemm, place: int) -> Integers:
    """Ones where the tensor lacks the mode. A broadcast among the batches stays one."""
    extents = gemm.extents.copy()
    extents[:, gemm.modes(N if place == 0 else K if place == -1 else M)] = 1
    batch = gemm.modes(BATCH)
    extents[:, batch] = np.where(gemm.strides[:, place, batch], extents[:, batch], 1)
    if place == -1 and gemm.gate:
        extents[:, N] //= 2
    return extents


def _moved(
    gemm: Gemm, place: int, groups: Mask, extents: Integers, order: list[int], dtype: str, run: int
) -> Gemm:
    """With a temporary for this tensor of these groups. Its lines of `run` modes are aligned."""
    size, sizes = DTYPES[dtype].size, extents[groups][:, order].clip(1)
    steps = np.cumprod(np.hstack([np.ones_like(sizes[:, :1]), sizes]), axis=1)
    if run:
        line = steps[:, run : run + 1]
        unit = np.where(line * size >= 4 * _LINE, _LINE, _VECTOR) // size
        steps[:, run:] = steps[:, run:] // line * (-(-line // unit) * unit)
    own = np.zeros((len(sizes), extents.shape[1]), np.int64)
    own[:, order] = steps[:, :-1] * (sizes > 1)
    strides, slots = gemm.strides.copy(), gemm.slots.copy()
    strides[groups, place] = own
    slots[groups, place] = len(gemm.tensors) + np.arange(len(sizes))
    made = (Tensor("a temporary", dtype, (n,), (1,), gemm.device) for n in steps[:, -1].tolist())
    return dataclasses.replace(gemm, tensors=(*gemm.tensors, *made), slots=slots, strides=strides)


def _transfer(
    source: Gemm, destination: Gemm, place: int, groups: Mask, extents: Integers, summed: list[int]
) -> Gemm:
    kept = [mode for mode in range(extents.shape[1]) if mode not in summed]
    ends = [each.strides[groups, place] for each in (source, destination)]
    strides = np.stack([ends[0], np.zeros_like(ends[0]), ends[1]], axis=1)
    # The last mode is a spare one, for the axes that have none.
    order = [-1, *kept, -1, *(summed or [-1])]
    extents = np.pad(extents[groups], [(0, 0), (0, 1)], constant_values=1)[:, order]
    strides = np.pad(strides, [(0, 0), (0, 0), (0, 1)])[:, :, order] * (extents[:, None] > 1)
    slots = np.stack([each.slots[groups, place] for each in (source, source, destination)], axis=1)
    tensors = max(source.tensors, destination.tensors, key=len)
    ranks = 1, len(kept), 1, len(summed) or 1
    return Gemm(tensors, slots, ranks, extents, strides, (), 1, b_is_one=True)


def lone_modes(gemm: Gemm) -> tuple[list[int], list[int]]:
    """The modes of K that only A varies along, and those that only B does."""
    if len(gemm.extents) > 1 or gemm.family_slots or gemm.first_d != 2:
        return [], []
    extents, (a, b) = gemm.extents[0].tolist(), gemm.strides[0, :2].tolist()
    long = [mode for mode in _axes(gemm)[K] if extents[mode] > 1]
    return [mode for mode in long if not b[mode]], [m for m in long if b[m] and not a[m]]


def summed_first(gemm: Gemm, widen_both: bool) -> Recipe:
    """A 16-bit operand's sums are kept in float32. `widen_both` converts the other one too."""
    recipe, axes, one = [], _axes(gemm), np.array([True])
    for place, lone in enumerate(lone_modes(gemm)):
        dtype = "float32" if DTYPES[gemm.dtypes[place]].size == 2 else gemm.dtypes[place]
        if not lone and (not widen_both or gemm.dtypes[place] == dtype):
            continue
        extents = np.where(gemm.strides[:, place], gemm.extents, 1)
        kept = [mode for mode in range(extents.shape[1]) if mode not in lone]
        moved = _moved(gemm, place, one, extents, by_stride(gemm, place, kept), dtype, run=0)
        extents[:, lone] = gemm.extents[:, lone]
        summing = _transfer(gemm, moved, place, one, extents, lone)
        own = _axes(summing)
        recipe.append(with_axes(summing, [by_stride(summing, 0, axis) for axis in own]))
        gemm, axes[K] = moved, [mode for mode in axes[K] if mode not in lone]
    return [*recipe, with_axes(gemm, axes)]


def _fits(gemm: Gemm, place: int, inner: int, outer: int, axes: Axes, strict: bool) -> Mask:
    """Whether a fast core can read or write the tensor in place, along the axis `inner`. The copy
    engine's rules are `strict`; a core that gathers needs only runs."""
    order = [*axes[inner], *axes[outer], *axes[BATCH]]
    strides, extents = gemm.strides[:, place, order], gemm.extents[:, order]
    size, starts = DTYPES[gemm.dtypes[place]].size, [0, len(axes[inner]), -len(axes[BATCH])]
    follows = np.zeros(strides.shape, bool)
    follows[:, 1:] = strides[:, 1:] == strides[:, :-1] * extents[:, :-1]
    follows[:, starts] = True
    fits = (strides[:, 0] == 1) | (extents[:, 0] == 1)
    for axis, own in (inner, slice(*starts[:2])), (outer, slice(*starts[1:])):
        joined = np.logical_and.accumulate(follows[:, own], axis=1)
        whole, run = joined[:, -1], np.where(joined, extents[:, own], 1).prod(axis=1)
        if not strict:
            return np.asarray(fits & (whole | (run * size >= _WORTHWHILE_RUN)))
        if axis == K:
            fits &= whole
        elif place == -1 and axis == N:
            fits &= whole | (run % _VECTOR == 0)
        else:  # tiles end where a run does
            fits &= whole | (run % _BOX == 0) | (run > 1.4 * _BOX)
    follows[:, starts] = False
    pieces = ~follows & (extents > 1)
    aligned = (strides > 0) & (strides * size % _VECTOR == 0)
    aligned[:, starts[2] :] |= strides[:, starts[2] :] == 0
    fits &= (aligned | ~pieces)[:, 1:].all(axis=1) & (pieces.sum(axis=1) <= _MOST_DIMENSIONS)
    return np.asarray(fits & (gemm.addresses[:, place] % _VECTOR == 0))


def _orientations(gemm: Gemm, place: int, strict: bool) -> list[tuple[int, int]]:
    """The inner and outer axes that a fast core takes, the best first."""
    if place == -1:
        return [(N, M)]
    rows = N if place else M
    if gemm.ragged_k:
        return [(rows, K)] + [(K, rows)] * (not strict)
    only_k = gemm.dtypes[gemm.b] == "int8" or (gemm.gate if place else gemm.ragged)
    return [(K, rows)] + [(rows, K)] * (not (strict and only_k))


def misfits(gemm: Gemm, strict: bool, with_result: bool) -> tuple[Axes, dict[int, Mask]]:
    """An order of the modes, and the tensors that must be copied for it. Larger tensors get first
    say, so that they are the likelier to stay in place."""
    places, axes = [0, gemm.b, -1], _axes(gemm)
    if several := gemm.ranks != (1, 1, 1, 1):
        places.sort(key=lambda place: -_extents_of(gemm, place).prod())
    settled, copied = set[int](), dict[int, Mask]()
    for place in places if with_result else [place for place in places if place != -1]:
        orientations = _orientations(gemm, place, strict)
        for axis in {BATCH, *orientations[0]} - settled if several else ():
            axes[axis] = by_stride(gemm, place, axes[axis])
        wrong = np.asarray(gemm.extents.all(axis=1))
        for inner, outer in orientations:
            wrong = wrong & ~_fits(gemm, place, inner, outer, axes, strict)
            if not wrong.any():
                settled |= {BATCH, *orientations[0]}
                break
        else:
            copied[place] = wrong
    if several and not with_result:  # its stores should be as contiguous as they can
        for axis in {M, N} - settled:
            axes[axis] = by_stride(gemm, -1, axes[axis])
    return axes, copied


def packed(gemm: Gemm, axes: Axes, copied: dict[int, Mask], strict: bool) -> Recipe:
    recipe, after, b = [], [], gemm.b
    if (widened := _to_widen(gemm, copied, strict)).any():
        copied = copied | {b: copied.get(b, widened) | widened}
    for place in sorted(copied, key=lambda place: place == -1):
        groups, extents = copied[place], _extents_of(gemm, place)
        # Whole rows are the quickest to copy.
        allowed, strides = _orientations(gemm, place, strict), gemm.strides[groups, place]
        kept = (
            pair
            for pair in allowed
            if (strides[:, axes[pair[0]][0]] == 1).all()
            and extents[groups][:, axes[pair[0]]].prod(axis=1).min() >= _BOX
        )
        inner, outer = next(kept, allowed[0])
        order = [*axes[inner], *axes[outer], *axes[BATCH]]
        moved = _moved(gemm, place, groups, extents, order, gemm.dtypes[place], len(axes[inner]))
        if place == -1:
            after.append(_transfer(moved, gemm, place, groups, extents, []))
        else:
            recipe.append(_transfer(gemm, moved, place, groups, extents, []))
        gemm = moved
    gemm = gemm if gemm.ranks == (1, 1, 1, 1) else with_axes(gemm, axes)
    return [*recipe, _widened(gemm, widened) if widened.any() else gemm, *after]


def _to_widen(gemm: Gemm, copied: dict[int, Mask], strict: bool) -> Mask:
    """The copy engine stores only lines of whole vectors. A temporary has room for the columns that
    complete them, and so must B. They hold anything, and are not copied out."""
    _, m, n, k = gemm.work
    none = np.zeros(len(n), bool)
    if not strict or -1 not in copied or gemm.dtypes[-1] != gemm.dtypes[0]:
        return none
    if gemm.gate or gemm.b_steps or gemm.varies_along(N):
        return none
    cheap = copied.get(gemm.b, none) | (k <= m)
    return np.asarray(copied[-1] & cheap & (n % _COLUMNS != 0) & (n > 1))


def _widened(gemm: Gemm, groups: Mask) -> Gemm:
    extents, tensors, column = gemm.extents.copy(), list(gemm.tensors), gemm.modes(N).start
    extents[groups, column] += -extents[groups, column] % _COLUMNS
    for group in np.flatnonzero(groups).tolist():
        slot, step = gemm.slots[group, gemm.b], int(gemm.strides[group, gemm.b, column])
        tensors[slot] = replace(tensors[slot], shape=(tensors[slot].size + _COLUMNS * step,))
    return dataclasses.replace(gemm, tensors=tuple(tensors), extents=extents)
