"""The order of the instances that support a problem."""

import contextlib
import math
from collections.abc import Iterable
from typing import NamedTuple

from ckreg.contracts._argument import Argument
from ckreg.contracts._estimate import estimate_seconds
from ckreg.contracts._family import Instance
from ckreg.tuning._store import Entry

_HOPELESS = 10  # times the default model, which is about what plain loops take


class Ranked(NamedTuple):
    instance: Instance
    argument: Argument
    tier: int
    tuned: Entry | None
    estimate: float
    guessed: bool  # its family gave no estimate, so that is the default model's

    @property
    def is_last_resort(self) -> bool:
        return self.estimate == math.inf


def expected_seconds(instance: Instance, argument: Argument) -> tuple[float, bool]:
    """And whether that is a guess."""
    with contextlib.suppress(Exception):  # a plugin's broken estimate must not stop the others
        seconds = instance.implementation.estimate(argument)
        if seconds is not None and seconds >= 0:
            return float(seconds), False
    m, n, k = (getattr(instance.params, f"tile_{axis}", 1) for axis in "mnk")
    tiled = all(isinstance(size, int) and size > 0 for size in (m, n, k))
    return estimate_seconds(argument, instance.target, (m, n, k) if tiled else (1, 1, 1)), True


def best_first(candidates: Iterable[Ranked], *, tuned: bool = True) -> list[Ranked]:
    """An instance with no estimate follows the best that has one, unless that one is hopeless.
    Nothing says that it is faster, and nothing that the rest are."""
    candidates = list(candidates)
    best: dict[tuple[int, str], float] = {}
    for each in candidates:
        if not each.guessed:
            rivals = each.tier, each.argument.device
            best[rivals] = min(each.estimate, best.get(rivals, math.inf))

    def place(each: Ranked) -> tuple[object, ...]:
        seconds, device = each.estimate, each.argument.device
        if each.guessed:
            seconds = min(_HOPELESS * seconds, best.get((each.tier, device), math.inf))
        untuned = not (tuned and each.tuned) or each.is_last_resort
        return each.tier, device == "cpu", untuned, seconds, each.guessed, each.estimate

    return sorted(candidates, key=place)
