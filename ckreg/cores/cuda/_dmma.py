"""Hopper's core for float64 and float32, in native/include/ckreg/cuda/dmma_core.cuh.

One model chooses how to cut a problem and says how long it takes. dmma.json explains each
attribute of `c`.
"""

import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ckreg.contracts._family import Params
from ckreg.contracts._targets import Target, card_for
from ckreg.cores._capabilities import general
from ckreg.cores._codes import DTYPES
from ckreg.cores._constants import Constants
from ckreg.cores._gemm import Gemm, K, M, N
from ckreg.cores.cuda import _cost, _tma
from ckreg.memory._cards import Card

_CONSTANTS = Constants(Path(__file__).with_name("dmma.json"))
_CAPABILITIES = dataclasses.replace(general("float32", "float64"), a_steps=(), b_steps=())
_SIDE, _BAND, _SLICE, _MOST_DEPTH_RANK = 128, 8, 8, 8  # of DmmaShape
_HEIGHT_WORD = 3  # of the family's words
_BAND_CYCLES = 16  # of the tensor cores, for a band in each warp and one k
_LINE, _SECTOR = 128, 32  # bytes
_LEAST_DEPTH = 64  # of a split
_MOST_KINDS = 8


class Cut(NamedTuple):
    transposed: bool
    height: int
    splits: int


class Dmma(Params, frozen=True, tag_field="core", tag="dmma"):
    """A warpgroup loads from any strides, and eight warps multiply in float64."""

    stages: int

    def refusal(self, gemm: Gemm) -> str | None:
        if reason := _CAPABILITIES.refusal(gemm):
            return reason
        if len(gemm.family_words) > _HEIGHT_WORD:
            return "this core needs the last of the family's four words for its tiles' height"
        if (rank := gemm.ranks[K]) > _MOST_DEPTH_RANK:
            return f"K must merge into {_MOST_DEPTH_RANK} indices, and it merges into {rank}"
        return None

    def arranged(self, gemm: Gemm, card: Card) -> Gemm:
        """The problem as this instance runs it."""
        rounded = gemm
        if gemm.ragged:  # near row counts share a launch, so they must get the same answer
            extents = gemm.extents.copy()
            extents[:, M] = 1 << (int(extents[0, M]) - 1).bit_length()
            rounded = dataclasses.replace(gemm, extents=extents)
        _, cut, ordered = _best(rounded, card)
        gemm = gemm if gemm.ragged else ordered
        words = (*gemm.family_words, 0, 0, 0)[:_HEIGHT_WORD]
        gemm = gemm.transposed() if cut.transposed else gemm
        return dataclasses.replace(gemm, k_batch=cut.splits, family_words=(*words, cut.height))

    def estimate(self, gemm: Gemm, target: Target) -> float:
        return _best(gemm, card_for(target, gemm.device))[0]


def _best(gemm: Gemm, card: Card) -> tuple[float, Cut, Gemm]:
    """The lowering orders N for B's sake, and M for A's. A large result may need them its way."""
    orders = [gemm]
    if gemm.ranks[M] + gemm.ranks[N] > 2 and _access(gemm, -1, N, M).lines > 1 / 16:
        orders.append(_tma.in_order_of_result(gemm))
    return min(((*Model(each, card).best(), each) for each in orders), key=lambda plan: plan[0])


class _Access(NamedTuple):
    """What an element costs."""

    lines: float  # that a warp's request touches
    sectors: float
    in_vectors: bool
    run: int  # the elements that a tile has side by side


class Model:
    def __init__(self, gemm: Gemm, card: Card) -> None:
        c = self._c = _CONSTANTS.on(gemm.device)
        self._gemm, self._multiprocessors = gemm, card.multiprocessors
        self._size = size = DTYPES[gemm.dtypes[0]].size
        self._band = _BAND_CYCLES * c.multiply * _cost.slow_float64(card)
        self._kinds = _kinds(gemm)
        self._even = len(self._kinds) == 1 and not gemm.ragged_k
        self._elements = sum(count * m * n for count, m, n, _ in self._kinds)

        a, b, e = _access(gemm, 0, K, M), _access(gemm, 1, K, N), _access(gemm, -1, N, M)
        self._loads = [
            c.loaded_line * lines + c.loaded_sector * sectors + (not in_vectors) * c.loaded_element
            for lines, sectors, in_vectors, _ in (a, b)
        ]
        plain = not gemm.epilogue and gemm.dtypes[-1] == gemm.dtypes[0]
        self._store = c.stored_line * e.lines + c.stored_sector * e.sectors
        self._store += c.stored_element + c.stored_byte * size
        self._store += 0 if plain else c.general * _cost.general_slowness(gemm)
        self._partial = c.stored_line / 32 + c.stored_sector * size / _SECTOR + c.stored_element
        moved = self._elements * _bytes(e, DTYPES[gemm.dtypes[-1]].size, c.wasted_store)
        moved *= c.written * (c.ragged_rows if _has_ragged_rows(gemm) else 1)
        moved += self._elements * c.written_run / e.run
        a_bytes, b_bytes = (_bytes(each, size, c.wasted_load) for each in (a, b))
        moved += sum(count * k * (m * a_bytes + n * b_bytes) for count, m, n, k in self._kinds)
        self._moving = moved / c.memory_bytes_per_cycle
        self._moving += _cost.cut_seconds(gemm) * c.cycles_per_second

    def best(self) -> tuple[float, Cut]:
        return min(((self.seconds(cut), cut) for cut in self._cuts()), key=lambda pair: pair[0])

    def _cuts(self) -> Iterator[Cut]:
        """Only a tile's rows shrink to fit, so the transpose may waste less. Lower tiles may make
        whole waves, and so may splits of K."""
        gemm, multiprocessors = self._gemm, self._multiprocessors
        most_splits = max((int(kind[3]) for kind in self._kinds), default=0) // _LEAST_DEPTH
        for transposed in [False] if gemm.family_slots or gemm.ragged else [False, True]:
            known = -1.0
            for height in range(_SIDE, 0, -2 * _BAND if self._even else -_SIDE // 2):
                tiles = sum(
                    count * -(-sides[transposed] // height) * -(-sides[not transposed] // _SIDE)
                    for count, *sides, _ in self._kinds
                )
                if tiles == known:
                    continue
                ways = {gemm.k_batch}
                if gemm.k_batch == 1 and tiles and (known < 0 or height > _SIDE // 2):
                    filling = (int(waves * multiprocessors / tiles) for waves in (1, 2, 4))
                    ways |= {max(min(each, most_splits), 1) for each in filling}
                yield from (Cut(transposed, height, splits) for splits in sorted(ways))
                if (known := tiles) > 12 * multiprocessors:
                    break

    def seconds(self, cut: Cut) -> float:
        c, (transposed, height, splits) = self._c, cut
        a_load, b_load = self._loads[::-1] if transposed else self._loads
        store = self._store if splits == 1 else self._partial
        tiles = total = longest = stored = 0.0
        for count, m, n, k in self._kinds:
            m, n = (n, m) if transposed else (m, n)
            down, depth = -(-m // height), -(-k // (_SLICE * splits)) * _SLICE
            rows = m / down
            stored = max(stored, rows * min(n, _SIDE) * store)
            # A row of tiles is whole ones and then a narrower one, whose warps share its rows.
            for across, columns in (n // _SIDE, _SIDE), (n % _SIDE > 0, n % _SIDE):
                if not across:
                    continue
                bands = -(-rows // (_BAND * (2 if columns > 64 else 4 if columns > 32 else 8)))
                multiplying = depth * (bands * self._band + c.slice)
                loading = rows * a_load + columns * b_load + c.step * self._size / _LINE
                each = _overlapped(c.smoothness, multiplying, c.tile + depth * loading)
                each += rows * columns * store
                tiles += count * down * across * splits
                total += count * down * across * splits * each
                longest = max(longest, each)
        working = max(total / self._multiprocessors + c.uneven * longest, longest)
        if self._even:
            working = min(working, math.ceil(tiles / self._multiprocessors) * longest)
        cycles = c.start + _overlapped(c.smoothness, working, self._moving) + c.last_store * stored
        if splits > 1:
            cycles += c.second_pass + self._elements * self._store / self._multiprocessors
            cycles += splits * (c.split + self._elements * self._size / c.partial_bytes_per_cycle)
        return float(cycles / c.cycles_per_second)


def _overlapped(smoothness: float, this: float, that: float) -> float:
    return float((this**smoothness + that**smoothness) ** (1 / smoothness))


def _bytes(access: _Access, size: int, wasted: float) -> float:
    """L2 keeps most of a sector's other elements until a tile comes for them."""
    return size + wasted * max(access.sectors * _SECTOR - size, 0)


def _has_ragged_rows(gemm: Gemm) -> bool:
    """Whether those of E start within sectors."""
    size = DTYPES[gemm.dtypes[-1]].size
    return any(each != 1 and each * size % _SECTOR for each in gemm.strides[0, -1].tolist())


def _kinds(gemm: Gemm) -> list[list[float]]:
    """How many products there are, and their M, N and K. Of many groups, a few stand for those
    that are a little smaller."""
    kinds = np.array(_cost._expected_work(gemm)).T
    if len(kinds) > _MOST_KINDS:
        work = kinds[:, :3].prod(axis=1) * (kinds[:, 3] + 1)
        order = work.argsort()[np.count_nonzero(work == 0) :]
        bands = [band for band in np.array_split(order, _MOST_KINDS) if len(band)]
        kinds = kinds[[band[-1] for band in bands]]
        kinds[:, 0] *= [work[band].sum() / work[band[-1]] for band in bands]
    return [kind for kind in kinds.tolist() if all(kind[:3])]


def _access(gemm: Gemm, tensor: int, *axes: int) -> _Access:
    """Of the first group. As in the kernel, lanes go along the axis with the nearest neighbours."""
    extents, strides = gemm.extents[0].tolist(), gemm.strides[0, tensor].tolist()
    size, choices = DTYPES[gemm.dtypes[tensor]].size, []
    for axis in axes:
        first, *others = range(len(extents))[gemm.modes(axis)]
        run = extents[first]
        for mode in others:
            if strides[mode] != strides[first] * run:
                break
            run *= extents[mode]
        choices.append((abs(strides[first]) or 2**63, max(run, 1), 1, first))
        if others and 0 < extents[first] <= 16:
            second = others[0]
            choices.append(
                (abs(strides[second]) or 2**63, max(extents[second], 1), extents[first], second)
            )
    stride, run, apart, mode = min(choices, key=lambda choice: choice[0])
    lines = min(1, max(stride * size / _LINE, 1 / min(run, 32 / apart)))
    sectors = min(1, max(stride * size / _SECTOR, 1 / min(run, 64 / apart)))
    aligned = all(each * size % 16 == 0 for i, each in enumerate(strides) if i != mode)
    aligned = aligned and gemm.addresses[0, tensor] % 16 == 0
    return _Access(lines, sectors, stride == apart == 1 and aligned, min(run, _SIDE))
