"""The description schemas of the built-in operations."""

from ckreg.operations._description import Dtypes, Operand
from ckreg.operations._plugin import ckreg_operations
from ckreg.operations._quantization import Quantization
from ckreg.operations.contraction._problem import ContractionProblem
from ckreg.operations.expert_layer._problem import ExpertLayerProblem
from ckreg.operations.fixed_nk._problem import GroupedGemmFixedNKProblem
from ckreg.operations.grouped._problem import GroupedGemmProblem

BUILT_IN = ckreg_operations()

__all__ = [
    "ContractionProblem",
    "Dtypes",
    "ExpertLayerProblem",
    "GroupedGemmFixedNKProblem",
    "GroupedGemmProblem",
    "Operand",
    "Quantization",
]
