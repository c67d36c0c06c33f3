"""What two plugins, or a plugin and ckreg, may not both bring."""

import gc
from collections.abc import Iterable, Iterator

from ckreg import _names
from ckreg.contracts._elementwise import OPS
from ckreg.contracts._targets import built_in_target
from ckreg.memory._dtypes import SPELLINGS
from ckreg.registry._loading import Plugin

_RESERVED = {*OPS, *SPELLINGS, "gated", "gate", "ragged_k", "add_scale"}

Claim = tuple[str, str]  # a name space, and a name in it


def _claims(plugin: Plugin) -> Iterator[tuple[Claim, str]]:
    """Each with the words for it. Dtypes and activations are both features, so they share names."""
    for instance in plugin.instances:
        yield ("id", instance.id), f"the id {instance.id}"
    for family in plugin.families:
        yield ("family", family), f"the family {family}"
    for kind in dict.fromkeys(problem.operation.kind for problem in plugin.operations):
        yield ("operation", kind), f"the operation {kind}"
    for dtype in plugin.dtypes:
        yield ("feature", dtype.name), f"the dtype {dtype.name}"
        if str(dtype.numpy) != dtype.name:  # or an array of it would have two names
            yield ("feature", str(dtype.numpy)), f"the type {dtype.numpy} of the dtype {dtype.name}"
    for activation in plugin.activations:
        yield ("feature", activation.name), f"the activation {activation.name}"
    for target in plugin.targets:
        yield ("target", target.name), f"the target {target}"


def clash(new: Plugin, built_in: Plugin, plugins: Iterable[Plugin]) -> str | None:
    ours, claims = dict(_claims(built_in)), dict[Claim, str]()
    for claim, words in _claims(new):
        space, name = claim
        reserved = name in _RESERVED if space == "feature" else claim in ours
        if reserved or claim in ours or (space == "target" and built_in_target(name)):
            return f"{words} is built into ckreg"
        if claim in claims:
            return f"{words} is given twice"
        claims[claim] = words
    for old in plugins:
        taken = [claims[claim] for claim, _ in _claims(old) if claim in claims]
        if taken := taken + ["its name"] * (old.name == new.name and not old.error):
            return f"{taken[0]} is already used by the plugin {old.name} ({old.origin})"
    if _stored_otherwise(new):
        gc.collect()  # a registry that nothing uses may linger in a cycle
    return _stored_otherwise(new)


def _stored_otherwise(new: Plugin) -> str | None:
    """Tensors of every registry share one table of sizes."""
    own = {dtype.name: dtype for dtype in new.dtypes}
    for old in (plugin for registry in _names.registries() for plugin in registry.plugins):
        for dtype in old.dtypes:
            if own.get(dtype.name, dtype) != dtype:
                return f"the dtype {dtype.name} is another type in the plugin {old.name}"
    return None
