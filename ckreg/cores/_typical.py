"""The problem that is ranked in place of another whose rows differ at every call.

Ranking takes longer than many a launch, so near problems share it. They share that of a rounded
problem, and not that of whichever came first, so that no choice depends on earlier calls.
"""

import dataclasses
from collections.abc import Hashable

import numpy as np

from ckreg.contracts._buckets import ROW_BITS, bucket
from ckreg.cores._gemm import Gemm, M, once_for_each

_KNOWN_ROW_BITS = 5  # which keeps the count of 128-row tiles, up to 8,192 rows
_BANDS = 4  # of like groups, by their rows
_BAND_BITS = 2


@once_for_each
def typical(gemm: Gemm) -> tuple[Gemm, Hashable] | None:
    """A rounded problem, and all that an estimate can read of it. None if it stands for itself."""
    if gemm.ranks != (1, 1, 1, 1):
        return None
    rounded = _in_bands(gemm) if len(gemm.extents) > 1 and not gemm.ragged else _rounded(gemm)
    tables = rounded.extents, rounded.strides, rounded.addresses % 16
    steps = (
        tuple(step.op for step in each) for each in (gemm.a_steps, gemm.b_steps, gemm.epilogue)
    )
    options = gemm.dtypes, gemm.device, gemm.k_batch, gemm.ragged, gemm.ragged_k, gemm.gate
    formats = gemm.a_format, gemm.b_format, gemm.may_round
    return rounded, (*(table.tobytes() for table in tables), *steps, *options, *formats)


def _rounded(gemm: Gemm) -> Gemm:
    extents, bits = gemm.extents.copy(), ROW_BITS if gemm.ragged else _KNOWN_ROW_BITS
    extents[:, M] = [bucket(rows, bits) for rows in extents[:, M].tolist()]
    return dataclasses.replace(gemm, extents=extents)


def _in_bands(gemm: Gemm) -> Gemm:
    """Groups that differ only in their rows are sorted, and each band gets its rounded mean."""
    groups, rows = len(gemm.extents), gemm.extents[:, M]
    facts = np.hstack([gemm.extents, gemm.strides.reshape(groups, -1), gemm.addresses % 16])
    facts[:, M] = rows > 0
    order = np.lexsort([rows, *facts.T])
    facts = facts[order]
    starts = np.flatnonzero((facts[1:] != facts[:-1]).any(axis=1)) + 1
    sorted_rows, means = rows[order].tolist(), []
    for start, end in zip([0, *starts.tolist()], [*starts.tolist(), groups], strict=True):
        size = -(-(end - start) // _BANDS)
        for first in range(start, end, size):
            band = sorted_rows[first : min(first + size, end)]
            means += [bucket(-(-sum(band) // len(band)), _BAND_BITS)] * len(band)
    extents = gemm.extents[order]
    extents[:, M] = means
    return dataclasses.replace(
        gemm, slots=gemm.slots[order], extents=extents, strides=gemm.strides[order]
    )
