"""ckreg resolve"""

import collections
import math
from dataclasses import asdict
from typing import Annotated

import typer
from rich.filesize import decimal

from ckreg._errors import ArgumentError, UnsupportedError
from ckreg.cli._common import (
    Catalog,
    File,
    Json,
    instance_fields,
    open_factory,
    print_instances,
    print_json,
    print_table,
)
from ckreg.contracts._family import Instance, Support
from ckreg.contracts._problem import Problem, build_problem, lacks_sizes, located, read_fields
from ckreg.dispatch._factory import Choice, Verdicts, by_reason, is_candidate
from ckreg.dispatch._first_stage import computing, having_fields
from ckreg.files._documents import Document


def resolve(
    file: File,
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
    """List the instances that support a problem, best first. If it has no sizes, list those that
    compute its operation."""
    factory = open_factory(catalog)
    document = Document.read(file)
    schema, fields = read_fields(document, factory.registry.operations)
    if lacks_sizes(schema, fields):
        asked = [factory.instance(instance)] if instance else factory.instances(target=target)
        asked = [each for each in asked if target or each.runs_here()]
        try:
            answers = computing(asked, having_fields([schema], fields), fields)
        except ArgumentError as error:
            raise located(document, fields, error) from None
        return _print_first_stage(answers, schema.operation.kind, explain, as_json)
    problem = build_problem(document, schema, fields)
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
        print_json([instance_fields(each) | asdict(answer) for each, answer in choices + refusals])
    else:
        _print_choices(choices, explain)
        _print_refusals(refusals, problem, target)
    if not choices:
        raise factory.unsupported(problem, target)


def _print_first_stage(
    answers: dict[Instance, Support], kind: str, explain: bool, as_json: bool
) -> None:
    takers = [each for each, answer in answers.items() if answer]
    refusals = [(each, answer) for each, answer in answers.items() if not answer]
    if as_json:
        shown = takers + [each for each, _ in refusals if explain]
        print_json([instance_fields(each) | asdict(answers[each]) for each in shown])
    else:
        if takers:
            print_instances(takers)
        _print_reasons(refusals if explain else [])
    if not takers:
        nearest = [f"{each.id}: {answer.reason}" for each, answer in refusals[:1]]
        raise UnsupportedError("\n  ".join([f"no instance computes such a {kind}", *nearest]))


def _print_reasons(refusals: Verdicts) -> None:
    for reason, instances in by_reason(refusals).items():
        print(f"\nRefused: {reason}", *(f"  {instance.id}" for instance in instances), sep="\n")


def _print_choices(choices: list[tuple[Instance, Choice]], explain: bool) -> None:
    if not choices:
        return
    headings = ["rank", "instance", "runs here", "run on hardware"]
    rows: list[list[object]] = [
        [rank, each.id, bool(each.runs_here()), each.run_on_hardware]
        for rank, (each, _) in enumerate(choices, start=1)
    ]
    if not explain:
        print_table(headings, rows)
        return
    for row, (_, choice) in zip(rows, choices, strict=True):
        time = f"{choice.seconds * 1e3:.3g} ms" + " measured" * (choice.source == "tuned")
        size = choice.workspace_bytes
        row.append("last resort" if choice.seconds == math.inf else time)
        row.append("unknown" if size is None else decimal(size))
    print_table([*headings, "estimate", "workspace"], rows)
    chosen, choice = choices[0]
    fell = "; it fell to a catch-all, as the others refuse" * choice.fell_to_catch_all
    print(f"\nChosen: {chosen.id} ({choice.source}{fell})")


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
        print(f"  {count} for {name}{reason}")
