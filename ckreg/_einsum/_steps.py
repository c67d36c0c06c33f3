"""An einsum's arguments, and the pairs in which it is contracted."""

import collections
import functools
import itertools
import operator
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

from ckreg._errors import ArgumentError, ArgumentTypeError
from ckreg._forks import import_late
from ckreg._memo import Memo
from ckreg.operations.contraction._einsum import Labels, index_sizes, parse_any, spelt

Shapes = tuple[tuple[int, ...], ...]
Path = tuple[tuple[int, ...], ...]  # as opt_einsum gives it

_LETTERS = string.ascii_uppercase + string.ascii_lowercase  # of the numbers in a sublist
_REMEMBERED_OPERANDS = 8192


class Step(NamedTuple):
    """Arrays are numbered as they come: the operands, and then each step's result."""

    left: int
    right: int
    spec: str


class Subscripts(NamedTuple):
    terms: tuple[Labels, ...]
    output: Labels


_subscripts: Memo[Subscripts] = Memo(_REMEMBERED_OPERANDS)
_steps: Memo[list[Step]] = Memo(_REMEMBERED_OPERANDS)


def spec_and_operands(arguments: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    """From either of NumPy's forms."""
    if arguments and isinstance(spec := arguments[0], str | bytes):
        return spec if isinstance(spec, str) else spec.decode("latin-1"), arguments[1:]
    if len(arguments) < 2:
        raise ArgumentError("einsum takes a spec and operands, or operands and their sublists")
    spec = ",".join(map(_of_sublist, arguments[1::2]))
    if len(arguments) % 2:
        return f"{spec}->{_of_sublist(arguments[-1])}", arguments[:-1:2]
    return spec, arguments[::2]


def _of_sublist(sublist: Any) -> str:
    try:
        numbers = [each if each is ... else operator.index(each) for each in sublist]
    except TypeError:
        raise ArgumentTypeError(
            f"a sublist is {sublist!r:.60}; expected a list of integers and at most one ..."
        ) from None
    for number in numbers:
        if number is not ... and not 0 <= number < len(_LETTERS):
            raise ArgumentError(f"a sublist has the index {number}; allowed: 0 to 51")
    return "".join("..." if number is ... else _LETTERS[number] for number in numbers)


def subscripts_of(spec: str, shapes: Shapes) -> Subscripts:
    """The sizes may be left unchecked."""
    key = spec, *map(len, shapes)
    if (found := _subscripts.get(key)) is None:
        _subscripts.put(key, found := Subscripts(*parse_any(spec, shapes)), len(shapes))
    return found


def frozen(optimize: Any) -> tuple[Any, ...]:
    """NumPy's and opt_einsum's spellings, as a method and a limit, or as None and a path."""
    if optimize is None or isinstance(optimize, bool):
        return "auto", None
    if isinstance(optimize, str):
        return optimize, None
    try:
        first, *rest = optimize
        if isinstance(first, str) and first != "einsum_path":
            (limit,) = rest
            return first, int(limit)
        path = rest if isinstance(first, str) else optimize
        return None, tuple(tuple(map(operator.index, each)) for each in path)
    except (TypeError, ValueError):
        raise ArgumentTypeError(
            f"optimize is {optimize!r:.60}; expected a bool, the name of a method, a name with a "
            "limit of elements, or a path"
        ) from None


def steps_for(subscripts: Subscripts, shapes: Shapes, optimize: tuple[Any, ...]) -> list[Step]:
    """Of two or more operands."""
    if (found := _steps.get(key := (subscripts, shapes, optimize))) is None:
        sizes = index_sizes(subscripts.terms, shapes)
        method, given = optimize
        path = _searched(subscripts, sizes, method, given) if method else given
        _steps.put(key, found := _laid_out(subscripts, path), len(shapes))
    return found


def _searched(
    subscripts: Subscripts, sizes: dict[str, int], method: str, limit: int | None
) -> Path:
    paths = import_late("opt_einsum.paths")
    try:
        search = paths.get_path_fn(method)
    except KeyError:
        raise ArgumentError(f"optimize is {method!r}, which is no method of opt_einsum's") from None
    terms = list(map(frozenset, subscripts.terms))
    # Its searches take logarithms and ratios of the sizes.
    positive = {label: size or 1 for label, size in sizes.items()}
    return tuple(search(terms, frozenset(subscripts.output), positive, limit))


def _pairs(path: Path, count: int) -> list[tuple[int, int]]:
    """A path's entry names arrays by their places among those left, and may name any number."""
    left, pairs = list(range(count)), list[tuple[int, int]]()
    for entry in path:
        if not entry or len(set(entry)) < len(entry) or not set(entry) <= set(range(len(left))):
            raise ArgumentError(f"the path takes {entry} when {len(left)} operand(s) are left")
        joined, *others = (left.pop(place) for place in sorted(entry, reverse=True))
        for other in others:
            pairs.append((other, joined))
            joined = count + len(pairs) - 1
        left.append(joined)
    if len(left) > 1:
        raise ArgumentError(f"the path leaves {len(left)} operands, and must leave one")
    return pairs


@functools.lru_cache(maxsize=256)
def _laid_out(subscripts: Subscripts, path: Path) -> list[Step]:
    terms, count = list(subscripts.terms), len(subscripts.terms)
    pairs = _pairs(path, count)
    uses = collections.Counter(itertools.chain(subscripts.output, *terms))
    for left, right in pairs:
        uses.subtract(both := terms[left] + terms[right])
        terms.append(tuple(label for label in dict.fromkeys(both) if uses[label]))
        uses.update(terms[-1])

    # From the last step back, so that each knows the order of its own result.
    terms[-1] = subscripts.output
    for made, pair in reversed(list(enumerate(pairs, start=count))):
        for own, other in pair, pair[::-1]:
            if own >= count:
                terms[own] = _as_matrices(terms[own], terms[other], terms[made])
    return [
        Step(left, right, spelt((terms[left], terms[right]), terms[made]))
        for made, (left, right) in enumerate(pairs, start=count)
    ]


def _as_matrices(own: Labels, other: Labels, result: Labels) -> Labels:
    """An order in which each axis of the next product merges, and runs as its result does."""
    batch = [label for label in result if label in own and label in other]
    free = [label for label in result if label in own and label not in other]
    summed = [label for label in dict.fromkeys(other + own) if label in own and label not in result]
    if result and result[-1] in batch:
        return *summed, *free, *batch
    return (*batch, *summed, *free) if result and result[-1] in free else (*batch, *free, *summed)
