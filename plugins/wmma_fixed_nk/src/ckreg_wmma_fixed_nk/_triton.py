"""For the Triton core: only the device knows the experts' rows, so each workgroup counts tiles
from the offsets itself."""

# Triton reads annotations as its own types, so only constants carry one.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import ctypes
import itertools

import triton
import triton.language as tl

import ckreg
from ckreg.cores import Gemm

_EXPERTS_AT_ONCE = tl.constexpr(64)
# The words: experts, the extent that the offsets cut, the other of M and K, the tiles that go
# with each cut, and the offsets' address, item size and stride. Offsets from the host follow.
_HEADER = tl.constexpr(7)
_SPOILT = tl.constexpr(2)  # asks the core for a block of NaN


class Schedule:
    def __init__(self, gemm: Gemm, tile_m: int, tile_n: int) -> None:
        experts, m, k = gemm.extents[0, [0, 1, -1]].tolist()
        down, across = -(-m // tile_m), -(-int(gemm.work.n[0]) // tile_n)
        self._itemsize, self._stride, self.reads_host = gemm.family_words
        (self._slot,) = gemm.family_slots
        if gemm.ragged_k:
            self.locate, self._cut = _locate_along_k, "columns"
            self._sizes = experts, k, m, down * across
            self.tiles = experts * down * across
        else:
            self.locate, self._cut = _locate_along_m, "rows"
            self._sizes = experts, m, k, across
            # At worst every boundary between experts adds a row of tiles.
            self.tiles = min(m, down + experts) * across

    def words(self, addresses: list[int]) -> list[int]:
        sizes, address = self._sizes, addresses[self._slot]
        if self.reads_host:
            return [*sizes, 0, 8, 1, *self._checked_ends(address)]
        return [*sizes, address, self._itemsize, self._stride]

    def _checked_ends(self, address: int) -> list[int]:
        """Host offsets may have changed since the argument was made."""
        experts, extent = self._sizes[:2]
        kind = ctypes.c_int64 if self._itemsize == 8 else ctypes.c_int32
        step = self._itemsize * self._stride
        ends = [kind.from_address(address + i * step).value for i in range(experts)]
        for expert, (begin, end) in enumerate(itertools.pairwise([0, *ends])):
            if not begin <= end <= extent:
                raise ckreg.ArgumentError(
                    f"offsets[{expert}] is {end}; allowed: {begin} (where the group starts) "
                    f"to {extent} (the {self._cut} of a)"
                )
        return ends


@triton.jit
def _given_ends(words, expert):
    """Before the first expert it is zero, and after the last it is the whole extent."""
    experts, extent = tl.load(words), tl.load(words + 1)
    address, itemsize, stride = tl.load(words + 4), tl.load(words + 5), tl.load(words + 6)
    address = tl.where(address == 0, (words + _HEADER).to(tl.int64), address)
    places, listed = address + expert * stride * itemsize, (expert >= 0) & (expert < experts)
    narrow = tl.load(places.to(tl.pointer_type(tl.int32)), listed & (itemsize == 4), 0)
    wide = tl.load(places.to(tl.pointer_type(tl.int64)), listed & (itemsize == 8), 0)
    return tl.where(expert < experts, narrow + wide, extent)


@triton.jit
def _span(words, expert, index):
    """The bounds only keep a race with the offsets' writer inside the tensors."""
    end = tl.minimum(tl.maximum(_given_ends(words, expert), 0), tl.load(words + 1))
    begin = tl.minimum(tl.maximum(_given_ends(words, expert - 1), 0), end)
    return begin.to(index.dtype), end.to(index.dtype)


@triton.jit
def _invalid(words):
    """The host could refuse wrong offsets only by waiting for them, so the result shows it."""
    falls = tl.zeros([_EXPERTS_AT_ONCE], tl.int32)
    for first in range(0, tl.load(words).to(tl.int32) + 1, _EXPERTS_AT_ONCE):
        expert = first + tl.arange(0, _EXPERTS_AT_ONCE)
        falls |= (_given_ends(words, expert) < _given_ends(words, expert - 1)).to(tl.int32)
    return tl.max(falls, 0) > 0


@triton.jit
def _locate_along_m(words, index, tile_m: tl.constexpr):
    """One more expert stands for the rows after the last, or for all if the offsets are invalid.
    A tile that no expert reaches gets no rows."""
    experts, across = tl.load(words).to(index.dtype), tl.load(words + 3).to(index.dtype)
    origin, invalid = tl.cast(0, index.dtype), _invalid(words)
    rows = tl.load(words + 1).to(index.dtype)
    first, owner, m_begin = origin, tl.where(invalid, experts, origin), origin
    m_end = tl.where(invalid & (index < tl.cdiv(rows, tile_m) * across), rows, origin)
    while (first <= experts) & (m_end == 0) & ~invalid:
        expert = first + tl.arange(0, _EXPERTS_AT_ONCE)
        begins, ends = _span(words, expert, index)
        counts = tl.cdiv(ends - begins, tile_m) * across
        passed = tl.cumsum(counts, 0) <= index

        owner = first + tl.sum(passed.to(index.dtype), 0)
        index -= tl.sum(tl.where(passed, counts, 0), 0)
        m_begin = tl.max(tl.where(expert == owner, begins, 0), 0)
        m_end = tl.max(tl.where(expert == owner, ends, 0), 0)
        first += _EXPERTS_AT_ONCE
    spare = owner >= experts
    k_end = tl.where(spare, 0, tl.load(words + 2).to(index.dtype))
    blank = tl.where(invalid, _SPOILT, spare.to(tl.int32))
    return origin, tl.where(spare, 0, owner), (m_begin, m_end), (origin, k_end), index, blank


@triton.jit
def _locate_along_k(words, index, tile_m: tl.constexpr):
    """Every expert has the same tiles."""
    rows, each = tl.load(words + 2).to(index.dtype), tl.load(words + 3).to(index.dtype)
    origin, owner = tl.cast(0, index.dtype), index // each
    blank = tl.where(_invalid(words), _SPOILT, 0)
    return origin, owner, (origin, rows), _span(words, owner, index), index % each, blank
