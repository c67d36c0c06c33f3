"""Adds behaviour to a module of another library, for which torch has no hook."""

import functools
from typing import Any


def extend(module: Any, mixin: type) -> None:
    """Its class becomes a subclass of the same name, which can still be copied and pickled."""
    if not isinstance(module, mixin):
        module.__class__ = extended(module.__class__, mixin)


def original(kind: type) -> Any:
    return vars(kind).get("_extends", kind)


@functools.cache
def extended(base: Any, mixin: type) -> Any:
    def reduce(self: Any, _protocol: int) -> tuple[Any, ...]:
        return _blank, (base, mixin), self.__getstate__()

    members = {"_extends": base, "__reduce_ex__": reduce, "__module__": base.__module__}
    return type(base.__name__, (mixin, base), members)


def _blank(base: type, mixin: type) -> Any:
    return object.__new__(extended(base, mixin))
