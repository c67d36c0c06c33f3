"""The expected time of the CPU tile cores. The constants are from an AMD Zen 4."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ckreg.contracts._targets import Target
from ckreg.cores._gemm import Gemm, K, N, once_for_each
from ckreg.memory._cards import device_model
from ckreg.memory._dtypes import ITEMSIZE

# float32 lanes, and vector multiply-adds in a cycle. Only their order matters on other processors.
_VECTORS = {
    "cpu-generic": (4, 1.0),
    "cpu-avx2": (8, 2.0),
    "cpu-avx512": (16, 2.0),
    "cpu-avx512bf16": (16, 2.0),
}
_ZEN_4_FAMILY = "(25/"
_LANES = (2, 4, 8, 16)  # of float32 or float64
_CYCLES_PER_SECOND = 7e9  # of two cores; the ranking does not depend on how many there are
_LAUNCH_SECONDS = 1e-6
_MULTIPLY_ADD_LATENCY = 4
_BYTES_PER_CYCLE = 5  # from memory
_CACHED_BYTES = 8e6  # operands up to this size are likely to be in the L3 cache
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
        self._gemms, self._m, self._n, k = typical.gemms, typical.m, typical.n, typical.k
        self._along_k, self._along_n = typical.b_along_k, typical.b_along_n
        self._packs_a = not typical.a_along_k
        self._spread = _ROW_SPREAD if gemm.ragged else (1.0,)
        self._float_lanes, self._rate = _VECTORS[target.name]
        self._lanes = self._float_lanes // (2 if gemm.dtypes[0] == "float64" else 1)
        self._k = self._words = k
        model = device_model("cpu")
        if "avx512" in target.name and "AMD" in model and _ZEN_4_FAMILY in model:
            self._rate /= 2  # it works on half of a vector at a time
        if target.name == "cpu-avx512bf16":
            self._words = k / 2
            if "AMD" not in model:
                self._rate /= 3  # Intel multiplies a pair more slowly than two float32
        self._vectors = self._n * typical.padding[self._lanes] / self._lanes
        self._item_sizes = _item_sizes(gemm)
        # 0 if the operands are all in the cache, and 1 if none are.
        self._cold = 1 - _CACHED_BYTES / max(typical.all_bytes, _CACHED_BYTES)

    def _reading(self, rows: float) -> float:
        (a, b, e), n, k = self._item_sizes, self._n, self._k
        size = rows * k * a + n * k * b + rows * n * e
        return size / _BYTES_PER_CYCLE * (0.5 + 0.5 * self._cold)

    def seconds(self, cycles: Callable[[int], float]) -> float:
        each = sum(cycles(math.ceil(self._m * share)) for share in self._spread) / len(self._spread)
        return _LAUNCH_SECONDS + self._gemms * each / _CYCLES_PER_SECOND

    def streams_well(self, rows: int) -> bool:
        """As native/src/cpu_partition.cpp decides it."""
        if self._along_k:
            return rows * self._lanes <= self._k
        return self._along_n and rows <= 6

    def streamed(self, rows: int) -> float:
        """Arithmetic overlaps the reading of B, but its operands come from further than L1."""
        columns = rows * self._n
        if self._along_n and not self._along_k:
            arithmetic = columns * self._k / self._lanes * (1 / self._rate + 0.7)
        else:
            arithmetic = columns * (self._words / self._lanes * (1 / self._rate + 0.15) + 4)
            if not self._along_k:
                arithmetic += self._n * self._k * math.ceil(rows / 64)
        reading = self._reading(rows)
        finishing = 6 * columns / self._lanes  # the sums are cleared first and stored last
        return max(arithmetic, reading) + 0.2 * min(arithmetic, reading) + finishing

    def packed(self, rows: int, mr: int, nr: int, prefetches: bool) -> float:
        vectors = self._vectors
        strips, panels = math.ceil(rows / mr), math.ceil(vectors * self._float_lanes / nr - 1e-9)
        height, width = rows / strips, vectors / panels
        # One outer product. Its loads, from L2 above all, are not wholly hidden.
        step = max(height * width / self._rate, _MULTIPLY_ADD_LATENCY) + 0.06 * height + 0.3 * width
        arithmetic = strips * panels * (step * self._words + 2 * height * width + 30)
        packing = (4 * vectors + 8 * self._packs_a * rows / self._lanes) * self._words
        # Prefetching costs a little for each byte, and hides some of the wait for those not cached.
        # The processor's own prefetcher follows long lines along K best.
        exposed = (0.15 if self._along_k else 0.22) + 0.5 * self._cold
        waiting = self._reading(rows) * (0.25 if prefetches else exposed)
        return max(arithmetic + packing, self._reading(rows)) + waiting
