"""What the TMA kernel takes of int8 by int8, and how long it needs. s8.json explains `c`."""

import dataclasses
from pathlib import Path

from ckreg.cores._capabilities import LAYOUTS, general
from ckreg.cores._constants import Constants
from ckreg.cores._gemm import Gemm, M, N
from ckreg.cores.cuda import _cost, _tma

STEP = 128

_CONSTANTS = Constants(Path(__file__).with_name("s8.json"))
_CAPABILITIES = dataclasses.replace(
    general("int8"), gates=(), layouts=tuple(layout for layout in LAYOUTS if layout != "ragged_k")
)


def refusal(gemm: Gemm) -> str | None:
    """The int8 instruction cannot transpose."""
    rule = "must be contiguous along K"
    return (
        _CAPABILITIES.refusal(gemm)
        or _tma.refusal(gemm)
        or _tma.said_of(gemm, 0, _tma.transposed(gemm, 0, M), rule)
        or _tma.said_of(gemm, 1, _tma.transposed(gemm, 1, N), rule)
    )


def seconds(gemm: Gemm, tiling: _cost.Tiling, in_turns: bool) -> float:
    c, gemm = _CONSTANTS.on(gemm.device), _tma.boxed(gemm)
    ways = _cost.splits(gemm, tiling)
    tiles = _cost._Tiles(gemm, tiling, ways)
    lines = tiles.height / tiling.cluster + tiles.columns
    step = (c.multiply * tiles.height * tiling.n / 32).clip(c.line * lines)
    matrix = gemm.ranks[M] == gemm.ranks[N] == gemm.strides[0, -1, gemm.modes(N).start] == 1
    plain = ways > 1 or (matrix and not gemm.epilogue and gemm.dtypes[-1] == "int32")
    element = c.plain_element if plain else c.general_element
    multiplying, storing = tiles.steps * step, c.tile + element * tiles.height * tiles.columns
    alone = multiplying + storing * (1 + in_turns)
    each = multiplying.clip(storing) if in_turns else alone
    return _cost._seconds(gemm, tiles, each, alone, ways)
