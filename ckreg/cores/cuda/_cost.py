"""How long the CUDA cores take, and how many ways they should split K.

A launch is a start-up, then the slower of its tiles and its memory traffic. The constants were
fitted to an H100 and an H200. Other cards differ, but seldom in which instance is best.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckreg.cores._gemm import Gemm, K, M, N, Work, once_for_each
from ckreg.cores.cuda import _tma
from ckreg.memory._dtypes import ITEMSIZE

if TYPE_CHECKING:
    from ckreg.cores.cuda._params import Gather, Tma

Cycles = NDArray[Any]  # for each group

PANEL_BYTES = 24 * 2**20  # at most, for each panel; L2 then holds much of a pair

_STACK_HEIGHT = 16
_CYCLES_PER_SECOND = 1.7e9
_MEMORY_BYTES_PER_CYCLE = 2460
_START = 10600
_SECOND_PASS = 22600
_PARTIAL_SUM_BYTES_PER_CYCLE = 11700
_SMOOTHNESS = 1.96  # of the maximum of times that overlap
_LEAST_STEPS_IN_A_SPLIT = 8

# Cycles of one multiprocessor, in the TMA core.
_MULTIPLY = 0.834  # of the tensor cores' time, since `_overlapped` adds some of the loads'
_STEP_SMOOTHNESS = 5.33
_NARROW_ROWS = 10.9
_L2_BYTES_PER_CYCLE = 60.2
_STRADDLING = 0.873  # more for a line of a box that lies across two of L2
_LOAD_LATENCY = 1860
_WIDEN_BOX = 176
_TILE = 367
_START_PER_ROW = 24.9  # of the largest tile, whose code is longer
_START_CLUSTER = 2060
_HOT_ELEMENT = 0.0566
_IN_TURNS_STORE = 1.39
_IN_TURNS_TILE = 316
_IN_TURNS_RAGGED = 1.06  # a short tile's arithmetic cannot hide a tall one's epilogue
_ACTIVATED_ELEMENT = 0.106
_GENERAL_ELEMENT = 0.854
_PARTIAL_ELEMENT = 0.0214
_UNEVEN = 0.17

# In the panel core.
_PRODUCT_LAUNCH = 8140
_PACKER_LAUNCH = 8570
_PACKING = 1.8

# In the small core.
_SMALL_TILE = 1470
_SMALL_FOLD = 2000
_SMALL_STEP = 624
_SMALL_LINE = 1.5
_SMALL_ELEMENT = 0.0695

_STACK = 9310  # the stack core's stores

# And in the gather core.
_GATHER_TILE = 9130
_GATHER_STEP = 961
_GATHER_LATENCY = 845
_GATHER_HOT_ELEMENT = 0.0338
_GATHER_ELEMENT = 0.662
_GATHER_LINE = 0.3
_GATHER_SCATTERED_LINE = 15
_GATHER_SLOW_LINE = 30
_MULTIPLY_ADDS_PER_CYCLE = {"float32": 100, "float64": 100, "int8": 4000}
_HALF_MULTIPLY_ADDS_PER_CYCLE = {"sm_80": 1200, "sm_90a": 4096}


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
        self.rows = m / down.clip(1)
        self.columns = n / (across * tiling.cluster).clip(1)
        self.height = np.ceil(self.rows / tiling.granule) * tiling.granule
        self.steps = np.ceil(k / (tiling.k * splits))


def splits(gemm: Gemm, tiling: Tiling) -> int:
    """The caller's k_batch or, if that is 1, enough to give idle multiprocessors a share of K."""
    if gemm.k_batch > 1:
        return gemm.k_batch
    tiles = _Tiles(gemm, tiling, 1)
    count, steps = tiles.count.sum(), tiles.steps.max()
    if gemm.ragged:  # near row counts share a launch, so they must get the same answer
        experts, rows, n, _ = gemm.extents[0].tolist()
        rows = 1 << (rows - 1).bit_length()
        count = (min(experts, rows) + rows // tiling.m) * -(-n // tiling.n)
    idle = tiling.multiprocessors * tiling.blocks // max(count, 1)
    ways = int(min(idle, steps // _LEAST_STEPS_IN_A_SPLIT))
    # The steps that are saved must pay for the second pass.
    return ways if ways > 1 and steps - steps / ways > 4 * _LEAST_STEPS_IN_A_SPLIT else 1


def tma(params: "Tma", gemm: Gemm, tiling: Tiling) -> float:
    ways = splits(_tma.boxed(gemm), tiling)
    tiles = _Tiles(_tma.boxed(gemm), tiling, ways)
    int8, in_turns = params.b_type == "int8", params.consumers == "alternate"
    box = min(tiling.m, _tma.BOX)
    a_line, b_line = (128 * (1 + _STRADDLING * each) for each in _straddles(gemm))
    loaded = a_line * np.ceil(tiles.rows / box) * box / tiling.cluster
    loaded = loaded + b_line * tiles.columns / (1 + int8)
    step = _overlapped(
        _MULTIPLY * (tiles.height + _NARROW_ROWS) * tiling.n / 32,
        loaded / _L2_BYTES_PER_CYCLE,
        _LOAD_LATENCY / (params.stages - 1) / tiling.blocks,
        int8 * _WIDEN_BOX * tiling.n / _tma.BOX,
        smoothness=_STEP_SMOOTHNESS,
    )
    element = _PARTIAL_ELEMENT if ways > 1 else _GENERAL_ELEMENT
    if ways == 1 and _tma.stores_hot(_tma.boxed(gemm)):
        activated = any(step.op in ("silu", "fast_gelu") for step in gemm.epilogue)
        element = _HOT_ELEMENT + activated * _ACTIVATED_ELEMENT
    multiplying, storing = tiles.steps * step, _TILE + element * tiles.height * tiles.columns
    if in_turns:  # one warpgroup stores a whole tile, and two are under way
        storing = storing * _IN_TURNS_STORE + _IN_TURNS_TILE
        each, alone = _overlapped(multiplying, storing), multiplying + 2 * storing
        each = each * (_IN_TURNS_RAGGED if gemm.ragged else 1)
    else:
        each, alone = multiplying + storing / tiling.blocks, multiplying * tiling.blocks + storing
    starting = _START_PER_ROW * tiling.m + _START_CLUSTER * (tiling.cluster - 1)
    return _seconds(gemm, tiles, each, alone, ways) + starting / _CYCLES_PER_SECOND


def gather(params: "Gather", gemm: Gemm, tiling: Tiling, target: str) -> float:
    ways = splits(gemm, tiling)
    tiles = _Tiles(gemm, tiling, ways)
    rate = _MULTIPLY_ADDS_PER_CYCLE.get(gemm.dtypes[0], _HALF_MULTIPLY_ADDS_PER_CYCLE[target])
    a_line, b_line = _line_cycles(gemm)
    busy = tiling.m * tiling.n * tiling.k / rate + tiles.rows * a_line + tiles.columns * b_line
    waiting = _GATHER_STEP + _GATHER_LATENCY * (params.stages == 1)
    hot = ways > 1 or (target == "sm_90a" and _tma.stores_hot(gemm))
    element = _GATHER_HOT_ELEMENT if hot else _GATHER_ELEMENT
    busy = tiles.steps * busy + element * tiles.rows * tiles.columns
    alone = busy + tiles.steps * waiting + _GATHER_TILE
    return _seconds(gemm, tiles, _overlapped(busy, alone / tiling.blocks), alone, ways)


def panels(gemm: Gemm, tiling: Tiling) -> tuple[float, int, int]:
    """The time with the best panels, and their rows and columns. They should make whole waves of
    tiles. A panel is at most a third of its operand, but for rounding up to a box."""
    batches, m, n, k = (int(size[0]) for size in gemm.work)
    steps, width = -(-k // tiling.k), tiling.n * tiling.cluster
    fitting = PANEL_BYTES // (128 * steps) // _tma.BOX * _tma.BOX

    def choices(extent: int, tile: int) -> NDArray[Any]:
        most = min(fitting, -(-extent // (3 * _tma.BOX)) * _tma.BOX)
        return np.array([most, *range(most // tile * tile, 0, -tile)][:32])

    rows, columns = choices(m, tiling.m)[:, None], choices(n, width)
    element = _HOT_ELEMENT if _tma.stores_hot(gemm) else _GENERAL_ELEMENT
    multiplying = steps * tiling.m * tiling.n / 32
    storing = _TILE + element * tiling.m * tiling.n
    cycles: Any = 0
    for down, height in (m // rows, rows), (m % rows > 0, m % rows):
        for across, length in (n // columns, columns), (n % columns > 0, n % columns):
            tiles = np.ceil(height / tiling.m) * np.ceil(length / width) * tiling.cluster
            waves = np.ceil(tiles / tiling.multiprocessors)
            cycles = cycles + down * across * (
                _PRODUCT_LAUNCH + waves * max(multiplying, storing) + storing
            )
    a_line, b_line = (
        max(line, 256 * tiling.multiprocessors / _MEMORY_BYTES_PER_CYCLE)
        for line in _line_cycles(gemm)
    )
    down, across = np.ceil(m / rows), np.ceil(n / columns)
    b_panels = down * (across - 1) + 1
    packing = steps * (m * a_line + b_panels * n / across * b_line) / tiling.multiprocessors
    cycles = _overlapped(cycles, _PACKING * packing + (down + b_panels) * _PACKER_LAUNCH)
    i, j = np.unravel_index(cycles.argmin(), cycles.shape)
    return (_START + batches * float(cycles[i, j])) / _CYCLES_PER_SECOND, rows[i, 0], columns[j]


def stacks(gemm: Gemm, multiprocessors: int) -> float:
    batches, m, n, k = (int(size[0]) for size in gemm.work)
    height = int(gemm.extents[0, 0])
    count = batches // height * -(-height // _STACK_HEIGHT) * -(-m // 32) * -(-n // _tma.BOX)
    each = _overlapped(_STACK, _STACK_HEIGHT * 2 * k * min(n, _tma.BOX) / _L2_BYTES_PER_CYCLE)
    working = -(-count // multiprocessors) * each
    moving = _traffic(gemm)[0] / _MEMORY_BYTES_PER_CYCLE
    return float(_START + _overlapped(working, moving)) / _CYCLES_PER_SECOND


def small(gemm: Gemm, tiling: Tiling) -> float:
    tiles = _Tiles(gemm, tiling, 1)
    lines = tiles.rows + tiles.columns
    busy = tiles.steps * (tiling.m * tiling.n / 32 + _SMALL_LINE * lines)
    busy = busy + _SMALL_ELEMENT * tiles.rows * tiles.columns
    alone = busy + tiles.steps * _SMALL_STEP + _SMALL_TILE + _SMALL_FOLD * bool(gemm.epilogue)
    return _seconds(gemm, tiles, _overlapped(busy, alone / tiling.blocks), alone, 1)


def _seconds(gemm: Gemm, tiles: _Tiles, each: Cycles, alone: Cycles, splits: int) -> float:
    """`each` is a tile's share of a busy multiprocessor, and `alone` its time from end to end."""
    count = float(tiles.count.sum())
    if not count:
        return _START / _CYCLES_PER_SECOND
    rounds, mean = count / tiles.multiprocessors, float(tiles.count @ each) / count
    even = len(tiles.count) == 1
    last = np.ceil(rounds) - rounds if even else _UNEVEN
    working = max((rounds + last - 1) * mean, 0) + float(alone[tiles.count > 0].max())
    moved, elements = _traffic(gemm)
    cycles = _START + _overlapped(working, moved / _MEMORY_BYTES_PER_CYCLE)
    if splits > 1:
        cycles += _SECOND_PASS + 4 * splits * elements / _PARTIAL_SUM_BYTES_PER_CYCLE
    return float(cycles) / _CYCLES_PER_SECOND


def _overlapped(*times: Any, smoothness: float = _SMOOTHNESS) -> Any:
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
    a, b, e = (ITEMSIZE[gemm.dtypes[tensor]] for tensor in (0, gemm.b, -1))
    return float(batches @ (m * k * a + n * k * b + m * n * e)), float(batches @ (m * n))


@once_for_each
def _straddles(gemm: Gemm) -> list[NDArray[Any]]:
    """For A and B of each group, whether a box's lines lie across those of L2."""
    operands = ((gemm.strides[:, i], ITEMSIZE[gemm.dtypes[i]]) for i in (0, gemm.b))
    return [
        ((strides != 1) & (strides * size % 128 != 0)).any(axis=1) for strides, size in operands
    ]


@once_for_each
def _line_cycles(gemm: Gemm) -> tuple[float, float]:
    """What the gather core pays for 128 bytes of A and of B."""

    def cost(tensor: int, axis: int, members: int) -> float:
        strides, size = gemm.strides[0, tensor], ITEMSIZE[gemm.dtypes[tensor]]
        aligned = (
            gemm.addresses[0, tensor] % 16 == 0 and not (strides[strides != 1] * size % 16).any()
        )
        if members > 1 or size != ITEMSIZE[gemm.dtypes[0]] or not aligned:
            return _GATHER_SLOW_LINE * members * (1 if size <= 2 else 0.25)
        for mode in gemm.modes(K).start, gemm.modes(axis).start:
            if strides[mode] == 1 and gemm.extents[0, mode] * size >= 32:
                return _GATHER_LINE
        return _GATHER_SCATTERED_LINE

    return cost(0, M, gemm.b), cost(gemm.b, N, gemm.first_d - gemm.b)
