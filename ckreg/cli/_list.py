"""ckreg list"""

import itertools
from typing import Annotated

import typer

from ckreg._errors import ArgumentError
from ckreg.checking._samples import can_sample, samples
from ckreg.cli._common import (
    Catalog,
    Json,
    instance_fields,
    open_factory,
    print_instances,
)
from ckreg.cli._output import print_json, say
from ckreg.contracts._family import Instance, Support
from ckreg.contracts._problem import Problem
from ckreg.dispatch._factory import Factory
from ckreg.dispatch._first_stage import offer
from ckreg.files._schemas import not_one_of
from ckreg.formats._format import FORMAT_FEATURES, FORMATS
from ckreg.memory._dtypes import dtype_name

_OFFERS = 1000
_AMD_NOTE = """\
ckreg's gfx instances have been compiled for their targets and checked in
Triton's interpreter, but never run on AMD hardware. On such a card,
`ckreg check` tests them all."""


def list_instances(
    family: Annotated[str | None, typer.Option(help="Only this family.")] = None,
    target: Annotated[str | None, typer.Option(help="Only this target.")] = None,
    dtype: Annotated[str | None, typer.Option(help="Only those that take this A or B.")] = None,
    format: Annotated[
        str | None, typer.Option(help="Only those that take weights in this quantized format.")
    ] = None,
    catalog: Catalog = None,
    as_json: Json = False,
) -> None:
    """List the instances, whether or not this host can run them."""
    factory = open_factory(catalog)
    instances = factory.instances(target=target)
    if family is not None:
        known = [name for plugin in factory.registry.plugins for name in plugin.families]
        if family.lower() not in map(str.lower, known):
            raise ArgumentError(not_one_of("family", family, known))
        instances = [each for each in instances if each.family.lower() == family.lower()]
    if dtype is not None:
        instances = _taking(factory, instances, dtype_name(dtype))
    if format is not None:
        if format.lower() not in FORMATS:
            raise ArgumentError(not_one_of("format", format, FORMATS))
        taking = set(factory.instances(target=target, format=format))
        instances = [each for each in instances if each in taking]

    if as_json:
        print_json([instance_fields(instance) for instance in instances])
        return
    print_instances(instances)
    if any(map(_is_unrun_on_amd, instances)):
        say(f"\n{_AMD_NOTE}")


def _is_unrun_on_amd(instance: Instance) -> bool:
    """Of ckreg's own Triton core: nothing is known of how a third party checked its kernels."""
    on_amd = instance.target.name.startswith("gfx") and not instance.run_on_hardware
    return on_amd and type(instance.params).__module__.startswith("ckreg.cores.")


def _taking(factory: Factory, instances: list[Instance], dtype: str) -> list[Instance]:
    """Support rules are code, so the way to learn an instance's dtypes is to offer it problems."""
    answers: dict[Instance, Support] = {}
    for kind, schema in factory.registry.operations.items():
        own = [each for each in instances if each.implementation.operation.kind == kind]
        if own and can_sample(schema):
            problems = itertools.islice(samples(schema, 0, [dtype, *FORMAT_FEATURES]), _OFFERS)
            answers |= offer(own, (problem for problem in problems if _has_operand(problem, dtype)))
    return [instance for instance in instances if answers.get(instance)]


def _has_operand(problem: Problem, dtype: str) -> bool:
    slots = problem.laid_out()[1].slots
    operands = [slot for slot in slots if slot.name in problem._operands] or slots[:1]
    return any(slot.dtype == dtype for slot in operands)
