"""ckreg store"""

import itertools
import os
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from ckreg._errors import ArgumentError
from ckreg.cli._common import Json, open_factory
from ckreg.cli._output import number, print_json, print_table, ratio, say
from ckreg.files._writing import saving
from ckreg.tuning._export import export_text, read_export
from ckreg.tuning._store import Entry, user_store

_SUMMARY = "Show, clear, export or import what was tuned."

app = typer.Typer(help=_SUMMARY, short_help=_SUMMARY, no_args_is_help=True)


@app.command()
def show(as_json: Json = False) -> None:
    """List the problems, their winners and the gains.

    A gain is over the untuned choice. A stale entry names an instance or a version that is not
    installed.
    """
    store, factory = user_store(), open_factory(None)
    instances = factory.instances()
    entries = {
        entry: not any(factory._is_named_by(entry, each) for each in instances)
        for entry in store.entries()
    }
    if as_json:
        print_json([msgspec.to_builtins(e) | {"stale": stale} for e, stale in entries.items()])
        return
    say(f"{_count(len(entries))} in {store.path}")
    for device, own in itertools.groupby(entries, lambda entry: entry.device):
        rows: list[list[str] | str] = []
        for kind, alike in itertools.groupby(own, _kind):
            rows += [kind, *(_row(entry, entries[entry]) for entry in alike)]
        say(f"\n{device}")
        print_table(["problem", "winner", "ms", "gain", ""], rows, spare=["ms"])


def _kind(entry: Entry) -> str:
    """All of the key but the sizes, with nothing said that is usual."""
    dtypes = entry.dtypes.split()
    options = [option for option in entry.options.split() if option != "k_batch=1"]
    parts = entry.operation, " ".join(dtypes[:1] if len(set(dtypes)) == 1 else dtypes)
    return ", ".join(filter(None, [*parts, entry.layouts, " ".join(options)]))


def _row(entry: Entry, stale: bool) -> list[str]:
    before, after = entry.untuned_seconds, entry.seconds
    gain = ratio(before / after if before and after else None)
    return [
        entry.sizes if len(entry.sizes) <= 72 else f"{entry.sizes[:69]}...",
        entry.instance,
        number(after, 1e3),
        gain,
        "stale" * stale,
    ]


@app.command()
def clear() -> None:
    """Remove every entry."""
    print(f"removed {_count(user_store().clear())}")


@app.command()
def export(
    file: Annotated[Path | None, typer.Argument(help="Default: standard output.")] = None,
) -> None:
    """Write every entry as JSON."""
    store = user_store()
    entries = store.entries()
    if file is None:
        print(export_text(entries), end="")
        return
    if os.path.realpath(file) == os.path.realpath(store.path):
        raise ArgumentError(f"{file} is the store itself; export to another file")
    with saving(file) as draft:
        draft.write_text(export_text(entries), "utf-8")
    print(f"exported {_count(len(entries))} to {file}")


@app.command("import")
def import_entries(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Exports.")],
) -> None:
    """Add the entries of exports, all or none.

    Each replaces any that has its key.
    """
    entries = [entry for file in files for entry in read_export(file)]
    user_store().add(entries)
    print(f"imported {_count(len(entries))}")


def _count(entries: int) -> str:
    return f"{entries} {'entry' if entries == 1 else 'entries'}"
