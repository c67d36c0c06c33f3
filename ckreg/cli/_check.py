"""ckreg check"""

import collections
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

from ckreg._check import Outcome, check
from ckreg._errors import UnsupportedError
from ckreg.cli._cases import PROBLEM, is_sweep, read_cases
from ckreg.cli._common import Catalog, Json, open_factory
from ckreg.cli._output import print_json, say


def check_instances(
    words: Annotated[list[str] | None, PROBLEM] = None,
    plugin: Annotated[str | None, typer.Option(metavar="NAME", help="Only this plugin.")] = None,
    instance: Annotated[str | None, typer.Option(metavar="ID", help="Only this instance.")] = None,
    count: Annotated[int, typer.Option(min=1, help="Problems for each instance.")] = 64,
    seed: Annotated[int, typer.Option(min=0, help="Which problems.")] = 0,
    catalog: Catalog = None,
    as_json: Json = False,
) -> None:
    """Test that each instance is right on every problem that it accepts.

    The problems are random, unless some are given.
    """
    factory = open_factory(catalog)
    cases = read_cases(factory, words) if words else []
    problems = [case.problem() for case in cases] or None
    instances = factory.instances() if instance is None else [factory.instance(instance)]
    if problems and instance is None:
        supporting = [[i for i in instances if i.is_supported_argument(p)] for p in problems]
        for case, problem, found in zip(cases, problems, supporting, strict=True):
            if not found:
                place = f"{case.place}: " * is_sweep(cases)
                raise UnsupportedError(f"{place}{factory.unsupported(problem)}")
        instances = [each for each in instances if any(each in found for found in supporting)]
    with Console(stderr=True).status("checking") as status:
        report = check(
            plugin,
            factory=factory,
            instances=instances,
            problems=problems,
            count=count,
            seed=seed,
            progress=lambda each: status.update(Text(f"{each.instance.family}: {each.problems}")),
        )
    if not report.outcomes:
        raise UnsupportedError("no instance is left to check")

    if as_json:
        print_json([_fields(outcome) for outcome in report.outcomes])
    else:
        skipped: collections.Counter[str] = collections.Counter()
        for outcome in report.outcomes:
            if outcome.status == "skipped":
                skipped[f"for {outcome.instance.target}: {outcome.reason}"] += 1
            else:
                verdict, *description = str(outcome).split("\n    operation:", 1)
                say(verdict)
                for text in description:  # to be saved as it is
                    print(f"    operation:{text}")
        for reason, number in skipped.items():
            say(f"skipped   {number} {reason}")
        if any(outcome.reproducer for outcome in report.outcomes):
            say("\nTo repeat a failure, save its description: ckreg check FILE --instance ID")
        say(report.summary())
    unloaded = not (plugin or instance or words) and any(p.error for p in factory.registry.plugins)
    if not report or unloaded:
        raise typer.Exit(1)


def _fields(outcome: Outcome) -> dict[str, Any]:
    return {
        "id": outcome.instance.id,
        "status": outcome.status,
        "problems": outcome.problems,
        "reason": outcome.reason,
        "reproducer": outcome.reproducer and outcome.reproducer.to_yaml(),
    }
