"""The CPU core for contractions with little reuse. direct.json explains each attribute of `c`."""

import dataclasses
import math
from pathlib import Path
from typing import NamedTuple

from ckreg.contracts._family import Params
from ckreg.contracts._targets import Target
from ckreg.cores._capabilities import HALVES, STEPS, Capabilities, floating
from ckreg.cores._constants import Constants
from ckreg.cores._gemm import Gemm, K, once_for_each
from ckreg.memory._dtypes import ITEMSIZE

_CONSTANTS = Constants(Path(__file__).with_name("direct.json"))
_CAPABILITIES = Capabilities(
    dtypes={
        "float16": floating(b=("float16", "float32", "int8")),
        "bfloat16": floating(b=("bfloat16", "float32", "int8")),
        "float32": floating(b=("float32", *HALVES)),
        "float64": floating(b=("float64",)),
    },
    a_steps=(),
    b_steps=(),
    epilogue=STEPS,
    last_step=(),
    gates=(),
    layouts=("batches", "modes"),
    split_k=False,
)
_VECTOR_BYTES = {"cpu-generic": 16, "cpu-avx2": 32, "cpu-avx512": 64, "cpu-avx512bf16": 64}


class Direct(Params, frozen=True, tag_field="core", tag="direct"):
    """Vectorised passes over the operands where they lie, in any order of indices."""

    def refusal(self, gemm: Gemm) -> str | None:
        return _CAPABILITIES.refusal(gemm)

    def arranged(self, gemm: Gemm) -> Gemm:
        return dataclasses.replace(gemm, family_words=(int(gemm.b_is_one),))

    def estimate(self, gemm: Gemm, target: Target) -> float:
        c, nest = _CONSTANTS.on("cpu"), _summarise(gemm)
        lanes = _VECTOR_BYTES[target.name] // (8 if gemm.dtypes[0] == "float64" else 4)
        work = min(
            nest.products
            * -(-run // lanes)
            / run
            * (
                c.multiply_add
                + c.load * loads
                + (c.dot / run_sum * lanes if run_sum else c.store / nest.depth)
            )
            + c.transpose * crossed / lanes**c.transpose_gain
            for run, loads, run_sum, crossed in nest.schemes
        )
        work += (c.convert * nest.converted + c.step * nest.stepped) / lanes
        work *= getattr(c, target.name.removesuffix("bf16").replace("cpu-", "slowness_"))
        cold = nest.bytes / (nest.bytes + c.cached_bytes)
        traffic = (nest.bytes + c.scattered * nest.scattered) * (c.byte + c.cold_byte * cold)
        cycles = max(work, traffic) + c.exposed * min(work, traffic)
        # A short launch stays on the calling thread.
        return float(c.launch_seconds + (cycles + min(cycles, c.alone)) / c.cycles_per_second)


class _Scheme(NamedTuple):
    """One choice of the modes that vectors run along."""

    run: int  # their length
    loads: float  # for each multiply-add
    run_sum: int  # the length of a sum, if they are summed
    crossed: int  # elements of the tensors that are not contiguous along them


class _Nest(NamedTuple):
    products: int
    depth: int
    bytes: int
    scattered: int  # those of the second largest tensor, if it crosses the largest
    converted: int  # elements
    stepped: int  # elements of the result, for each step of the epilogue
    schemes: list[_Scheme]


@once_for_each
def _summarise(gemm: Gemm) -> _Nest:
    """The kernel's own search is finer. This tries the fastest mode of each tensor."""
    extents = [extent or 1 for extent in gemm.extents[0].tolist()]
    a, b, *_, e = gemm.strides[0].tolist()
    tensors = a, [0] * len(a) if gemm.b_is_one else b, e
    dtypes = gemm.dtypes[0], gemm.dtypes[1], gemm.dtypes[-1]
    first_summed = len(extents) - gemm.ranks[K]
    orders = [sorted((abs(s), mode) for mode, s in enumerate(each) if s) for each in tensors]
    sizes = [math.prod([extents[mode] for _, mode in order]) for order in orders]
    products, depth = math.prod(extents), math.prod(extents[first_summed:])

    fastest = [order[0][1] if order else None for order in orders]
    schemes = []
    for mode in {*fastest, extents.index(max(extents))} - {None}:
        assert mode is not None
        x = max((0, 1), key=lambda side: (tensors[side][mode] != 0, sizes[side]))
        summed = mode >= first_summed
        rows = min(
            6,
            products // depth // math.prod([extents[m] for _, m in orders[x] if m < first_summed]),
        )
        loads = 1 / rows if summed or not tensors[1 - x][mode] else 2
        crossed = sum(
            [size for size, each in zip(sizes, tensors, strict=True) if abs(each[mode]) > 1]
        )
        schemes.append(_Scheme(extents[mode], loads, depth * summed, crossed))

    own = "float64" if dtypes[0] == "float64" else "float32"
    bytes_ = [size * ITEMSIZE[dtype] for size, dtype in zip(sizes, dtypes, strict=True)]
    _, second, first = sorted(range(3), key=bytes_.__getitem__)
    converted = sum([size for size, dtype in zip(sizes, dtypes, strict=True) if dtype != own])
    return _Nest(
        products,
        depth,
        sum(bytes_),
        bytes_[second] * (fastest[second] != fastest[first]),
        converted,
        sizes[2] * len(gemm.epilogue),
        schemes,
    )
