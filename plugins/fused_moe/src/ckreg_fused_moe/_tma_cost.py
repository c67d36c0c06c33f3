"""How long kernels/tma_layer.cuh takes, and how many ways it should split the second product's K.

Each product is waves of tiles, which share the memory's speed. constants.json explains `c`.
"""

from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import ckreg
from ckreg.cores import Chain, Constants, Gemm

_CONSTANTS = Constants(Path(__file__).with_name("constants.json"))
_SHARES = 0.3, 0.65, 1.05, 2.0  # of the mean rows, for each quarter of the busy experts
_FEW_CHOICES = 32  # which are not sorted
_SPLITS = 2, 3, 4, 6, 8, 12, 16, 24, 32


class Cut(NamedTuple):
    seconds: float
    splits: int


def best(params: Any, target: ckreg.Target, chain: Chain) -> Cut:
    up, down = chain.gemms
    c, multiprocessors = _CONSTANTS.on(up.device), target.multiprocessors(up.device)
    _, choices, hidden, intermediate = down.extents[0].tolist()
    first, second = (_Product(c, params, gemm, multiprocessors) for gemm in chain.gemms)
    start = c.start + c.start_per_row * params.tile_m + first.cycles(hidden, 1)
    if choices > _FEW_CHOICES:
        start += c.sort + c.sort_choice * choices
    if params.b_type == "fp8":
        start += c.rounding + 3 * up.tensors[0].size / c.pass_bytes_per_cycle

    # A split is whole steps, and whole tiles of the first product.
    width = max(params.tile_n // (2 if up.extents[0, 2] > intermediate else 1), second.step)
    cuts = []
    for wanted in 1, *_SPLITS:
        depth = -(-intermediate // (wanted * width)) * width
        splits = -(-intermediate // depth)
        terms = choices * hidden * (4 * splits if splits > 1 else 2) / c.pass_bytes_per_cycle
        cycles = start + second.cycles(min(depth, intermediate), splits) + terms
        cycles += c.split * (splits > 1) + c.each_split * (splits - 1)
        cuts.append(Cut(cycles / c.cycles_per_second, splits))
        if second.tiles * splits > 4 * multiprocessors or depth == width:
            break
    return min(cuts)


class _Product:
    def __init__(self, c: SimpleNamespace, params: Any, gemm: Gemm, multiprocessors: int) -> None:
        self._c, self._params, self._multiprocessors = c, params, multiprocessors
        experts, choices, n, _ = gemm.extents[0].tolist()
        top_k = choices // gemm.tensors[0].shape[0]
        busy = experts * (1 - max(1 - top_k / experts, 0) ** (choices // top_k))
        across = -(-n // params.tile_n)
        columns = n / across
        format = gemm.b_format.name if gemm.b_format else params.b_type
        self.step = 64 if params.b_type in ("same", "int8") else 128  # of K
        self._line = 64 if format in ("int8", "int4", "mxfp4") else 128  # its bytes in a column
        self._weights = busy * n * self._line  # in a step

        wide = 2 if params.b_type == "quantized" else 1  # lines of A in a step
        if params.b_type == "fp8":
            multiply, decode = c.multiply_fp8, c.promote
        elif params.b_type == "same":
            multiply, decode = c.multiply, 0
        else:
            multiply, decode = c.multiply_decoded, getattr(c, f"decode_{format}")
        decode *= params.tile_n / 64 * (c.decode_alone if params.consumers == "alternate" else 1)
        self.tiles = self._steps = self._elements = 0.0
        for share in _SHARES:
            rows = 1 + (choices / busy - 1) * share if choices > busy else 1
            # The rows are not known, so these are what rounding up gives on average.
            down = _overlapped(4, 1, rows / params.tile_m + 0.5 * min(rows / params.tile_m, 1))
            height = max(rows / down + 8, 16)
            count = busy / len(_SHARES) * down * across
            self.tiles += count
            self._elements += count * height * columns
            loading = (128 * wide * height + self._line * columns) / c.l2_bytes_per_cycle
            multiplying = multiply * wide * (height + c.narrow_rows) * params.tile_n / 32
            self._steps += count * _overlapped(
                c.step_smoothness,
                multiplying + c.throttling * loading,
                loading,
                c.gather_row * wide * height,
                (c.l2_latency + c.miss_latency / down) / (params.stages - 1),
                decode,
            )

    def cycles(self, depth: int, splits: int) -> float:
        c, steps = self._c, -(-depth // self.step)
        multiplying = steps * self._steps / self.tiles
        element = c.partial_element if splits > 1 else c.element
        storing = c.tile + element * self._elements / self.tiles
        # While both consumers store, the ring fills and the loads stop.
        each, stalled = multiplying + storing, c.stall
        if self._params.consumers == "alternate":
            each, stalled = _overlapped(c.smoothness, multiplying, storing) + c.in_turns_tile, 0
        # A tile's share of the weights, were it to have the memory to itself.
        reading = steps * self._weights / self.tiles / c.memory_bytes_per_cycle
        waves, rest = divmod(self.tiles * splits, self._multiprocessors)
        whole = _overlapped(c.smoothness, each, reading * self._multiprocessors) + stalled
        last = _overlapped(c.smoothness, multiplying + storing, reading * rest)
        # After many waves the blocks are out of step, and the last is filled as well as any.
        ragged = 1 / (1 + waves / c.waves_in_step)
        mean = whole * rest / self._multiprocessors + c.tail * each
        return float(waves * whole + ragged * last + (1 - ragged) * mean)


def _overlapped(smoothness: float, *times: float) -> float:
    return float(sum(time**smoothness for time in times) ** (1 / smoothness))
