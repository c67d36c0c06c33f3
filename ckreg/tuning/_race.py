"""Finds the fastest correct instance within a budget of time."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ckreg._errors import OutOfMemoryError, UnsupportedError
from ckreg.contracts._family import Instance
from ckreg.tuning._bench import Bench

_SHARE_FOR_HEATS = 0.7  # of the budget; the rest is for the final
_RUNS_IN_A_HEAT = 3  # two to verify and one to time
_FINALIST = 1.5  # times the best time of the heats
_FINAL_ROUNDS = 7
_TURN_SECONDS = 0.005
_MOST_RUNS_IN_A_TURN = 20
_WORTH_CHANGING = 0.98  # a smaller gain over the untuned choice may be noise


class Candidate(NamedTuple):
    instance: Instance
    estimate: float
    required: bool  # whatever the budget


class Outcome(NamedTuple):
    winner: Instance
    untuned: Instance
    seconds: dict[Instance, float]  # of those that were verified
    faults: dict[Instance, str]


def race(bench: Bench, candidates: Sequence[Candidate], deadline: float) -> Outcome:
    """`candidates` are in order of promise, the untuned choice first. The deadline, a reading of
    time.monotonic, yields to the required ones and to finding one that is right."""
    start = time.monotonic()
    heats_end = start + _SHARE_FOR_HEATS * (deadline - start)
    plans: dict[Instance, Callable[[], object]] = {}
    seconds: dict[Instance, float] = {}
    faults: dict[Instance, str] = {}
    ratios: list[float] = []  # of measured to estimated time
    for instance, estimate, required in candidates:
        expected = _RUNS_IN_A_HEAT * estimate * statistics.median(ratios or [1])
        if seconds and not required and time.monotonic() + expected > heats_end:
            continue
        verdict = bench.verify(instance)
        # With memory to spare it might have won, so a winner stored now could slow later calls.
        if verdict.out_of_memory and (required or not seconds):
            raise OutOfMemoryError(f"tuning stopped, since {instance.id} {verdict.fault}")
        if verdict.plan is None:
            faults[instance] = str(verdict.fault)
            continue
        plans[instance] = verdict.plan
        seconds[instance] = bench.seconds(verdict.plan, 0, 1)
        if seconds[instance] < _TURN_SECONDS:  # one short run may be all noise
            seconds[instance] = _turn(bench, verdict.plan, seconds[instance])
        if estimate:
            ratios.append(min(seconds[instance] / estimate, 10))
    if not seconds:
        lines = [f"{instance.id}: {fault}" for instance, fault in faults.items()]
        raise UnsupportedError("\n  ".join(["no instance gave the right result", *lines[:5]]))

    # The finalists take turns, so that a slow spell of the machine falls on all of them.
    favourite, best = next(iter(seconds)), min(seconds.values())
    turns = {i: [t] for i, t in seconds.items() if t <= _FINALIST * best or i is favourite}
    for _ in range(_FINAL_ROUNDS if len(turns) > 1 else 0):
        if time.monotonic() + sum(seconds[each] for each in turns) > deadline:
            break
        for instance, times in turns.items():
            times.append(_turn(bench, plans[instance], seconds[instance]))
    seconds |= {instance: statistics.median_low(times) for instance, times in turns.items()}
    winner = min(turns, key=lambda i: seconds[i] * (_WORTH_CHANGING if i is favourite else 1))
    return Outcome(winner, candidates[0].instance, seconds, faults)


def _turn(bench: Bench, plan: Callable[[], object], seconds: float) -> float:
    return bench.seconds(plan, 0, min(1 + int(_TURN_SECONDS / seconds), _MOST_RUNS_IN_A_TURN))
