"""How long the CUDA cores take, and how many ways they should split K.

A launch is a start-up, then the slower of its tiles and its memory traffic. constants.json
explains each attribute of `c`.
"""

import math
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckreg.contracts._argument import MAX_K_BATCH
from ckreg.cores._constants import Constants
from ckreg.cores._gemm import BATCH, Gemm, K, M, N, Work, once_for_each
from ckreg.cores.cuda import _tma
from ckreg.memory._cards import Card
from ckreg.memory._dtypes import HALVES, ITEMSIZE

if TYPE_CHECKING:
    from ckreg.cores.cuda._params import Gather, Tma

Cycles = NDArray[Any]  # for each group

PANEL_BYTES = 24 * 2**20  # at most, for each panel; L2 then holds much of a pair
# Of K, in one sum of the 16-bit tensor cores. They truncate, which shrinks a sum by about a
# thousandth for each million terms.
LONGEST_CHAIN = 2**18

_STACK_HEIGHT = 16
_SECTOR, _TYPICAL_SIDE, _RUN = 32, 128, 8
_BURST = 64  # the fewest bytes that memory sends
_LEAST_STEPS_IN_A_SPLIT = 8
_CONSTANTS = Constants(Path(__file__).with_name("constants.json"))


class Tiling(NamedTuple):
    """How an instance cuts a problem."""

    m: int
    n: int
    k: int
    granule: int  # of a tile's rows
    cluster: int  # blocks that take tiles side by side
    blocks: int  # on a multiprocessor
    multiprocessors: int


class _Tiles:
    """For each group: how many tiles, of how many rows and steps of K."""

    def __init__(self, gemm: Gemm, tiling: Tiling, splits: int) -> None:
        batches, m, n, k = _expected_work(gemm)
        down = np.ceil(m / tiling.m)
        across = np.ceil(n / (tiling.n * tiling.cluster))
        self.count = batches * down * across * tiling.cluster * splits
        self.multiprocessors = tiling.multiprocessors
        self.rows = m / np.maximum(down, 1)
        self.columns = n / np.maximum(across * tiling.cluster, 1)
        self.height = np.ceil(self.rows / tiling.granule) * tiling.granule
        self.steps = np.ceil(k / (tiling.k * splits))


def slow_float64(card: Card) -> int:
    """How many times slower its float64 tensor cores were made."""
    return 60 if card.slow_float64 else 1


def splits(gemm: Gemm, tiling: Tiling) -> int:
    """The caller's k_batch or, if that is 1, enough to give idle multiprocessors a share of K and
    to keep each chain short."""
    if gemm.k_batch > 1:
        return gemm.k_batch
    chains = -(-int(gemm.work.k.max()) // LONGEST_CHAIN) if gemm.multiplied_as in HALVES else 1
    return min(max(_filling_splits(gemm, tiling), chains), MAX_K_BATCH)


def _filling_splits(gemm: Gemm, tiling: Tiling) -> int:
    if gemm.ragged:  # near row counts share a launch, so they must get the same answer
        experts, rows, n, k = gemm.extents[0].tolist()
        rows = 1 << (rows - 1).bit_length()
        count = (min(experts, rows) + rows // tiling.m) * -(-n // tiling.n)
        steps = -(-k // tiling.k)
    else:
        tiles = _Tiles(gemm, tiling, 1)
        count, steps = tiles.count.sum(), tiles.steps.max()
    idle = tiling.multiprocessors * tiling.blocks // max(count, 1)
    ways = int(min(idle, steps // _LEAST_STEPS_IN_A_SPLIT))
    # The steps that are saved must pay for the second pass.
    return ways if ways > 1 and steps - steps / ways > 4 * _LEAST_STEPS_IN_A_SPLIT else 1


def chain_refusal(gemm: Gemm) -> str | None:
    """For a core that cannot split K."""
    if gemm.multiplied_as in HALVES and (k := int(gemm.work.k.max())) > LONGEST_CHAIN:
        return f"in 16 bits, K must be at most {LONGEST_CHAIN} to be summed whole, and it is {k}"
    return None


def tma(params: "Tma", gemm: Gemm, tiling: Tiling) -> float:
    c = _CONSTANTS.on(gemm.device)
    boxed = _tma.boxed(gemm)
    ways = splits(boxed, tiling)
    tiles = _Tiles(boxed, tiling, ways)
    in_turns, lines = params.consumers == "alternate", 2 if params.b_type == "quantized" else 1
    stored = gemm.b_format.name if gemm.b_format else params.b_type
    multiply, converting = c.multiply, c.widen_box if stored == "int8" else 0
    starting, transposing = c.start_per_row * tiling.m + c.start_cluster * (tiling.cluster - 1), 0
    if gemm.a_format:
        multiply, converting = c.multiply_fp8, c.promote_box
        if (tiling.m, tiling.n) == (128, 256) and not gemm.gate:  # see tma_fp8_mainloop.cuh
            multiply, transposing = c.multiply_fp8_square, c.transposing
            starting += c.start_fp8_square
    elif params.b_type == "quantized":
        multiply, converting = c.multiply_decoded, getattr(c, f"decode_{stored}")
    box = min(tiling.m, _tma.BOX)
    a_line, b_line = (128 * (1 + c.straddling * each) for each in _straddles(gemm))
    loaded = lines * a_line * np.ceil(tiles.rows / box) * box / tiling.cluster
    loaded = loaded + b_line * tiles.columns / (1 if stored in ("same", "fp8") else 2)
    step = _overlapped(
        c.step_smoothness,
        multiply * lines * (tiles.height + c.narrow_rows) * tiling.n / 32,
        loaded / c.l2_bytes_per_cycle,
        c.load_latency / (params.stages - 1) / tiling.blocks,
        converting * tiling.n / _tma.BOX,
    )
    plain = gemm.a_format and gemm.dtypes[-1] == "float32" and not gemm.epilogue
    if ways > 1 or plain:
        element = c.partial_element
    elif _tma.stores_hot(boxed):
        activated = any(step.op in ("silu", "fast_gelu") for step in gemm.epilogue)
        element = c.hot_element + activated * c.activated_element
    elif _tma.stores_unaligned(boxed):
        element = c.unaligned_element * (c.unaligned_cramped if in_turns and tiling.m > 128 else 1)
    else:
        element = c.general_element * general_slowness(boxed)
    multiplying = tiles.steps * step + transposing
    storing = c.tile + element * tiles.height * tiles.columns
    if len(gemm.extents) > 1:
        storing = storing + c.group_tile + c.group_cluster * (tiling.cluster - 1)
    if in_turns:  # one warpgroup stores a whole tile, and two are under way
        storing = storing * c.in_turns_store + c.in_turns_tile
        each, alone = _overlapped(c.smoothness, multiplying, storing), multiplying + 2 * storing
        each = each * (c.in_turns_ragged if gemm.ragged else 1)
    else:
        each, alone = multiplying + storing / tiling.blocks, multiplying * tiling.blocks + storing
    starting = float(starting / c.cycles_per_second)
    return _seconds(gemm, tiles, each, alone, ways) + starting + lone_seconds(gemm)


def gather(params: "Gather", gemm: Gemm, tiling: Tiling, target: str) -> float:
    c = _CONSTANTS.on(gemm.device)
    ways = splits(gemm, tiling)
    tiles = _Tiles(gemm, tiling, ways)
    dtype = gemm.multiplied_as
    rate = getattr(c, f"gather_rate_{target if dtype in HALVES else dtype}")
    a_line, b_line = _line_cycles(c, gemm)
    if params.dequantizes(gemm):
        a_line = _dequantized_line(c, gemm, 0) if gemm.a_format else a_line
        b_line = _dequantized_line(c, gemm, gemm.b)
    busy = tiling.m * tiling.n * tiling.k / rate + tiles.rows * a_line + tiles.columns * b_line
    if target == "sm_80" and dtype in HALVES:
        busy = busy + c.gather_fragment * (tiling.m + tiling.n)
    waiting = c.gather_step + c.gather_latency * (params.stages == 1)
    hot = ways > 1 or (target == "sm_90a" and _tma.stores_hot(gemm))
    element = c.gather_hot_element if hot else c.gather_element * general_slowness(gemm)
    busy = tiles.steps * busy + element * tiles.rows * tiles.columns
    alone = busy + tiles.steps * waiting + c.gather_tile
    each = _overlapped(c.smoothness, busy, alone / tiling.blocks)
    wasted = lone_seconds(gemm) + cut_seconds(gemm) + gap_seconds(gemm)
    return _seconds(gemm, tiles, each, alone, ways) + wasted


def panels(gemm: Gemm, tiling: Tiling) -> tuple[float, int, int]:
    """The time with the best panels, and their rows and columns. They should make whole waves of
    tiles. A panel is at most a third of its operand, but for rounding up to a box."""
    c = _CONSTANTS.on(gemm.device)
    batches, m, n, k = (int(size[0]) for size in gemm.work)
    steps, width = -(-k // tiling.k), tiling.n * tiling.cluster
    fitting = PANEL_BYTES // (128 * steps) // _tma.BOX * _tma.BOX

    def choices(extent: int, tile: int) -> NDArray[Any]:
        most = min(fitting, -(-extent // (3 * _tma.BOX)) * _tma.BOX)
        return np.array([most, *range(most // tile * tile, 0, -tile)][:32])

    rows, columns = choices(m, tiling.m)[:, None], choices(n, width)
    element = c.unaligned_element if _tma.stores_unaligned(gemm) else c.general_element
    element = c.hot_element if _tma.stores_hot(gemm) else element
    multiplying = steps * tiling.m * tiling.n / 32
    storing = c.tile + element * tiling.m * tiling.n
    cycles: Any = 0
    for down, height in (m // rows, rows), (m % rows > 0, m % rows):
        for across, length in (n // columns, columns), (n % columns > 0, n % columns):
            tiles = np.ceil(height / tiling.m) * np.ceil(length / width) * tiling.cluster
            waves = np.ceil(tiles / tiling.multiprocessors)
            cycles = cycles + down * across * (
                c.product_launch + waves * max(multiplying, storing) + storing
            )
    a_line, b_line = (
        max(line, 256 * tiling.multiprocessors / c.memory_bytes_per_cycle)
        for line in _line_cycles(c, gemm)
    )
    down, across = np.ceil(m / rows), np.ceil(n / columns)
    b_panels = down * (across - 1) + 1
    packing = steps * (m * a_line + b_panels * n / across * b_line) / tiling.multiprocessors
    cycles = _overlapped(
        c.smoothness, cycles, c.packing * packing + (down + b_panels) * c.packer_launch
    )
    i, j = np.unravel_index(cycles.argmin(), cycles.shape)
    total = c.start + batches * float(cycles[i, j])
    total = _overlapped(c.panel_smoothness, total, _traffic(gemm)[0] / c.memory_bytes_per_cycle)
    return total / c.cycles_per_second + gap_seconds(gemm), rows[i, 0], columns[j]


def stacks(gemm: Gemm, multiprocessors: int) -> float:
    c = _CONSTANTS.on(gemm.device)
    batches, m, n, k = (int(size[0]) for size in gemm.work)
    height = int(gemm.extents[0, 0])
    count = batches // height * -(-height // _STACK_HEIGHT) * -(-m // 32) * -(-n // _tma.BOX)
    each = _overlapped(
        c.smoothness, c.stack, _STACK_HEIGHT * 2 * k * min(n, _tma.BOX) / c.l2_bytes_per_cycle
    )
    working = -(-count // multiprocessors) * each
    moving = _traffic(gemm)[0] / c.memory_bytes_per_cycle
    return float((c.start + _overlapped(c.smoothness, working, moving)) / c.cycles_per_second)


def small(gemm: Gemm, tiling: Tiling) -> float:
    c = _CONSTANTS.on(gemm.device)
    tiles = _Tiles(gemm, tiling, 1)
    lines = tiles.rows + tiles.columns
    busy = tiles.steps * (tiling.m * tiling.n / 32 + c.small_line * lines)
    busy = busy + c.small_element * tiles.rows * tiles.columns
    alone = busy + tiles.steps * c.small_step + c.small_tile + c.small_fold * bool(gemm.epilogue)
    return _seconds(gemm, tiles, _overlapped(c.smoothness, busy, alone / tiling.blocks), alone, 1)


def lone_seconds(gemm: Gemm) -> float:
    """A tile has one element of each sector of a tensor that is contiguous along the batch. Unless
    L2 keeps the sector for the next batch, memory moves it again."""
    if gemm.ranks[BATCH] == 1 and gemm.extents[0, 0] == 1:
        return 0.0
    c, seconds = _CONSTANTS.on(gemm.device), 0.0
    for written, repeats, between in _lone_elements(gemm):
        lost = between / (between + c.lone_kept)
        seconds += repeats * (c.lone_store + lost * c.lone_lost if written else lost * c.lone_load)
    return float(seconds)


def gap_seconds(gemm: Gemm) -> float:
    """Memory also sends what lies between the elements of a diagonal, or of a slice with a step."""
    return float(_CONSTANTS.on(gemm.device).gap_byte * _gap_bytes(gemm))


@once_for_each
def _gap_bytes(gemm: Gemm) -> float:
    if len(gemm.extents) > 1 or gemm.a_format or gemm.b_format:
        return 0.0
    extents, total = gemm.extents[0].tolist(), 0.0
    for tensor in 0, gemm.b:
        pairs = zip(gemm.strides[0, tensor].tolist(), extents, strict=True)
        if own := [(abs(stride), extent) for stride, extent in pairs if stride and extent > 1]:
            size = ITEMSIZE[gemm.dtypes[tensor]]
            total += math.prod([n for _, n in own]) * (min(min(own)[0] * size, _BURST) - size)
    return total


def general_slowness(gemm: Gemm) -> float:
    """The general epilogue's runs never cross the end of a mode. See StoreOrder in epilogue.cuh."""
    m, n = (gemm.modes(axis).start for axis in (M, N))
    along_m, along_n = (abs(int(gemm.strides[0, -1, mode])) or math.inf for mode in (m, n))
    axis, mode = (M, m) if along_m < along_n else (N, n)
    run = _RUN if gemm.ranks[axis] == 1 else math.gcd(int(gemm.extents[0, mode]), _RUN)
    return float(1 + _CONSTANTS.on(gemm.device).short_run * (_RUN / run - 1))


def cut_seconds(gemm: Gemm) -> float:
    """L2 must read a sector of E before it can take a part of one."""
    return float(_CONSTANTS.on(gemm.device).cut_run * _cut_runs(gemm))


@once_for_each
def _cut_runs(gemm: Gemm) -> float:
    """How many runs of E the tiles store, if those start within sectors."""
    if gemm.ranks[M] == gemm.ranks[N] == 1:
        return 0.0
    extents, strides = gemm.extents[0].tolist(), gemm.strides[0, -1].tolist()
    spans = [1] * len(extents)
    for axis in M, N:
        room = _TYPICAL_SIDE
        for mode in range(len(extents))[gemm.modes(axis)]:
            spans[mode] = max(min(extents[mode], room), 1)
            room //= spans[mode]
    run, size = 1, ITEMSIZE[gemm.dtypes[-1]]
    for stride, span, extent in sorted(zip(strides, spans, extents, strict=True)):
        if stride == run:
            run *= span
            if span < extent:
                break
    is_whole = not any(each * size % _SECTOR for each in strides if each >= run)
    return 0.0 if is_whole or run == 1 else _traffic(gemm)[1] / run


@once_for_each
def _lone_elements(gemm: Gemm) -> list[tuple[bool, float, float]]:
    """For each such tensor: whether it is E, the visits to a sector after the first, and the
    elements that come between two visits."""
    if gemm.ragged or gemm.ragged_k or len(gemm.extents) > 1:
        return []
    batches, m, n, k = (float(size[0]) for size in gemm.work)
    extents, found = gemm.extents[0, gemm.modes(BATCH)].tolist(), []
    for tensor, elements in (0, m * k), (gemm.b, n * k), (-1, m * n):
        strides = gemm.strides[0, tensor, gemm.modes(BATCH)].tolist()
        if 1 in strides:
            mode = strides.index(1)
            repeats = batches * elements * (1 - 1 / extents[mode])
            found.append((tensor < 0, repeats, elements * math.prod(extents[:mode])))
    return found


def _seconds(gemm: Gemm, tiles: _Tiles, each: Cycles, alone: Cycles, splits: int) -> float:
    """`each` is a tile's share of a busy multiprocessor, and `alone` its time from end to end."""
    c = _CONSTANTS.on(gemm.device)
    count = float(tiles.count.sum())
    if not count:
        return float(c.start / c.cycles_per_second)
    rounds, mean = count / tiles.multiprocessors, float(tiles.count @ each) / count
    even = len(tiles.count) == 1
    last = np.ceil(rounds) - rounds if even else c.uneven
    working = max((rounds + last - 1) * mean, 0) + float(alone[tiles.count > 0].max())
    moved, elements = _traffic(gemm)
    cycles = c.start + _overlapped(c.smoothness, working, moved / c.memory_bytes_per_cycle)
    if splits > 1:
        cycles += c.second_pass + 4 * splits * elements / c.partial_sum_bytes_per_cycle
    return float(cycles / c.cycles_per_second)


def _overlapped(smoothness: float, *times: Any) -> Any:
    return sum(time**smoothness for time in times) ** (1 / smoothness)


@once_for_each
def _expected_work(gemm: Gemm) -> Work:
    batches, m, n, k = (size.astype(np.float64) for size in gemm.work)
    if gemm.ragged and batches[0] > 1:  # real routing is uneven: a quarter of the experts for each
        batches, m = np.repeat(batches / 4, 4), np.ceil(m * [0.3, 0.65, 1.05, 2.0])
    return Work(*np.broadcast_arrays(batches, m, n, k))


@once_for_each
def _traffic(gemm: Gemm) -> tuple[float, float]:
    """The least bytes, and the elements of E."""
    batches, m, n, k = (size.astype(np.float64) for size in gemm.work)
    a, b, e = map(gemm.element_bytes, (0, gemm.b, -1))
    return float(batches @ (m * k * a + n * k * b + m * n * e)), float(batches @ (m * n))


@once_for_each
def _straddles(gemm: Gemm) -> list[NDArray[Any]]:
    """For A and B of each group, whether a box's lines lie across those of L2."""
    operands = ((gemm.strides[:, i], ITEMSIZE[gemm.dtypes[i]]) for i in (0, gemm.b))
    return [
        ((strides != 1) & (strides * size % 128 != 0)).any(axis=1) for strides, size in operands
    ]


def _dequantized_line(c: SimpleNamespace, gemm: Gemm, tensor: int) -> Any:
    *others, along_k = gemm.strides[0, tensor].tolist()
    aligned = not any(each % 8 for each in (gemm.addresses[0, tensor], *others))
    return c.gather_dequantized_line if along_k == 1 and aligned else c.gather_slow_line


def _line_cycles(c: SimpleNamespace, gemm: Gemm) -> list[float]:
    """What the gather core pays for 128 bytes of A and of B."""
    return [math.prod(getattr(c, name) for name in names) * times for times, names in _lines(gemm)]


@once_for_each
def _lines(gemm: Gemm) -> list[tuple[int, list[str]]]:
    """For A and B, how many tensors are loaded, and the constants whose product each costs."""

    def kind(tensor: int, axis: int, members: int) -> tuple[int, list[str]]:
        strides, size = gemm.strides[0, tensor], ITEMSIZE[gemm.dtypes[tensor]]
        aligned = (
            gemm.addresses[0, tensor] % 16 == 0 and not (strides[strides != 1] * size % 16).any()
        )
        if members > 1 or size != ITEMSIZE[gemm.dtypes[0]] or not aligned:
            return members, ["gather_slow_line", *["gather_wide_share"] * (size > 2)]
        for mode in gemm.modes(K).start, gemm.modes(axis).start:
            if strides[mode] == 1 and gemm.extents[0, mode] * size >= 32:
                return 1, ["gather_line"]
        return 1, ["gather_scattered_line"]

    return [kind(0, M, gemm.b), kind(gemm.b, N, gemm.first_d - gemm.b)]
