"""Makes transformers' save_pretrained gather sharded experts, and describe quantized weights.

It offers no hook, and has replaced files by the time that it asks a module for its weights. So the
method itself is wrapped. Any other model passes straight through."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, distributed

from ckreg._errors import ArgumentError
from ckreg._forks import import_late
from ckreg.torch import _experts, _weights

VERSION = 1  # of what `describe` writes, and of the tensors that go with it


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
        groups = [m.group for m in self.modules() if _experts.is_parallel(m)]
        with _described(self, call):
            if not groups:
                return save(*call.args, **call.kwargs)
            return _save_gathered(self, save, call, list(dict.fromkeys(groups)))

    base.save_pretrained = save_pretrained


def describe(model: Any, state: dict[str, Tensor] | None) -> list[dict[str, Any]]:
    """The quantized weights that are to be saved, in groups that are stored alike."""
    groups: dict[tuple[Any, ...], list[str]] = {}
    for path, module, name in _weights.each(model):
        weight = _weights.read(module, name)
        if state is not None:
            values = state.get(path + module._suffix)
            if values is None or values.is_floating_point():
                continue
        with torch.no_grad():
            q = weight.map(module._part).quantized()
        block = None if q.format == "int8" else q.block
        scales = str(q.scales.dtype).removeprefix("torch.")
        facts = q.format, block, scales, q.zeros is not None, module._activations
        groups.setdefault(facts, []).append(path)
    fields = "format", "block", "scales", "zeros", "activations"
    return [dict(zip(fields, facts, strict=True), weights=paths) for facts, paths in groups.items()]


@contextlib.contextmanager
def _described(model: Any, call: inspect.BoundArguments) -> Iterator[None]:
    """Only what is saved has the description, so a configuration never outlives its truth."""
    if not (groups := describe(model, call.arguments.get("state_dict"))):
        yield
        return
    if getattr(model, "hf_quantizer", None) is not None:
        raise ArgumentError(
            "a checkpoint cannot hold both ckreg's weights and those of another quantizer; "
            "load the model with dequantize=True in its quantization_config, then quantize it"
        )
    call.arguments["save_original_format"] = False  # which would split values and not scales
    added = {
        "quantization_config": {"quant_method": "ckreg", "version": VERSION, "groups": groups},
        # Without ckreg, transformers only warns of the method, but refuses this.
        "experts_implementation": "ckreg",
    }
    fields = vars(model.config)
    before = {key: fields[key] for key in added if key in fields}
    fields.update(added)
    try:
        yield
    finally:
        for key in added:
            del fields[key]
        fields.update(before)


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
