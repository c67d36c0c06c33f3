"""The experts implementation "ckreg" for transformers, and quantized weights for its models."""

import re
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module, Parameter

import ckreg
from ckreg._errors import ArgumentError, ArgumentTypeError
from ckreg._forks import import_late
from ckreg.formats._format import either, rules_of, shape_of_scales
from ckreg.torch import _adapters, _experts, _linear, _saving, _weights
from ckreg.torch._parallel import ExpertParallel

# A small error in a router's logits sends a token to another expert.
_ROUTER = re.compile(r"(^|[._])(router|gate)($|\.)")


def register_transformers() -> None:
    """Lets `set_experts_implementation` and `from_pretrained` take the name "ckreg"."""
    interface = import_late("transformers.integrations.moe").ExpertsInterface
    interface.register("ckreg", _experts.forward)
    import_late("ckreg.torch._loading").register()
    _saving.guard_save_pretrained()
    _adapters.watch()


def quantize_experts(
    model: Any,
    format: str = "int8",
    activations: str | None = None,
    *,
    block: Any = None,
    zeros: bool = False,
) -> Any:
    """Rounds the weights of every expert in `model` as `ckreg.quantize` does, and has ckreg run
    them. `activations` lets the tokens be rounded to "fp8" or "int8". It works in place and
    returns `model`."""
    if not (experts := _experts_of(model)):
        raise ArgumentError(
            f"{type(model).__name__} has no experts that use transformers' experts interface"
        )
    _check_options(format, activations, block, zeros)
    for module in experts:
        for name in _weights.formats(module):
            q = _weights.read(module, name).map(module._part).quantized()
            other_block = block is not None and shape_of_scales(q.shape, block) != q.scales.shape
            if q.format != format or other_block or (zeros and q.zeros is None):
                raise ArgumentError(
                    f"{name} of {type(module).__name__} is {q.format} already, in blocks of "
                    f"{q.block}; to round it a second time, call dequantize_experts first"
                )
    _convert(model, experts, {}, activations, (format, block, zeros))
    return model


def convert(
    model: Any,
    format: str | None = None,
    activations: str | None = None,
    *,
    block: Any = None,
    zeros: bool = False,
) -> Any:
    """Has ckreg run the experts, the linear layers and the head of `model`, quantized if there is
    a `format`. Routers stay as they are, and so do weights that are quantized already."""
    experts, layers = _experts_of(model), dict(_layers_of(model))
    if not experts and not layers:
        raise ArgumentError(f"{type(model).__name__} has no experts and no linear layers")
    if format is not None:
        _check_options(format, activations, block, zeros)
    elif activations is not None or block is not None or zeros:
        raise ArgumentError("activations, block and zeros need a format")
    _convert(model, experts, layers, activations, (format, block, zeros))
    return model


def dequantize_experts(model: Any) -> Any:
    """Expands every quantized weight in `model`, those of linear layers too, to an ordinary one of
    the model's dtype. It works in place and returns `model`."""
    for module in model.modules():
        if _weights.formats(module):
            _weights.release(module)
            if type(module) is _linear.Linear:
                module.__class__ = torch.nn.Linear
    return model


def _check_options(format: str, activations: str | None, block: Any, zeros: bool) -> None:
    ckreg.quantize(torch.zeros(1, 2, device="cpu"), format, zeros=zeros)
    allowed = rules_of(format).blocks  # a whole row is not one block for weights of several sizes
    if block is not None and (not isinstance(block, list | tuple) or tuple(block) not in allowed):
        expected = either(["None", *map(str, allowed)])
        raise ArgumentError(f"block is {block!r}; that of a model in {format} must be {expected}")
    if activations not in (None, "fp8", "int8"):
        raise ArgumentError(f'activations is {activations!r}; expected None, "fp8" or "int8"')


def _experts_of(model: Any) -> list[Module]:
    if not isinstance(model, Module):
        raise ArgumentTypeError(f"model is a {type(model).__name__}; expected a torch module")
    # transformers sets has_gate on the modules that ask it for their implementation.
    return [m for m in model.modules() if hasattr(m, "has_gate") and _experts.holds_experts(m)]


def _layers_of(model: Any) -> Iterator[tuple[str, Module]]:
    """By exact class, since a subclass may compute something else."""
    exact = {
        name
        for module in model.modules()
        for kind in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")
        for name in getattr(module, kind, None) or ()
    }
    adapters = {
        layer
        for module in model.modules()
        for name in getattr(module, "adapter_layer_names", ())
        if isinstance(held := getattr(module, name, None), Module)
        for layer in held.modules()
    }
    for path, layer in model.named_modules():
        if type(layer) not in (torch.nn.Linear, _linear.Linear) or layer in adapters:
            continue
        if _ROUTER.search(path) or any(re.search(name, path) for name in exact):
            continue
        if _weights.formats(layer) or _holds_floats(layer, "weight", on_meta=True):
            yield path, layer


def _convert(
    model: Any,
    experts: list[Module],
    layers: dict[str, Module],
    activations: str | None,
    rounding: tuple[Any, Any, bool],
) -> None:
    """Nothing changes unless all of it can."""
    format, weights = rounding[0], []
    if format is not None:
        weights = [(m, name) for m in experts for name in _experts.projections(m)]
        per_byte = rules_of(format).per_byte
        weights += [(m, "weight") for m in layers.values() if m.in_features % per_byte == 0]
        weights = [(m, name) for m, name in weights if name not in _weights.formats(m)]
        for module, name in weights:
            _check_convertible(module, name, format)

    if experts or "transformers" in sys.modules:
        register_transformers()
    _adapters.watch()
    for module in experts:
        module.config._experts_implementation = "ckreg"
    for layer in layers.values():
        _linear.adopt(layer)
    for module, name in weights:
        floats, turned = getattr(module, name).detach(), getattr(module, "is_transposed", False)
        floats = module._part(floats) if isinstance(module, ExpertParallel) else floats
        _weights.hold(module, name, _weights.rounded(floats, turned, *rounding))
    for module in *experts, *layers.values():
        if format in _weights.formats(module).values():
            module._activations = activations
    _linear.untie(model)
    for parent in model.modules():
        for name, child in parent.named_children():
            _adapters.join(parent, name, child)


def _holds_floats(module: Module, name: str, on_meta: bool = False) -> bool:
    weight: Any = getattr(module, name, None)
    return (
        (type(weight) is Parameter or isinstance(module, ExpertParallel))
        and weight.dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
        and (on_meta or not weight.is_meta)
        and not hasattr(module, f"{name}_scale")
    )


def _check_convertible(module: Module, name: str, format: str) -> None:
    weight = getattr(module, name)
    k = weight.shape[-2 if getattr(module, "is_transposed", False) else -1]
    if type(weight) is not Parameter and not isinstance(module, ExpertParallel):
        fault = f"is a {type(weight).__name__}; expected an ordinary Parameter"
    elif hasattr(module, f"{name}_scale"):
        fault = f"is {weight.dtype}, but has scales already"
    elif not _holds_floats(module, name):
        fault = (
            f"is {weight.dtype} on {weight.device}; "
            "expected loaded floating-point weights of 16 bits or more"
        )
    elif k % rules_of(format).per_byte:
        fault = f"has {k} inputs; {format} packs them in pairs, so expected an even number"
    else:
        return
    raise ArgumentTypeError(f"{name} of {type(module).__name__} {fault}")
