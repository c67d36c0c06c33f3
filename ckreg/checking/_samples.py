"""The seeded problems that `check` tries, and smaller versions of one that failed."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import msgspec

from ckreg import _names
from ckreg._errors import Error
from ckreg.contracts._arrays import Slot, Storage
from ckreg.contracts._draw import Draw, Style
from ckreg.contracts._problem import Problem
from ckreg.formats._format import FORMAT_FEATURES, FORMATS
from ckreg.memory._dtypes import COMPLEX

# The style of the sizes, whether they span several tiles, and how many tensors are stored oddly.
_SCHEDULE: tuple[tuple[Style, bool, int], ...] = (
    ("ragged", False, 0),
    ("aligned", False, 0),
    ("ragged", False, 4),
    ("aligned", True, 0),
    ("aligned", False, 1),
    ("ragged", True, 0),
    ("aligned", True, 1),
    ("ragged", False, 1),
    ("aligned", True, 0),
    ("ragged", True, 3),
)


def can_sample(schema: type[Problem]) -> bool:
    return inspect.getattr_static(schema, "sample") is not vars(Problem)["sample"]


def added_among(features: Collection[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Those that are complex or plugins' dtypes, and those that are plugins' activations."""
    dtypes, activations = {*_names.added("dtypes"), *COMPLEX}, {*_names.added("activations")}
    return tuple(sorted(dtypes & {*features})), tuple(sorted(activations & {*features}))


def formats_among(features: Collection[str]) -> tuple[str, ...]:
    return tuple(
        name for name, own in zip(FORMATS, FORMAT_FEATURES, strict=True) if own in features
    )


def samples(schema: type[Problem], seed: int, features: Collection[str] = ()) -> Iterator[Problem]:
    """Without end: ragged, empty, aligned, strided and misaligned problems. Many use some of the
    dtypes, activations and formats among `features`, if it has any."""
    added = added_among(features) if features else ()
    formats = formats_among(features)
    # A family that takes complex numbers mostly takes real ones too.
    share = 0.7 if set(itertools.chain(*added)).difference(COMPLEX) else 0.25
    for index, (style, large, odd) in enumerate(itertools.cycle(_SCHEDULE)):
        draw = Draw(seed << 32 | index, style, large)
        problem = schema.sample(draw)
        if any(added) and draw.chance(share):
            problem = using(problem, draw, *added)
        elif formats and draw.chance(0.4):
            problem = in_format(problem, draw, formats)
        if odd:
            slots = list({slot.name: slot for slot in problem.laid_out()[1].slots}.values())
            storage = {slot.name: _odd_storage(draw, slot) for slot in draw.shuffled(slots)[:odd]}
            problem = msgspec.structs.replace(problem, storage=storage | problem.storage)
        yield problem


def using(problem: Problem, draw: Draw, *added: tuple[str, ...]) -> Problem:
    return _valid(problem, lambda: problem._using(draw, *added))


def in_format(problem: Problem, draw: Draw, formats: tuple[str, ...]) -> Problem:
    return _valid(problem, lambda: problem._in_format(draw, formats))


def _valid(problem: Problem, change: Callable[[], Problem]) -> Problem:
    for _ in range(4):
        with contextlib.suppress(Error):
            (other := change()).describe()
            return other
    return problem


def deep_samples(schema: type[Problem], seed: int) -> Iterator[Problem]:
    """Without end: problems with long sums, split by `k_batch`."""
    for index in itertools.count():
        yield schema.sample(Draw(seed << 32 | index, "deep"))


def _odd_storage(draw: Draw, slot: Slot) -> Storage:
    axes = range(len(slot.shape))
    ways: list[dict[str, Any]] = [
        {"offset": draw.choice([1, 1, 2, 3, 4])},
        {"pad": draw.choice([1, 2, 3, 4])},
        {"pad": draw.choice([16, 64]), "offset": draw.choice([0, 16])},  # still aligned
        {"step": draw.integer(2, 3)},
    ]
    if axes:
        ways += [{"flip": (draw.choice(axes),)}, {"order": tuple(draw.shuffled(axes))}]
        if not slot.is_output and slot.values is None:
            ways.append({"broadcast": (draw.choice(axes),)})
    fields: dict[str, Any] = {}
    for way in draw.shuffled(ways)[: 1 if draw.aligned else draw.integer(1, 3)]:
        fields |= way
    return Storage(**fields)


def simpler(problem: Problem) -> Iterator[Problem]:
    """The valid problems that lack one part of this one, or have one number smaller."""
    fields = msgspec.json.decode(msgspec.json.encode(problem))
    for candidate in _simpler(fields):
        try:
            smaller = msgspec.convert(candidate, type(problem))
            smaller.describe()
        except (msgspec.ValidationError, Error):
            continue
        if smaller != problem:
            yield smaller


def _simpler(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        # Some fields can only go together: an epilogue and its Ds, or the sizes of a group.
        for count in 2, 1:
            for keys in itertools.combinations(value, count):
                yield {key: item for key, item in value.items() if key not in keys}
        lists = {key: item for key, item in value.items() if _is_sizes(item)}
        for index in range(max(map(len, lists.values()), default=0)):
            yield value | {key: item[:index] + item[index + 1 :] for key, item in lists.items()}
        for key, item in value.items():
            yield from (value | {key: smaller} for smaller in _simpler(item))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            before, after = value[:index], value[index + 1 :]
            yield before + after
            yield from ([*before, smaller, *after] for smaller in _simpler(item))
    elif isinstance(value, int) and value > 1:
        yield from dict.fromkeys([1, value // 2])


def _is_sizes(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, int) for item in value)
