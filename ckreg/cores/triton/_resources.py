"""Compiles a Triton instance for an AMD card that need not be here, and reads what it uses."""

import re
from typing import NamedTuple

from ckreg._forks import import_late
from ckreg.contracts._targets import AmdCard
from ckreg.cores.triton._chain import TritonChain
from ckreg.cores.triton._launch import WRITE_WORDS, TritonKernel


class Resources(NamedTuple):
    """The most that any of a problem's kernels uses."""

    instruction: str | None  # None if it multiplies without matrix instructions
    registers: int  # vector registers of one lane, accumulators included
    spills: int  # vector and scalar registers
    lds_bytes: int


def compile_for(kernel: TritonKernel | TritonChain, architecture: str, card: AmdCard) -> Resources:
    compilers = import_late("triton.backends.compiler")
    gpu = compilers.GPUTarget("hip", architecture, card.wave_size)
    WRITE_WORDS.compile(gpu)
    compiled = [program.compile(gpu) for program in kernel.programs]
    assembly = "".join(each.asm["amdgcn"] for each in compiled)

    def most(field: str) -> int:
        return max(map(int, re.findall(rf"\.{field}: +(\d+)", assembly)))

    instruction = re.search(rf"(?m)^\s+({card.instruction}\w+)", assembly)
    return Resources(
        instruction[1] if instruction else None,
        most("vgpr_count"),
        most("vgpr_spill_count") + most("sgpr_spill_count"),
        max(each.metadata.shared for each in compiled),  # the assembly's own figure is always 0
    )
