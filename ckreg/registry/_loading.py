"""Calls one plugin's hooks, and checks what they give."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import pluggy

from ckreg._errors import PluginError
from ckreg.contracts._activations import Activation
from ckreg.contracts._argument import Argument
from ckreg.contracts._family import Family, Instance
from ckreg.contracts._hooks import API_VERSION, Hooks
from ckreg.contracts._problem import Problem
from ckreg.contracts._targets import Target
from ckreg.files._documents import Document
from ckreg.memory._dtypes import DType, checked
from ckreg.registry._catalog import NAME, make_instances

# Descriptions are read in lower case, and a target is part of an id.
_WORD = re.compile(r"[a-z][a-z0-9_]{0,63}")
_TARGET = re.compile(r"[a-z][a-z0-9_.+-]{0,63}")


@dataclass(frozen=True)
class Plugin:
    """What one plugin brought. If it failed, `error` says why and it brought nothing."""

    name: str
    version: str
    origin: str
    families: tuple[str, ...] = ()
    instances: tuple[Instance, ...] = field(default=(), repr=False)
    operations: tuple[type[Problem], ...] = ()
    error: str | None = None
    dtypes: tuple[DType, ...] = ()
    targets: tuple[Target, ...] = ()
    activations: tuple[Activation, ...] = ()


class Opened:
    """A plugin whose catalog is still to be read, since that may name another's target."""

    def __init__(self, plugin: object, record: Plugin) -> None:
        hooks = _hooks(plugin, record.name)
        self._families = _families(hooks.ckreg_families())
        self.record = replace(
            record,
            families=tuple(self._families),
            operations=tuple(_classes("ckreg_operations", hooks.ckreg_operations(), Problem)),
            dtypes=tuple(map(checked, _named("ckreg_dtypes", hooks.ckreg_dtypes(), DType))),
            targets=_targets(hooks.ckreg_targets()),
            activations=_activations(hooks.ckreg_activations()),
        )
        self._catalog = hooks.ckreg_catalog()
        if self._catalog is None and self._families:
            raise PluginError("it has families, but no ckreg_catalog hook lists their instances")

    def with_instances(self, others: Iterable[Plugin]) -> Plugin:
        record = self.record
        if self._catalog is None:
            return record
        targets = {each.name: each for plugin in (*others, record) for each in plugin.targets}
        made = make_instances(_document(self._catalog), self._families, record.name, targets)
        for family in (each.implementation for each in made):
            _check_operation(family, type(family).__name__)
        return replace(record, instances=tuple(made))


def _hooks(plugin: object, name: str) -> Any:
    version = getattr(plugin, "CKREG_API_VERSION", None)
    if version != API_VERSION:
        found = "is not set" if version is None else f"is {version!r}"
        raise PluginError(f"CKREG_API_VERSION {found}, and this ckreg needs {API_VERSION}")
    # A manager for each plugin, since one hook that raises loses every other plugin's result.
    manager = pluggy.PluginManager("ckreg")
    manager.add_hookspecs(Hooks)
    manager.register(plugin, name)
    manager.check_pending()
    if not manager.get_hookcallers(plugin):
        raise PluginError("it implements no hook; mark each with @ckreg.hookimpl")
    return manager.hook


def _families(given: Any) -> Mapping[str, type[Family]]:
    families: dict[str, type[Family]] = {}
    for family in _classes("ckreg_families", given, Family):
        name = getattr(family, "name", None)
        if not isinstance(name, str) or not NAME.fullmatch(name) or name in families:
            raise PluginError(f"{family.__name__}.name must be a unique word, and is {name!r}")
        for method in "is_supported_argument", "launch":
            if getattr(family, method) is getattr(Family, method):
                raise PluginError(f"{family.__name__} does not define {method}")
        if isinstance(features := family.features, str):
            raise PluginError(f"{family.__name__}.features must be a tuple, as in ({features!r},)")
        families[name] = family
    return families


def _classes(hook: str, classes: Any, base: type) -> list[Any]:
    if classes is None:
        return []
    if not isinstance(classes, Iterable):
        raise PluginError(f"{hook} must return a list of subclasses of ckreg.{base.__name__}")
    classes = list(classes)
    for each in classes:
        if not (isinstance(each, type) and issubclass(each, base)):
            raise PluginError(f"{hook} gave {each!r}, not a subclass of ckreg.{base.__name__}")
        if base is not Family or hasattr(each, "operation"):  # or else each object sets its own
            _check_operation(each, each.__name__)
    return list(classes)


def _check_operation(owner: object, name: str) -> None:
    operation = getattr(owner, "operation", None)
    if not (
        isinstance(operation, type)
        and issubclass(operation, Argument)
        and isinstance(getattr(operation, "kind", None), str)
    ):
        raise PluginError(f"{name}.operation must be a subclass of ckreg.Argument that sets `kind`")


def _named(hook: str, given: Any, kind: type, spelling: re.Pattern[str] = _WORD) -> tuple[Any, ...]:
    if given is None:
        return ()
    if not isinstance(given, Iterable):
        raise PluginError(f"{hook} must return a list of ckreg.{kind.__name__}")
    items = tuple(given)
    for each in items:
        if not isinstance(each, kind):
            raise PluginError(f"{hook} gave {each!r}, not a ckreg.{kind.__name__}")
    for name in (each.name for each in items):
        if not (isinstance(name, str) and spelling.fullmatch(name)):
            raise PluginError(f"{hook} gave the name {name!r}; expected a word in lower case")
    return items


def _targets(given: Any) -> tuple[Target, ...]:
    targets = _named("ckreg_targets", given, Target, _TARGET)
    for target in targets:
        if target.device not in ("cpu", "cuda"):
            raise PluginError(f"the target {target} is for {target.device!r}; allowed: cpu, cuda")
        if target.present is not None and not callable(target.present):
            raise PluginError(f"the target {target} needs a function of a device as `present`")
    return targets


def _activations(given: Any) -> tuple[Activation, ...]:
    activations = _named("ckreg_activations", given, Activation)
    for each in activations:
        if not callable(each.reference):
            raise PluginError(f"the activation {each.name} needs a function as `reference`")
    return activations


def _document(catalog: Any) -> Document:
    if isinstance(catalog, str | os.PathLike):
        return Document.read(catalog)
    return Document("ckreg_catalog()", json.dumps({"version": 1, "instances": catalog}).encode())
