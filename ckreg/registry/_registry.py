"""Loads plugins, each whole or not at all, and records those that fail."""

import functools
import json
import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pluggy

from ckreg._errors import Error, PluginError
from ckreg._forks import delaying_forks
from ckreg.contracts._argument import Argument
from ckreg.contracts._family import Family, Instance
from ckreg.contracts._hooks import API_VERSION, Hooks
from ckreg.contracts._problem import Problem
from ckreg.files._documents import Document
from ckreg.operations import _plugin
from ckreg.registry._catalog import NAME, make_instances
from ckreg.registry._discovery import Source, find_plugins

_FALSE = ("", "0", "false", "no", "off")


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


class Registry:
    """The plugins of one process, and the instances and kinds of operation that they bring.

    `only` names the installed plugins to load (default: $CKREG_PLUGINS, or else all). With `strict`
    (default: $CKREG_STRICT), one that fails raises PluginError.
    """

    def __init__(self, only: Iterable[str] | None = None, *, strict: bool | None = None) -> None:
        if only is None and (setting := os.environ.get("CKREG_PLUGINS")) is not None:
            only = setting.replace(",", " ").split()
        if strict is None:
            strict = os.environ.get("CKREG_STRICT", "").lower() not in _FALSE
        self._lock = threading.Lock()
        self._keep([])
        self._discover([only] if isinstance(only, str) else only, strict)

    @delaying_forks()
    def register(self, plugin: object, name: str | None = None) -> Plugin:
        """Add a module, or any object with hooks, in this process. A failure always raises."""
        name = name or getattr(plugin, "__name__", type(plugin).__name__)
        version = str(getattr(plugin, "__version__", ""))
        record = _load(Source(name, version, "registered in process", lambda: plugin), True)
        with self._lock:
            if conflict := _conflict(record, self.plugins):
                raise PluginError(f"plugin {name}: {conflict}")
            self._keep([*(old for old in self.plugins if old.name != name), record])
        return record

    @delaying_forks()
    def unregister(self, name: str) -> None:
        with self._lock:
            if all(plugin.name != name for plugin in self.plugins):
                raise PluginError(f"no plugin is named {name!r}")
            self._keep([plugin for plugin in self.plugins if plugin.name != name])

    def _keep(self, plugins: Sequence[Plugin]) -> None:
        """Replace, never mutate, so that other threads can go on reading."""
        self.plugins = tuple(sorted(plugins, key=lambda plugin: (plugin.name, plugin.origin)))
        problems = [kind for plugin in (_built_in(), *self.plugins) for kind in plugin.operations]
        self.operations: Mapping[str, type[Problem]] = {p.operation.kind: p for p in problems}
        self.instances = tuple(each for plugin in self.plugins for each in plugin.instances)

    @delaying_forks()
    def _discover(self, only: Iterable[str] | None, strict: bool) -> None:
        wanted = None if only is None else set(only)
        sources = find_plugins() if wanted != set() else []
        records = [_load(s, strict) for s in sources if wanted is None or s.name in wanted]
        for name in sorted((wanted or set()) - {source.name for source in sources}):
            records.append(Plugin(name, "", "", error="it was asked for but is not installed"))
        # In a conflict, the plugin that bears its family's name keeps it.
        records.sort(key=lambda record: record.families != (record.name,))
        kept: list[Plugin] = []
        for record in records:
            if error := record.error or _conflict(record, kept):
                if strict:
                    raise PluginError(f"plugin {record.name}: {error}")
                record = Plugin(record.name, record.version, record.origin, error=error)
            kept.append(record)
        self._keep(kept)


@functools.cache
def _built_in() -> Plugin:
    """It is in every registry, so it is not among the plugins that come and go."""
    return _call_hooks(_plugin, Plugin("ckreg", "", "built in"))


def _conflict(new: Plugin, plugins: Iterable[Plugin]) -> str | None:
    ids = {instance.id for instance in new.instances}
    kinds = {problem.operation.kind for problem in new.operations}
    for problem in _built_in().operations:
        if problem.operation.kind in kinds:
            return f"the operation {problem.operation.kind} is built into ckreg"
    for old in plugins:
        taken = [
            *(f"the id {each.id}" for each in old.instances if each.id in ids),
            *(f"the family {name}" for name in old.families if name in new.families),
            *(
                f"the operation {p.operation.kind}"
                for p in old.operations
                if p.operation.kind in kinds
            ),
            *(["its name"] if old.name == new.name and not old.error else []),
        ]
        if taken:
            return f"{taken[0]} is already used by the plugin {old.name} ({old.origin})"
    return None


def _load(source: Source, strict: bool) -> Plugin:
    record = Plugin(source.name, source.version, source.origin)
    try:
        return _call_hooks(source.load(), record)
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        message = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        if strict:
            raise PluginError(f"plugin {source.name}: {message}") from error
        return replace(record, error=message)


def _call_hooks(plugin: object, record: Plugin) -> Plugin:
    version = getattr(plugin, "CKREG_API_VERSION", None)
    if version != API_VERSION:
        found = "is not set" if version is None else f"is {version!r}"
        raise PluginError(f"CKREG_API_VERSION {found}, and this ckreg needs {API_VERSION}")
    # A manager for each plugin, since one hook that raises loses every other plugin's result.
    manager = pluggy.PluginManager("ckreg")
    manager.add_hookspecs(Hooks)
    manager.register(plugin, record.name)
    manager.check_pending()
    if not manager.get_hookcallers(plugin):
        raise PluginError("it implements no hook; mark each with @ckreg.hookimpl")

    families: dict[str, type[Family]] = {}
    for family in _classes("ckreg_families", manager.hook.ckreg_families(), Family):
        name = getattr(family, "name", None)
        if not isinstance(name, str) or not NAME.fullmatch(name) or name in families:
            raise PluginError(f"{family.__name__}.name must be a unique word, and is {name!r}")
        for method in "is_supported_argument", "launch":
            if getattr(family, method) is getattr(Family, method):
                raise PluginError(f"{family.__name__} does not define {method}")
        families[name] = family
    operations = _classes("ckreg_operations", manager.hook.ckreg_operations(), Problem)
    catalog = manager.hook.ckreg_catalog()
    if catalog is None and families:
        raise PluginError("it has families, but no ckreg_catalog hook lists their instances")
    instances = [] if catalog is None else make_instances(_document(catalog), families, record.name)
    return replace(
        record, families=tuple(families), instances=tuple(instances), operations=tuple(operations)
    )


def _classes(hook: str, classes: Any, base: type) -> list[Any]:
    if classes is None:
        return []
    if not isinstance(classes, Iterable):
        raise PluginError(f"{hook} must return a list of subclasses of ckreg.{base.__name__}")
    classes = list(classes)
    for each in classes:
        if not (isinstance(each, type) and issubclass(each, base)):
            raise PluginError(f"{hook} gave {each!r}, not a subclass of ckreg.{base.__name__}")
        operation = getattr(each, "operation", None)
        if not (
            isinstance(operation, type)
            and issubclass(operation, Argument)
            and isinstance(getattr(operation, "kind", None), str)
        ):
            raise PluginError(
                f"{each.__name__}.operation must be a subclass of ckreg.Argument that sets `kind`"
            )
    return list(classes)


def _document(catalog: Any) -> Document:
    if isinstance(catalog, str | os.PathLike):
        return Document.read(catalog)
    return Document("ckreg_catalog()", json.dumps({"version": 1, "instances": catalog}).encode())
