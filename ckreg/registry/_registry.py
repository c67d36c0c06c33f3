"""Loads plugins, each whole or not at all, and records those that fail."""

import functools
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from ckreg import _names
from ckreg._errors import Error, PluginError
from ckreg._forks import delaying_forks
from ckreg.contracts._activations import Activation
from ckreg.contracts._problem import Problem
from ckreg.contracts._targets import Target
from ckreg.memory._dtypes import DType, learn
from ckreg.operations import _plugin
from ckreg.registry._clashes import clash
from ckreg.registry._discovery import Source, find_plugins
from ckreg.registry._loading import Opened, Plugin

T = TypeVar("T")
_FALSE = ("", "0", "false", "no", "off")


class Registry:
    """The plugins of one process, and the instances, operations and names that they bring.

    `only` names the installed plugins to load (default: $CKREG_PLUGINS, or else all). With `strict`
    (default: $CKREG_STRICT), one that fails raises PluginError.
    """

    def __init__(self, only: Iterable[str] | None = None, *, strict: bool | None = None) -> None:
        if only is None and (setting := os.environ.get("CKREG_PLUGINS")) is not None:
            only = setting.replace(",", " ").split()
        if strict is None:
            strict = os.environ.get("CKREG_STRICT", "").lower() not in _FALSE
        self._lock = threading.Lock()
        self._discover([only] if isinstance(only, str) else only, strict)

    @delaying_forks()
    def register(self, plugin: object, name: str | None = None) -> Plugin:
        """Add a module, or any object with hooks, in this process. A failure always raises."""
        name = name or getattr(plugin, "__name__", type(plugin).__name__)
        version = str(getattr(plugin, "__version__", ""))
        opened = _open(Source(name, version, "registered in process", lambda: plugin), True)
        record = _finish(opened, self.plugins, True)
        with self._lock:
            if conflict := clash(record, _built_in(), self.plugins):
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
        plugins = sorted(plugins, key=lambda plugin: (plugin.name, plugin.origin))
        for dtype in (each for plugin in plugins for each in plugin.dtypes):
            learn(dtype)
        everyone = _built_in(), *plugins

        def by_name(kind: _names.Kind) -> dict[str, Any]:
            return {each.name: each for plugin in everyone for each in getattr(plugin, kind)}

        self.dtypes: Mapping[str, DType] = by_name("dtypes")
        self.targets: Mapping[str, Target] = by_name("targets")
        self.activations: Mapping[str, Activation] = by_name("activations")
        problems = [kind for plugin in everyone for kind in plugin.operations]
        self.operations: Mapping[str, type[Problem]] = {p.operation.kind: p for p in problems}
        instances = (each for plugin in plugins for each in plugin.instances)
        self.instances = tuple(each for each in instances if each.target.name in self.targets)
        self.plugins: tuple[Plugin, ...] = tuple(plugins)
        _names.publish(self)

    @delaying_forks()
    def _discover(self, only: Iterable[str] | None, strict: bool) -> None:
        wanted = None if only is None else set(only)
        sources = find_plugins() if wanted != set() else []
        opened = [_open(s, strict) for s in sources if wanted is None or s.name in wanted]
        others = [each.record for each in reversed(opened) if isinstance(each, Opened)]
        records = [_finish(each, others, strict) for each in opened]
        for name in sorted((wanted or set()) - {source.name for source in sources}):
            records.append(Plugin(name, "", "", error="it was asked for but is not installed"))
        # In a conflict, the plugin that bears its family's name keeps it.
        records.sort(key=lambda record: record.families != (record.name,))
        kept: list[Plugin] = []
        for record in records:
            if error := record.error or clash(record, _built_in(), kept):
                if strict:
                    raise PluginError(f"plugin {record.name}: {error}")
                record = Plugin(record.name, record.version, record.origin, error=error)
            kept.append(record)
        self._keep(kept)


@functools.cache
def _built_in() -> Plugin:
    """It is in every registry, so it is not among the plugins that come and go."""
    return Opened(_plugin, Plugin("ckreg", "", "built in")).record


def _open(source: Source, strict: bool) -> Opened | Plugin:
    record = Plugin(source.name, source.version, source.origin)
    return _contained(lambda: Opened(source.load(), record), record, strict)


def _finish(opened: Opened | Plugin, others: Iterable[Plugin], strict: bool) -> Plugin:
    if isinstance(opened, Plugin):
        return opened
    record = Plugin(opened.record.name, opened.record.version, opened.record.origin)
    return _contained(lambda: opened.with_instances(others), record, strict)


def _contained(step: Callable[[], T], record: Plugin, strict: bool) -> T | Plugin:
    """What a step that runs a plugin's code gives, or else the plugin's record with its failure."""
    try:
        with _names.loading_plugins():
            return step()
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        message = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        if strict:
            raise PluginError(f"plugin {record.name}: {message}") from error
        return replace(record, error=message)
