"""PEFT's LoRA on weights that are quantized, and its refusal on those that are sharded.

PEFT adds an adapter to a weight of experts before each call, which would expand it or round the
adapter away. So its wrappers are extended to hand over the factors, which multiply the rows."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ckreg._errors import ArgumentError
from ckreg.torch import _classes, _experts, _floats, _weights


@functools.cache
def watch() -> None:
    """A wrapper registers its layer first. A merge calls nothing of ours, so later is too late."""
    torch.nn.modules.module.register_module_module_registration_hook(join)


def join(parent: Module, name: str, child: Any) -> None:
    """Does what must be done if `parent` is one of PEFT's wrappers."""
    if name != "base_layer" or not hasattr(parent, "get_base_layer"):
        return
    base = child.get_base_layer() if hasattr(child, "get_base_layer") else child
    weight = vars(parent).get("parameter_name")
    if _experts.is_parallel(base) and weight in _experts.projections(base):
        raise ArgumentError(f"an adapter cannot change {weight}, which ExpertParallel has sharded")
    if weight is None and _weights.formats(base):
        _classes.extend(parent, _OnLayer)
    elif weight in _weights.formats(base):
        if not _experts.holds_experts(base) or not hasattr(parent, "get_delta_factors"):
            raise ArgumentError(
                f"this adapter cannot change {weight}, which is quantized; name a linear layer in "
                "target_modules, and use peft 0.22 or later for experts"
            )
        _classes.extend(parent, _OnExperts)


class _OnLayer(Module):
    def merge(self, *args: Any, **kwargs: Any) -> None:
        """Into ordinary weights, since a format's steps are often larger than the adapter."""
        if _weights.formats(base := self.get_base_layer()):
            _weights.release(base)
            for name in _experts.projections(base) if _experts.holds_experts(base) else ["weight"]:
                getattr(base, name).requires_grad_(False)
        super().merge(*args, **kwargs)


class _OnExperts(_OnLayer):
    def get_param(self) -> Tensor:
        base, name = self.get_base_layer(), self.parameter_name
        if name in _weights.formats(base):
            return _floats.weight_of(base, name)
        return super().get_param()

    @contextlib.contextmanager
    def _activate_lora(self, active: list[str]) -> Iterator[None]:
        base, name = self.get_base_layer(), self.parameter_name
        if name not in _weights.formats(base):
            with super()._activate_lora(active):
                yield
            return
        factors = [self.get_delta_factors(adapter) for adapter in active if adapter in self.lora_A]
        if not getattr(base, "is_transposed", False):
            factors = [(right.mT, left.mT, scaling) for left, right, scaling in factors]
        before, base._adapters = base._adapters, {**base._adapters, name: factors}
        try:
            yield
        finally:
            base._adapters = before
