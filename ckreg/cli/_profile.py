"""ckreg profile"""

import csv
import functools
import io
import sys
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from rich.console import Console
from rich.progress import track

from ckreg._errors import ArgumentError, OutOfMemoryError
from ckreg.cli._chart import Row, check_chart, draw_chart
from ckreg.cli._common import Catalog, File, Json, open_factory, print_json, print_table
from ckreg.cli._run import Values
from ckreg.contracts._arrays import check_device
from ckreg.contracts._family import Instance, Support
from ckreg.contracts._problem import Problem
from ckreg.dispatch._factory import Factory, by_reason, is_candidate
from ckreg.memory._cards import device_model
from ckreg.tuning._bench import Bench

Refusals = dict[str, list[str]]  # ids by reason


def profile(
    file: File,
    device: Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")] = "cpu",
    k_batch: Annotated[
        list[str] | None,
        typer.Option(metavar="N,N...", help="The splits of K to try. Default: the file's."),
    ] = None,
    init: Annotated[
        Values, typer.Option(case_sensitive=False, help="The kind of random values.")
    ] = Values.decimal,
    warmup: Annotated[int, typer.Option(min=0, help="Runs before the timed ones.")] = 2,
    repeat: Annotated[int, typer.Option(min=1, help="Timed runs; the median is shown.")] = 10,
    catalog: Catalog = None,
    as_json: Json = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print the table as CSV.")] = False,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw a chart: .png, .svg or .pdf.")
    ] = None,
) -> None:
    """Verify and time every instance that supports a problem."""
    if as_json and as_csv:
        raise ArgumentError("give --json or --csv, not both")
    if plot:
        check_chart(plot)
    factory, device = open_factory(catalog), device.lower()
    check_device(device)
    problem = factory.read(file)
    runs, refusals = _candidates(factory, _splits(problem, k_batch), device)
    if not runs:
        raise factory.unsupported(_splits(problem, k_batch)[0].describe(device))

    bench = Bench(functools.partial(problem.bind, device, init=init.value))
    rows, starved = _measure(bench, runs, warmup, repeat)
    if not rows:
        raise OutOfMemoryError("every instance that supports the problem ran out of memory")
    if starved:
        refusals["it ran out of memory"] = starved
    if as_json:
        about = {"device": device_model(device), "sampled": bench.sampled}
        print_json(about | {"results": rows, "refusals": refusals})
    elif as_csv:
        _print_csv(rows)
    else:
        _print_rows(rows, bench.sampled, refusals)
    if plot:
        draw_chart(plot, rows, f"{file.name} on {device_model(device)}")
    if wrong := [row for row in rows if row.fault]:
        sys.exit("\n".join(f"ckreg: {row.instance} is wrong: {row.fault}" for row in wrong))


def _splits(problem: Problem, k_batch: list[str] | None) -> list[Problem]:
    if not k_batch:
        return [problem]
    if "k_batch" not in problem.__struct_fields__:
        raise ArgumentError(f"--k-batch was given, but {problem.operation.kind} has no k_batch")
    words = ",".join(k_batch).replace(",", " ").split()
    if not words or not all(word.isdecimal() and len(word) < 20 for word in words):
        raise ArgumentError(f"--k-batch is {','.join(k_batch)!r}; expected numbers such as 1,2,4")
    return [msgspec.structs.replace(problem, k_batch=k) for k in dict.fromkeys(map(int, words))]


def _candidates(
    factory: Factory, problems: list[Problem], device: str
) -> tuple[list[tuple[Instance, int, bool]], Refusals]:
    """Each instance to run, its k_batch and whether the factory would choose it for that."""
    runs = []
    refused: dict[tuple[Instance, Support], None] = {}
    for problem in problems:
        argument = problem.describe(device)
        for rank, (instance, support) in enumerate(factory.explain(argument)):
            if support:
                runs.append((instance, argument.k_batch, rank == 0))
            elif is_candidate(instance, argument):
                refused[instance, support] = None
    return runs, {why: [each.id for each in group] for why, group in by_reason(refused).items()}


def _measure(
    bench: Bench, runs: list[tuple[Instance, int, bool]], warmup: int, repeat: int
) -> tuple[list[Row], list[str]]:
    """The rows, best first and the wrong ones last, and the ids that ran out of memory."""
    flops, size = bench.argument.flops, bench.argument.bytes_moved
    console = Console(stderr=True)
    rows, starved = [], []
    # The bar is drawn between runs: a thread that drew it would disturb the timings.
    for instance, k_batch, chosen in track(
        runs,
        "profiling",
        auto_refresh=False,
        console=console,
        transient=True,
        disable=not console.is_terminal,
    ):
        fault, error, plan, out_of_memory = bench.verify(instance, k_batch)
        if out_of_memory:
            starved.append(instance.id)
            continue
        row = Row(instance.id, k_batch, chosen, largest_error=error, fault=fault)
        if plan:
            row.seconds = seconds = bench.seconds(plan, warmup, repeat)
            row.tflops, row.gbps = flops / seconds / 1e12, size / seconds / 1e9
        rows.append(row)
    return sorted(rows, key=lambda row: row.seconds or float("inf")), list(dict.fromkeys(starved))


def _print_csv(rows: list[Row]) -> None:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows([Row.__struct_fields__, *map(msgspec.structs.astuple, rows)])
    print(text.getvalue(), end="")


def _print_rows(rows: list[Row], sampled: bool, refusals: Refusals) -> None:
    def number(value: float | None, scale: float = 1, digits: int = 4) -> str:
        return "-" if value is None else f"{value * scale:.{digits}g}"

    print_table(
        ["instance", "k_batch", "ms", "TFLOP/s", "GB/s", "error", ""],
        [
            [
                *(row.instance, row.k_batch, number(row.seconds, 1e3)),
                *(number(row.tflops), number(row.gbps), number(row.largest_error, digits=3)),
                "WRONG" if row.fault else "chosen" * row.chosen,
            ]
            for row in rows
        ],
    )
    if sampled:
        print("\nThe problem is large, so a sample of each result's rows and columns was compared.")
    for reason, ids in refusals.items():
        print(f"\nRefused: {reason}", *(f"  {id}" for id in ids), sep="\n")
