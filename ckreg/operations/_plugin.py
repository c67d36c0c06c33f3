"""Hands the built-in operations to the registry, through the hook that any plugin uses."""

from ckreg._hooks import API_VERSION, hookimpl
from ckreg._problem import Problem
from ckreg.problems._contraction import ContractionProblem
from ckreg.problems._fixed_nk import GroupedGemmFixedNKProblem
from ckreg.problems._grouped import GroupedGemmProblem

CKREG_API_VERSION = API_VERSION


@hookimpl
def ckreg_operations() -> tuple[type[Problem], ...]:
    return GroupedGemmProblem, GroupedGemmFixedNKProblem, ContractionProblem
