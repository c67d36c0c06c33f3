"""The CPU core for contractions with little reuse."""

import dataclasses

from ckreg.contracts._family import Params
from ckreg.contracts._targets import Target
from ckreg.cores._capabilities import HALVES, STEPS, Capabilities, floating
from ckreg.cores._gemm import Gemm
from ckreg.cores.cpu._direct_cost import seconds

_CAPABILITIES = Capabilities(
    dtypes={
        "float16": floating(b=("float16", "float32", "int8")),
        "bfloat16": floating(b=("bfloat16", "float32", "int8")),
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


class Direct(Params, frozen=True, tag_field="core", tag="loops"):
    """Vectorised passes over the operands where they lie, in any order of indices."""

    def refusal(self, gemm: Gemm) -> str | None:
        return _CAPABILITIES.refusal(gemm)

    def arranged(self, gemm: Gemm) -> Gemm:
        return dataclasses.replace(gemm, family_words=(int(gemm.b_is_one),))

    def estimate(self, gemm: Gemm, target: Target) -> float:
        return seconds(gemm, target)
