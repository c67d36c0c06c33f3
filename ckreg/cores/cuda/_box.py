"""The parameters, rules and cost model of the core in native/include/ckreg/cuda/box_core.cuh."""

import dataclasses
import math
import operator
from pathlib import Path

from ckreg.contracts._family import Params
from ckreg.contracts._targets import Target, card_for
from ckreg.cores._capabilities import FLOATS, HALVES, Capabilities, Dtypes
from ckreg.cores._codes import DTYPES
from ckreg.cores._constants import Constants
from ckreg.cores._gemm import Gemm, K, M, N
from ckreg.cores.cuda import _cost
from ckreg.memory._cards import Card

_CAPABILITIES = Capabilities(
    dtypes={a: Dtypes(b=(a,), members=(), d=(), e=(a, *HALVES * (a == "float32"))) for a in FLOATS},
    a_steps=(),
    b_steps=(),
    epilogue=(),
    last_step=(),
    gates=(),
    layouts=("batches", "modes"),
    split_k=False,
)
_CONSTANTS = Constants(Path(__file__).with_name("box.json"))
_MOST_MODES = 12
_TILE_BYTES = 2**16  # about, of A, B and E together
_MOST_STACKED = 64
_HELD_SUMS = 8192  # in registers, while K arrives in several chunks


class Box(Params, frozen=True, tag_field="core", tag="box"):
    """Moves each tensor in its own order, around a product that is small beside that."""

    def refusal(self, gemm: Gemm) -> str | None:
        if reason := _CAPABILITIES.refusal(gemm) or _cost.chain_refusal(gemm):
            return reason
        extents = gemm.extents[0].tolist()
        if (modes := sum(extent > 1 for extent in extents)) > _MOST_MODES:
            return f"a box has at most {_MOST_MODES} indices, and there are {modes} after merging"
        depth = gemm.modes(K).start
        results, k = math.prod(extents[:depth]), math.prod(extents[depth:])
        if not (0 < results < 2**31 and 0 < k < 2**31):
            return f"the result's size and K must be 1 to 2**31, and they are {results} and {k}"
        return None

    def arranged(self, gemm: Gemm, card: Card) -> Gemm:
        alignments = (_lowest_bit(16 | address) for address in gemm.addresses[0].tolist())
        return dataclasses.replace(gemm, family_words=tuple(alignments))

    def estimate(self, gemm: Gemm, target: Target) -> float:
        """The kernel searches for its box when it is made. This guesses at one."""
        c, card = _CONSTANTS.on(gemm.device), card_for(target, gemm.device)
        batches, m, n, k = (int(size[0]) for size in gemm.work)
        size, *_ = sizes = [DTYPES[dtype].size for dtype in gemm.dtypes]
        elements = batches * m * k, batches * n * k, batches * m * n
        widths, runs, inner = zip(*(_innermost(gemm, place) for place in range(3)), strict=True)
        # A tile spans a sector of each batch index along which a sizeable tensor is contiguous.
        sizeable = (
            mode for mode, count in zip(inner, elements, strict=True) if 8 * count > max(elements)
        )
        spanned = {mode for mode in sizeable if mode < gemm.ranks[0]}
        stacked = math.prod(min(int(gemm.extents[0, mode]), 32 // size) for mode in spanned)
        stacked = min(stacked, _MOST_STACKED)

        room, padded_k = _TILE_BYTES / size / stacked, _rounded(k, 16 if size == 2 else 4)
        side = math.sqrt(padded_k**2 + room) - padded_k  # of a square tile with all of K
        chunks = 1.0
        if side < min(m, n, 64):
            side = math.sqrt(_HELD_SUMS / stacked)
            chunks = max(1, padded_k * (min(m, side) + min(n, side)) / (0.7 * room))
        down, across = math.ceil(m / (1.2 * side)), math.ceil(n / (1.2 * side))
        passes = across, down, 1

        cycles = 0.0
        for place in range(3):
            if place < 2 and elements[place] * size < _TILE_BYTES / 2:
                continue  # it stays in shared memory
            each = (c.narrow_move if widths[place] == 2 else c.move) * sizes[place] / widths[place]
            if place == 2 and widths[2] <= 4 and runs[2] * sizes[2] >= 96:
                each = c.shifted_move * sizes[2] / 16
            each += sizes[place] * c.byte + (c.batch_move if inner[place] < gemm.ranks[0] else 0)
            each += (c.stored_run if place == 2 else c.loaded_run) / runs[place]
            each += c.stacked_store * sizes[2] * (place == 2 and inner[2] < gemm.ranks[0])
            each += c.far_store * (place == 2 and inner[2] < gemm.ranks[0]) * min(m * n / 2**22, 1)
            each += c.chunked_byte * size * (place < 2 and chunks > 1)
            each += c.competing * size * (len(set(inner)) == 3) * math.log2(stacked)
            cycles += elements[place] * passes[place] * each
        blocks = batches * _rounded(m, 16) * _rounded(n, 16 if size == 2 else 8)
        rate = c.half_rate if size == 2 else getattr(c, f"{gemm.dtypes[0]}_rate")
        units = batches * math.ceil(m / 32) * math.ceil(n / 32)
        cycles += blocks * padded_k / rate + units * (c.unit + c.unit_step * k / 16)
        busy = min(card.multiprocessors, units * c.multiprocessors_for_a_unit)
        times = (
            cycles / busy / c.cycles_per_second,
            sum(map(operator.mul, elements, sizes)) / c.memory_bytes,
            chunks * c.chunk,
        )
        both = sum(time**c.smoothness for time in times) ** (1 / c.smoothness)
        return float(c.launch + both + c.gap * _cost.gap_seconds(gemm))


def _lowest_bit(bits: int) -> int:
    return bits & -bits


def _rounded(value: int, unit: int) -> int:
    return -(-value // unit) * unit


def _innermost(gemm: Gemm, place: int) -> tuple[int, int, int]:
    """The bytes that move at once, the elements of a run, and the mode along which it starts."""
    size, extents = DTYPES[gemm.dtypes[place]].size, gemm.extents[0].tolist()
    strides = gemm.strides[0, place].tolist()
    absent = range(len(extents))[gemm.modes((N, M, K)[place])]
    own = sorted((abs(s), mode) for mode, s in enumerate(strides) if s and mode not in absent)
    if not own:
        return size, 1, len(extents)
    in_batch, run = own[0][1] < gemm.ranks[0], 1
    bits = 16 | int(gemm.addresses[0, place]) | extents[own[0][1]] * size
    for stride, mode in own:
        run *= extents[mode] if stride == run else 1
        bits |= stride * size if mode != own[0][1] else 0
    vectorised = strides[own[0][1]] == 1 and (place == 2 or not in_batch)
    return _lowest_bit(bits) if vectorised else size, min(run, 256 // size), own[0][1]
