"""Hands our operations and names to the registry, through the hooks that any plugin uses."""

from ckreg.contracts import _activations
from ckreg.contracts._hooks import API_VERSION, hookimpl
from ckreg.contracts._problem import Problem
from ckreg.contracts._targets import TARGETS, Target
from ckreg.memory import _dtypes
from ckreg.operations.contraction._problem import ContractionProblem
from ckreg.operations.expert_layer._problem import ExpertLayerProblem
from ckreg.operations.fixed_nk._problem import GroupedGemmFixedNKProblem
from ckreg.operations.grouped._problem import GroupedGemmProblem

CKREG_API_VERSION = API_VERSION


@hookimpl
def ckreg_operations() -> tuple[type[Problem], ...]:
    return GroupedGemmProblem, GroupedGemmFixedNKProblem, ContractionProblem, ExpertLayerProblem


@hookimpl
def ckreg_dtypes() -> list[_dtypes.DType]:
    return list(_dtypes.BUILT_IN.values())


@hookimpl
def ckreg_targets() -> list[Target]:
    return list(TARGETS.values())


@hookimpl
def ckreg_activations() -> list[_activations.Activation]:
    return list(_activations.BUILT_IN.values())
