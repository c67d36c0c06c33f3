"""ckreg run"""

import enum
import functools
from typing import Annotated

import typer

from ckreg._errors import Error, LaunchError
from ckreg.checking._trial import Trial
from ckreg.cli._cases import Case, Words, read_cases
from ckreg.cli._common import Catalog, Json, open_factory
from ckreg.cli._sweep import Report, Work, check_runnable, for_each
from ckreg.contracts._arrays import check_device
from ckreg.contracts._problem import Problem
from ckreg.dispatch._factory import Factory
from ckreg.tuning._timing import median_seconds


class Values(enum.StrEnum):
    integer = "integer"
    decimal = "decimal"


def run(
    words: Words,
    device: Annotated[
        str | None, typer.Option(help="cpu, cuda or cuda:N. Default: the instance's, or cpu.")
    ] = None,
    instance: Annotated[str | None, typer.Option(metavar="ID", help="Run this instance.")] = None,
    init: Annotated[
        Values, typer.Option(case_sensitive=False, help="The kind of random values.")
    ] = Values.decimal,
    verify: Annotated[bool, typer.Option(help="Compare with the float64 reference.")] = True,
    warmup: Annotated[int, typer.Option(min=0, help="Runs before the timed ones.")] = 2,
    repeat: Annotated[int, typer.Option(min=1, help="Timed runs; the median is shown.")] = 10,
    catalog: Catalog = None,
    as_json: Json = False,
) -> None:
    """Run a problem on random data with the best instance, then verify and time it."""
    factory = open_factory(catalog)
    cases = read_cases(factory, words)
    pinned = None if instance is None else factory.instance(instance)
    place = (device or (pinned.target.device if pinned else "cpu")).lower()
    check_device(place)

    def prepare(case: Case) -> Work:
        check_runnable(factory, problem := case.problem(), place, instance)
        options = place, instance, init, verify, warmup, repeat, as_json
        return functools.partial(_run, factory, problem, *options)

    for_each(cases, prepare, as_json)


def _run(
    factory: Factory,
    problem: Problem,
    device: str,
    instance: str | None,
    init: Values,
    verify: bool,
    warmup: int,
    repeat: int,
    as_json: bool,
    report: Report,
) -> None:
    trial = Trial(problem, device, init=init.value, guard=256) if verify else None
    argument = trial.argument if trial else problem.bind(device, init=init.value)
    chosen = factory.select(argument, instance)

    try:
        launch = chosen.plan(argument)
        fault = trial.fault(chosen, repeat=False) if trial else None
        error = trial.expected.largest_error(trial.outputs()) if trial else None
        seconds = median_seconds(launch, device, warmup, repeat)
    except (Error, MemoryError):
        raise
    except Exception as cause:
        raise LaunchError(f"{chosen.id} raised {type(cause).__name__}: {cause}") from cause
    tflops, gbps = argument.flops / seconds / 1e12, argument.bytes_moved / seconds / 1e9

    if as_json:
        report(
            {
                "instance": chosen.id,
                "device": argument.device,
                "seconds": seconds,
                "tflops": tflops,
                "gbps": gbps,
                "largest_error": error,
                "verified": fault is None if verify else None,
            }
        )
    else:
        verdict = "WRONG" if fault else "verified"
        print(f"instance       {chosen.id}")
        print(f"time           {seconds * 1e3:.4g} ms")
        print(f"TFLOP/s        {tflops:.4g}")
        print(f"GB/s           {gbps:.4g}")
        print(f"largest error  {'not verified' if error is None else f'{error:.3g} ({verdict})'}")
    if fault:
        raise Error(f"verification of {chosen.id} failed: {fault.message}")
