"""ckreg resolve"""

import collections
import functools
import math
from dataclasses import asdict
from typing import Annotated

import typer
from rich.filesize import decimal

from ckreg._errors import ArgumentError, UnsupportedError
from ckreg.cli._cases import Case, Words, read_cases
from ckreg.cli._common import Catalog, Json, instance_fields, open_factory, print_instances
from ckreg.cli._output import print_refusals, print_table, say
from ckreg.cli._sweep import Report, Work, for_each
from ckreg.contracts._family import Instance, Support
from ckreg.contracts._problem import Problem, lacks_sizes, located
from ckreg.dispatch._factory import Choice, Factory, Verdicts, by_reason, is_candidate
from ckreg.dispatch._first_stage import computing, having_fields


def resolve(
    words: Words,
    target: Annotated[
        str | None, typer.Option(help="Answer for this target, which need not be present.")
    ] = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="Say why, and why the others refuse.")
    ] = False,
    instance: Annotated[str | None, typer.Option(metavar="ID", help="Pin this instance.")] = None,
    catalog: Catalog = None,
    as_json: Json = False,
) -> None:
    """List the instances that support a problem, best first.

    If it has no sizes, list those that compute its operation.
    """
    factory = open_factory(catalog)

    def prepare(case: Case) -> Work:
        schema, fields = case.schema, case.fields
        if not lacks_sizes(schema, fields):
            options = target, instance, explain, as_json
            return functools.partial(_resolve, factory, case.problem(), *options)
        asked = [factory.instance(instance)] if instance else factory.instances(target=target)
        asked = [each for each in asked if target or each.runs_here()]
        try:
            answers = computing(asked, having_fields([schema], fields), fields)
        except ArgumentError as error:
            raise located(case.document, fields, error) from None
        kind = schema.operation.kind
        return functools.partial(_print_first_stage, answers, kind, explain, as_json)

    for_each(read_cases(factory, words), prepare, as_json)


def _resolve(
    factory: Factory,
    problem: Problem,
    target: str | None,
    instance: str | None,
    explain: bool,
    as_json: bool,
    report: Report,
) -> None:
    kind = problem.operation.kind
    verdicts = factory.explain(problem, target, instance=instance)
    if instance and not verdicts[0][1]:
        raise UnsupportedError(f"{instance} refuses this problem: {verdicts[0][1].reason}")
    choices = [(each, answer) for each, answer in verdicts if isinstance(answer, Choice)]
    refusals = [
        (each, answer)
        for each, answer in verdicts
        if explain and not answer and each.implementation.operation.kind == kind
    ]

    if as_json:
        report([instance_fields(each) | asdict(answer) for each, answer in choices + refusals])
    else:
        _print_choices(choices, explain)
        _print_refusals(refusals, problem, target)
    if not choices:
        raise factory.unsupported(problem, target)


def _print_first_stage(
    answers: dict[Instance, Support], kind: str, explain: bool, as_json: bool, report: Report
) -> None:
    takers = [each for each, answer in answers.items() if answer]
    refusals = [(each, answer) for each, answer in answers.items() if not answer]
    if as_json:
        shown = takers + [each for each, _ in refusals if explain]
        report([instance_fields(each) | asdict(answers[each]) for each in shown])
    else:
        if takers:
            print_instances(takers)
        _print_reasons(refusals if explain else [])
    if not takers:
        nearest = [f"{each.id}: {answer.reason}" for each, answer in refusals[:1]]
        raise UnsupportedError("\n  ".join([f"no instance computes such a {kind}", *nearest]))


def _print_reasons(refusals: Verdicts) -> None:
    groups = by_reason(refusals).items()
    print_refusals((reason, [each.id for each in group]) for reason, group in groups)


def _print_choices(choices: list[tuple[Instance, Choice]], explain: bool) -> None:
    if not choices:
        return
    headings = ["rank", "instance", "runs here", "run on hardware"]
    rows: list[list[object]] = [
        [rank, each.id, bool(each.runs_here()), each.run_on_hardware]
        for rank, (each, _) in enumerate(choices, start=1)
    ]
    if not explain:
        print_table(headings, rows, spare=["runs here", "rank"])
        return
    for row, (_, choice) in zip(rows, choices, strict=True):
        time = f"{choice.seconds * 1e3:.3g} ms" + " measured" * (choice.source == "tuned")
        size = choice.workspace_bytes
        row.append("last resort" if choice.seconds == math.inf else time)
        row.append("unknown" if size is None else decimal(size))
    print_table([*headings, "estimate", "workspace"], rows, spare=[*headings[2:], "rank"])
    chosen, choice = choices[0]
    fell = "; it fell to a catch-all, as the others refuse" * choice.fell_to_catch_all
    say(f"\nChosen: {chosen.id} ({choice.source}{fell})")


def _print_refusals(refusals: Verdicts, problem: Problem, target: str | None) -> None:
    _print_reasons([pair for pair in refusals if is_candidate(pair[0], problem, target)])
    far = collections.Counter(
        (str(instance.target), "" if target else f": {support.reason}")
        for instance, support in refusals
        if not is_candidate(instance, problem, target)
    )
    if far:
        print("\nNot asked (--target asks them):")
    for (name, reason), count in far.items():
        say(f"  {count} for {name}{reason}")
