"""Hopper's core for complex numbers. complex.json explains each attribute of `c`."""

import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ckreg.contracts._family import Params
from ckreg.contracts._targets import Target, card_for
from ckreg.cores import _complex
from ckreg.cores._codes import DTYPES
from ckreg.cores._constants import Constants
from ckreg.cores._gemm import BATCH, Gemm, K
from ckreg.cores.cuda._cost import lone_seconds
from ckreg.memory._cards import Card

_CONSTANTS = Constants(Path(__file__).with_name("complex.json"))
_HEIGHTS, _TILE, _STEP, _SECTOR = (16, 64), 4096, 8, 32  # of complex_core.cuh
_THREADS, _BLOCKS = 256, 4  # of a block, and on a multiprocessor
_LEAST_TERMS = 8  # for each thread of a split sum
_SLOW_FLOAT64 = 30  # times slower, on a card that was made so


class ComplexTiles(Params, frozen=True, tag_field="core", tag="complex_tiles"):
    """Loads through tables of offsets, so the order of the indices is free."""

    def refusal(self, gemm: Gemm) -> str | None:
        return _complex.refusal(gemm)

    def arranged(self, gemm: Gemm, card: Card) -> Gemm:
        return min(_forms(gemm, card), key=lambda form: form[0])[1]

    def estimate(self, gemm: Gemm, target: Target) -> float:
        return min(seconds for seconds, _ in _forms(gemm, card_for(target, gemm.device)))


def _forms(gemm: Gemm, card: Card) -> Iterator[tuple[float, Gemm]]:
    c, tiled = _CONSTANTS.on(gemm.device), _complex.in_tiles(gemm)
    batches, m, n, k = (each.astype(float) for each in tiled.work)
    a_size, size = (DTYPES[dtype].size for dtype in tiled.dtypes[:2])
    slowness = _SLOW_FLOAT64 if card.slow_float64 and size == 16 else 1
    product = getattr(c, f"product_{size}") * slowness * a_size / size
    moving = _complex.bytes_held(gemm) / c.bytes_per_second
    finishing = c.step * (len(gemm.dtypes) - 3) * float(batches @ (m * n))

    def seconds(working: float, latency: float) -> float:
        spread = (working + finishing) / card.multiprocessors
        return float(c.start + math.hypot(moving, spread, latency))

    # A family of plain matrices may have kernels for nothing else.
    contraction = len(batches) == 1 and gemm.any_rank
    if not (contraction and m[0] * n[0] == 1):
        for height in _HEIGHTS:
            tiles = batches * np.ceil(m / height) * np.ceil(n * height / _TILE)
            loads = c.load * (m.clip(max=height) + n.clip(max=_TILE / height))
            each = c.tile + c.tile_mode * sum(tiled.ranks) + k * (_TILE * product + loads)
            latency = k.max() * (c.depth_latency + _TILE * product)
            form = dataclasses.replace(tiled, family_words=(height,))
            yield seconds(float(tiles @ each), latency) + lone_seconds(tiled), form
    if contraction:
        form, results = _complex.in_sums(gemm), batches[0] * m[0] * n[0]
        # The sectors between the terms of neighbouring threads, along the results and along K.
        steps = abs(form.strides[0, :2]).T * [a_size, size]
        spreads = steps.clip(max=4 * _SECTOR).sum(axis=1) / _SECTOR
        term = product + c.term + c.term_spread * spreads[0]
        each = c.result + c.result_mode * form.ranks[BATCH] + k[0] * term
        yield seconds(results * each, k[0] * c.term_latency), form

        if k[0] >= _THREADS and results:
            wanted = _BLOCKS * card.multiprocessors / results
            splits = max(int(min(wanted, k[0] / _THREADS / _LEAST_TERMS)), 1)
            term = product + c.term + c.term_spread * spreads[form.modes(K).start]
            term += c.term_mode * (form.ranks[K] - 1)
            latency = k[0] / splits / _THREADS * c.term_latency + c.start * (splits > 1)
            together = dataclasses.replace(form, family_words=(0, splits))
            yield seconds(results * (splits * c.shared_sum + k[0] * term), latency), together
