"""ckreg profile"""

import functools
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from rich.console import Console
from rich.progress import track

from ckreg._errors import ArgumentError, Error, OutOfMemoryError
from ckreg.cli._cases import Case, Words, is_sweep, read_cases, spelt
from ckreg.cli._chart import Row, check_chart, draw_chart, draw_sweep
from ckreg.cli._common import Catalog, Json, open_factory
from ckreg.cli._output import number, print_refusals, print_table, ratio, say
from ckreg.cli._run import Values
from ckreg.cli._sweep import Report, Work, check_room, for_each
from ckreg.contracts._arrays import check_device
from ckreg.contracts._family import Instance, Support
from ckreg.contracts._problem import Problem
from ckreg.dispatch._factory import Factory, by_reason, is_candidate
from ckreg.files._tables import csv_text
from ckreg.memory._cards import device_model
from ckreg.tuning._bench import Bench

Refusals = dict[str, list[str]]  # ids by reason
Runs = list[tuple[Instance, int, bool]]  # each with its k_batch, and whether it is the choice
Results = list[tuple[Case, list[Row]]]


def profile(
    words: Words,
    device: Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")] = "cpu",
    k_batch: Annotated[
        list[str] | None,
        typer.Option(metavar="N,N...", help="The splits of K to try. Default: the problem's."),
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
    """Verify and time every instance that supports a problem.

    The speed-up is over the vendor plugin. For several problems the table has the chosen, the
    fastest and the vendor's instance of each, and --csv and --json have them all.
    """
    if as_json and as_csv:
        raise ArgumentError("give --json or --csv, not both")
    if plot:
        check_chart(plot)
    factory, device = open_factory(catalog), device.lower()
    check_device(device)
    cases = read_cases(factory, words)
    sweep, columns = is_sweep(cases), _repeated_columns(cases)
    results: Results = []

    def prepare(case: Case) -> Work:
        splits = _splits(case.problem(), k_batch)
        runs, refusals = _candidates(factory, splits, device)
        if not runs:
            raise factory.unsupported(splits[0].describe(device))
        check_room(splits[0])
        return functools.partial(work, case, runs, refusals)

    def work(case: Case, runs: Runs, refusals: Refusals, report: Report) -> None:
        bench = Bench(functools.partial(case.problem().bind, device, init=init.value))
        rows, starved = _measure(bench, runs, warmup, repeat)
        if not rows:
            raise OutOfMemoryError("every instance that supports the problem ran out of memory")
        if starved:
            refusals["it ran out of memory"] = starved
        if as_json:
            about = {"device": device_model(device), "sampled": bench.sampled}
            report(about | {"results": rows, "refusals": refusals})
        elif as_csv:  # at once, so that even a process that is killed leaves these rows
            _print_csv(case, columns, rows, header=not results)
        elif not sweep:
            _print_rows(rows, bench.sampled, refusals)
        results.append((case, rows))
        if plot and not sweep:
            draw_chart(plot, rows, f"{_name(cases)} on {device_model(device)}")
        if wrong := [f"{row.instance} is wrong: {row.fault}" for row in rows if row.fault]:
            raise Error("\nckreg: ".join(wrong))

    def finish() -> None:
        if results and not (as_json or as_csv):
            _print_sweep(results)
        if results and plot:
            named = [(case.cells or Path(case.file).name, rows) for case, rows in results]
            draw_sweep(plot, named, f"{_name(cases)} on {device_model(device)}")

    for_each(cases, prepare, as_json, titles=False, finish=finish)


def _name(cases: list[Case]) -> str:
    """For a chart's title: the file, or else the operations."""
    if len({case.file for case in cases}) == 1 and Path(cases[0].file).is_file():
        return Path(cases[0].file).name
    return ", ".join(dict.fromkeys(case.schema.operation.kind for case in cases))


def _splits(problem: Problem, k_batch: list[str] | None) -> list[Problem]:
    if not k_batch:
        return [problem]
    if "k_batch" not in problem.__struct_fields__:
        raise ArgumentError(f"--k-batch was given, but {problem.operation.kind} has no k_batch")
    words = ",".join(k_batch).replace(",", " ").split()
    if not words or not all(word.isdecimal() and len(word) < 20 for word in words):
        raise ArgumentError(f"--k-batch is {','.join(k_batch)!r}; expected numbers such as 1,2,4")
    return [msgspec.structs.replace(problem, k_batch=k) for k in dict.fromkeys(map(int, words))]


def _candidates(factory: Factory, problems: list[Problem], device: str) -> tuple[Runs, Refusals]:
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


def _measure(bench: Bench, runs: Runs, warmup: int, repeat: int) -> tuple[list[Row], list[str]]:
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
    if vendor := [row.seconds for row in rows if row.is_vendor and row.seconds]:
        for row in rows:
            row.speedup = min(vendor) / row.seconds if row.seconds else None
    return sorted(rows, key=lambda row: row.seconds or float("inf")), list(dict.fromkeys(starved))


def _repeated_columns(cases: list[Case]) -> list[str]:
    """Those that tell the problems apart in the results, which have their own k_batch."""
    names = ["file"] * (len({case.file for case in cases}) > 1)
    names += [name for case in cases for name in case.columns]
    return [name for name in dict.fromkeys(names) if name not in Row.__struct_fields__]


def _print_csv(case: Case, columns: list[str], rows: list[Row], header: bool) -> None:
    given = {"file": case.file} | case.columns
    cells = [spelt(given.get(name)) for name in columns]
    lines = [[*columns, *Row.__struct_fields__]] * header
    print(csv_text(lines + [[*cells, *msgspec.structs.astuple(row)] for row in rows]), end="")


def _print_table(lines: list[Row | str]) -> None:
    def cells(row: Row) -> list[object]:
        return [
            *(row.instance, row.k_batch, number(row.seconds, 1e3), number(row.tflops)),
            *(number(row.gbps), number(row.largest_error, digits=3), ratio(row.speedup)),
            "WRONG" if row.fault else "chosen" * row.chosen,
        ]

    one_split = len({line.k_batch for line in lines if isinstance(line, Row)}) == 1
    print_table(
        ["instance", "k_batch", "ms", "TFLOP/s", "GB/s", "error", "speed-up", ""],
        [cells(line) if isinstance(line, Row) else line for line in lines],
        spare=[*["k_batch"] * one_split, "error", "GB/s", "TFLOP/s"],
    )


def _print_rows(rows: list[Row], sampled: bool, refusals: Refusals) -> None:
    _print_table([*rows])
    if sampled:
        say("\nThe problem is large, so a sample of each result's rows and columns was compared.")
    print_refusals(refusals.items())


def _print_sweep(results: Results) -> None:
    lines: list[Row | str] = []
    for case, rows in results:
        vendor = next((row for row in rows if row.is_vendor), None)
        lines.append(case.cells or case.place)
        lines += [row for row in rows if row.chosen or row.fault or row in (rows[0], vendor)]
    _print_table(lines)
