"""Fits the cost models' constants to the times that `measure` wrote. It needs no GPU."""

import argparse
import copy
import itertools
import zlib
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from benchmarks.costs import records
from benchmarks.costs.models import Floats, Models, Row, rows_of, store

_HELD_OUT = 4  # one problem in this many
_ROUNDS = 5
_REACH = 0.7  # of one round, in a constant's logarithm
_STEPS = 300
_SOFTNESS = 0.1  # estimates whose logarithms are this near share the choice
_NOISE = 0.05  # a larger error counts by its size, so that a few wild ones do not rule
_ERROR_WEIGHT = 0.15  # beside regret's 1
_ORDER_WEIGHT = 0.5
_PRIOR = 0.1  # in problems: what it costs to move a constant by a factor of e
_WORST_SHOWN = 8


class Times:
    """The logarithms of the measured times. A problem's rows are next to each other."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.logs = np.log([row.seconds for row in rows])
        first = [i == 0 or row.record is not rows[i - 1].record for i, row in enumerate(rows)]
        self.starts, self._problem = np.flatnonzero(first), np.cumsum(first) - 1
        self.regret = self.logs - self._least(self.logs)
        self._share = 1 / self._sum(np.ones(len(rows)))
        self._nearness = self._shares(self.regret, 1)
        # What exact estimates would leave. Aiming lower would only exaggerate the differences.
        self._floor = self._sum(self._shares(self.logs, _SOFTNESS) * self.regret)

    def _least(self, values: Floats) -> Floats:
        return np.minimum.reduceat(values, self.starts)[self._problem]

    def _sum(self, values: Floats) -> Floats:
        return np.add.reduceat(values, self.starts)[self._problem]

    def _shares(self, values: Floats, softness: float) -> Floats:
        weights = np.exp((self._least(values) - values) / softness)
        return weights / self._sum(weights)

    def loss(self, estimates: Floats) -> tuple[float, Floats]:
        """With its gradient. It adds the regret of a softened choice, the error, and the error
        relative to the problem's other instances, in which the fast ones count most."""
        chance = self._shares(estimates, _SOFTNESS)
        regret = self._sum(chance * self.regret)
        gradient = (regret > self._floor) * chance * (regret - self.regret) / _SOFTNESS
        error = estimates - self.logs
        size = np.hypot(error, _NOISE)
        gradient += _ERROR_WEIGHT * self._share * error / size
        relative = error - self._sum(self._nearness * error)
        relative_size = np.hypot(relative, _NOISE)
        pull = self._nearness * relative / relative_size
        gradient += _ORDER_WEIGHT * (pull - self._nearness * self._sum(pull))
        errors = _ERROR_WEIGHT * self._share @ size + _ORDER_WEIGHT * self._nearness @ relative_size
        return float(self._share @ np.maximum(regret, self._floor) + errors), gradient

    def lowest(self, values: Floats) -> NDArray[np.intp]:
        """The row with the least value, for each problem that has more than one."""
        rows = np.lexsort([values, self._problem])[self.starts]
        return rows[self._share[rows] < 1]


def fitted(models: Models) -> Floats:
    """The shift of the constants. The estimates are slow to compute, so each round descends on
    their tangent, and then takes as much of that step as truly helps."""
    times, shift = Times(models.rows), np.zeros(len(models.keys))
    logs = models.logs(shift)
    for done in range(_ROUNDS):
        step = _descend(times, logs, models.slopes(shift), shift, _REACH / max(done, 1))
        loss = times.loss(logs)[0] + _PRIOR * shift @ shift
        for trial in (shift + step / 2**halvings for halvings in range(4)):
            tried = models.logs(trial)
            if times.loss(tried)[0] + _PRIOR * trial @ trial < loss:
                shift, logs = trial, tried
                break
        else:
            break
    return shift


def _descend(times: Times, logs: Floats, slopes: Floats, shift: Floats, reach: float) -> Floats:
    """By Adam, at a falling rate."""
    step, mean, square = np.zeros((3, len(shift)))
    for rate in np.linspace(reach / 40, 0, _STEPS):
        gradient = times.loss(logs + slopes @ step)[1] @ slopes + 2 * _PRIOR * (shift + step)
        mean += 0.1 * (gradient - mean)
        square += 0.01 * (gradient**2 - square)
        step = (step - rate * mean / (np.sqrt(square) + 1e-9)).clip(-reach, reach)
    return step


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks fit", description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", metavar="FILE")
    parser.add_argument("--write", action="store_true", help="store the constants")
    parser.add_argument(
        "--defaults", action="store_true", help="fit those of all hardware that has none of its own"
    )
    options = parser.parse_args(arguments)
    try:
        measured = [pair for path in options.files for pair in records.read(path)]
    except (OSError, ValueError) as error:
        parser.error(str(error))
    names = sorted({machine.model for machine, _ in measured})
    if len(names) > 1 and not options.defaults:
        parser.error(f"the times are from {' and '.join(names)}; fit each alone, or --defaults")

    rows = rows_of(measured)
    training, held_out = ([row for row in rows if _is_held_out(row) == held] for held in (0, 1))
    if not training or not held_out:
        parser.error(f"{len(measured)} problems are too few to fit to some and judge by others")
    stale = sum(len(record.microseconds) for _, record in measured) - len(rows)
    print(f"{', '.join(names)}: {len(measured)} problems, {len(rows)} times, {stale} out of date")

    models = Models(training + _before_hopper(training) * options.defaults, options.defaults)
    shift = fitted(models)
    print("\n| Constant | Before | After |\n|---|--:|--:|")
    after = models.start * np.exp(shift)
    for (_, name), old, new in zip(models.keys, models.start, after, strict=True):
        print(f"| {name} | {old:.3g} | {new:.3g} |")

    judge, shifts = Models(held_out, options.defaults), dict(zip(models.keys, shift, strict=True))
    moved = np.array([shifts.get(key, 0.0) for key in judge.keys])
    _report(held_out, judge.logs(0 * moved), judge.logs(moved))
    if options.write:
        store(dict(zip(models.keys, after, strict=True)), None if options.defaults else names[0])
        print("\nWrote", ", ".join(sorted({path for path, _ in models.keys})))


def _before_hopper(rows: Sequence[Row]) -> list[Row]:
    """An older card chooses among the sm_80 instances alone, so each problem counts again so."""
    again: list[Row] = []
    for _, group in itertools.groupby(rows, lambda row: id(row.record)):
        older = [row for row in group if row.instance.target.name == "sm_80"]
        if len(older) > 1:
            record = copy.copy(older[0].record)
            again += [row._replace(record=record) for row in older]
    return again


def _is_held_out(row: Row) -> bool:
    """By the description, so that a problem which was measured twice falls on one side."""
    return zlib.crc32(msgspec.json.encode(row.record.description)) % _HELD_OUT == 0


def _report(rows: Sequence[Row], before: Floats, after: Floats) -> None:
    times = Times(rows)
    best = times.lowest(times.logs)
    if not len(best):
        print("\nNo problem that was held out has two instances to choose from.")
        return
    print(f"\n| {len(best)} problems held out | Mean regret | Worst | Median error |")
    print("|---|--:|--:|--:|")
    for name, logs in ("Before", before), ("After", after):
        regret = np.exp(times.regret[times.lowest(logs)])
        error = np.expm1(np.median(abs(logs - times.logs)))
        print(f"| {name} | {regret.mean():.3f} | {regret.max():.2f} | {error:.0%} |")

    print("\nThe worst after, in microseconds, with estimates in brackets:")
    pairs = sorted(zip(times.lowest(after), best, strict=True), key=lambda p: -times.regret[p[0]])
    for pair in pairs[:_WORST_SHOWN]:
        chosen, fastest = (
            f"{rows[i].instance.id} {rows[i].seconds * 1e6:.1f} ({np.exp(after[i]) * 1e6:.1f})"
            for i in pair
        )
        record = rows[pair[0]].record
        print(f"{np.exp(times.regret[pair[0]]):.2f} {record.kind}: {chosen}, not {fastest}")
        print(f"     {msgspec.json.encode(record.description).decode()}")
