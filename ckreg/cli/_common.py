"""The options that the commands share, and what they say of instances."""

import contextlib
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from ckreg.cli._output import complain, print_table
from ckreg.contracts._family import Instance
from ckreg.dispatch._factory import Factory
from ckreg.registry._registry import Registry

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
            complain(f"the plugin {plugin.name} is not loaded: {plugin.error}")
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


def print_instances(instances: Iterable[Instance]) -> None:
    rows = [(each.id, bool(each.runs_here()), each.run_on_hardware) for each in instances]
    print_table(["instance", "runs here", "run on hardware"], rows)
