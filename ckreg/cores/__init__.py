"""The Python side of the tile cores in native/, for plugins that are built on them."""

from ckreg.contracts._elementwise import Step
from ckreg.cores._chain import Chain, ChainFamily
from ckreg.cores._constants import Constants
from ckreg.cores._family import NativeFamily
from ckreg.cores._gemm import Gemm
from ckreg.cores.cpu._params import CpuParams
from ckreg.cores.cuda._params import CudaParams
from ckreg.cores.triton._chain import Pass
from ckreg.cores.triton._params import TritonParams
from ckreg.formats._format import FORMAT_FEATURES, Format

__all__ = [
    "FORMAT_FEATURES",
    "Chain",
    "ChainFamily",
    "Constants",
    "CpuParams",
    "CudaParams",
    "Format",
    "Gemm",
    "NativeFamily",
    "Pass",
    "Step",
    "TritonParams",
]
