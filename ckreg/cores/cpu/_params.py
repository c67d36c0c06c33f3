"""Parameters and support rules of the CPU tile cores in native/include/ckreg/cpu."""

from dataclasses import replace
from typing import Literal

from ckreg.contracts._family import Params
from ckreg.contracts._targets import Target
from ckreg.cores._capabilities import FLOATS, FORMATS, general
from ckreg.cores._gemm import Gemm
from ckreg.cores.cpu._complex import Complex
from ckreg.cores.cpu._cost import Costs
from ckreg.cores.cpu._direct import Direct

# Both cores have the same loaders and epilogue. By the parameter `dtypes`:
_CAPABILITIES = {
    name: replace(general(*dtypes), a_formats=FORMATS, b_formats=FORMATS)
    for name, dtypes in {"all": (*FLOATS, "int8"), "bfloat16": ("bfloat16",)}.items()
}


class _Core(Params, frozen=True):
    dtypes: Literal["all", "bfloat16"]

    def refusal(self, gemm: Gemm) -> str | None:
        """Every core takes any size, stride and k_batch."""
        return _CAPABILITIES[self.dtypes].refusal(gemm)


class Packed(_Core, frozen=True, tag_field="core", tag="packed"):
    """Packed panels and a register tile of `mr` rows and `nr` float32 columns."""

    mr: int
    nr: int
    pipeline: Literal["v1", "v3"]
    stream_rows: int

    def estimate(self, gemm: Gemm, target: Target) -> float:
        costs = Costs(gemm, target)
        return costs.seconds(
            lambda rows: (
                costs.streamed(rows)
                if rows <= self.stream_rows and costs.streams_well(rows)
                else costs.packed(rows, self.mr, self.nr, prefetches=self.pipeline == "v3")
            )
        )


class Stream(_Core, frozen=True, tag_field="core", tag="stream"):
    """Reads B once, in place, for each 64 rows of A."""

    def estimate(self, gemm: Gemm, target: Target) -> float:
        costs = Costs(gemm, target)
        return 0.999 * costs.seconds(costs.streamed)  # first, where the others would only stream


CpuParams = Packed | Stream | Direct | Complex
