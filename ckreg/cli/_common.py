"""The options and the output that the commands share."""

import contextlib
import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ckreg.contracts._family import Instance
from ckreg.dispatch._factory import Factory
from ckreg.registry._registry import Registry

File = Annotated[Path, typer.Argument(metavar="FILE", help="A description, in YAML or JSON.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Catalog = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", envvar="CKREG_CATALOG", help="Select, order or disable instances."
    ),
]


def load_registry(strict: bool | None = None) -> Registry:
    with contextlib.redirect_stdout(sys.stderr):  # what a plugin prints must not spoil the JSON
        return Registry(strict=strict)


def open_factory(catalog: Path | None) -> Factory:
    registry = load_registry()
    for plugin in registry.plugins:
        if plugin.error:
            print(f"ckreg: the plugin {plugin.name} is not loaded: {plugin.error}", file=sys.stderr)
    return Factory(registry, catalog=catalog)


def instance_fields(instance: Instance) -> dict[str, Any]:
    return {
        "id": instance.id,
        "family": instance.family,
        "target": str(instance.target),
        "operation": instance.implementation.operation.kind,
        "plugin": instance.plugin,
        "params": instance.params,
        "runs_here": bool(instance.runs_here()),
        "run_on_hardware": instance.run_on_hardware,
    }


def print_json(value: Any) -> None:
    """In ASCII, which any locale can print."""
    print(json.dumps(json.loads(msgspec.json.encode(value, enc_hook=str)), indent=2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*map(_cell, row))
    # A pipe has no width, and an id that is folded cannot be found with grep.
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def print_instances(instances: Iterable[Instance]) -> None:
    rows = [(each.id, bool(each.runs_here()), each.run_on_hardware) for each in instances]
    print_table(["instance", "runs here", "run on hardware"], rows)


def _cell(value: object) -> Text:
    """Text, so that brackets in a name or a reason are never read as markup."""
    if isinstance(value, bool):
        return Text("yes", "green") if value else Text("no", "dim")
    return Text(str(value))
