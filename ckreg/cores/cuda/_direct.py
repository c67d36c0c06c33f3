"""The direct core of native/include/ckreg/cuda/direct_core.cuh."""

import dataclasses
import math

from ckreg.contracts._family import Params
from ckreg.contracts._targets import Target, card_for
from ckreg.cores._capabilities import HALVES, STEPS, Capabilities, floating
from ckreg.cores._gemm import Gemm
from ckreg.cores.cuda import _direct_cost
from ckreg.memory._cards import Card

_MOST_RANK, _MOST_DS, _MOST_STEPS = 16, 4, 8  # of direct_plan.h
_MOST_PRODUCTS = 2**52  # which the planner counts in float64

_DIRECT = Capabilities(
    dtypes={
        **{a: floating(b=(a, "float32")) for a in HALVES},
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


class Direct(Params, frozen=True, tag_field="core", tag="direct"):
    """One pass over boxes of the indices, for problems that use each element only a few times."""

    def refusal(self, gemm: Gemm) -> str | None:
        if reason := _DIRECT.refusal(gemm):
            return reason
        if (steps := len(gemm.epilogue)) > _MOST_STEPS:
            return f"the epilogue must have at most {_MOST_STEPS} steps, and it has {steps}"
        if (ds := len(gemm.dtypes) - 3) > _MOST_DS:
            return f"there must be at most {_MOST_DS} ds, and there are {ds}"
        extents = [extent for extent in gemm.extents[0].tolist() if extent > 1]
        if (rank := len(extents)) > _MOST_RANK:
            return f"there must be at most {_MOST_RANK} indices after merging, and there are {rank}"
        if (products := math.prod(extents)) > _MOST_PRODUCTS:
            return f"there must be at most 2**52 products, and there are {products}"
        return None

    def arranged(self, gemm: Gemm, card: Card) -> Gemm:
        aligned = (int(gemm.addresses[0, tensor] % 16 == 0) for tensor in (0, 1, -1))
        return dataclasses.replace(gemm, family_words=(int(gemm.b_is_one), *aligned))

    def estimate(self, gemm: Gemm, target: Target) -> float:
        return _direct_cost.seconds(gemm, card_for(target, gemm.device).multiprocessors)
