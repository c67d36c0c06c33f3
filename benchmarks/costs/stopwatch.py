"""Times the instances that support one problem, and spends little on the hopeless ones."""

import functools
import math
import sys
import time
from collections.abc import Container

import numpy as np
import torch

import ckreg
from benchmarks import timing
from ckreg.contracts._arrays import Slot
from ckreg.dispatch._ranking import expected_seconds
from ckreg.memory import _workspace

_LONG = {"cpu": 0.03, "cuda": 0.005}  # seconds, from which a plain run is precise enough
_HOPELESS = 10  # times the best so far, or times a long run
_ROUNDS = {"cpu": 7, "cuda": 7}
_DISTINCT_VALUES = 262_147  # a prime, so that their repetition lines up with no stride
_MOST_RESERVED = 2**33  # bytes


def seconds(
    factory: ckreg.Factory, problem: ckreg.Problem, device: str, ids: Container[str]
) -> dict[str, float]:
    """By id. An instance that fails is reported and left out."""
    _workspace._captured.clear()  # the last problem's graphs have gone
    if device != "cpu" and torch.cuda.memory_reserved() > _MOST_RESERVED:
        torch.cuda.empty_cache()
    argument, long = problem.build(_Operands(problem.storage, device)), _LONG[device]
    times: dict[str, float] = {}
    families: dict[str, dict[str, timing.Launch]] = {}
    for instance in (each for each in factory.resolve(argument) if each.id in ids):
        best = max(min(times.values(), default=long), long / _HOPELESS)
        if expected_seconds(instance, argument)[0] > _HOPELESS * min(best, long):
            continue
        try:
            plan = instance.plan(argument)
            # A first run may also load the kernel.
            rough = first if (first := _once(plan, device)) < long else _once(plan, device)
            if rough < long:
                replay = timing.replayable(plan, device)
                families.setdefault(instance.family, {})[instance.id] = replay
            times[instance.id] = rough
        except Exception as error:
            print(f"{instance.id} failed: {error}\n{problem.to_yaml()}", file=sys.stderr)
    for plans in families.values():
        if device == "cpu":  # each family may have a pool of threads
            timing.wait_until_idle()
        times |= timing.instance_medians(plans, device, _ROUNDS[device])
    return times


def _once(plan: timing.Launch, device: str) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    plan()
    synchronize()
    return time.perf_counter() - start


class _Operands(ckreg.Arrays):
    """Tensors that repeat a run of random values, all made on the device."""

    def _make(self, slot: Slot) -> torch.Tensor:
        device, dtype = "cpu" if slot.on_host else self._device, getattr(torch, slot.dtype)
        if slot.values is not None and slot.values is not ...:
            return torch.tensor(np.asarray(slot.values), dtype=dtype, device=device)
        run = _random_values(dtype, device)[: max(slot.length, 1)]
        if slot.codes:
            codes = torch.tensor([*slot.codes.valid], device=device).to(dtype)
            run = codes[(run.long() + 128) % len(codes)]
        elif slot.scale != 1:
            run = run * slot.scale
        memory = run.repeat(math.ceil(slot.length / len(run)) or 1)
        return memory.as_strided(slot.shape, slot.strides, slot.start)


@functools.cache
def _random_values(dtype: torch.dtype, device: str) -> torch.Tensor:
    values = torch.empty(_DISTINCT_VALUES, device=device).uniform_(-1, 1)
    return (127 * values if dtype == torch.int8 else values).to(dtype)
