"""Reads the subscripts of an einsum as NumPy does."""

import collections
import itertools
import string
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from ckreg._errors import ArgumentError, ArgumentTypeError

Labels = tuple[str, ...]
Shapes = dict[str, Sequence[int]]  # by the names of their operands
MOST_SPEC_CHARACTERS = 1000
MOST_AXES = 64  # as in NumPy
_ELLIPSIS = "..."


class Einsum(NamedTuple):
    """The index of each axis. The axes of `...` are named "...1", "...2" from the right."""

    a: Labels
    b: Labels
    e: Labels
    sizes: dict[str, int]


def split(spec: str) -> tuple[Labels, Labels, Labels | None]:
    """The subscripts of A, B and, if the spec gives them, the result."""
    terms, output = _terms(spec)
    if len(terms) != 2:
        raise ArgumentError(f"spec {spec!r} has {len(terms)} operand(s), and two are supported")
    return terms[0], terms[1], output


def _terms(spec: str) -> tuple[list[Labels], Labels | None]:
    if not isinstance(spec, str):
        raise ArgumentTypeError(f"spec is a {type(spec).__name__}; expected text such as 'ik,kj'")
    if len(spec) > MOST_SPEC_CHARACTERS:
        raise ArgumentError(
            f"spec has {len(spec):,} characters, past the limit of {MOST_SPEC_CHARACTERS:,}"
        )
    operands, arrow, output = spec.replace(" ", "").partition("->")
    terms = [_subscripts(spec, term) for term in operands.split(",")]
    return terms, _subscripts(spec, output) if arrow else None


def _subscripts(spec: str, term: str) -> Labels:
    before, dots, after = term.partition(_ELLIPSIS)
    for character in before + after:
        if character not in string.ascii_letters:
            raise ArgumentError(
                f"spec {spec!r} has a stray {character!r} in {term!r}; "
                "subscripts are letters and at most one '...'"
            )
    return (*before, dots, *after) if dots else tuple(before)


def parse(spec: str, a_shape: Sequence[int], b_shape: Sequence[int]) -> Einsum:
    a, b, output = split(spec)
    (a, b), e, sizes = _named(spec, (a, b), output, {"a": a_shape, "b": b_shape})
    return Einsum(a, b, e, sizes)


def parse_any(spec: str, shapes: Sequence[Sequence[int]]) -> tuple[tuple[Labels, ...], Labels]:
    """The indices of any number of operands, and of the result."""
    given, output = _terms(spec)
    if len(given) != len(shapes):
        raise ArgumentError(f"spec {spec!r} has {len(given)} operand(s), but {len(shapes)} came")
    return _named(spec, given, output, _by_name(shapes))[:2]


def index_sizes(terms: Sequence[Labels], shapes: Sequence[Sequence[int]]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for term, shape in zip(terms, shapes, strict=True):
        for label, size in zip(term, shape, strict=True):
            if sizes.setdefault(label, size) != size:
                return _broadcast_sizes(terms, _by_name(shapes))
    return sizes


def spelt(terms: Sequence[Sequence[Hashable]], output: Sequence[Hashable]) -> str:
    """With a letter for each label, so with no `...`."""
    labels = dict.fromkeys(itertools.chain(*terms))
    if len(labels) > len(string.ascii_letters):
        raise ArgumentError(f"{len(labels)} indices are more than there are letters for")
    letter = dict(zip(labels, string.ascii_letters, strict=False)).__getitem__
    *given, result = ["".join(map(letter, term)) for term in (*terms, output)]
    return f"{','.join(given)}->{result}"


def _by_name(shapes: Sequence[Sequence[int]]) -> Shapes:
    return {f"operand {place}": shape for place, shape in enumerate(shapes)}


def _named(
    spec: str, given: Sequence[Labels], output: Labels | None, shapes: Shapes
) -> tuple[tuple[Labels, ...], Labels, dict[str, int]]:
    for name, shape in shapes.items():
        _check_axes(name, len(shape))
    pairs = zip(given, shapes.items(), strict=True)
    terms = tuple(_name_axes(spec, name, term, shape) for term, (name, shape) in pairs)
    sizes = _broadcast_sizes(terms, shapes)

    dotted = _dotted(sum(label.startswith(_ELLIPSIS) for label in sizes))
    if output is None:
        uses = collections.Counter(itertools.chain(*terms))
        once = sorted(label for label in uses if uses[label] == 1 and label not in dotted)
        _check_axes("the result", len(dotted) + len(once))
        return terms, (*dotted, *once), sizes
    if dotted and _ELLIPSIS not in output:
        raise ArgumentError(f"spec {spec!r} has '...' in an operand, so its output needs '...' too")
    e = _replace_dots(output, dotted)
    _check_axes("the result", len(e))
    for label in e:
        if label not in sizes:
            known = ", ".join(f"{name}={size}" for name, size in sizes.items())
            none = "neither" if len(terms) == 2 else "no"
            raise ArgumentError(f"output index {label!r} is in {none} operand; they have {known}")
        if e.count(label) > 1:
            raise ArgumentError(f"index {label!r} appears twice in the output of {spec!r}")
    return terms, e, sizes


def _broadcast_sizes(terms: Sequence[Labels], shapes: Shapes) -> dict[str, int]:
    sizes: dict[str, int] = {}
    owners: dict[str, str] = {}
    for term, (name, shape) in zip(terms, shapes.items(), strict=True):
        for label, size in _sizes(name, term, shape).items():
            if sizes.get(label, 1) == 1:
                sizes[label], owners[label] = size, name
            elif size not in (1, sizes[label]):
                first = f"{sizes[label]} in {owners[label]}"
                raise ArgumentError(f"{_call(label)} has size {first} and {size} in {name}")
    return sizes


def _check_axes(name: str, count: int) -> None:
    if count > MOST_AXES:
        raise ArgumentError(f"{name} has {count:,} axes, past the limit of {MOST_AXES}")


def _dotted(count: int) -> Labels:
    return tuple(f"{_ELLIPSIS}{place}" for place in range(count, 0, -1))


def _replace_dots(term: Labels, dotted: Labels) -> Labels:
    return tuple(name for label in term for name in (dotted if label == _ELLIPSIS else (label,)))


def _name_axes(spec: str, name: str, term: Labels, shape: Sequence[int]) -> Labels:
    labels = _replace_dots(term, _dotted(len(shape) - len(term) + 1))
    if len(labels) != len(shape):
        raise ArgumentError(
            f"spec {spec!r} gives {name} the indices {''.join(term)!r}, "
            f"but {name} has shape {list(shape)}"
        )
    return labels


def _sizes(name: str, labels: Labels, shape: Sequence[int]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for label, size in zip(labels, shape, strict=True):
        if sizes.setdefault(label, size) != size:
            raise ArgumentError(f"{_call(label)} has sizes {sizes[label]} and {size} in {name}")
    return sizes


def _call(label: str) -> str:
    place = label.removeprefix(_ELLIPSIS)
    return f"index {label!r}" if place == label else f"axis -{place} of '...'"
