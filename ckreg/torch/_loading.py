"""Has `from_pretrained` keep quantized weights as they are stored. It imports transformers.

ckreg's own checkpoints have a quantizer. For another library's, transformers is told to expand
the weights, and its step that would do so is replaced. Either way the result is an ordinary model
as `convert` leaves one."""

import functools
import re
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers import modeling_utils
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.quantizers import auto
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

import ckreg
from ckreg._errors import ArgumentError
from ckreg.formats._format import shape_of_scales, shape_of_values
from ckreg.torch import _experts, _foreign, _linear, _saving, _weights


@functools.cache
def register() -> None:
    auto.register_quantization_config("ckreg")(Description)
    auto.register_quantizer("ckreg")(Quantizer)
    if not hasattr(HfQuantizer, "get_load_operations"):
        return  # older loaders cast some codes, and drop zeros, before a step can see them
    usual = modeling_utils.get_hf_quantizer

    # It has no hook between reading the configuration and choosing the quantizer.
    @functools.wraps(usual)
    def get_hf_quantizer(config: Any, requested: Any, *args: Any, **kwargs: Any) -> Any:
        if (method := _method_to_keep(config, requested)) is None:
            return usual(config, requested, *args, **kwargs)
        config.quantization_config = method | {"dequantize": True}
        quantizer, *others = usual(config, None, *args, **kwargs)
        _keep_as_stored(quantizer, method)
        return quantizer, *others

    modeling_utils.get_hf_quantizer = get_hf_quantizer


def _hold(model: Any, path: str, q: ckreg.Quantized, activations: str | None) -> None:
    module, name = _place(model, path)
    if name == "weight":
        _linear.adopt(module)
    _weights.hold(module, name, _weights.of(q, getattr(module, "is_transposed", False)))
    module._activations = activations
    module._is_hf_initialized = True  # or transformers would draw floats into the codes


def _place(model: Any, path: str) -> tuple[Any, str]:
    """The module that has this weight, if ckreg can run it, and the weight's name there."""
    home, _, name = path.rpartition(".")
    try:
        module = model.get_submodule(home)
    except AttributeError:
        return None, name
    if name == "weight":
        return module if type(module) is torch.nn.Linear else None, name
    runs = hasattr(module, "has_gate") and _experts.holds_experts(module)
    return module if runs and name in _experts.projections(module) else None, name


def _shape(module: Module, name: str) -> tuple[int, ...]:
    """[...,N,K]"""
    floats = getattr(module, name)
    return tuple((floats.mT if getattr(module, "is_transposed", False) else floats).shape)


class Description(QuantizationConfigMixin):
    """What `save_pretrained` writes as the configuration's quantization_config."""

    def __init__(self, version: Any = None, groups: Any = None, **_: Any) -> None:
        if groups is None:
            raise ArgumentError(
                "this only describes a checkpoint; quantize with ckreg.torch.convert"
            )
        if version != _saving.VERSION:
            raise ArgumentError(
                f"the checkpoint is in version {version} of ckreg's form, and this release reads "
                f"version {_saving.VERSION}; upgrade ckreg"
            )
        self.quant_method, self.version, self.groups = "ckreg", version, groups


class Quantizer(HfQuantizer):
    requires_calibration = True  # so it only loads
    is_trainable = is_compileable = True

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        base = f"{model.base_model_prefix}."
        for group in self.quantization_config.groups:
            for saved in group["weights"]:  # perhaps by a class with another head, or none
                for path in saved, saved.removeprefix(base), base + saved:
                    if (place := _place(model, path))[0] is not None:
                        _hold(model, path, _blank(_shape(*place), group), group["activations"])
                        if isinstance(place[0], _weights.Experts):
                            place[0]._check_implementation()
                        break
        _linear.untie(model)

    def postprocess_model(self, model: Any, **_: Any) -> Any:
        for path, module, name in _weights.each(model):
            weight = _weights.read(module, name)
            # Its report calls them newly initialized, but they hold whatever was in memory.
            if not all(x.is_meta or hasattr(x, "_is_hf_initialized") for x in weight.tensors):
                raise ArgumentError(f"the checkpoint lacks a tensor of {path}")
        self.remove_quantization_config(model)
        return model


def _blank(shape: tuple[int, ...], group: dict[str, Any]) -> ckreg.Quantized:
    format = group["format"]
    dtype = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}.get(format, torch.uint8)
    values = torch.empty(shape_of_values(format, shape), dtype=dtype, device="meta")
    blocks = shape_of_scales(shape, group["block"] or (1, max(shape[-1], 1)))
    scales = values.new_empty(blocks, dtype=getattr(torch, group["scales"]))
    zeros = values.new_empty(blocks) if group["zeros"] else None
    return ckreg.Quantized(format, values, scales, zeros)


def _method_to_keep(config: Any, requested: Any) -> dict[str, Any] | None:
    """The checkpoint's quantization_config, if it is ckreg's to load."""
    text = config.get_text_config(decoder=True)
    if text._experts_implementation != "ckreg" or getattr(config, "distributed_config", None):
        return None
    method = getattr(config, "quantization_config", None) or getattr(
        text, "quantization_config", None
    )
    if method is None:
        return None
    for given in method, requested:
        if (given if isinstance(given, dict) else getattr(given, "__dict__", {})).get("dequantize"):
            return None
    method = method if isinstance(method, dict) else method.to_dict()
    return method if _foreign.format_of(method) else None


def _keep_as_stored(quantizer: Any, method: dict[str, Any]) -> None:
    """from_pretrained discards the quantizer of a model that it has expanded."""
    conversions, validate = quantizer.update_weight_conversions, quantizer.validate_environment
    format = _foreign.format_of(method)

    def update_weight_conversions(*args: Any, **kwargs: Any) -> list[Any]:
        found = conversions(*args, **kwargs)
        for name in ("gate_up_proj", "up_proj", "down_proj") if format == "fp8" else ():
            sources = [rf"\.experts\.{name}$", rf"\.experts\.{name}_scale_inv$"]  # stored stacked
            found.append(WeightConverter(sources, f".experts.{name}", [_Cast()]))
        for each in found:
            if isinstance(each, WeightConverter):
                each.operations = [_Keep(quantizer, method, each.operations)]
        return found

    def param_element_size(model: Any, path: str, param: Tensor) -> float:
        """For a device_map. Dense layers count as floats, since some of them are."""
        if param.ndim != 3 or _place(model, path)[0] is None:
            return param.element_size()
        return 1.01 if format == "fp8" else 0.6

    def validate_environment(*args: Any, device_map: Any = None, **kwargs: Any) -> None:
        if isinstance(device_map, dict) and "disk" in device_map.values():
            raise ArgumentError(f"{format} weights cannot be offloaded to disk as they load")
        validate(*args, device_map=device_map, **kwargs)

    quantizer.update_weight_conversions = update_weight_conversions
    quantizer.param_element_size = param_element_size
    quantizer.validate_environment = validate_environment


class _Cast(ConversionOps):
    """For a tensor that was not quantized after all."""

    def convert(self, tensors: dict[str, Any], **context: Any) -> dict[str, Any]:
        ((x,),), path = tensors.values(), context["full_layer_name"]
        return {path: x.to(context["model"].get_parameter(path).dtype)}


class _Keep(ConversionOps):
    """Takes the place of a converter's steps, and runs them on whatever it cannot keep."""

    def __init__(self, quantizer: Any, method: dict[str, Any], steps: list[Any]) -> None:
        self.method, self.steps = method, steps
        self.expands = hasattr(steps[0], "hf_quantizer")
        # transformers does not cast the tensors for a step that has one.
        self.hf_quantizer = quantizer if self.expands or isinstance(steps[0], _Cast) else None

    def __deepcopy__(self, _: Any) -> "_Keep":
        return self

    def convert(self, tensors: dict[str, Any], **context: Any) -> dict[str, Any]:
        model, path = context["model"], context["full_layer_name"]
        steps, pieces = self.steps, _foreign.pieces(tensors, context["source_patterns"])
        if any(map(_foreign.is_quantized, pieces)):
            if (q := self._joined(model, path, pieces)) is not None:
                _hold(model, path, q, _foreign.activations(self.method))
                context["missing_keys"].discard(path)
                return {}
            if not self.expands or not all(map(_foreign.has_scales, pieces)):
                raise ArgumentError(f"ckreg cannot read {path} as this checkpoint stores it")
            if not path.endswith(".weight"):
                warnings.warn(
                    "ckreg has no format for these experts, so they are expanded", stacklevel=1
                )
        elif self.expands and len(steps) > 1:  # its step would drop experts that are floats
            steps, dtype = steps[1:], model.get_parameter(path).dtype
            tensors = {key: [x.to(dtype) for x in each] for key, each in tensors.items()}
        for step in steps:
            tensors = step.convert(tensors, **context)
        return tensors

    def _joined(self, model: Any, path: str, pieces: list[Any]) -> ckreg.Quantized | None:
        module, name = _place(model, path)
        tied = model.all_tied_weights_keys
        if module is None or path in tied or path in tied.values():
            return None
        # Experts may be stacked, and gate put over up. Nothing else may be done to them.
        steps = [f"{type(s).__name__} {getattr(s, 'dim', '')}" for s in self.steps[self.expands :]]
        if not re.fullmatch(r"(_Cast |MergeModulelist 0(,Concatenate 1)?)?", ",".join(steps)):
            return None
        return _foreign.joined(pieces, _shape(module, name), self.method)

    @property
    def reverse_op(self) -> ConversionOps:
        raise NotImplementedError
