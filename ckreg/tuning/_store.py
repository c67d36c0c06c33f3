"""The winners of tuning, in an SQLite file that any number of processes share.

Every later release must open version 1 of the file and of its export, and find the same entries.
"""

import contextlib
import fcntl
import functools
import os
import sqlite3
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated

import msgspec

from ckreg._errors import FileError
from ckreg._forks import delaying_forks
from ckreg.files._writing import cache_folder, replacing
from ckreg.tuning._keys import Key

VERSION = 1
_APPLICATION_ID = int.from_bytes(b"ckrg")
_LOCK_SECONDS = 20
_SCHEMA = f"""
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {VERSION};
CREATE TABLE choices (
    device TEXT NOT NULL,
    operation TEXT NOT NULL,
    dtypes TEXT NOT NULL,
    layouts TEXT NOT NULL,
    options TEXT NOT NULL,
    sizes TEXT NOT NULL,
    instance TEXT NOT NULL,
    plugin_version TEXT NOT NULL,
    seconds REAL NOT NULL,
    PRIMARY KEY (device, operation, dtypes, layouts, options, sizes)
) WITHOUT ROWID;
"""


class Entry(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    device: str  # the model
    operation: str
    dtypes: str
    layouts: str
    options: str
    sizes: str
    instance: str
    plugin_version: str
    seconds: Annotated[float, msgspec.Meta(ge=0)]  # of the very problem that was tuned
    untuned_seconds: Annotated[float, msgspec.Meta(ge=0)] | None = None  # of the estimated choice

    @property
    def key(self) -> tuple[str, Key]:
        return self.device, Key(self.operation, self.dtypes, self.layouts, self.options, self.sizes)


_COLUMNS = ", ".join(Entry.__struct_fields__)
Choices = dict[tuple[str, Key], Entry]


class Store:
    """`choices` and `remember` serve launches, so they warn, once, where the others raise."""

    changes = 0  # made by this process, to any store

    def __init__(self, path: Path) -> None:
        self.path = path
        self._loaded: tuple[object, Choices] = (None, {})
        self._unsaved: Choices = {}
        self._warned = False

    def choices(self) -> Choices:
        """The file is read again only when it has changed."""
        try:
            status = self.path.stat()
        except OSError:
            return self._unsaved
        stamp = status.st_ino, status.st_size, status.st_mtime_ns, Store.changes
        seen, choices = self._loaded
        if stamp != seen:
            try:
                choices = {entry.key: entry for entry in self.entries()} | self._unsaved
            except FileError as error:
                choices = self._unsaved
                self._warn(f"{error}. Choices are estimated instead")
            self._loaded = stamp, choices
        return choices

    def remember(self, entry: Entry) -> bool:
        """Whether it reached the file. If not, it still serves this process."""
        try:
            self.add([entry])
        except FileError as error:
            self._unsaved = self._unsaved | {entry.key: entry}
            Store.changes += 1
            self._warn(f"{error}. Tuning lasts only as long as this process")
        return entry.key not in self._unsaved

    def entries(self) -> list[Entry]:
        if not os.path.exists(self.path):
            return []
        with self._transaction(writing=False) as database:
            return _read_entries(database)

    def add(self, entries: Iterable[Entry]) -> None:
        """All or none. Each replaces any entry with its key."""
        added = {entry.key: entry for entry in entries}
        marks = ", ".join("?" for _ in Entry.__struct_fields__)
        with self._transaction(writing=True) as database:
            if "untuned_seconds" not in _columns(database):  # optional, so the version stays
                database.execute("ALTER TABLE choices ADD COLUMN untuned_seconds REAL")
            database.executemany(
                f"INSERT OR REPLACE INTO choices ({_COLUMNS}) VALUES ({marks})",
                map(msgspec.structs.astuple, added.values()),
            )
        self._unsaved = {key: each for key, each in self._unsaved.items() if key not in added}
        Store.changes += 1

    def clear(self) -> int:
        """Returns how many entries the file had."""
        count = 0
        if os.path.exists(self.path):
            with self._transaction(writing=True) as database:
                count = database.execute("DELETE FROM choices").rowcount
        self._unsaved = {}
        Store.changes += 1
        return count

    def _warn(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    @contextlib.contextmanager
    def _transaction(self, writing: bool) -> Iterator[sqlite3.Connection]:
        """A connection lasts for one transaction, so that threads and forks never share one."""
        try:
            with delaying_forks(), contextlib.closing(self._connect(writing)) as database:
                database.row_factory = sqlite3.Row
                database.execute("BEGIN IMMEDIATE" if writing else "BEGIN")
                self._check(database)
                if writing:
                    _read_entries(database)  # never add to a file that cannot be read back
                yield database
                database.execute("COMMIT")
        except (OSError, sqlite3.Error) as error:
            if isinstance(error, sqlite3.Error) and _is_damage(error):
                raise self._damaged(str(error)) from None
            cause = error.strerror if isinstance(error, OSError) else error
            verb = "written" if writing else "read"
            raise FileError(f"the tuning store {self.path} cannot be {verb}: {cause}") from None
        except (msgspec.ValidationError, UnicodeDecodeError) as error:
            raise self._damaged(str(error)) from None

    def _connect(self, writing: bool) -> sqlite3.Connection:
        if writing and not os.path.exists(self.path):
            self._create()
        # Reading also needs mode=rw, to roll back what a killed writer left half done.
        return sqlite3.connect(
            f"{self.path.as_uri()}?mode=rw", _LOCK_SECONDS, isolation_level=None, uri=True
        )

    def _create(self) -> None:
        """The file appears whole, so an empty one is known to be damaged. The lock keeps one
        process from replacing the store that another has just made."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        target = os.path.realpath(self.path)
        lock = Path(f"{target}.lock")
        with lock.open("ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if not os.path.exists(target):
                # SQLite would play the journal of a deleted store into the new one.
                Path(f"{target}-journal").unlink(missing_ok=True)
                with (
                    replacing(self.path) as draft,
                    contextlib.closing(sqlite3.connect(draft)) as new,
                ):
                    new.executescript(f"BEGIN; {_SCHEMA} COMMIT;")
        lock.unlink(missing_ok=True)

    def _check(self, database: sqlite3.Connection) -> None:
        owner, version, pages, page_size = (
            database.execute(f"PRAGMA {name}").fetchone()[0]
            for name in ("application_id", "user_version", "page_count", "page_size")
        )
        if owner == _APPLICATION_ID and version > VERSION:
            raise FileError(
                f"the tuning store {self.path} has format {version}, from a newer ckreg; "
                f"this one reads format {VERSION} and leaves it alone"
            )
        if (owner, version) != (_APPLICATION_ID, VERSION):
            raise self._damaged("it lacks ckreg's header")
        if self.path.stat().st_size < pages * page_size:
            raise self._damaged("it is cut short")
        if database.execute("PRAGMA quick_check(1)").fetchone()[0] != "ok":
            raise self._damaged("it fails SQLite's check")

    def _damaged(self, cause: str) -> FileError:
        return FileError(
            f"the tuning store {self.path} is damaged ({cause}) and is left as it is; "
            "move or delete it to start afresh"
        )


def _columns(database: sqlite3.Connection) -> list[str]:
    return [row["name"] for row in database.execute("PRAGMA table_info(choices)").fetchall()]


def _read_entries(database: sqlite3.Connection) -> list[Entry]:
    query = f"SELECT * FROM choices ORDER BY device, {', '.join(Key._fields)}"
    with contextlib.closing(database.execute(query)) as rows:  # an open cursor keeps the lock
        return msgspec.convert([dict(row) for row in rows], list[Entry])


def _is_damage(error: sqlite3.Error) -> bool:
    """SQLITE_ERROR is a missing table or column, and no code is text that is not UTF-8."""
    code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF
    return code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


def user_store() -> Store:
    return _store_in(cache_folder())


@functools.cache
def _store_in(folder: Path) -> Store:
    return Store(folder / "tuning.sqlite3")
