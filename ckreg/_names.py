"""The dtypes, targets and activations that plugins have added.

An argument is made without a registry, so a name is known in the whole process for as long as some
registry holds its plugin.
"""

import contextlib
import contextvars
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Literal

Kind = Literal["dtypes", "targets", "activations"]

# Set from above, to load the installed plugins for a name that is met before any registry is made.
load_installed: Callable[[], object] = lambda: None  # noqa: E731

_registries: dict[int, weakref.ref[Any]] = {}
_loading = contextvars.ContextVar("loading", default=False)


def publish(registry: Any) -> None:
    """Its names outrank those of registries that changed earlier."""
    key = id(registry)
    _registries.pop(key, None)
    _registries[key] = weakref.ref(registry, lambda _: _registries.pop(key, None))


@contextlib.contextmanager
def loading_plugins() -> Iterator[None]:
    token = _loading.set(True)
    try:
        yield
    finally:
        _loading.reset(token)


def registries() -> list[Any]:
    return [each for held in _registries.copy().values() if (each := held()) is not None]


def added(kind: Kind) -> dict[str, Any]:
    if not _registries and not _loading.get():
        load_installed()
    plugins = [plugin for registry in registries() for plugin in registry.plugins]
    return {each.name: each for plugin in plugins for each in getattr(plugin, kind)}
