"""The expected time of the CPU tile cores. constants.json explains each attribute of `c`."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ckreg.contracts._targets import Target
from ckreg.cores._constants import Constants
from ckreg.cores._gemm import Gemm, K, N, once_for_each
from ckreg.memory._cards import device_model
from ckreg.memory._dtypes import ITEMSIZE

_CONSTANTS = Constants(Path(__file__).with_name("constants.json"))
_FLOAT_LANES = {"cpu-generic": 4, "cpu-avx2": 8, "cpu-avx512": 16, "cpu-avx512bf16": 16}
_ZEN_4_FAMILY = "(25/"
_LANES = (2, 4, 8, 16)  # of float32 or float64
_ROW_SPREAD = (0.4, 0.8, 1.8)  # of the experts' rows, around their mean


class _Typical(NamedTuple):
    """GEMMs of one size, which stand for all of the groups."""

    gemms: float
    m: float
    n: float
    k: float
    a_along_k: bool
    b_along_k: bool
    b_along_n: bool
    all_bytes: float
    padding: dict[int, float]  # by lanes: the factor by which whole vectors widen N


def _item_sizes(gemm: Gemm) -> list[int]:
    return [ITEMSIZE[gemm.dtypes[place]] for place in (0, gemm.b, -1)]


@once_for_each
def _summarise(gemm: Gemm) -> _Typical:
    batches, *sizes = (size.astype(float) for size in gemm.work)
    m, n, k = (size.clip(1) for size in sizes)
    work = batches.clip(1) * m * n * k
    total = float(work.sum())
    rows, columns, depth = (float(work @ size) / total for size in (m, n, k))
    strides = gemm.strides[work.argmax()]
    a_along_k = 1 in strides[0, gemm.modes(K)]
    along_k, along_n = (1 in strides[gemm.b, gemm.modes(axis)] for axis in (K, N))
    a, b, e = _item_sizes(gemm)
    all_bytes = float(batches @ (m * k * a + n * k * b + m * n * e))
    # An N of half a vector or less is computed transposed.
    lanes = np.array(_LANES)[:, None]
    widened = np.where(2 * n <= lanes, 1, np.ceil(n / lanes) * lanes / n) @ work / total
    padding = dict(zip(_LANES, widened.tolist(), strict=True))
    gemms = total / (rows * columns * depth)
    return _Typical(gemms, rows, columns, depth, a_along_k, along_k, along_n, all_bytes, padding)


class Costs:
    """Cycles of one typical GEMM, by its rows."""

    def __init__(self, gemm: Gemm, target: Target) -> None:
        typical = _summarise(gemm)
        self._c = c = _CONSTANTS.on("cpu")
        self._gemms, self._m, self._n, k = typical.gemms, typical.m, typical.n, typical.k
        self._along_k, self._along_n = typical.b_along_k, typical.b_along_n
        self._packs_a = not typical.a_along_k
        self._spread = _ROW_SPREAD if gemm.ragged else (1.0,)
        self._float_lanes = _FLOAT_LANES[target.name]
        self._rate: float = getattr(c, target.name.replace("cpu-", "rate_"))
        self._lanes = self._float_lanes // (2 if gemm.dtypes[0] == "float64" else 1)
        self._k = self._words = k
        model = device_model("cpu")
        if "avx512" in target.name and "AMD" in model and _ZEN_4_FAMILY in model:
            self._rate /= c.zen_4_slowdown
        if target.name == "cpu-avx512bf16":
            self._words = k / 2
            if "AMD" not in model:
                self._rate /= c.intel_pair_slowdown
        self._vectors = self._n * typical.padding[self._lanes] / self._lanes
        self._item_sizes = _item_sizes(gemm)
        # 0 if the operands are all in the cache, and 1 if none are.
        self._cold = 1 - c.cached_bytes / max(typical.all_bytes, c.cached_bytes)

    def _reading(self, rows: float) -> float:
        c, (a, b, e), n, k = self._c, self._item_sizes, self._n, self._k
        size = rows * k * a + n * k * b + rows * n * e
        return float(size / c.bytes_per_cycle * (c.reading + c.cold_reading * self._cold))

    def seconds(self, cycles: Callable[[int], float]) -> float:
        each = sum(cycles(math.ceil(self._m * share)) for share in self._spread) / len(self._spread)
        return float(self._c.launch_seconds + self._gemms * each / self._c.cycles_per_second)

    def streams_well(self, rows: int) -> bool:
        """As native/src/cpu_partition.cpp decides it."""
        if self._along_k:
            return rows * self._lanes <= self._k
        return self._along_n and rows <= 6

    def streamed(self, rows: int) -> float:
        """Arithmetic overlaps the reading of B, but its operands come from further than L1."""
        c, columns = self._c, rows * self._n
        if self._along_n and not self._along_k:
            arithmetic = columns * self._k / self._lanes * (1 / self._rate + c.stream_along_n)
        else:
            summing = self._words / self._lanes * (1 / self._rate + c.stream_along_k)
            arithmetic = columns * (summing + c.stream_reduction)
            if not self._along_k:
                arithmetic += c.stream_gather * self._n * self._k * math.ceil(rows / 64)
        reading = self._reading(rows)
        finishing = c.stream_finish * columns / self._lanes
        exposed = c.stream_exposed * min(arithmetic, reading)
        return float(max(arithmetic, reading) + exposed + finishing)

    def packed(self, rows: int, mr: int, nr: int, prefetches: bool) -> float:
        c, vectors = self._c, self._vectors
        strips, panels = math.ceil(rows / mr), math.ceil(vectors * self._float_lanes / nr - 1e-9)
        height, width = rows / strips, vectors / panels
        step = max(height * width / self._rate, c.multiply_add_latency)  # one outer product
        step += c.step_row * height + c.step_vector * width
        arithmetic = (
            strips * panels * (step * self._words + c.tile_vector * height * width + c.tile)
        )
        packing = (c.pack_b * vectors + c.pack_a * self._packs_a * rows / self._lanes) * self._words
        exposed = c.exposed_along_k if self._along_k else c.exposed
        exposed = c.prefetched if prefetches else exposed + c.exposed_cold * self._cold
        reading = self._reading(rows)
        return float(max(arithmetic + packing, reading) + reading * exposed)
