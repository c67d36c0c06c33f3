"""The untuned choice's speed as a share of the best instance's, on seeded random problems."""

import collections
import os
import statistics
import tempfile
from typing import NamedTuple
from unittest import mock

import ckreg
from benchmarks import timing, workloads
from benchmarks.cases import make_case

_PROBLEMS = 64
_FINALIST = 1.3  # times the best of the first, rough times
_FINAL_ROUNDS = 15


class Result(NamedTuple):
    share: float
    name: str
    chosen: str
    best: str


def main(device: str, seed: int) -> None:
    with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, CKREG_CACHE_DIR=empty):
        factory = ckreg.Factory()
        problems = workloads.random_set(device, _PROBLEMS, seed)
        results = [_judge(factory, workload, device) for workload in problems]

    kinds = collections.defaultdict(list)
    for result in results:
        kinds[result.name.rpartition("_")[0]].append(result)
    print(f"\n| Untuned choice on {device} | Problems | Geometric mean | Worst | Which is |")
    print("|---|--:|--:|--:|---|")
    for kind, group in [*kinds.items(), ("**all**", results)]:
        mean, worst = statistics.geometric_mean(each.share for each in group), min(group)
        which = f"{worst.name}: {worst.chosen}, not {worst.best}" if worst.share < 1 else ""
        print(f"| {kind} | {len(group)} | {mean:.1%} | {worst.share:.1%} | {which} |")


def _judge(factory: ckreg.Factory, workload: workloads.Workload, device: str) -> Result:
    case = make_case(workload, device)
    plans = {
        instance.id: instance.plan(case.argument) for instance in factory.resolve(case.argument)
    }
    chosen = next(iter(plans))
    case.check(chosen, plans[chosen])
    rough = _medians(plans, device, 3)
    limit = _FINALIST * min(rough.values())
    finalists = {name: plans[name] for name in plans if rough[name] <= limit or name == chosen}
    times = _medians(finalists, device, _FINAL_ROUNDS) if len(finalists) > 1 else rough
    best = min(times, key=times.__getitem__)
    names = (id.partition("/")[2] for id in (chosen, best))
    return Result(times[best] / times[chosen], workload.name, *names)


def _medians(plans: dict[str, timing.Launch], device: str, rounds: int) -> dict[str, float]:
    """On the CPU the vendor's turns come apart, since its threads would spin into the others'."""
    apart = {id for id in plans if device == "cpu" and id.startswith("vendor/")}
    times: dict[str, float] = {}
    for ids in filter(None, (plans.keys() - apart, apart)):
        if device == "cpu":
            timing.wait_until_idle()
        times |= timing.instance_medians({id: plans[id] for id in sorted(ids)}, device, rounds)
    return times
