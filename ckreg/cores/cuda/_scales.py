"""What the TMA core asks of a quantized operand, beyond what the copy engine does. See
native/include/ckreg/cuda/block_scales.cuh."""

import numpy as np

from ckreg.cores._gemm import BATCH, Gemm, K, M, N, once_for_each
from ckreg.cores.cuda._tma import said_of
from ckreg.formats._format import Format

STEP = 128  # of K


@once_for_each
def refusal(gemm: Gemm) -> str | None:
    sides = (gemm.a_format, 0, M), (gemm.b_format, gemm.b, N)
    reasons = (_operand_refusal(gemm, *side) for side in sides if side[0])
    return next(filter(None, reasons), None)


def fp8_refusal(gemm: Gemm) -> str | None:
    """For the fp8 instruction, whose scales are copied as they are."""
    for scales in [1] * bool(gemm.a_format) + [gemm.b + 1]:
        if (dtype := gemm.dtypes[scales]) != "float32":
            return f"{gemm.tensor(0, scales).name} must be float32, and it is {dtype}"
    return None


def _operand_refusal(gemm: Gemm, format: Format | None, values: int, axis: int) -> str | None:
    assert format
    strides, extents = gemm.strides[:, values + 1], gemm.extents
    rows, depth = format.block
    if rows not in (1, STEP) or (depth not in (32, 64, STEP) and strides[:, K].any()):
        return (
            f"blocks must have 1 or 128 rows, and 32, 64, 128 or all of K, and are {format.block}"
        )
    within = strides[:, [axis, K]]
    span = (within * (extents[:, [axis, K]] // [rows, max(depth, 1)] + 1)).sum(axis=1)
    rules = [
        (0, gemm.strides[:, values, K] != 1, "must be contiguous along K"),
        (
            0,
            extents[:, K] % (32 if format.per_byte > 1 else 16) != 0,
            "must have rows of whole 16 bytes",
        ),
        (1, (within < 0).any(axis=1), "must have no negative stride within a matrix"),
        (1, span >= 2**30, "must span under 2**30 elements for each matrix"),
    ]
    if format.has_zeros:
        unlike = (gemm.strides[:, values + 2] != strides)[:, [BATCH, axis, K]].any(axis=1)
        rules.append((2, unlike, "must have the strides of the scales"))
    reasons = (said_of(gemm, values + at, np.asarray(broken), rule) for at, broken, rule in rules)
    return next(filter(None, reasons), None)
