"""The hooks through which a plugin registers. None of them runs at launch."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import pluggy

from ckreg.contracts._activations import Activation
from ckreg.contracts._family import Family
from ckreg.contracts._problem import Problem
from ckreg.contracts._targets import Target
from ckreg.memory._dtypes import DType

API_VERSION = 1

hookspec = pluggy.HookspecMarker("ckreg")
hookimpl = pluggy.HookimplMarker("ckreg")


class Hooks:
    @hookspec(firstresult=True)
    def ckreg_families(self) -> Sequence[type[Family]] | None:
        """The plugin's kernel families."""

    @hookspec(firstresult=True)
    def ckreg_catalog(self) -> str | os.PathLike[str] | Sequence[Mapping[str, Any]] | None:
        """The path of the plugin's instances.yaml, or that file's rows as a list of dicts."""

    @hookspec(firstresult=True)
    def ckreg_operations(self) -> Sequence[type[Problem]] | None:
        """The description schemas of the kinds of operation that the plugin adds."""

    @hookspec(firstresult=True)
    def ckreg_dtypes(self) -> Sequence[DType] | None:
        """The element types that the plugin adds."""

    @hookspec(firstresult=True)
    def ckreg_targets(self) -> Sequence[Target] | None:
        """The targets that the plugin adds."""

    @hookspec(firstresult=True)
    def ckreg_activations(self) -> Sequence[Activation] | None:
        """The activations that the plugin adds."""
