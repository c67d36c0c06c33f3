"""What the complex cores of the CPU and of Hopper take, and the forms in which they run it."""

import numpy as np

from ckreg.cores._capabilities import AFFINE, Capabilities, Dtypes
from ckreg.cores._gemm import Gemm, K
from ckreg.cores._rearranging import by_stride, with_axes
from ckreg.memory._dtypes import COMPLEX, ITEMSIZE, PARTS

_MOST_DS = 4  # kMostComplexDs in complex.h
_WIDE = 64  # columns that fill a tile

_CAPABILITIES = Capabilities(
    dtypes={
        a: Dtypes((whole, part) if a == whole else (whole,), (), d=(whole, part), e=(whole,))
        for whole, part in PARTS.items()
        for a in (whole, part)
    },
    a_steps=(),
    b_steps=(),
    epilogue=AFFINE,
    last_step=(),
    gates=(),
    layouts=("groups", "batches", "modes"),
    split_k=False,
)


def refusal(gemm: Gemm) -> str | None:
    if reason := _CAPABILITIES.refusal(gemm):
        return reason
    if (ds := len(gemm.dtypes) - 3) > _MOST_DS:
        return f"there must be at most {_MOST_DS} ds, and there are {ds}"
    return None


def bytes_held(gemm: Gemm) -> float:
    """Of the elements that it reads and writes."""
    counts = np.where(gemm.strides, gemm.extents[:, None], 1).prod(axis=2, dtype=float).sum(axis=0)
    return float(counts @ [ITEMSIZE[dtype] for dtype in gemm.dtypes])


def changes_sides(a: str, b: str, m: int, n: int) -> bool:
    """B must be complex, and a tile's columns do not shrink to fit as its rows do."""
    return b not in COMPLEX or (a in COMPLEX and n < min(m, _WIDE))


def in_tiles(gemm: Gemm) -> Gemm:
    batches, m, n, _ = gemm.work
    largest = (batches * m * n).argmax()
    turned = changes_sides(gemm.dtypes[0], gemm.dtypes[1], int(m[largest]), int(n[largest]))
    return gemm.transposed() if turned else gemm


def in_sums(gemm: Gemm) -> Gemm:
    """Of one group, with every result a batch of its own. The kernels then use no tiles."""
    gemm = gemm if gemm.dtypes[1] in COMPLEX else gemm.transposed()
    modes, first_summed = range(gemm.extents.shape[1]), gemm.modes(K).start
    kept = by_stride(gemm, -1, modes[:first_summed])
    return with_axes(gemm, [kept, [], [], list(modes[first_summed:])])
