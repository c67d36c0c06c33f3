"""Makes transformers' save_pretrained gather sharded experts, and refuse int8 ones.

It offers no hook, and has replaced files by the time that it asks a module for its weights. So the
method itself is wrapped. A model without such experts passes straight through."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed

from ckreg._errors import ArgumentError
from ckreg._forks import import_late
from ckreg.torch import _experts


def is_sharded(x: Any) -> bool:
    dtensors = sys.modules.get("torch.distributed.tensor")
    return dtensors is not None and isinstance(x, dtensors.DTensor)


@functools.cache
def guard_save_pretrained() -> None:
    base = import_late("transformers.modeling_utils").PreTrainedModel
    save = base.save_pretrained

    @functools.wraps(save)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(self, "_hf_peft_config_loaded", False):  # which saves only the adapter
            return save(self, *args, **kwargs)
        call = inspect.signature(save).bind(self, *args, **kwargs)
        _refuse_int8(self, call.arguments.get("state_dict"))
        groups = [m.group for m in self.modules() if _experts.is_parallel(m)]
        if not groups:
            return save(self, *args, **kwargs)
        return _save_gathered(self, save, call, list(dict.fromkeys(groups)))

    base.save_pretrained = save_pretrained


def _refuse_int8(model: Any, state: dict[str, Tensor] | None) -> None:
    for path, module in model.named_modules():
        for name in _experts.projections(module):
            if not _experts.is_quantized(module, name):
                continue
            saved = getattr(module, name, None) if state is None else state.get(f"{path}.{name}")
            if getattr(saved, "dtype", None) == torch.int8:
                raise ArgumentError(
                    f"from_pretrained would take the int8 codes of {path}.{name} for weights; "
                    "save the original model, or this one's state_dict() with torch.save"
                )


def _save_gathered(
    model: Any, save: Callable[..., Any], call: inspect.BoundArguments, groups: list[Any]
) -> Any:
    state = call.arguments.get("state_dict")
    state = model.state_dict() if state is None else state
    if not any(map(is_sharded, state.values())):  # the caller has gathered them
        return save(*call.args, **call.kwargs)

    for group in groups:
        _meet(group or distributed.group.WORLD)
    writes, whole = model.should_save_on_this_rank(call.arguments.get("is_main_process", True)), {}
    for key, x in state.items():
        gathered = x.full_tensor() if is_sharded(x) else x
        if writes:
            whole[key] = x if gathered is x else gathered.cpu()
    call.arguments["state_dict"] = whole
    model.state_dict = lambda: whole  # a model with a quantizer ignores the argument
    try:
        return save(*call.args, **call.kwargs) if writes else None
    finally:
        del model.state_dict
        for group in groups:
            distributed.barrier(group)


def _meet(group: Any) -> None:
    """Waits for every rank, outside the collectives. If only the first had come, its gather would
    pair with whatever the others send next."""
    store, ranks = distributed.distributed_c10d._get_process_group_store(group), group.size()
    meeting, place = divmod(store.add("ckreg/savers", 1) - 1, ranks)
    complete = f"ckreg/savers/{meeting}"
    if place == ranks - 1:
        store.set(complete, "")
    try:
        store.wait([complete], store.timeout / 2)  # so that this is heard before the others give up
    except RuntimeError as error:
        store.add("ckreg/savers", -1)
        raise ArgumentError(
            "every rank must call save_pretrained, since each holds some of the experts"
        ) from error
