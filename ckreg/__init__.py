"""Find every kernel instance that can run a matrix operation, and run the fastest."""

from ckreg._api import contract, default_factory, expert_layer, grouped_gemm, grouped_gemm_fixed_nk
from ckreg._check import Report, check
from ckreg._einsum._function import einsum
from ckreg._einsum._tensordot import tensordot, transpose
from ckreg._errors import (
    ArgumentError,
    ArgumentTypeError,
    Error,
    FileError,
    LaunchError,
    OutOfMemoryError,
    PluginError,
    UnsupportedError,
)
from ckreg.contracts._activations import Activation
from ckreg.contracts._argument import Argument, Operation
from ckreg.contracts._arrays import Arrays, Size, Storage
from ckreg.contracts._draw import Draw
from ckreg.contracts._estimate import estimate_seconds
from ckreg.contracts._family import Family, Instance, Params, Support
from ckreg.contracts._hooks import hookimpl
from ckreg.contracts._problem import Problem
from ckreg.contracts._targets import Target
from ckreg.dispatch._factory import Choice, Factory
from ckreg.formats._encode import quantize
from ckreg.formats._quantized import Quantized
from ckreg.memory._dtypes import DType
from ckreg.memory._tensor import Tensor, view
from ckreg.operations.contraction._argument import Contraction
from ckreg.operations.expert_layer._argument import ExpertLayer
from ckreg.operations.fixed_nk._argument import GroupedGemmFixedNK
from ckreg.operations.grouped._argument import GroupedGemm
from ckreg.registry._loading import Plugin
from ckreg.registry._registry import Registry

__version__ = "0.1.0"

__all__ = [
    "Activation",
    "Argument",
    "ArgumentError",
    "ArgumentTypeError",
    "Arrays",
    "Choice",
    "Contraction",
    "DType",
    "Draw",
    "Error",
    "ExpertLayer",
    "Factory",
    "Family",
    "FileError",
    "GroupedGemm",
    "GroupedGemmFixedNK",
    "Instance",
    "LaunchError",
    "Operation",
    "OutOfMemoryError",
    "Params",
    "Plugin",
    "PluginError",
    "Problem",
    "Quantized",
    "Registry",
    "Report",
    "Size",
    "Storage",
    "Support",
    "Target",
    "Tensor",
    "UnsupportedError",
    "check",
    "contract",
    "default_factory",
    "einsum",
    "estimate_seconds",
    "expert_layer",
    "grouped_gemm",
    "grouped_gemm_fixed_nk",
    "hookimpl",
    "quantize",
    "tensordot",
    "transpose",
    "view",
]
