"""ckreg plugins"""

from typing import Annotated, Any

import typer

from ckreg.cli._common import Json, load_registry, print_json, print_table
from ckreg.registry._loading import Plugin

_NAMES = ("dtypes", "targets", "activations")


def plugins(
    strict: Annotated[bool, typer.Option("--strict", help="Fail if any plugin does.")] = False,
    as_json: Json = False,
) -> None:
    """Show each plugin's version, origin and instances, or why it failed."""
    records = [_fields(plugin) for plugin in load_registry(strict or None).plugins]
    if as_json:
        print_json(records)
        return
    print_table(
        ["plugin", "version", "origin", "instances", "run here"],
        [
            (r["name"], r["version"], r["origin"], "failed", "")
            if r["error"]
            else (r["name"], r["version"], r["origin"], r["instances"], r["runs_here"])
            for r in records
        ],
    )
    notes = []
    for record in records:
        name = record["name"]
        notes += [f"{name} failed: {record['error']}"] if record["error"] else []
        notes += [f"{name} adds the operation {kind}" for kind in record["operations"]]
        for kind in _NAMES:
            notes += [f"{name} adds the {kind[:-1]} {each}" for each in record[kind]]
        notes += [f"{name} on {target}: {reason}" for target, reason in record["absent"].items()]
    if notes:
        print("", *notes, sep="\n")


def _fields(plugin: Plugin) -> dict[str, Any]:
    present = [(instance, instance.runs_here()) for instance in plugin.instances]
    return {
        "name": plugin.name,
        "version": plugin.version,
        "origin": plugin.origin,
        "instances": len(present),
        "runs_here": sum(bool(support) for _, support in present),
        "absent": {str(each.target): support.reason for each, support in present if not support},
        "operations": [problem.operation.kind for problem in plugin.operations],
        **{kind: [each.name for each in getattr(plugin, kind)] for kind in _NAMES},
        "error": plugin.error,
    }
