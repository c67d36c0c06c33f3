"""Parameters, support rules and costs of the Triton tile core. Triton itself is not needed here."""

import dataclasses
from typing import Literal

from ckreg.contracts._argument import Argument
from ckreg.contracts._estimate import estimate_seconds
from ckreg.contracts._family import Params
from ckreg.contracts._targets import Target
from ckreg.cores._capabilities import FLOATS, FORMATS, HALVES, general
from ckreg.cores._gemm import Gemm, K, M, N
from ckreg.cores.triton._variant import VECTOR_BYTES, arranged, cut_axis, vector_axis

# Shares of the peak. They order the instances, and were not measured on any AMD card.
_EFFICIENCY = {"v1": 0.3, "v3": 0.4}
# By the parameter `takes`.
_CAPABILITIES = {
    "all": dataclasses.replace(general(*FLOATS, "int8"), a_formats=FORMATS, b_formats=FORMATS),
    "aligned": dataclasses.replace(
        general(*HALVES), a_steps=(), b_steps=("multiply",), a_formats=FORMATS, b_formats=FORMATS
    ),
}


class TritonParams(Params, frozen=True, tag_field="core", tag="triton"):
    """A workgroup of `waves` wavefronts computes one tile."""

    tile_m: Literal[16, 32, 64, 128, 256]
    tile_n: Literal[32, 64, 128, 256]
    tile_k: Literal[32, 64, 128]  # halved for float32 and float64
    waves: Literal[1, 2, 4, 8, 16]
    pipeline: Literal["v1", "v3"]  # v3 loads the next step of K while it multiplies this one
    takes: Literal["aligned", "all"]

    def refusal(self, gemm: Gemm) -> str | None:
        """A large tile has registers for the addresses of vectors, but not of single elements."""
        if (reason := _CAPABILITIES[self.takes].refusal(gemm)) or self.takes == "all":
            return reason
        gemm = arranged(gemm)
        if gemm.b_steps and not gemm.b_format:
            return "b must be one tensor, or one multiplied by scales that are constant along K"
        for place, axes in (0, (K, M)), (gemm.b, (K, N)), (-1, (N, M)):
            if vector_axis(gemm, place, axes) is None:
                return _scattered(gemm, place, axes)
        return None

    def seconds(self, argument: Argument, target: Target) -> float:
        tile = self.tile_m, self.tile_n, self.tile_k
        return estimate_seconds(argument, target, tile, _EFFICIENCY[self.pipeline])


def _scattered(gemm: Gemm, place: int, axes: tuple[int, int]) -> str:
    groups = range(len(gemm.slots))
    group = next((g for g in groups if vector_axis(gemm, place, axes, g) is None), None)
    if group is None:
        return f"{gemm.tensor(0, place).name} and its like in every group must share one layout"
    tensor = gemm.tensor(group, place)
    along = " that do not cross the offsets" if cut_axis(gemm) in axes else ""
    facts = f"its shape is {list(tensor.shape)} and its strides are {list(tensor.strides)}"
    if past := tensor.address % VECTOR_BYTES:
        facts = f"it starts {past} bytes past a boundary"
    return f"{tensor.name} must be made of aligned {VECTOR_BYTES}-byte vectors{along}; {facts}"
