"""Says where ckreg keeps its files, and writes a file whole or not at all."""

import contextlib
import errno
import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from ckreg._errors import FileError


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Where to write a file or a folder, which takes the place of `path` if the block succeeds.
    A symbolic link is followed. A device or a pipe has nothing to keep, and is given as it is."""
    old = path.stat() if path.exists() else None
    if old and not stat.S_ISREG(old.st_mode):
        yield path
        return
    if old and not os.access(path, os.W_OK):  # a rename would not ask
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    target = Path(os.path.realpath(path))
    with tempfile.TemporaryDirectory(prefix=".ckreg-", dir=target.parent) as folder:
        draft = Path(folder, path.name)
        yield draft
        _sync(draft)
        if old:
            with contextlib.suppress(OSError):  # not every user or file system may set these
                draft.chmod(stat.S_IMODE(old.st_mode))
                os.chown(draft, -1, old.st_gid)
                os.chown(draft, old.st_uid, -1)
        draft.replace(target)


@contextlib.contextmanager
def saving(path: Path) -> Iterator[Path]:
    """As `replacing`, for a path that the user gave: a failure is a FileError that names it."""
    try:
        with replacing(path) as draft:
            yield draft
    except OSError as error:
        kept = "; the file is left as it was" * os.path.isfile(path)
        raise FileError(f"{path} cannot be written: {error.strerror or error}{kept}") from None


def _sync(path: Path) -> None:
    """Some file systems report a full disk only now, and a crash could keep just the new name."""
    if path.is_file():
        with path.open("r+b") as file:
            os.fsync(file)


def cache_folder() -> Path:
    try:
        folder = os.environ.get("CKREG_CACHE_DIR") or platformdirs.user_cache_dir("ckreg")
        return Path(folder).expanduser().absolute()
    except RuntimeError:  # a container's user may have no home, and so nowhere to write
        return Path(os.devnull, "CKREG_CACHE_DIR is not set")
