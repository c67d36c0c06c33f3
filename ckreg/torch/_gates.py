"""Recognises what a module of experts does between its projections, as ckreg spells it."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn.modules import module as every_module

from ckreg._errors import ArgumentError
from ckreg.operations.expert_layer._nonlinearity import evaluate, parse

Spelling = tuple[str | float, ...]

# By exact class, since a subclass may compute something else.
_ACTIVATIONS: dict[str, Spelling] = {
    "torch.nn.modules.activation.ReLU": ("relu",),
    "torch.nn.modules.activation.SiLU": ("silu",),
    "transformers.activations.SiLUActivation": ("silu",),
    "transformers.activations.GELUActivation": ("gelu",),
    "transformers.activations.GELUTanh": ("fast_gelu",),
    "transformers.activations.NewGELUActivation": ("fast_gelu",),
    "transformers.activations.QuickGELUActivation": ("silu", "alpha", 1.702),
    "transformers.activations.ReLUSquaredActivation": ("relu", "square"),
}


def usual(module: Any) -> Spelling:
    """An activation alone, or as transformers' default gate. It is empty for any other."""
    if not getattr(module, "has_gate", True):
        return _activation(module)
    if hasattr(module, "_apply_gate") and (
        "_apply_gate" in module.__dict__
        or _full_name(type(module)._apply_gate)
        != "transformers.integrations.moe._default_apply_gate"
    ):
        return ()
    return _gated(module)


def _activation(module: Any) -> Spelling:
    act_fn = getattr(module, "act_fn", None)
    if act_fn is torch.nn.functional.silu:
        return ("silu",)
    spelling = _ACTIVATIONS.get(_full_name(type(act_fn)), ())
    return () if not spelling or _is_watched(act_fn) else spelling


def _gated(module: Any, clamp: str = "") -> Spelling:
    if not (activation := _activation(module)):
        return ()
    limit = (clamp, module.limit) if clamp and module.limit is not None else ()
    return "gated", activation[0], "halves", *activation[1:], *limit


def _like_gpt_oss(order: str, limit: float, alpha: float) -> Spelling:
    return "gated", "silu", order, "clamp", limit, "alpha", alpha, "shift", 1


def _softcapped(module: Any) -> Spelling:
    act_fn, home = module.act_fn, type(module)._apply_gate.__module__
    parts = act_fn, act_fn.gate_softcap, act_fn.up_softcap
    if any(type(part).__module__ != home or _is_watched(part) for part in parts):
        return ()
    return "gated", "silu", "halves", "softcap", parts[1].softcap, parts[2].softcap


# By the model of transformers whose `_apply_gate` it is.
_OWN_GATES: dict[str, Callable[[Any], Spelling]] = {
    "beam": _gated,
    "deepseek_v4": lambda m: _gated(m, "clamp"),
    **dict.fromkeys(["bailing_hybrid", "step3p7"], lambda m: _gated(m, "clamp_after")),
    **dict.fromkeys(
        ["glm5_next", "hy_v4", "hy_v4_vl"],
        lambda m: ("gated", "silu", "halves", "clamp", m.swiglu_limit),
    ),
    "gpt_oss": lambda m: _like_gpt_oss("interleaved", m.limit, m.alpha),
    "openai_privacy_filter": lambda m: _like_gpt_oss("halves", m.limit, m.alpha),
    "minimax_m3_vl": lambda m: _like_gpt_oss("halves", m.swiglu_limit, m.swiglu_alpha),
    **dict.fromkeys(["inkling2", "inkling2_loop"], _softcapped),
}
_tried: weakref.WeakKeyDictionary[Any, tuple[Spelling, bool]] = weakref.WeakKeyDictionary()


def own(module: Any) -> Spelling:
    """The gate that one of transformers' models defines for itself. Another release may define it
    otherwise, so each module's is tried once beside what we take it for."""
    if not getattr(module, "has_gate", True) or "_apply_gate" in module.__dict__:
        return ()
    home = getattr(getattr(type(module), "_apply_gate", None), "__module__", "")
    if not (read := _OWN_GATES.get(home.removeprefix("transformers.models.").partition(".")[0])):
        return ()
    try:
        spelling = read(module)
    except AttributeError:
        return ()
    if not all(isinstance(word, str | int | float) for word in spelling):
        return ()
    if (tried := _tried.get(module)) is None or tried[0] != spelling:
        tried = _tried[module] = spelling, _agrees(module, spelling)
    return spelling if tried[1] else ()


def _agrees(module: Any, spelling: Spelling) -> bool:
    try:
        f = parse(spelling)
    except ArgumentError:
        return False
    sizes = 2.0 ** np.arange(-3, 11, 0.5)
    gate, up = np.meshgrid(*[np.concatenate([-sizes, sizes])] * 2)
    pairs = np.stack([gate, up], 1 if f.gate == "halves" else 2).reshape(len(gate), -1)
    theirs = module._apply_gate(torch.from_numpy(pairs)).detach().numpy()
    with np.errstate(all="ignore"):
        ours, _ = evaluate(f, pairs, 0.0, 0.0)
    # Some compute in float32 whatever they are given.
    return theirs.shape == ours.shape and np.allclose(theirs, ours, rtol=1e-5, atol=1e-6)


def _is_watched(act_fn: Any) -> bool:
    """Whether calling it would run more than its class's forward."""
    return bool(
        act_fn._forward_hooks
        or act_fn._forward_pre_hooks
        or every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or "forward" in act_fn.__dict__
    )


def _full_name(defined: Any) -> str:
    return f"{defined.__module__}.{defined.__name__}"
