"""Times every instance that supports each of many seeded problems, and appends to FILE."""

import argparse
import multiprocessing
import re
import sys
import time
from pathlib import Path
from typing import Any

import ckreg
from benchmarks.costs import problems, records
from ckreg.memory._cards import device_model, installed_card

_GRACE = 5  # seconds, for the last problem to end


def main(arguments: list[str]) -> None:
    """A process does the work, and another replaces it if a kernel's fault spoils the GPU's
    context or ends it."""
    options = _options(arguments)
    deadline = time.monotonic() + options.seconds
    context = multiprocessing.get_context("spawn")
    begun, written = context.RawValue("q", 0), context.RawValue("q", 0)
    while time.monotonic() < deadline:
        before = written.value
        worker = context.Process(target=_work, args=(options, deadline, begun, written))
        worker.start()
        worker.join(deadline - time.monotonic() + _GRACE)
        worker.kill()
        if worker.exitcode == 0 or written.value == before:
            break
        print(f"problem {begun.value - 1} ended the process", file=sys.stderr)
    if not written.value:
        sys.exit("no problem was measured")
    print(f"{written.value} problems were added to {options.file}")


def _options(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks measure", description=__doc__)
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument("--device", choices=["cpu", "cuda"], required=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=90, help="at most; 90 by default")
    parser.add_argument("--problems", type=int, default=1000, help="at most; 1,000 by default")
    parser.add_argument(
        "--only", type=re.compile, default="", metavar="REGEX", help="of a kind or an operation"
    )
    parser.add_argument("--instances", type=re.compile, default="", metavar="REGEX", help="of ids")
    options = parser.parse_args(arguments)
    if options.device == "cuda" and not installed_card("cuda"):
        parser.error("this host has no GPU")
    return options


def _work(options: argparse.Namespace, deadline: float, begun: Any, written: Any) -> None:
    from benchmarks.costs import stopwatch  # torch takes seconds to import

    factory, device = ckreg.Factory(), options.device
    here = (each.id for each in factory.instances() if each.runs_here(device))
    ids = tuple(filter(options.instances.search, here))
    machine = records.Machine(device, device_model(device), installed_card(device), ids)
    options.file.parent.mkdir(parents=True, exist_ok=True)
    records.append(options.file, machine)
    while time.monotonic() < deadline and written.value < options.problems:
        begun.value += 1
        kind, description = problems.draw(device, options.seed, begun.value - 1)
        if not any(map(options.only.search, (kind, description["operation"]))):
            continue
        record = records.Record(kind, description, {})
        times = stopwatch.seconds(factory, record.problem(factory.registry), device, ids)
        record.microseconds = {ids.index(id): float(f"{t * 1e6:.4g}") for id, t in times.items()}
        if times:
            records.append(options.file, record)
            written.value += 1
