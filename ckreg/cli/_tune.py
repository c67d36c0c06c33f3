"""ckreg tune"""

import functools
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from ckreg._errors import Error
from ckreg.cli._common import Catalog, Json, open_factory, print_json
from ckreg.contracts._arrays import check_device
from ckreg.contracts._problem import Problem
from ckreg.dispatch._factory import TUNING_SECONDS, Factory


def tune(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Descriptions.")],
    device: Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")] = "cpu",
    budget: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="For each file.")
    ] = TUNING_SECONDS,
    catalog: Catalog = None,
    as_json: Json = False,
) -> None:
    """Verify and time the likeliest instances for each problem, and store the winners."""
    factory, device = open_factory(catalog), device.lower()
    check_device(device)
    problems = [factory.read(file) for file in files]  # a mistake in any shows before the wait
    reports, failed = [], False
    for file, problem in zip(files, problems, strict=True):
        try:
            report: dict[str, Any] = {"file": str(file), **_tune(factory, problem, device, budget)}
        except Error as error:
            print(f"ckreg: {file}: {error}", file=sys.stderr)
            failed = True
            continue
        reports.append(report)
        for id, fault in report["disqualified"].items():
            print(f"ckreg: {file}: disqualified {id}: {fault}", file=sys.stderr)
        if not as_json:
            print(_summary(report), flush=True)
    if as_json:
        print_json(reports)
    if failed:
        raise typer.Exit(1)


def _tune(factory: Factory, problem: Problem, device: str, budget: float) -> dict[str, Any]:
    make = functools.partial(problem.bind, device)
    outcome, stored = factory._tune(problem.describe(device), make, budget)
    return {
        "instance": outcome.winner.id,
        "seconds": outcome.seconds[outcome.winner],
        "untuned": outcome.untuned.id,
        "timed": {instance.id: seconds for instance, seconds in outcome.seconds.items()},
        "disqualified": {instance.id: fault for instance, fault in outcome.faults.items()},
        "stored": stored,
    }


def _summary(report: dict[str, Any]) -> str:
    line = f"{report['file']}: {report['instance']}, {report['seconds'] * 1e3:.4g} ms"
    line += f", the best of {len(report['timed'])} timed"
    if report["instance"] == report["untuned"]:
        return f"{line}, and the untuned choice"
    if untuned := report["timed"].get(report["untuned"]):
        return f"{line}, {untuned / report['seconds']:.2f} times as fast as the untuned choice"
    return line
