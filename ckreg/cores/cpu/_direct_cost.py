"""The expected time of the CPU's direct core. direct.json explains each attribute of `c`."""

import math
from pathlib import Path
from typing import NamedTuple

from ckreg.contracts._targets import Target
from ckreg.cores._constants import Constants
from ckreg.cores._gemm import Gemm, K, once_for_each
from ckreg.memory._dtypes import ITEMSIZE

_CONSTANTS = Constants(Path(__file__).with_name("direct.json"))
_VECTOR_BYTES = {"generic": 16, "avx2": 32, "avx512": 64}
_MOST_ROWS = 6  # kMostRows in direct_routines.h
_LONG_RUN = 64
_STREAM_ROWS, _STREAM_RUN = 2, 256  # the most and the least, for direct_streams.h


class _Scheme(NamedTuple):
    """One choice of the modes that vectors run along."""

    run: int  # their length
    dots: bool  # whether they are summed
    loads: float  # vectors, for each multiply-add
    crossed: int  # elements of the tensors that are not contiguous along them
    scalars: int  # elements of the other operand, if a long sum reads them one by one


class _Nest(NamedTuple):
    products: int
    results: int
    bytes: int
    scattered: int  # those of the second largest tensor, if it runs across the largest
    converted: int  # elements
    reuse: float  # multiply-adds for each element of the tensors
    streamed: int  # bytes, in long runs that are read once
    schemes: list[_Scheme]


def seconds(gemm: Gemm, target: Target) -> float:
    c, nest = _CONSTANTS.on("cpu"), _summarise(gemm)
    name = target.name.removeprefix("cpu-").removesuffix("bf16")
    lanes = _VECTOR_BYTES[name] // (8 if gemm.dtypes[0] == "float64" else 4)
    cold = nest.bytes / (nest.bytes + c.cached_bytes)

    def arithmetic(run: int, dots: bool, loads: float, crossed: int, scalars: int) -> float:
        vectors = -(-run // lanes)
        multiplying = c.multiply_add + c.load * loads + c.narrow / min(vectors, 4)
        finishing = c.dot if dots else c.store * vectors / run
        moving = c.transpose * crossed / math.sqrt(lanes) + c.cold_scalar * scalars * cold
        return float(
            nest.products * vectors / run * multiplying + nest.results * finishing + moving
        )

    work = min([arithmetic(*scheme) for scheme in nest.schemes], default=0)
    work += (c.convert * nest.converted + c.step * len(gemm.epilogue) * nest.results) / lanes
    work *= getattr(c, f"slowness_{name}")
    moved = nest.bytes + c.scattered * nest.scattered + (c.streamed - 1) * nest.streamed
    # A tile has room for only so much reuse, and beyond that the tensors are read again.
    moved *= math.hypot(1, nest.reuse / c.tile_reuse)
    traffic = moved * (c.byte + c.cold_byte * cold)
    exposed = c.streamed_exposed if nest.streamed else c.exposed
    cycles = max(work, traffic) + exposed * min(work, traffic)
    return float(c.launch_seconds + (cycles + min(cycles, c.alone)) / c.cycles_per_second)


@once_for_each
def _summarise(gemm: Gemm) -> _Nest:
    """The kernel's own search is finer. This tries each tensor's fastest mode, and the longest."""
    extents = [extent or 1 for extent in gemm.extents[0].tolist()]
    a, b, *_, e = gemm.strides[0].tolist()
    tensors = a, [0] * len(a) if gemm.b_is_one else b, e
    first_summed = len(extents) - gemm.ranks[K]
    orders = [sorted([(abs(s), mode) for mode, s in enumerate(each) if s]) for each in tensors]
    sizes = [math.prod([extents[mode] for _, mode in order]) for order in orders]
    results = math.prod(extents[:first_summed])

    runs = {extents.index(max(extents)): max(extents)}
    for order in filter(None, orders):
        first, run = order[0][1], 1
        for stride, mode in order:
            if stride != run or run >= _LONG_RUN or (mode < first_summed) != (first < first_summed):
                break
            run *= extents[mode]
        runs[first] = max(run, extents[first], runs.get(first, 1))

    schemes = []
    for mode, run in runs.items():
        steps, dots = [abs(each[mode]) for each in tensors], mode >= first_summed
        x = int((steps[1] > 0, sizes[1]) > (steps[0] > 0, sizes[0]))
        rows = results // math.prod([extents[m] for _, m in orders[x] if m < first_summed])
        paired = steps[1 - x] and not (dots and rows > 1)
        loads = 2 if paired else (1 + dots) / min(rows, _MOST_ROWS)
        crossed = sum([size for size, step in zip(sizes, steps, strict=True) if step > 1])
        scalars = sizes[1 - x] * (not steps[1 - x] and math.prod(extents) > _LONG_RUN * results)
        schemes.append(_Scheme(run, dots, loads, crossed, scalars))

    dtypes = gemm.dtypes[0], gemm.dtypes[1], gemm.dtypes[-1]
    own = "float64" if dtypes[0] == "float64" else "float32"
    held = [size * ITEMSIZE[dtype] for size, dtype in zip(sizes, dtypes, strict=True)]
    _, second, largest = sorted(range(3), key=held.__getitem__)
    scattered = held[second] * (orders[second][:1] != orders[largest][:1])
    converted = sum([size for size, dtype in zip(sizes, dtypes, strict=True) if dtype != own])
    products, (stride, mode) = math.prod(extents), next(iter(orders[largest]), (0, 0))
    once = largest < 2 and dtypes[largest] == own and products <= _STREAM_ROWS * sizes[largest]
    reuse = products / sum(sizes)
    streamed = sum(held[:2]) * (once and stride == 1 and extents[mode] >= _STREAM_RUN)
    return _Nest(products, results, sum(held), scattered, converted, reuse, streamed, schemes)
