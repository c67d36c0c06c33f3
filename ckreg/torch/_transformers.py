"""The experts implementation "ckreg" for transformers, and int8 weights for it."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from ckreg._errors import ArgumentError, ArgumentTypeError
from ckreg._forks import import_late
from ckreg.torch import _adapters, _experts, _saving
from ckreg.torch._parallel import ExpertParallel


def register_transformers() -> None:
    """Lets `set_experts_implementation` and `from_pretrained` take the name "ckreg"."""
    interface = import_late("transformers.integrations.moe").ExpertsInterface
    interface.register("ckreg", _experts.forward)
    _saving.guard_save_pretrained()
    _adapters.watch()


def quantize_experts(model: Any) -> Any:
    """Turns the weights of every expert in `model` into int8, with a scale for each output column,
    and has ckreg run them. It works in place and returns `model`."""
    # transformers sets has_gate on the modules that ask it for their implementation.
    found = [m for m in model.modules() if hasattr(m, "has_gate") and _experts.holds_experts(m)]
    if not found:
        raise ArgumentError(
            f"{type(model).__name__} has no experts that use transformers' experts interface"
        )
    weights = [
        (module, name)
        for module in found
        for name in _experts.projections(module)
        if not _experts.is_quantized(module, name) or getattr(module, name).dtype != torch.int8
    ]
    for module, name in weights:
        _check_convertible(module, name)
    for parent in model.modules():
        for child in parent.children():
            if name := _adapters.adapted(parent, child):
                raise ArgumentError(f"{name} has an adapter, which int8 would lose; merge it first")

    register_transformers()
    for module in found:
        module.config._experts_implementation = "ckreg"
    for module in dict.fromkeys(module for module, _ in weights):
        module.register_load_state_dict_pre_hook(_quantize_loaded)
    for module, name in weights:
        values, scales = _quantized(module, getattr(module, name))
        delattr(module, name)  # or compressed-tensors would copy the codes into the old floats
        setattr(module, name, Parameter(values, requires_grad=False))
        module.register_buffer(f"{name}_scale", scales)
        if isinstance(module, ExpertParallel):
            module._sharded_names = [*module._sharded_names, f"{name}_scale"]
    return model


def _check_convertible(module: Module, name: str) -> None:
    weight = getattr(module, name)
    if type(weight) is not Parameter and not isinstance(module, ExpertParallel):
        fault = f"is a {type(weight).__name__}; expected an ordinary Parameter"
    elif weight.is_meta or not weight.is_floating_point() or weight.itemsize < 2:
        fault = (
            f"is {weight.dtype} on {weight.device}; "
            "expected loaded floating-point weights of 16 bits or more"
        )
    elif hasattr(module, f"{name}_scale"):
        fault = f"is {weight.dtype}, but has scales already"
    else:
        return
    raise ArgumentTypeError(f"{name} of {type(module).__name__} {fault}")


def _quantize_loaded(module: Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """load_state_dict would cut floating-point weights to integers, and keep the old scales."""
    for name in _experts.projections(module):
        key, own = prefix + name, getattr(module, name)
        given = state.get(key)
        if not isinstance(given, Tensor) or given.shape != own.shape:
            continue  # torch reports it
        if not given.is_floating_point() or not _experts.is_quantized(module, name):
            continue
        # Beside scales, they are codes that were cast, or new weights among the old entries.
        part = module._part(given) if isinstance(module, ExpertParallel) else given
        if f"{key}_scale" in state and all(torch.equal(w, w.char().to(w.dtype)) for w in part):
            state[key] = given.char()
        else:
            state[key], state[f"{key}_scale"] = _quantized(module, given)


def _quantized(module: Module, weights: Tensor) -> tuple[Tensor, ...]:
    k_axis = 0 if getattr(module, "is_transposed", False) else 1
    if isinstance(module, ExpertParallel):
        return tuple(map(module._from_part, _rounded(module._part(weights.detach()), k_axis)))
    return _rounded(weights.detach(), k_axis)


def _rounded(weights: Tensor, k_axis: int) -> tuple[Tensor, Tensor]:
    """The values in the same layout, and the scales as [E,1,N]."""
    values = torch.empty_like(weights, dtype=torch.int8)
    scales = weights.new_empty(len(weights), 1, weights.shape[2 - k_axis], dtype=torch.float32)
    for expert, weight in enumerate(weights):  # one at a time, to need little memory
        weight = weight.float()
        scale = weight.abs().amax(k_axis, keepdim=True) / 127
        values[expert] = (weight / scale).nan_to_num_(0).round_().clamp_(-127, 127)
        scales[expert, 0] = scale.flatten()
    return values, scales
