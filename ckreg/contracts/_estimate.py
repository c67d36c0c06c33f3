"""A model of the time of any tiled kernel, for a family that has none of its own."""

import math
from typing import NamedTuple

from ckreg._errors import ArgumentError
from ckreg.contracts._argument import Argument
from ckreg.contracts._targets import Target, card_for
from ckreg.memory._dtypes import HALVES


class _Rates(NamedTuple):
    """Round figures for a typical device. FLOP/s are peaks; bytes/s are sustained."""

    workers: int  # cores or multiprocessors
    half: float  # FLOP/s in 16 bits and int8
    single: float
    memory: float  # bytes/s
    cache: float  # bytes/s, for operands that other tiles have read already


_RATES = {
    "cpu-generic": _Rates(2, 5e10, 5e10, 2.4e10, 1e11),
    "cpu-avx2": _Rates(2, 2e11, 2e11, 2.4e10, 1e11),
    "cpu-avx512": _Rates(2, 3e11, 3e11, 2.4e10, 1e11),
    "cpu-avx512bf16": _Rates(2, 6e11, 3e11, 2.4e10, 1e11),
    "sm_80": _Rates(108, 3.1e14, 2e13, 1.7e12, 4e12),
    "sm_90a": _Rates(132, 8e14, 6e13, 3e12, 6e12),
    "gfx90a": _Rates(104, 1.8e14, 4.5e13, 1.3e12, 3e12),
    "gfx942": _Rates(304, 1.3e15, 1.6e14, 4e12, 1.2e13),
    "gfx950": _Rates(256, 2.5e15, 1.6e14, 6e12, 1.4e13),
    "gfx1100": _Rates(48, 1.2e14, 6e13, 8e11, 3e12),
    "gfx1201": _Rates(32, 1.9e14, 4.8e13, 6e11, 2e12),
}
_LIKE = {"cpu": "cpu-avx2", "cuda": "sm_80"}  # for a plugin's target
_LAUNCH_SECONDS = 2e-5  # through Python
_UNPROVEN_EFFICIENCY = 0.25


def estimate_seconds(
    argument: Argument,
    target: Target,
    tile: tuple[int, int, int] = (1, 1, 1),
    efficiency: float = _UNPROVEN_EFFICIENCY,
) -> float:
    """A time for `Family.estimate` to return, on the scale of every other family's.

    The kernel computes whole tiles of M x N x K, one on each core or multiprocessor at a time, at
    `efficiency` times the target's peak. A tile of one element stands for none.
    """
    if min(tile) < 1 or not efficiency > 0:
        raise ArgumentError(f"tile is {tile} and efficiency is {efficiency}; both must be positive")
    rates = _RATES.get(target.name) or _RATES[_LIKE[target.device]]
    tile_m, tile_n, tile_k = tile
    tensors = (*argument.inputs, *argument.outputs)
    dtype, itemsize = (tensors[0].dtype, tensors[0].itemsize) if tensors else ("float32", 4)
    peak = rates.half if dtype in (*HALVES, "int8") else rates.single * 4 / itemsize

    workers = rates.workers
    if target.device != "cpu":
        workers = card_for(target, argument.device).multiprocessors

    gemms = argument._gemms()
    tiles = steps = 0  # a step is one tile's share of one tile of K
    for count, m, n, k in gemms:
        own = count * math.ceil(m / tile_m) * math.ceil(n / tile_n)
        tiles += own * argument.k_batch
        steps += own * math.ceil(k / tile_k)
    flops = 2 * steps * tile_m * tile_n * tile_k if gemms else argument.flops
    busy = tiles / (math.ceil(tiles / workers) * workers) if tiles else 1
    reloaded = steps * (tile_m + tile_n) * tile_k * itemsize if min(tile_m, tile_n) > 1 else 0

    computing = (flops / (peak * efficiency) + reloaded / rates.cache) / busy
    computing *= rates.workers / workers
    return _LAUNCH_SECONDS + computing + argument._expected_bytes() / rates.memory
