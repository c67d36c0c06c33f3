"""Searches for problems on which ckreg is the slow choice."""

import itertools
import math
import random
import re
import string
import sys

from benchmarks import plain
from benchmarks.workloads import routed

_LEAST_SECONDS = 50e-6  # below this, the time is the launch's
_SUSPECT = 0.9  # a speed-up that is timed again, with more turns
_QUICK_ROUNDS = {"cpu": 1, "cuda": 5}
_SHOWN = 25

# Round figures that only steer the sizes: for each dtype its bytes, how often it is drawn, and its
# multiply-adds in a second.
_DTYPES = {
    "cpu": {"float32": (4, 5, 6e10), "float64": (8, 4, 3e10), "bfloat16": (2, 1, 2e10)},
    "cuda": {
        "bfloat16": (2, 3, 3e14),
        "float16": (2, 1, 3e14),
        "float32": (4, 3, 2.5e13),
        "float64": (8, 2, 2.5e13),
    },
}
_BANDWIDTH = {"cpu": 2e10, "cuda": 2.5e12}
_SECONDS = {"cpu": (4e-5, 4e-3), "cuda": (2e-5, 5e-4)}


def draw(device: str, seed: int, index: int) -> plain.Workload:
    source, name = random.Random(f"{seed} {index}"), str(index)
    dtypes = _DTYPES[device]
    (dtype,) = source.choices(list(dtypes), [share for _, share, _ in dtypes.values()])
    itemsize, _, rate = dtypes[dtype]
    wanted, unit = _spread(source, *_SECONDS[device]), source.choice([1, 1, 1, 4, 8, 8, 16, 64])

    def size(extent: float) -> int:
        return max(2, round(extent / unit) * unit if extent > 2 * unit else round(extent))

    def seconds(products: int, elements: int) -> float:
        return max(products / rate, elements * itemsize / _BANDWIDTH[device])

    if source.random() < 0.1:
        experts, each = round(_spread(source, 2, 64)), _spread(source, 1, 1024)
        rows = routed(experts, math.ceil(experts * each), 1, source.getrandbits(32))
        n, k, busy = _spread(source, 8, 32), _spread(source, 8, 32), sum(map(bool, rows))
        while (
            seconds(
                sum(rows) * size(n) * size(k), busy * size(n) * size(k) + sum(rows) * size(n + k)
            )
            < wanted
        ):
            n, k = 1.1 * n, 1.1 * k
        return plain.Experts(name, dtype, rows, size(n), size(k))

    a, b, e = terms = _terms(source)
    # Some indices stay small, and the others grow until the problem takes the time wanted.
    extents = {label: _spread(source, 2, 24) for label in sorted({*a, *b})}
    growth = {label: source.choice([1, 1.02, 1.04, 1.06]) for label in extents}
    growth[source.choice(sorted(extents))] = 1.06
    while True:
        sizes = {label: size(extent) for label, extent in extents.items()}
        products = math.prod(
            n for label, n in sizes.items() if label in e or (label in a and label in b)
        )
        if (
            seconds(products, sum(math.prod(map(sizes.__getitem__, term)) for term in terms))
            >= wanted
        ):
            break
        extents = {label: extent * growth[label] for label, extent in extents.items()}
    return plain.Einsum(name, dtype, f"{a},{b}->{e}", sizes, (_view(source, a), _view(source, b)))


def _spread(source: random.Random, least: float, most: float) -> float:
    return math.exp(source.uniform(math.log(least), math.log(most)))


def _terms(source: random.Random) -> tuple[str, str, str]:
    letters = iter(string.ascii_lowercase)

    def indices(*counts: int) -> list[str]:
        return list(itertools.islice(letters, source.choice(counts)))

    batch, m, n = indices(0, 0, 0, 1, 1, 2), indices(0, 1, 1, 1, 2, 3), indices(0, 1, 1, 1, 2)
    k, lone = indices(0, 1, 1, 1, 1, 2), indices(*[0] * 9, 1)
    m = m if batch + m + k else indices(1)
    diagonal = (batch + m + k)[:1] if source.random() < 0.03 else []

    def arranged(first: list[str], *axes: list[str]) -> str:
        """As people write them half of the time, and else in any order."""
        labels = first + [label for axis in source.sample(axes, len(axes)) for label in axis]
        return "".join(source.sample(labels, len(labels)) if source.random() < 0.5 else labels)

    a, b = arranged(batch, m, k, lone, diagonal), arranged(batch, n, k)
    return *((a, b) if source.random() < 0.5 else (b, a)), arranged(batch, m, n)


def _view(source: random.Random, term: str) -> plain.View:
    order = tuple(source.sample(range(len(term)), len(term)))
    order = order if list(order) != sorted(order) else ()
    views = (
        plain.View(),
        plain.View(order=order),
        plain.View(margin=source.choice([1, 3, 8])),
        plain.View(step=2),
    )
    return source.choices(views, [14, 3, 2, 1])[0]


def main(device: str, seed: int, count: int, only: str, instances: bool) -> None:
    """`only` is matched with a problem's number, a space, its dtype and its description."""
    results: list[plain.Result] = []
    for index in range(4 * count):
        workload = draw(device, seed, index)
        if len(results) == count or not re.search(only, f"{index} {workload.dtype} {workload}"):
            continue
        result = plain.contest(workload, device, rounds=_QUICK_ROUNDS[device])
        if max(result.times[plain.OURS], result.times[result.peer]) < _LEAST_SECONDS:
            continue
        if min(map(result.speed_up, (plain.OURS, plain.OWN, plain.ANY_ORDER))) < _SUSPECT:
            result = plain.contest(workload, device, instances)
        results.append(result)
        print(f"\r{len(results)} of {count}", end="", file=sys.stderr)
    results.sort(key=lambda result: (result.speed_up(), result.speed_up(plain.OWN)))
    print(f"\nThe worst of seed {seed} on {device}\n\n{plain.HEADING}")
    without = [
        r
        for r in results[_SHOWN:]
        if r.speed_up(plain.OWN) < 0.6 or r.speed_up(plain.ANY_ORDER) < 0.8
    ]
    for result in results[:_SHOWN] + without:
        print(plain.row(result, f"{result.workload.name}: {result.workload}"))
    if results:
        print(f"\n{plain.summary(results)}")
