"""Takes a command through its problems, and keeps what is finished if it is stopped."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import typer

from ckreg._errors import Error
from ckreg.cli._cases import Case, is_sweep
from ckreg.cli._output import complain, fitted, print_json, say
from ckreg.contracts._problem import Problem
from ckreg.dispatch._factory import Factory
from ckreg.memory._allocation import check_fits

Report = Callable[[Any], None]  # takes one problem's result for --json
Work = Callable[[Report], None]


def for_each(
    cases: Sequence[Case],
    prepare: Callable[[Case], Work],
    as_json: bool,
    *,
    titles: bool = True,
    as_list: bool = False,
    finish: Callable[[], None] = lambda: None,
) -> None:
    """Every problem is prepared before any work starts, so that a mistake shows before the wait.
    One whose work fails does not stop the others."""
    if not is_sweep(cases) and not as_list:
        return prepare(cases[0])(print_json)
    jobs = []
    for case in cases:
        with naming(case):
            jobs.append((case, prepare(case)))

    reports: list[dict[str, Any]] = []
    status = done = 0

    def report(value: Any) -> None:
        about = {"file": case.file, "line": case.line, "problem": case.columns}
        reports.append(about | (value if isinstance(value, dict) else {"results": value}))

    try:
        with _termination_as_interrupt():
            for case, work in jobs:
                if titles and not as_json:
                    say("\n" * bool(done) + case.title)
                elif len(jobs) > 1:
                    progress = f"[{done + 1}/{len(jobs)}] {case.title}"
                    print(fitted(progress, sys.stderr), file=sys.stderr)
                try:
                    work(report)
                except (Error, MemoryError) as error:
                    complain(f"{case.place}: {str(error) or 'out of memory'}")
                    status = 1
                done += 1
    except KeyboardInterrupt:
        complain(f"interrupted after {done} of {len(jobs)} problems, whose results are kept")
        status = 130
    if as_json:
        print_json(reports)
    finish()
    raise typer.Exit(status)


@contextlib.contextmanager
def naming(case: Case) -> Iterator[None]:
    """An error says which problem it is about."""
    try:
        yield
    except Error as error:
        if str(error).startswith(case.file):
            raise
        raise Error(f"{case.place}: {error}") from None


def check_room(problem: Problem) -> None:
    check_fits("the problem", sum(slot.size for slot in problem.laid_out()[1].slots), "cpu")


def check_runnable(factory: Factory, problem: Problem, device: str, pin: str | None = None) -> None:
    check_room(problem)
    argument = problem.describe(device)
    if pin is None:
        if not factory.resolve(argument):
            raise factory.unsupported(argument)
    elif not (support := factory.instance(pin).is_supported_argument(argument)):
        raise Error(f"{pin} refuses this problem: {support.reason}")


@contextlib.contextmanager
def _termination_as_interrupt() -> Iterator[None]:
    """A scheduler ends a job that is out of time with SIGTERM."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, before or signal.SIG_DFL)
        yield
