"""ckreg store"""

import os
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from ckreg._errors import ArgumentError
from ckreg.cli._common import Json, open_factory, print_json, print_table
from ckreg.files._writing import saving
from ckreg.tuning._export import export_text, read_export
from ckreg.tuning._store import user_store

app = typer.Typer(help="Show, clear, export or import what was tuned.", no_args_is_help=True)


@app.command()
def show(as_json: Json = False) -> None:
    """List the entries. A stale one names an instance or a version that is not installed."""
    store, factory = user_store(), open_factory(None)
    instances = factory.instances()
    entries = {
        entry: not any(factory._is_named_by(entry, each) for each in instances)
        for entry in store.entries()
    }
    if as_json:
        print_json([msgspec.to_builtins(e) | {"stale": stale} for e, stale in entries.items()])
        return
    print(f"{_count(len(entries))} in {store.path}")
    for device in dict.fromkeys(entry.device for entry in entries):
        print(f"\n{device}")
        print_table(
            ["operation", "dtypes", "layouts", "options", "sizes", "instance", "ms", "stale"],
            [
                [*e.key[1][:-1], _clip(e.sizes), e.instance, f"{e.seconds * 1e3:.4g}", stale]
                for e, stale in entries.items()
                if e.device == device
            ],
        )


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
    """Add the entries of exports, all or none. Each replaces any that has its key."""
    entries = [entry for file in files for entry in read_export(file)]
    user_store().add(entries)
    print(f"imported {_count(len(entries))}")


def _count(entries: int) -> str:
    return f"{entries} {'entry' if entries == 1 else 'entries'}"


def _clip(sizes: str) -> str:
    return sizes if len(sizes) <= 64 else f"{sizes[:61]}..."
