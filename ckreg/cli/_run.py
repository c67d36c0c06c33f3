"""ckreg run"""

import enum
import sys
from typing import Annotated

import typer

from ckreg._errors import Error, LaunchError
from ckreg.checking._trial import Trial
from ckreg.cli._common import Catalog, File, Json, open_factory, print_json
from ckreg.tuning._timing import median_seconds


class Values(enum.StrEnum):
    integer = "integer"
    decimal = "decimal"


def run(
    file: File,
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
    problem = factory.read(file)
    pinned = None if instance is None else factory.instance(instance)
    device = (device or (pinned.target.device if pinned else "cpu")).lower()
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
        print_json(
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
        sys.exit(f"ckreg: verification of {chosen.id} failed: {fault.message}")
