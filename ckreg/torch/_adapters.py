"""Refuses PEFT's adapters on the weights of experts that cannot take them."""

import functools
from typing import Any

import torch
from torch.nn import Module

from ckreg._errors import ArgumentError
from ckreg.torch import _experts


@functools.cache
def watch() -> None:
    """A wrapper registers its layer first. A merge calls nothing of ours, so later is too late."""
    torch.nn.modules.module.register_module_module_registration_hook(_refuse)


def adapted(parent: Module, child: Any) -> str:
    """The weight of experts that `parent` changes, if it is PEFT's wrapper of a parameter."""
    name = vars(parent).get("parameter_name")
    if name is None or not _experts.holds_experts(experts := _base(child)):
        return ""
    return name if name in _experts.projections(experts) else ""


def _refuse(parent: Module, _: str, child: Any) -> None:
    if not (name := adapted(parent, child)):
        return
    if _experts.is_quantized(_base(child), name):  # PEFT would round the adapter to zero
        raise ArgumentError(
            f"an adapter cannot change {name}, which holds int8 codes; "
            "merge it into the original weights, then quantize"
        )
    if _experts.is_parallel(_base(child)):
        raise ArgumentError(f"an adapter cannot change {name}, which ExpertParallel has sharded")


def _base(layer: Any) -> Any:
    return layer.get_base_layer() if hasattr(layer, "get_base_layer") else layer
