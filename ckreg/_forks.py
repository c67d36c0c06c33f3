"""Keeps a fork from copying a lock that another thread holds.

A child has only the thread that forked, so it would wait for ever on the lock of a module that was
being imported, or on one of SQLite's, the BLAS's or ours. Such work is done in `delaying_forks`.
"""

import contextlib
import importlib

# The latest fork handler runs first. logging's must follow ours, since it takes a lock that the
# imports which we wait for may need.
import logging  # noqa: F401
import os
import threading
from collections.abc import Iterator
from types import ModuleType

_MOST_SECONDS = 60  # the work may itself be waiting for the thread that forks

_changed = threading.Condition()
_working: set[int] = set()
_forking: set[int] = set()


@contextlib.contextmanager
def delaying_forks() -> Iterator[None]:
    """Another thread's fork waits until the block ends. Blocks nest, and do not exclude each
    other. Take a lock inside the block, never around it."""
    thread = threading.get_ident()
    if thread in _working:
        yield
        return
    try:
        with _changed:
            _changed.wait_for(lambda: _forking <= {thread})  # or busy threads could starve a fork
            _working.add(thread)
        yield
    finally:
        with _changed:
            _working.discard(thread)
            _changed.notify_all()


_imported: set[str] = set()


def import_late(name: str) -> ModuleType:
    """A module that is optional, or too slow to import with ckreg."""
    if name in _imported:
        return importlib.import_module(name)
    with delaying_forks():
        module = importlib.import_module(name)
    _imported.add(name)
    return module


def _before_fork() -> None:
    with _changed:
        _forking.add(threading.get_ident())
        _changed.notify_all()
        _changed.wait_for(lambda: _working <= _forking, _MOST_SECONDS)


def _in_parent() -> None:
    with _changed:
        _forking.discard(threading.get_ident())
        _changed.notify_all()


def _in_child() -> None:
    global _changed
    _changed = threading.Condition()
    _working.intersection_update({threading.get_ident()})
    _forking.clear()


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
