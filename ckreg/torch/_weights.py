"""How a module holds quantized weights: as plain tensors, which every tool can copy and store."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter

import ckreg
from ckreg._errors import ArgumentError
from ckreg._forks import import_late
from ckreg.dispatch._signature import Settled
from ckreg.formats._format import FORMATS
from ckreg.torch import _classes


class Weight(NamedTuple):
    """[...,N,K], or [...,K,N] if it is turned. int8's scales are [...,1,N], and fp8's values are
    bytes, which no cast takes for numbers. All else is as in `ckreg.Quantized`."""

    values: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None
    format: str = ""  # which floats lack
    turned: bool = False  # only floats and int8 can be

    @property
    def tensors(self) -> list[Tensor]:
        return list(self[: 1 if self.scales is None else 2 if self.zeros is None else 3])

    @property
    def shape(self) -> tuple[int, ...]:
        """[...,N,K]"""
        *lead, n, k = self.values.shape
        if self.turned:
            return *lead, k, n
        return *lead, n, k * FORMATS[self.format].per_byte if self.format else k

    def quantized(self) -> ckreg.Quantized:
        assert self.scales is not None
        values, scales = self.values.data, self.scales.data
        if self.format == "int8":
            values, scales = values.mT if self.turned else values, scales.mT
        elif self.format == "fp8":
            values = values.view(torch.float8_e4m3fn)
        zeros = None if self.zeros is None else self.zeros.data
        return ckreg.Quantized(self.format, values, scales, zeros)

    def operand(self) -> Any:
        """[...,K,N], as a product takes it."""
        values, scales, zeros, _, turned = self
        if scales is None:
            return values if turned else values.mT
        # It holds the memory, so no other tensor can have come to these addresses.
        key = values.data_ptr(), scales.data_ptr(), zeros is None or zeros.data_ptr()
        kept = values.__dict__.get("_operand")
        if kept is None or kept.key != key:
            kept = values.__dict__["_operand"] = _Kept(key, Settled(self.quantized().mT))
        return kept.operand

    def floats(self, dtype: torch.dtype) -> Tensor:
        """[...,N,K], by one matrix at a time, to need little more memory than the result."""
        result = torch.empty(self.shape, dtype=dtype, device=self.values.device)
        if result.ndim == 2:
            return result.copy_(self.quantized().dequantize())
        for expert, matrix in enumerate(result):
            matrix.copy_(self.map(lambda x, e=expert: x[e]).quantized().dequantize())
        return result

    def map(self, change: Callable[..., Tensor]) -> "Weight":
        values, scales, zeros = (x if x is None else change(x) for x in self[:3])
        return Weight(values, scales, zeros, self.format, self.turned)


class _Kept:
    """Describing an operand takes longer than a launch, so its values remember it."""

    def __init__(self, key: Any = None, operand: Any = None) -> None:
        self.key, self.operand = key, operand

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def of(q: ckreg.Quantized, turned: bool = False) -> Weight:
    """`turned` asks for int8's values as [...,K,N], as a transposed module stores them."""
    if q.format == "int8":
        # Copied, since torch.distributed sends a view's memory as if it were contiguous.
        values = q.values.mT.contiguous() if turned else q.values
        return Weight(values, q.scales.mT, None, "int8", turned)
    return Weight(q.values.view(torch.uint8), q.scales, q.zeros, q.format)


def rounded(floats: Tensor, turned: bool, format: str, block: Any, zeros: bool) -> Weight:
    """Of floats in the module's own layout."""
    return of(ckreg.quantize(floats.mT if turned else floats, format, block, zeros=zeros), turned)


class Holder(Module):
    """A module with quantized weights. Casts leave them alone, and floats are rounded as they load.
    Each has a parameter of values, a buffer `<name>_scale`, and perhaps one `<name>_zeros`."""

    _formats: dict[str, str] = {}  # noqa: RUF012 (replaced, never changed) by the weight's name
    _activations: str | None = None
    _float_dtype = torch.float32  # that the weights would have, if they were not quantized
    _adapters: dict[str, Any] = {}  # noqa: RUF012 (likewise) LoRA's factors, during a call
    _suffix = ""  # of the parameters' names

    def _part(self, x: Tensor) -> Tensor:
        """What this process holds of a tensor."""
        return x

    def _from_part(self, part: Tensor) -> Tensor:
        return part

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Module:
        if not self._formats:
            return self._apply_to_each(fn, recurse)

        def moved(x: Tensor) -> Tensor:
            tried = fn(x.new_empty(0))
            return fn(x) if tried.dtype == x.dtype else x.to(tried.device)

        held = {key for name in self._formats for key in keys(self, name)}
        for name in self._formats:
            values = getattr(self, name + self._suffix)
            vars(values).pop("_operand", None)  # or the old memory would stay
        cast = fn(torch.empty(0, dtype=self._float_dtype, device=values.device)).dtype
        for quantized, change in (False, fn), (True, moved):
            hidden = [
                (store, key, x)
                for store in (self._parameters, self._buffers)
                for key, x in store.items()
                if (key in held) != quantized
            ]
            try:
                for store, key, _ in hidden:
                    store[key] = None
                self._apply_to_each(change, recurse and not quantized)
            finally:
                for store, key, x in hidden:
                    store[key] = x
        self._float_dtype = cast
        return self

    def _apply_to_each(self, fn: Callable[[Tensor], Tensor], recurse: bool) -> Module:
        return super()._apply(fn, recurse)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        for name in self._formats:
            self._round_loaded(state, prefix, name)
            self._expect(state, prefix, name)
        super()._load_from_state_dict(state, prefix, *others)

    def _round_loaded(self, state: dict[str, Any], prefix: str, name: str) -> None:
        """torch would cut floating-point weights to integers, and keep the old scales."""
        own, names = read(self, name), [prefix + key for key in keys(self, name)]
        key = prefix + name if prefix + name in state else names[0]
        if not isinstance(given := state.get(key), Tensor) or not given.is_floating_point():
            return
        part = self._part(given.detach())
        # Beside scales, they are codes that were cast, or new weights among the old entries.
        if key == names[0] and names[1] in state and given.shape == own.values.shape:
            dtype = own.values.dtype
            if all(torch.equal(x, x.to(dtype).to(x.dtype)) for x in part):
                state[key] = given.to(dtype)
                return
        turned = getattr(self, "is_transposed", False)
        if given.ndim != own.values.ndim or (given.mT if turned else given).shape != own.shape:
            return  # torch reports it
        block = own.map(self._part).quantized().block
        new = rounded(part, turned, own.format, block, own.zeros is not None)
        device = part.device if own.values.is_meta else own.values.device
        del state[key]
        state.update(zip(names, new.map(lambda x: self._from_part(x.to(device))).tensors))  # noqa: B905

    def _expect(self, state: dict[str, Any], prefix: str, name: str) -> None:
        """torch would cast what it loads, so another format's bytes would pass for this one's."""
        own, (values_key, scales_key, zeros_key) = read(self, name), keys(self, name)
        values, scales = state.get(prefix + values_key), state.get(prefix + scales_key)
        if not isinstance(values, Tensor) or not isinstance(scales, Tensor) or own.scales is None:
            return
        if (prefix + zeros_key in state) != (own.zeros is not None):
            has = "none" if own.zeros is None else "them"
            raise ArgumentError(
                f"{prefix}{name} must agree on zeros with this model's, which has {has}"
            )
        if values.is_floating_point() or scales.dtype == own.scales.dtype:
            return
        if scales.dtype == torch.uint8 or (
            own.scales.dtype == torch.uint8 and not torch.equal(scales, scales.round())
        ):
            raise ArgumentError(
                f"{prefix}{scales_key} is {scales.dtype}, so it is not of this model's {own.format}"
            )
        if own.format == "int4" and scales.dtype != torch.float64:
            self._buffers[scales_key] = own.scales.to(scales.dtype)

    def extra_repr(self) -> str:
        formats = [f"{name}={format}" for name, format in self._formats.items()]
        return ", ".join(filter(None, [super().extra_repr(), *formats]))


class Experts(Holder):
    """What a module of transformers' experts gains."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        import_late("ckreg.torch").register_transformers()  # this may be another process

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._check_implementation()
        return super().forward(*args, **kwargs)

    def _check_implementation(self) -> None:
        if (chosen := self.config._experts_implementation) != "ckreg":
            raise ArgumentError(
                f'the experts implementation is {chosen!r}, but only "ckreg" runs quantized '
                "experts; for another, call dequantize_experts first"
            )


def formats(module: Any) -> dict[str, str]:
    """Of its quantized weights, by name."""
    return module._formats if isinstance(module, Holder) else {}


def each(model: Module) -> Iterator[tuple[str, Any, str]]:
    """The whole name, the module and the name there of every quantized weight."""
    for path, module in model.named_modules(remove_duplicate=False):
        for name in formats(module):
            yield f"{path}.{name}".removeprefix("."), module, name


def keys(module: Holder, name: str) -> tuple[str, str, str]:
    return name + module._suffix, f"{name}_scale", f"{name}_zeros"


def read(module: Holder, name: str) -> Weight:
    format, buffers = module._formats[name], module._buffers
    return Weight(
        getattr(module, name + module._suffix),
        buffers.get(f"{name}_scale"),
        buffers.get(f"{name}_zeros"),
        format,
        format == "int8" and getattr(module, "is_transposed", False),
    )


def hold(module: Any, name: str, weight: Weight) -> None:
    """Puts this process's part of a quantized weight in the place of its floats."""
    if not isinstance(module, Holder):
        _classes.extend(module, Experts)
    module._float_dtype = getattr(module, name).dtype
    delattr(module, name)  # or compressed-tensors would copy the codes into the old floats
    module._formats = {**module._formats, name: weight.format}
    weight, (values, scales, zeros) = weight.map(module._from_part), keys(module, name)
    setattr(module, values, Parameter(weight.values, requires_grad=False))
    module.register_buffer(scales, weight.scales)
    if weight.zeros is not None:
        module.register_buffer(zeros, weight.zeros)


def release(module: Any) -> None:
    """Gives it ordinary weights again."""
    for name in formats(module):
        floats = read(module, name).map(module._part).floats(module._float_dtype)
        if getattr(module, "is_transposed", False):
            floats = floats.mT.contiguous()
        for key in keys(module, name):
            if hasattr(module, key):
                delattr(module, key)
        module._formats = {key: x for key, x in module._formats.items() if key != name}
        module.register_parameter(name, Parameter(module._from_part(floats)))
    for key in "_formats", "_activations", "_float_dtype", "_adapters":
        vars(module).pop(key, None)
    module.__class__ = _classes.original(type(module))
