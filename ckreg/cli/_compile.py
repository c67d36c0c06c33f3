"""ckreg compile"""

import functools
import importlib.util
from typing import Annotated

import typer

from ckreg._errors import ArgumentError, Error, LaunchError
from ckreg.cli._cases import Case, Words, read_cases
from ckreg.cli._common import Catalog, Json, instance_fields, open_factory
from ckreg.cli._output import complain, print_table
from ckreg.cli._sweep import Report, Work, for_each
from ckreg.contracts._family import Instance
from ckreg.contracts._problem import Problem
from ckreg.contracts._targets import AMD_CARDS, Target, architecture
from ckreg.cores._family import NativeFamily
from ckreg.cores._kernel import Kernel
from ckreg.cores.triton._params import TritonParams
from ckreg.cores.triton._resources import compile_for


def compile_instances(
    words: Words,
    target: Annotated[str, typer.Option(help="An AMD architecture, which need not be present.")],
    catalog: Catalog = None,
    as_json: Json = False,
) -> None:
    """Build the AMD instances that support a problem, and report what each uses."""
    if Target.named(target).name not in AMD_CARDS:
        raise ArgumentError(
            f"the instances of {Target.named(target)} are built when their plugin is installed; "
            f"allowed here: {', '.join(AMD_CARDS)}"
        )
    factory = open_factory(catalog)

    def prepare(case: Case) -> Work:
        problem = case.problem()
        if not (instances := factory.resolve(problem, target)):
            raise factory.unsupported(problem, target)
        if importlib.util.find_spec("triton") is None:
            raise Error("compiling needs triton, which is not installed")
        return functools.partial(_compile, problem, instances, target, as_json)

    for_each(read_cases(factory, words), prepare, as_json)


def _compile(
    problem: Problem, instances: list[Instance], target: str, as_json: bool, report: Report
) -> None:
    card = AMD_CARDS[Target.named(target).name]
    argument, built = problem.describe("cuda"), {}
    for instance in instances:
        family = instance.implementation
        if not (isinstance(family, NativeFamily) and isinstance(family.params, TritonParams)):
            complain(f"{instance.id} is left out: it is not on the Triton core")
            continue
        try:
            kernel = family.kernel(argument)
            assert not isinstance(kernel, Kernel)
            built[instance] = compile_for(kernel, architecture(target), card)
        except Exception as cause:
            message = f"{instance.id} did not compile: {type(cause).__name__}: {cause}"
            raise LaunchError(message) from cause

    if as_json:
        limit = {"lds_limit": card.lds_bytes}
        report([instance_fields(i) | used._asdict() | limit for i, used in built.items()])
    else:
        print_table(
            ["instance", "matrix instruction", "registers", "spills", "LDS bytes"],
            [(each.id, used.instruction or "none", *used[1:]) for each, used in built.items()],
        )
    for instance, used in built.items():
        if used.lds_bytes > card.lds_bytes:
            raise LaunchError(
                f"{instance.id} needs {used.lds_bytes} bytes of LDS, "
                f"and {instance.target} has {card.lds_bytes}"
            )
