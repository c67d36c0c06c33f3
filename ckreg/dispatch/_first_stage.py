"""Which instances compute an operation, before its sizes are known.

Support rules are code, so the way to learn that is to offer them sample problems of the operation.
"""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import msgspec

from ckreg._errors import ArgumentError, Error
from ckreg.checking._samples import added_among, can_sample, formats_among, in_format, using
from ckreg.contracts._argument import Argument
from ckreg.contracts._draw import Draw, Style
from ckreg.contracts._family import Instance, Support
from ckreg.contracts._problem import Problem, as_in_a_file, convert_given
from ckreg.files._schemas import not_one_of

_SAMPLES = 200
_STYLES: tuple[Style, ...] = ("aligned", "aligned", "aligned", "ragged")
_QUANTIZING = "format", "a_format", "activations"


def schemas_with(
    operations: Mapping[str, type[Problem]], kind: str | None, fields: Mapping[str, Any]
) -> list[type[Problem]]:
    """The operations of that kind, or of any, whose descriptions have these fields."""
    schemas = [s for name, s in operations.items() if kind is None or _same(name, kind)]
    if not schemas:
        raise ArgumentError(not_one_of("operation", kind, operations))
    return having_fields(schemas, fields)


def having_fields(schemas: list[type[Problem]], fields: Iterable[str]) -> list[type[Problem]]:
    for name in fields:
        if not (having := [schema for schema in schemas if name in schema.__struct_fields__]):
            allowed = [field for schema in schemas for field in schema.__struct_fields__]
            raise ArgumentError(not_one_of("field", name, allowed))
        schemas = having
    return schemas


def _same(name: str, spelling: object) -> bool:
    return name.lower() == str(spelling).strip().lower()


def computing(
    instances: Sequence[Instance], schemas: Sequence[type[Problem]], fields: Mapping[str, Any]
) -> dict[Instance, Support]:
    """For each instance of these operations, whether it accepts some problem with the fields."""
    answers: dict[Instance, Support] = {}
    mistakes = []
    for schema in schemas:
        own = [i for i in instances if i.implementation.operation.kind == schema.operation.kind]
        if not fields or not can_sample(schema):  # nothing can be ruled out
            answers |= dict.fromkeys(own, Support())
            continue
        try:
            features = {name for each in own for name in each.implementation.features}
            answers |= offer(own, _problems(schema, fields, features))
        except ArgumentError as mistake:  # another operation may allow it, as with a gate
            mistakes.append(mistake)
    if len(mistakes) == len(schemas):
        raise mistakes[0]
    return answers


def offer(instances: list[Instance], problems: Iterable[Problem]) -> dict[Instance, Support]:
    """Whether each instance accepts any of them. A refusal gives the reason for the first."""
    answers: dict[Instance, Support] = {}
    for problem in problems:
        described = {d: problem.describe(d) for d in {each.target.device for each in instances}}
        for instance in instances:
            answer = instance.is_supported_argument(described[instance.target.device])
            if answer or instance not in answers:
                answers[instance] = answer
        if not (instances := [each for each in instances if not answers[each]]):
            break
    return answers


def _is_thin(argument: Argument) -> bool:
    """A matrix of one row or none has every layout, so accepting it shows nothing."""
    inputs = argument.inputs
    return not all(t.size for t in inputs) or any(1 in t.shape[-2:] for t in inputs[:2])


def _problems(
    schema: type[Problem], fields: Mapping[str, Any], features: Collection[str]
) -> Iterator[Problem]:
    """Each sample with the fields: first with nothing optional of its own, and then whole. Some
    are also tried with the dtypes, activations and formats among `features`."""
    added, formats = added_among(features), formats_among(features)
    given = {name: as_in_a_file(schema, name, value) for name, value in fields.items()}
    required = {field.name for field in msgspec.structs.fields(schema) if field.required}
    sides = [name for name in _QUANTIZING if name in schema.__struct_fields__]
    if "dtype" in given and "a_format" in sides:  # which would take that dtype's place
        given.setdefault("a_format", None)
    mistake: Error | None = None
    thin, offered = [], False
    for index, style in zip(range(_SAMPLES), itertools.cycle(_STYLES)):
        draw = Draw(index, style, large=index % 2 == 0)
        whole = msgspec.to_builtins(drawn := schema.sample(draw))
        forms = [{name: whole[name] for name in required}, whole]
        if any(added) and index % 5 == 0:
            forms.append(msgspec.to_builtins(using(drawn, Draw(index, style), *added)))
        if formats and index % 5 < 2:
            forms.append(msgspec.to_builtins(in_format(drawn, Draw(index, style), formats)))
        if index % 20 == 2:  # chance alone would seldom pair two plain operands of one format
            for name in formats:
                forms += [forms[0] | {"format": name, side: name} for side in sides]
        for sample in forms:
            try:
                problem: Problem = convert_given(sample | schema._sized(given, draw), schema)
                described = problem.describe()
            except Error as error:
                mistake = mistake or error
                continue
            if _is_thin(described):
                thin.append(problem)
            else:
                offered = True
                yield problem
    if not offered and not thin:
        raise ArgumentError(str(mistake))
    if not offered:
        yield from thin
