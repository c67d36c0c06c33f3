"""ckreg tune"""

import functools
from typing import Annotated, Any

import typer

from ckreg.cli._cases import Case, Words, read_cases
from ckreg.cli._common import Catalog, Json, open_factory
from ckreg.cli._output import complain, say
from ckreg.cli._sweep import Report, Work, check_runnable, for_each
from ckreg.contracts._arrays import check_device
from ckreg.contracts._problem import Problem
from ckreg.dispatch._factory import TUNING_SECONDS, Factory


def tune(
    words: Words,
    device: Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")] = "cpu",
    budget: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="For each problem.")
    ] = TUNING_SECONDS,
    catalog: Catalog = None,
    as_json: Json = False,
) -> None:
    """Verify and time the likeliest instances for each problem, and store the winners."""
    factory, device = open_factory(catalog), device.lower()
    check_device(device)

    def work(case: Case, problem: Problem, report: Report) -> None:
        report(result := _tune(factory, problem, device, budget))
        for id, fault in result["disqualified"].items():
            complain(f"{case.place}: disqualified {id}: {fault}")
        if not as_json:
            say(f"{case.place}: {_summary(result)}")

    def prepare(case: Case) -> Work:
        check_runnable(factory, problem := case.problem(), device)
        return functools.partial(work, case, problem)

    for_each(read_cases(factory, words), prepare, as_json, titles=False, as_list=True)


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
    line = f"{report['instance']}, {report['seconds'] * 1e3:.4g} ms"
    line += f", the best of {len(report['timed'])} timed"
    if report["instance"] == report["untuned"]:
        return f"{line}, and the untuned choice"
    if untuned := report["timed"].get(report["untuned"]):
        return f"{line}, {untuned / report['seconds']:.2f} times as fast as the untuned choice"
    return line
