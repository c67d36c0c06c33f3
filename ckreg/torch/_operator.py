"""Makes an operation a PyTorch operator, and launches it directly when nothing would notice."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler
from torch.nn import Parameter
from torch.utils.flop_counter import register_flop_formula

import ckreg
from ckreg._errors import ArgumentError, ArgumentTypeError
from ckreg.torch import _batching, _derivatives, _fake, _sharding
from ckreg.torch._rules import Inputs, Rules

LIBRARY = torch.library.Library("ckreg", "FRAGMENT")

_is_compiling = torch.compiler.is_compiling
_dispatch_modes = torch._C._len_torch_dispatch_stack
_function_modes = torch._C._is_torch_function_mode_enabled
_transforms = torch._C._are_functorch_transforms_active
_jit_tracing = torch._C._is_tracing


def needs_gradient(tensors: Iterable[Tensor]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor.requires_grad:
                return True
    return False


def is_traced(tensors: Iterable[Tensor]) -> bool:
    """Whether a compiler, tracer, transform, mode or subclass must see the op. If none must, a
    call skips torch's dispatcher, which takes several times as long as a launch."""
    if _is_compiling() or _dispatch_modes() or _function_modes() or _transforms():
        return True
    if _jit_tracing() or forward_ad._current_level >= 0:
        return True
    for tensor in tensors:
        kind = type(tensor)
        if kind is not Tensor and kind is not Parameter:
            return True
    return False


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to` takes microseconds even when it has nothing to do, and decoding waits on the host."""
    return x if x.dtype == dtype else x.to(dtype)


def autocast(x: Tensor) -> Tensor:
    """As torch.mm would get it."""
    device = "cuda" if x.is_cuda else "cpu"
    if torch.is_autocast_enabled(device) and x.is_floating_point() and x.dtype != torch.float64:
        return x if x.is_meta else x.to(torch.get_autocast_dtype(device))
    return x


def in_16_bits(x: Tensor) -> Tensor:
    """As quantized weights take it."""
    return x if x.dtype == torch.float16 else cast(x, torch.bfloat16)


def any_complex(tensors: Iterable[Tensor]) -> bool:
    """Autocast leaves those alone, and so must leave the real operands that go with them."""
    return any([tensor.is_complex() for tensor in tensors])  # noqa: C419 (it is quicker)


def define(rules: Rules) -> Callable[[Inputs, Sequence[Tensor]], Any]:
    """Makes torch.ops.ckreg.<name>. Returns the way to call it: with its inputs, and with the
    tensors among them in order."""
    record, launch = _derivatives.recorder(rules), rules.launch
    op = _register(rules, record)
    label = op.name()

    def call(inputs: Inputs, tensors: Sequence[Tensor]) -> Any:
        if is_traced(tensors):
            return dispatch(inputs, tensors)
        run = profiled if profiler._is_profiler_enabled else launch
        try:
            if not needs_gradient(tensors):
                return run(*inputs)
            if not torch.is_inference_mode_enabled():  # which enable_grad does not lift
                return record(run, inputs, *tensors)
        except ArgumentError:
            # These are rare, and a launch refuses them, so no call pays to look for them first.
            if not any(map(_is_virtual, tensors)):
                raise
        return op(*inputs)

    def profiled(*inputs: Any) -> Any:
        with torch._C._profiler._RecordFunctionFast(label, rules.tensors(inputs)):
            return launch(*inputs)

    def dispatch(inputs: Inputs, tensors: Sequence[Tensor]) -> Any:
        # The autograd kernel takes DTensors apart, but inference mode skips it.
        if (
            not torch.is_grad_enabled()
            and any(map(_sharding.is_dtensor, tensors))
            and not _transforms()
        ):
            return _sharding.run(rules, call, inputs)
        if _is_compiling():
            return op(*inputs)
        try:
            return op(*inputs)
        except (NotImplementedError, TypeError) as error:
            inner = {type(torch.func.debug_unwrap(tensor)) for tensor in tensors}
            kinds = sorted(kind.__name__ for kind in inner - {Tensor, Parameter})
            if isinstance(error, ckreg.Error) or not kinds:
                raise
            raise ArgumentTypeError(
                f"{' or '.join(kinds)} does not implement {label}; pass ordinary tensors"
            ) from error

    return call


def _is_virtual(tensor: Tensor) -> bool:
    """Whether its values are not simply what lies in its memory, so the dispatcher must resolve
    it. Autograd makes such gradients: all zero, batched, or of a finished transform."""
    return tensor.is_meta or tensor._is_zerotensor() or not torch._C._has_storage(tensor)


def _register(rules: Rules, record: Callable[..., Any]) -> Any:
    name, schema = rules.name, torch.library.infer_schema(rules.launch, mutates_args=())
    LIBRARY.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
    packet = getattr(torch.ops.ckreg, name)
    op = packet.default

    def implement(key: str, kernel: Callable[..., Any], with_keyset: bool = False) -> None:
        LIBRARY.impl(name, torch._disable_dynamo(kernel), key, with_keyset=with_keyset)

    implement("CompositeExplicitAutograd", _backend_kernel(rules))
    implement("Autograd", _derivatives.autograd_kernel(rules, op, record), with_keyset=True)
    implement("Batched", _batching.legacy_kernel(rules))
    for key in "AutocastCPU", "AutocastCUDA":
        implement(key, _autocast_kernel(rules, op, key))
    torch.library.register_fake(op, _fake.kernel(rules), lib=LIBRARY)
    torch.library.register_vmap(op, _batching.vmap_rule(rules), lib=LIBRARY)
    register_flop_formula(packet, get_raw=True)(lambda *inputs, out_val: rules.flops(*inputs))
    return op


def _backend_kernel(rules: Rules) -> Callable[..., Any]:
    def kernel(*inputs: Any) -> Any:
        if not torch.is_grad_enabled() and not forward_ad._is_fwd_grad_enabled():
            return rules.launch(*inputs)
        # Autograd has had its turn, or is shut out.
        with torch.no_grad(), forward_ad._set_fwd_grad_enabled(False):
            return rules.launch(*inputs)

    return kernel


def _autocast_kernel(rules: Rules, op: Any, key: str) -> Callable[..., Any]:
    """A traced graph calls the op itself, perhaps under an autocast that the trace never saw."""
    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))

    def kernel(*inputs: Any) -> Any:
        tensors = rules.tensors(inputs)
        for place in () if any_complex(tensors) else rules.factors(*inputs):
            tensors[place] = autocast(tensors[place])
        with torch._C._ExcludeDispatchKeyGuard(keys):
            return op(*rules.with_tensors(inputs, tensors))

    return kernel
