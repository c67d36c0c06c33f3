"""The expected time of the CPU tile cores. constants.json explains each attribute of `c`.

It follows the decisions of native/src/cpu_shape.cpp.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ckreg._forks import import_late
from ckreg.contracts._targets import Target
from ckreg.cores._constants import Constants
from ckreg.cores._gemm import BATCH, Gemm, K, M, N, once_for_each
from ckreg.memory._cards import device_model

_CONSTANTS = Constants(Path(__file__).with_name("constants.json"))
_FLOAT_LANES = {"cpu-generic": 4, "cpu-avx2": 8, "cpu-avx512": 16, "cpu-avx512bf16": 16}
_ZEN_4_FAMILY = "(25/"
_LANES = (2, 4, 8, 16)  # of float32 or float64
_ROW_SPREAD = (0.4, 0.8, 1.8)  # of the experts' rows, around their mean
_STREAM_ROWS = 32
# The same for weights that are decoded in registers, and for those that meet int8 rows.
_DECODED_ROWS = {"cpu-generic": 0, "cpu-avx2": 4, "cpu-avx512": 12, "cpu-avx512bf16": 16}
_ROUNDED_ROWS = 6
_SHORTEST_RUN = 3  # that is moved in vectors
_SHARED_WORK = 2e6  # multiply-adds of float32, from which threads share a launch
_CACHE_LINE = 64


class _Run(NamedTuple):
    """How one tensor's neighbours in memory lie along one axis."""

    length: float  # zero if it has none there, and infinite if the whole axis is one run
    first: bool  # whether they are neighbours along the axis too


class _Layout(NamedTuple):
    """A tensor's runs. The `outer` axis is M or N, and E's `inner` is the other one, not K."""

    outer: _Run
    inner: _Run
    batch: _Run
    itemsize: float  # with its share of any scales and zeros


class _Typical(NamedTuple):
    """GEMMs of one size, which stand for all of the groups."""

    gemms: float
    m: float
    n: float
    k: float
    a: _Layout
    b: _Layout
    e: _Layout
    all_bytes: float
    padding: dict[int, float]  # by lanes: the factor by which whole vectors widen N


def _run(extents: list[int], strides: list[int]) -> _Run:
    if math.prod(extents) <= 1:
        return _Run(0, False)
    period = 1
    for place, stride in enumerate(strides):
        if stride == 1:
            length, end = extents[place], place + 1
            while end < len(extents) and strides[end] == length:
                length, end = length * extents[end], end + 1
            if place:
                return _Run(min(length, 512 // period), False)  # those that a tile holds
            return _Run(math.inf if end == len(extents) else length, True)
        period *= extents[place]
    return _Run(0, False)


@once_for_each
def _summarise(gemm: Gemm) -> _Typical:
    batches, *sizes = (size.astype(float) for size in gemm.work)
    m, n, k = (size.clip(1) for size in sizes)
    work = batches.clip(1) * m * n * k
    total, largest = float(work.sum()), work.argmax()
    rows, columns, depth = (float(work @ size) / total for size in (m, n, k))
    extents, strides = gemm.extents[largest].tolist(), gemm.strides[largest].tolist()
    modes = [gemm.modes(axis) for axis in range(4)]

    def layout(place: int, outer: int, inner: int) -> _Layout:
        runs = (_run(extents[modes[i]], strides[place][modes[i]]) for i in (outer, inner, BATCH))
        return _Layout(next(runs), next(runs), next(runs), gemm.element_bytes(place))

    a, b, e = layout(0, M, K), layout(gemm.b, N, K), layout(-1, M, N)
    all_bytes = float(batches @ (m * k * a.itemsize + n * k * b.itemsize + m * n * e.itemsize))
    lanes = np.array(_LANES)[:, None]
    widened = np.ceil(n / lanes) * lanes / n @ work / total
    padding = dict(zip(_LANES, widened.tolist(), strict=True))
    gemms = total / (rows * columns * depth)
    return _Typical(gemms, rows, columns, depth, a, b, e, all_bytes, padding)


def _has_vnni() -> bool:
    return bool(import_late("numpy._core._multiarray_umath").__cpu_features__.get("AVX512VNNI"))


def _rounds(gemm: Gemm) -> bool:
    """Whether A is multiplied as int8 in blocks, where there are instructions for that."""
    a, b = (format and format.name for format in (gemm.a_format, gemm.b_format))
    integers = gemm.dtypes[gemm.b] == "int8" and b != "fp8"
    return (gemm.may_round or a == "int8") and integers and _summarise(gemm).b.inner.first


def _decoder(isa: str, format: str | None, rounds: bool) -> str:
    if rounds or isa == "cpu-avx512bf16":
        return "integers" if rounds else "pairs"
    return ("wide" if isa == "cpu-avx512" else "narrow") + "_fp8" * (format == "fp8")


class _Shape(NamedTuple):
    """One way round of a GEMM. Vectors run along its columns."""

    rows: float
    columns: float
    vectors: float
    left: _Layout
    right: _Layout
    e: _Layout  # whose outer axis is the rows


class Costs:
    """Cycles of one typical GEMM, by its rows."""

    def __init__(self, gemm: Gemm, target: Target) -> None:
        self._typical = typical = _summarise(gemm)
        self._c = c = _CONSTANTS.on("cpu")
        a, b = (format and format.name for format in (gemm.a_format, gemm.b_format))
        rounds = _rounds(gemm) and target.name != "cpu-generic"
        isa = target.name.removesuffix("bf16") if rounds else target.name
        self._decodes = rounds or b not in (None, "int8")
        self._converts = b == "int8" or (gemm.dtypes[0], gemm.dtypes[gemm.b]) == ("float16", "int8")
        self._decoded_rows = _ROUNDED_ROWS if rounds else _DECODED_ROWS[isa]
        self._decoding: float = getattr(c, f"decode_{_decoder(isa, b, rounds)}")
        self._turns = not gemm.gate and not self._decodes and a in (None, "int8")
        self._spread = _ROW_SPREAD if gemm.ragged else (1.0,)
        self._contraction = len(gemm.extents) == 1 and not gemm.family_slots
        self._float_lanes = _FLOAT_LANES[isa]
        self._rate: float = getattr(c, isa.replace("cpu-", "rate_"))
        self._lanes = self._float_lanes // (2 if gemm.dtypes[0] == "float64" else 1)
        self._k = self._words = self._streamed_words = typical.k
        self._in_place = gemm.dtypes[0] in ("float32", "float64") and not gemm.a_steps
        self._bytes = gemm.multiplied_as == "int8" and isa != "cpu-generic"
        model = device_model("cpu")
        if "avx512" in isa and "AMD" in model and _ZEN_4_FAMILY in model:
            self._rate /= c.zen_4_slowdown
        self._paired = isa == "cpu-avx512bf16"
        if self._paired:
            self._words = self._streamed_words = typical.k / 2
            self._in_place = True
            if "AMD" not in model:
                self._rate /= c.intel_pair_slowdown
        if gemm.multiplied_as == "int8":
            self._streamed_words *= c.int32_slowdown
            vnni = isa == "cpu-avx512" and _has_vnni()
            self._words *= 0.25 if vnni else c.int16_share if self._bytes else c.int32_slowdown
        if rounds:
            share = c.rounded_vnni if "avx512" in isa and _has_vnni() else c.rounded_pairs
            self._words = self._streamed_words = typical.k * share
        self._in_place &= not a and not self._decodes
        # 0 if the operands are all in the cache, and 1 if none are.
        self._cold = 1 - c.cached_bytes / max(typical.all_bytes, c.cached_bytes)

    def seconds(self, cycles: Callable[[int], float]) -> float:
        c, typical = self._c, self._typical
        each = sum(cycles(math.ceil(typical.m * share)) for share in self._spread)
        products = typical.gemms * typical.m * typical.n * typical.k * typical.a.itemsize / 4
        alone = c.alone if products + 3 * typical.all_bytes < _SHARED_WORK else 1
        total = typical.gemms * each / len(self._spread) * alone
        # These count only where there is next to no arithmetic.
        total += typical.gemms * c.row * (typical.m + typical.n) * (1 + (typical.k < 16))
        if self._contraction and min(typical.m, typical.n, typical.k) < 2:
            total *= c.vector_product if typical.k >= 2 else c.outer_product
        return float(c.launch_seconds + total / c.cycles_per_second)

    def streams_well(self, rows: int) -> bool:
        return self._streams(self._shapes(rows)[0])

    def streamed(self, rows: int) -> float:
        natural, *turned = self._shapes(rows)
        narrow = 2 * natural.columns <= self._lanes and natural.rows > natural.columns
        return self._streamed(turned[0] if turned and narrow else natural)

    def packed(self, rows: int, mr: int, nr: int, prefetches: bool) -> float:
        """The quicker way round, which may have so few rows that it streams."""
        return min(
            self._streamed(shape)
            if place and shape.rows <= _STREAM_ROWS and self._streams(shape)
            else self._packed(shape, mr, nr, prefetches)
            for place, shape in enumerate(self._shapes(rows))
        )

    def _shapes(self, m: int) -> list[_Shape]:
        """First the one whose vectors run along E."""
        _, _, n, _, a, b, e, _, padding = self._typical
        plain = _Shape(m, n, n * padding[self._lanes] / self._lanes, a, b, e)
        if not self._turns:
            return [plain]
        across = _Layout(e.inner, e.outer, e.batch, e.itemsize)
        turned = _Shape(n, m, math.ceil(m / self._lanes), b, a, across)
        return [turned, plain] if e.outer.first else [plain, turned]

    def _streams(self, shape: _Shape) -> bool:
        if self._bytes or (self._decodes and shape.rows > self._decoded_rows):
            return False
        if shape.right.inner.first:
            gathers = not shape.left.inner.first and shape.rows > 2 and shape.columns < 256
            return shape.rows * self._lanes <= self._k and not gathers
        whole = shape.right.outer.length == math.inf
        return whole and not self._decodes and shape.rows <= 6 and shape.columns >= 4 * self._lanes

    def _reading(self, shape: _Shape) -> float:
        c = self._c
        size = shape.rows * shape.columns * shape.e.itemsize * c.writing + self._k * (
            shape.rows * shape.left.itemsize + shape.columns * shape.right.itemsize
        )
        return float(size / c.bytes_per_cycle * (c.reading + c.cold_reading * self._cold))

    def _loading(self, operand: _Layout, count: float, copied: _Run) -> float:
        """Of a vector along the axis of `copied`, from an operand of `count` rows."""
        c, lanes = self._c, self._lanes
        if copied.first and copied.length >= _SHORTEST_RUN:
            return self._in_lines(copied)
        if (run := max(operand.outer.length, operand.inner.length)) >= _SHORTEST_RUN:
            return float(c.transpose_element * lanes * max(1, lanes / run))
        # Other batches use the rest of each cache line, if it is still there.
        sharers = min(max(operand.batch.length, 1), _CACHE_LINE / operand.itemsize)
        held = count * self._k * operand.itemsize * sharers
        evicted = 1 - c.near_bytes / max(held, c.near_bytes)
        return float(lanes * (c.gather + c.gather_far * evicted * sharers * operand.itemsize))

    def _storing(self, shape: _Shape) -> float:
        """Of all the sums, beyond what going straight from registers to E takes."""
        c, e, lanes = self._c, shape.e, self._lanes
        turned = max(e.outer.length * e.outer.first, e.batch.length * e.batch.first)
        if e.inner.first:
            straight = e.inner.length == math.inf or e.inner.length % lanes == 0
            each = 0 if straight else c.store_vector + c.store_run * lanes / e.inner.length
            each += c.narrowing * (e.itemsize == 2 and not self._paired)
        elif turned >= _SHORTEST_RUN:
            each = c.store_vector + (c.store_run + c.store_turned) * max(1, lanes / turned)
        else:
            each = c.scatter * min(lanes, shape.columns)
        return float(shape.rows * shape.vectors * each)

    def _streamed(self, shape: _Shape) -> float:
        """Arithmetic overlaps the reading of B, but its operands come from further than L1."""
        c, lanes, right = self._c, self._lanes, shape.right
        results, depth = shape.rows * shape.columns, self._streamed_words / lanes
        along_columns = right.outer.first and not right.inner.first and not self._decodes
        if along_columns:
            arithmetic = results * depth * (1 / self._rate + c.stream_along_n)
        else:
            summing = depth * (1 / self._rate + c.stream_along_k)
            arithmetic = results * (summing + c.stream_reduction)
        if self._decodes or self._converts:
            passes = math.ceil(shape.rows / max(lanes // 4, 1)) if self._decodes else 1
            arithmetic += passes * shape.columns * self._k / lanes * self._decoding / self._rate
        if (run := right.outer if along_columns else right.inner).length < math.inf:
            arithmetic += shape.columns * math.ceil(shape.rows / 64) * depth * self._in_lines(run)
        arithmetic += shape.rows * depth * self._in_lines(shape.left.inner)
        reading = self._reading(shape)
        finishing = c.stream_finish * results / lanes + self._storing(shape) + c.stream_tile
        exposed = c.stream_exposed * min(arithmetic, reading)
        return float(max(arithmetic, reading) + exposed + finishing)

    def _in_lines(self, run: _Run) -> float:
        """Copying a vector along the run's axis, with no transposing."""
        c, lanes = self._c, self._lanes
        if not run.first:
            return float(c.gather * lanes)
        return float(c.copy_vector + c.copy_run * lanes / run.length)

    def _packed(self, shape: _Shape, mr: int, nr: int, prefetches: bool) -> float:
        c, k, (rows, columns, vectors, left, right, e) = self._c, self._k, shape
        strips, panels = math.ceil(rows / mr), math.ceil(vectors * self._float_lanes / nr - 1e-9)
        height, width = rows / strips, vectors / panels
        step = max(height * width / self._rate, c.multiply_add_latency)  # one outer product
        step += c.step_row * height + c.step_vector * width
        cycles = strips * panels * (step * self._words + c.tile_vector * height * width + c.tile)

        loading = 0.0
        if self._decodes and right.inner.first:
            cycles += vectors * k * (self._decoding + c.unpack * self._words / k) / self._rate
        elif right.outer.length < math.inf or strips > 4 or not self._in_place:
            loading += c.pack_b * vectors * self._loading(right, columns, right.outer)
        if left.inner.length < math.inf or not self._in_place:
            copied = left.inner if left.inner.first else left.outer
            across = self._in_place and panels <= 2 and left.outer.first
            passes = c.in_place_across if across else math.ceil(vectors / 16)
            loading += rows / self._lanes * passes * self._loading(left, rows, copied)
        cycles += loading * self._words + self._storing(shape) + c.stage

        if prefetches:
            pieces = sum(
                count / (max(layout.outer.length, layout.inner.length) or math.inf)
                for count, layout in ((rows * columns, e), (rows * k, left), (columns * k, right))
            )
            cycles += c.request_stage + c.request_run * pieces
        exposed = c.prefetched if prefetches else c.exposed + c.exposed_cold * self._cold
        reading = self._reading(shape)
        return float(max(cycles, reading) + min(cycles, reading) * exposed)
