"""The core in native/include/ckreg/cuda/skinny_core.cuh. skinny.json explains `c`."""

import dataclasses
from pathlib import Path

import numpy as np

from ckreg.contracts._family import Params
from ckreg.contracts._targets import Target, card_for
from ckreg.cores._capabilities import FLOATS, GATES, STEPS, Capabilities, floating
from ckreg.cores._codes import DTYPES
from ckreg.cores._constants import Constants
from ckreg.cores._gemm import Gemm, K, N
from ckreg.cores.cuda import _cost, _tma
from ckreg.memory._cards import Card

_CONSTANTS = Constants(Path(__file__).with_name("skinny.json"))
_CAPABILITIES = Capabilities(
    dtypes={a: floating(b=(a,)) for a in FLOATS},
    a_steps=(),
    b_steps=(),
    epilogue=STEPS,
    last_step=(),
    gates=GATES,
    layouts=("groups", "batches", "ragged", "family_tensors"),
    split_k=True,
)
_ROWS, _COLUMNS, _BAND, _BLOCKS, _STEP_BYTES = 32, 64, 8, 2, 256


class Skinny(Params, frozen=True, tag_field="core", tag="skinny"):
    """Streams B past a few rows, at any alignment."""

    stages: int

    def refusal(self, gemm: Gemm) -> str | None:
        if reason := _CAPABILITIES.refusal(gemm):
            return reason
        strided = (gemm.strides != 1) & (gemm.extents > 1)[:, None]
        along_k = "must be contiguous along K"
        if reason := _tma.said_of(gemm, 0, strided[:, 0, K], along_k):
            return reason
        if gemm.gate:
            return _tma.said_of(gemm, 1, strided[:, 1, K], f"{along_k} for a gate")
        return _tma.said_of(gemm, 1, strided[:, 1, K] & strided[:, 1, N], f"{along_k} or N")

    def arranged(self, gemm: Gemm, card: Card) -> Gemm:
        return dataclasses.replace(gemm, k_batch=_cost.splits(gemm, _tiling(gemm, card)))

    def estimate(self, gemm: Gemm, target: Target) -> float:
        c, card = _CONSTANTS.on(gemm.device), card_for(target, gemm.device)
        tiling, size = _tiling(gemm, card), DTYPES[gemm.dtypes[0]].size
        ways = _cost.splits(gemm, tiling)
        tiles = _cost._Tiles(gemm, tiling, ways)
        band = getattr(c, f"band_{size}") * (_cost.slow_float64(card) if size > 2 else 1)
        step = c.step + band * tiles.height / _BAND
        step = step + np.where(gemm.strides[0, 1, K] > 1, c.across / size, 0)
        busy = tiles.steps * step + c.element * tiles.rows * tiles.columns
        alone = busy + tiles.steps * c.latency + c.tile
        each = np.maximum(busy, alone / _BLOCKS)
        return _cost._seconds(gemm, tiles, each, alone, ways) + float(c.start)


def _tiling(gemm: Gemm, card: Card) -> _cost.Tiling:
    step = _STEP_BYTES // DTYPES[gemm.dtypes[0]].size
    return _cost.Tiling(_ROWS, _COLUMNS, step, _BAND, 1, _BLOCKS, card.multiprocessors)
