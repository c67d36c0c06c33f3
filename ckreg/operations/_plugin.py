"""Hands the built-in operations to the registry, through the hook that any plugin uses."""

from ckreg.contracts._hooks import API_VERSION, hookimpl
from ckreg.contracts._problem import Problem
from ckreg.operations.contraction._problem import ContractionProblem
from ckreg.operations.fixed_nk._problem import GroupedGemmFixedNKProblem
from ckreg.operations.grouped._problem import GroupedGemmProblem

CKREG_API_VERSION = API_VERSION


@hookimpl
def ckreg_operations() -> tuple[type[Problem], ...]:
    return GroupedGemmProblem, GroupedGemmFixedNKProblem, ContractionProblem
