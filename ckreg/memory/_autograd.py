"""torch's autograd cannot see a launch, so nothing that it follows may take part in one."""

import operator
import sys
from collections.abc import Sequence
from typing import Any

from ckreg._errors import ArgumentError

_requires_grad = operator.attrgetter("requires_grad")


def is_watching() -> Any:
    """Whether torch follows even tensors that require no gradient, for tangents or a trace."""
    torch = sys.modules["torch"]
    return (
        (torch.autograd.forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled())
        or torch.utils._python_dispatch._is_in_torch_dispatch_mode
        or torch._C._is_tracing()
    )


def refuse_gradients(names: Sequence[str], tensors: Sequence[Any]) -> None:
    torch = sys.modules["torch"]
    if torch.is_grad_enabled() and any(map(_requires_grad, tensors)):
        name = names[list(map(_requires_grad, tensors)).index(True)]
        raise ArgumentError(
            f"{name} requires a gradient, which this call would lose; "
            "use ckreg.torch, detach it or call under torch.no_grad()"
        )
    if is_watching():
        if torch.jit.is_tracing():
            raise ArgumentError("torch.jit.trace cannot record a ckreg launch")
        if _is_recording_a_graph():
            raise ArgumentError(
                "make_fx, torch.export and fake tensors cannot record a plain ckreg launch; "
                "use ckreg.torch"
            )
        if not torch._C._is_fwd_grad_enabled():  # as inside an operator, which has its own rule
            return
        for name, tensor in zip(names, tensors, strict=True):
            if torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
                raise ArgumentError(f"{name} has a tangent, which this call would lose; detach it")


def _is_recording_a_graph() -> bool:
    torch = sys.modules["torch"]
    keys = torch._C._TorchDispatchModeKey
    early = torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
    return early or any(map(torch._C._get_dispatch_mode, (keys.PROXY, keys.FAKE, keys.FUNCTIONAL)))


def mark_written(tensors: Sequence[Any]) -> None:
    """So that a backward pass that saved their old values fails, as after any in-place change."""
    sys.modules["torch"]._C._increment_version(tensors)
