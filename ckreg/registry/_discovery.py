"""Finds the installed plugins without importing them."""

import functools
import importlib
import importlib.metadata
import importlib.util
import pkgutil
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ckreg._errors import PluginError

_GROUP = "ckreg"
_BUNDLE = "ckreg_bundled"


@dataclass(frozen=True)
class Source:
    name: str
    version: str
    origin: str
    load: Callable[[], object]


def find_plugins() -> list[Source]:
    """Sorted by name and origin. A plugin installed on its own replaces its bundled copy."""
    installed = list(_installed())
    names = {source.name for source in installed}
    bundled = [source for source in _bundled() if source.name not in names]
    return sorted(installed + bundled, key=lambda source: (source.name, source.origin))


def _installed() -> Iterator[Source]:
    # pluggy's loader stops at the first broken package and drops repeated names in silence.
    seen = set()
    for distribution in importlib.metadata.distributions():
        try:
            entries = distribution.entry_points.select(group=_GROUP)
        except (TypeError, ValueError) as error:
            yield from _unreadable(distribution, error)
            continue
        if not entries:
            continue
        package, version = _identity(distribution)
        if package in seen:  # further along sys.path, so hidden from imports too
            continue
        seen.add(package)
        for entry in entries:
            yield Source(entry.name, version, package, entry.load)


def _unreadable(
    distribution: importlib.metadata.Distribution, cause: Exception
) -> Iterator[Source]:
    def fail() -> object:
        raise PluginError(f"its entry_points.txt is malformed: {cause}")

    if not isinstance(cause, UnicodeError) and f"[{_GROUP}]" in (
        distribution.read_text("entry_points.txt") or ""
    ):
        package, version = _identity(distribution)
        yield Source(package, version, package, fail)


def _identity(distribution: importlib.metadata.Distribution) -> tuple[str, str]:
    """The name and the version, which an interrupted uninstall may have removed."""
    fields = distribution.metadata.json
    name, version = str(fields.get("name", "unknown")), str(fields.get("version", ""))
    return re.sub(r"[-_.]+", "-", name).lower(), version


def _bundled() -> Iterator[Source]:
    spec = importlib.util.find_spec(_BUNDLE)
    if spec is None:
        return
    version = importlib.metadata.version("ckreg")
    for module in pkgutil.iter_modules(spec.submodule_search_locations):
        load = functools.partial(importlib.import_module, f"{_BUNDLE}.{module.name}")
        yield Source(module.name.removeprefix("ckreg_"), version, "bundled with ckreg", load)
