"""Dense layers on ckreg's kernels."""

import types
from typing import Any

import torch
from torch import Tensor

from ckreg._errors import ArgumentError, ArgumentTypeError
from ckreg.torch import _floats, _product, _weights
from ckreg.torch._functions import contract
from ckreg.torch._operator import autocast, in_16_bits


class Linear(_weights.Holder, torch.nn.Linear):
    """A quantized weight's codes have a name of their own, since models and adapters read `weight`
    and take it for floats."""

    _suffix = "_codes"
    is_transposed = False  # a missing attribute of a module takes microseconds to miss

    def __getattr__(self, name: str) -> Any:
        if name == "weight" and name in self._formats:
            return _floats.weight_of(self, name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and name in self._formats:
            _floats.refuse(self, name)
        super().__setattr__(name, value)

    def forward(self, x: Tensor) -> Tensor:
        shape, bias = x.shape, self.bias
        if not shape or shape[-1] != self.in_features:
            raise ArgumentError(
                f"the input has shape {list(shape)}; expected [...,{self.in_features}]"
            )
        if not self._formats:
            if not x.is_cpu:  # where torch's own library is as fast
                return super().forward(x)
            ds = [] if bias is None else [bias]
            return contract("...k,nk->...n", x, self.weight, ds=ds, epilogue=["add"] * len(ds))
        x = autocast(x)
        if not (dtype := x.dtype).is_floating_point:
            raise ArgumentTypeError(f"the input is {dtype}; expected floating point")
        rows = in_16_bits(x.flatten(0, -2) if len(shape) > 1 else x[None])
        y = _product.call(rows, _weights.read(self, "weight"), None, bias, dtype)
        return y.view(*shape[:-1], self.out_features)


def adopt(layer: torch.nn.Linear) -> None:
    """In place, so that its hooks and every reference to it carry over."""
    layer.__class__ = Linear
    # accelerate's hook keeps the method that it found, which would expand the weight at each call.
    if getattr(vars(layer).get("_old_forward"), "__func__", None) is torch.nn.Linear.forward:
        layer._old_forward = types.MethodType(Linear.forward, layer)


def untie(model: Any) -> None:
    """So that transformers does not put a shared weight back beside a layer's codes."""
    for owner in model.modules():
        quantized: set[str] = set()
        for kind in "_tied_weights_keys", "all_tied_weights_keys":
            if not getattr(owner, kind, None):
                continue
            quantized = quantized or {path for path, _, _ in _weights.each(owner)}
            tied = getattr(owner, kind)
            kept = {key: x for key, x in tied.items() if not {key, x} & quantized}
            if kept != tied:
                setattr(owner, kind, kept)
