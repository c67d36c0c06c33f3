"""Every error that ckreg raises on purpose."""

import contextlib
from collections.abc import Iterator


class Error(Exception):
    """The base of ckreg's errors."""


class ArgumentError(Error, ValueError):
    """A shape, device, option or overlap that the operation does not allow."""


class ArgumentTypeError(ArgumentError, TypeError):
    """A dtype or a kind of object that the operation does not allow."""


class UnsupportedError(Error, ValueError):
    """The instance, or every instance, refuses the problem."""


class FileError(Error, ValueError):
    """A mistake in a description or a catalog, or a file that cannot be read or written."""


class PluginError(Error):
    """A plugin that cannot be loaded."""


class LaunchError(Error, RuntimeError):
    """A failure that the device reported."""


class OutOfMemoryError(Error, MemoryError):
    """A result or a workspace that does not fit."""


def is_out_of_memory(error: BaseException) -> bool:
    """torch, the GPU runtimes and the loader of modules say so only in their text."""
    phrases = "out of memory", "can't allocate memory", "cannot allocate memory", "failed to map"
    if isinstance(error, RuntimeError | ImportError | OSError):
        return any(phrase in str(error).lower() for phrase in phrases)
    return isinstance(error, MemoryError)


@contextlib.contextmanager
def needing_memory(what: str) -> Iterator[None]:
    """Turns any library's failure to allocate into OutOfMemoryError."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OutOfMemoryError) or not is_out_of_memory(error):
            raise
        cause = f": {error}" if str(error) else ""
        raise OutOfMemoryError(f"{what} needs more memory than is free{cause}") from None
