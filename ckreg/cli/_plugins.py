"""ckreg plugins"""

from typing import Annotated, Any

import typer

from ckreg._errors import ArgumentError
from ckreg.cli._common import Json, load_registry
from ckreg.cli._output import print_json, print_table, say
from ckreg.files._schemas import not_one_of
from ckreg.registry._loading import Plugin

_NAMES = ("dtypes", "targets", "activations")


def plugins(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="Only this plugin, with its details.")
    ] = None,
    details: Annotated[
        bool, typer.Option("--details", help="Say what each adds, and why a target is absent.")
    ] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Fail if any plugin does.")] = False,
    as_json: Json = False,
) -> None:
    """Show each plugin's version, origin and instances, or why it failed."""
    records = [_fields(plugin) for plugin in load_registry(strict or None).plugins]
    if name is not None:
        known = [record["name"] for record in records]
        if not (records := [each for each in records if each["name"].lower() == name.lower()]):
            raise ArgumentError(not_one_of("plugin", name, known))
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
    for record in records:
        if record["error"]:
            say(f"\n{record['name']} failed: {record['error']}")
        elif (details or name) and (notes := _details(record)):
            say(f"\n{record['name']}", *(f"  {note}" for note in notes))


def _details(record: dict[str, Any]) -> list[str]:
    notes = [f"adds the {kind[:-1]} {x}" for kind in ("operations", *_NAMES) for x in record[kind]]
    targets: dict[str, list[str]] = {}
    for target, reason in record["absent"].items():
        targets.setdefault(reason, []).append(target)
    return notes + [f"not on {', '.join(names)}: {reason}" for reason, names in targets.items()]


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
