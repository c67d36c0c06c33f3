"""Reads a two-operand einsum as NumPy does."""

import string
from collections.abc import Sequence
from typing import NamedTuple

from ckreg._errors import ArgumentError, ArgumentTypeError

Labels = tuple[str, ...]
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
    if not isinstance(spec, str):
        raise ArgumentTypeError(f"spec is a {type(spec).__name__}; expected text such as 'ik,kj'")
    if len(spec) > MOST_SPEC_CHARACTERS:
        raise ArgumentError(
            f"spec has {len(spec):,} characters, past the limit of {MOST_SPEC_CHARACTERS:,}"
        )
    operands, arrow, output = spec.replace(" ", "").partition("->")
    terms = [_subscripts(spec, term) for term in operands.split(",")]
    if len(terms) != 2:
        raise ArgumentError(f"spec {spec!r} has {len(terms)} operand(s), and two are supported")
    return terms[0], terms[1], _subscripts(spec, output) if arrow else None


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
    a_term, b_term, e_term = split(spec)
    _check_axes("a", len(a_shape))
    _check_axes("b", len(b_shape))
    a, b = _name_axes(spec, "a", a_term, a_shape), _name_axes(spec, "b", b_term, b_shape)
    sizes = _sizes("a", a, a_shape)
    for label, size in _sizes("b", b, b_shape).items():
        if sizes.get(label, 1) == 1:
            sizes[label] = size
        elif size not in (1, sizes[label]):
            raise ArgumentError(f"{_call(label)} has size {sizes[label]} in a and {size} in b")

    dotted = _dotted(sum(label.startswith(_ELLIPSIS) for label in sizes))
    if e_term is None:
        once = sorted(label for label in a + b if (a + b).count(label) == 1 and label not in dotted)
        _check_axes("the result", len(dotted) + len(once))
        return Einsum(a, b, (*dotted, *once), sizes)
    if dotted and _ELLIPSIS not in e_term:
        raise ArgumentError(f"spec {spec!r} has '...' in an operand, so its output needs '...' too")
    e = _replace_dots(e_term, dotted)
    _check_axes("the result", len(e))
    for label in e:
        if label not in sizes:
            known = ", ".join(f"{name}={size}" for name, size in sizes.items())
            raise ArgumentError(f"output index {label!r} is in neither operand; they have {known}")
        if e.count(label) > 1:
            raise ArgumentError(f"index {label!r} appears twice in the output of {spec!r}")
    return Einsum(a, b, e, sizes)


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
