"""The description schemas of the built-in operations."""

from ckreg.operations._plugin import ckreg_operations
from ckreg.problems._contraction import ContractionProblem
from ckreg.problems._fixed_nk import GroupedGemmFixedNKProblem
from ckreg.problems._grouped import GroupedGemmProblem
from ckreg.problems._product import Dtypes, Operand

BUILT_IN = ckreg_operations()

__all__ = [
    "ContractionProblem",
    "Dtypes",
    "GroupedGemmFixedNKProblem",
    "GroupedGemmProblem",
    "Operand",
]
