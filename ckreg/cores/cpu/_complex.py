"""The CPU's core for complex numbers. complex.json explains each attribute of `c`."""

import dataclasses
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from ckreg.contracts._family import Params
from ckreg.contracts._targets import Target
from ckreg.cores import _complex
from ckreg.cores._codes import DTYPES
from ckreg.cores._constants import Constants
from ckreg.cores._gemm import Gemm, K

_CONSTANTS = Constants(Path(__file__).with_name("complex.json"))
_VECTOR_BYTES = {"cpu-generic": 16, "cpu-avx2": 32, "cpu-avx512": 64}
# Of native/src/cpu_complex.cpp.
_ROWS, _ROW_BYTES, _DEPTH, _LEAST_SHARED, _SPLIT_DEPTH = 192, 2048, 128, 48, 2048


class Complex(Params, frozen=True, tag_field="core", tag="complex"):
    """Packs through tables of offsets, so the order of the indices is free."""

    def refusal(self, gemm: Gemm) -> str | None:
        return _complex.refusal(gemm)

    def arranged(self, gemm: Gemm) -> Gemm:
        if gemm.b_is_one:  # the kernel's constant is its A
            return dataclasses.replace(_complex.in_sums(gemm.transposed()), family_words=(1,))
        batches, m, n, k = gemm.work
        if len(batches) == 1 and prefers_sums(int(m[0]), int(n[0]), int(k[0])):
            return _complex.in_sums(gemm)
        return _complex.in_tiles(gemm)

    def estimate(self, gemm: Gemm, target: Target) -> float:
        c, gemm = _CONSTANTS.on("cpu"), self.arranged(gemm)
        batches, m, n, k = (each.astype(float) for each in gemm.work)
        a_size, size = (DTYPES[dtype].size for dtype in gemm.dtypes[:2])
        parts, results = 2 * a_size // size, float(batches @ (m * n))
        if (m * n <= 1).all():
            cycles = c.result * results + results * k.max() * _term(c, gemm, target)
            shared = results >= _LEAST_SHARED or len(batches) > 1
        else:
            width = _VECTOR_BYTES[target.name]
            panel = 4 // parts if width == 64 else 2
            vectors = np.ceil(n * size / width / panel) * panel
            down, across, deep = np.ceil([m / _ROWS, n * size / _ROW_BYTES, k / _DEPTH])
            each = m * vectors * (k * parts + c.finish * deep)
            each *= getattr(c, target.name.replace("cpu-", "multiply_add_"))
            each += c.pack_b * k * n * down + c.pack_a * m * k * across + c.store * m * n
            cycles = float(batches @ (each + c.block * down * across * (deep + 1)))
            shared = batches.sum() > 1 or max(m[0], n[0]) >= _LEAST_SHARED
        shared = shared or k.max() >= _SPLIT_DEPTH
        cycles += c.step * len(gemm.epilogue) * results
        held = _complex.bytes_held(gemm)
        cycles += held * (c.byte + c.cold_byte * held / (held + c.cached_bytes))
        alone = min(cycles, c.alone) if shared else cycles
        return float(c.launch_seconds + (cycles + alone) / c.cycles_per_second)


def _term(c: SimpleNamespace, gemm: Gemm, target: Target) -> float:
    """Vectors run along the results or along K, whichever has fewer operands to gather."""
    in_vector = _VECTOR_BYTES[target.name] // DTYPES[gemm.dtypes[1]].size
    extents, steps = gemm.extents[0].tolist(), abs(gemm.strides[0, :2]).T.tolist()
    costs = []
    for mode in 0, gemm.modes(K).start:
        in_runs = extents[mode] >= in_vector
        gathered = sum(step > 1 or not in_runs for step in steps[mode])
        far = sum(step >= 4 for step in steps[mode]) * c.far
        each = c.vector / in_vector + c.gather * gathered + far
        costs.append(each + (c.streams if mode == 0 and extents[-1] > 8 else 0))
    return float(min(costs))


def prefers_sums(m: int, n: int, k: int) -> bool:
    """Packing pays only for what is used several times, in a product that fills some vectors."""
    return min(m, n) < 2 or m * n < 24 or k < 2
