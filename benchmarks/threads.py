"""What a product loses when it does not have the cores to itself, in microseconds."""

import contextlib
import functools
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

import numpy as np
import torch

import ckreg
from benchmarks.timing import Launch, wait_until_idle

_Setting = Callable[[], contextlib.AbstractContextManager[None]]

_SIDES = 256, 640
_TURN = 0.12  # seconds, which span many of the scheduler's slices
_ROUNDS = 3


def main() -> None:
    cores = len(os.sched_getaffinity(0))
    print(f"\nThreads, on {cores} cores\n\n| Setting | Side | NumPy | torch | ckreg |")
    print("|---|--:|--:|--:|--:|")
    for side in _SIDES:
        products = _products(side)
        numpy_before, torch_before, own_before = _products(256)
        settings: dict[str, tuple[_Setting, Launch | None]] = {
            "alone": (contextlib.nullcontext, None),
            f"{8 * cores} threads": (functools.partial(_threads, 8 * cores), None),
            "beside a busy process": (functools.partial(_busy, 1), None),
            "beside one on each core": (functools.partial(_busy, cores), None),
            "just after NumPy": (contextlib.nullcontext, numpy_before),
            "just after torch": (contextlib.nullcontext, torch_before),
            "just after ckreg": (contextlib.nullcontext, own_before),
        }
        for name, (setting, before) in settings.items():
            with setting():
                turns = [[_mean(each, before) for each in products] for _ in range(_ROUNDS)]
            cells = (f"{seconds * 1e6:,.0f}" for seconds in np.median(turns, axis=0))
            print(f"| {name} | {side} | {' | '.join(cells)} |", flush=True)


def _products(side: int) -> list[Launch]:
    a, b, out = tensors = torch.randn(3, side, side)
    x, y, z = tensors.numpy()
    factory, argument = ckreg.default_factory(), ckreg.Contraction("mk,kn->mn", a, b, out=out)
    own = next(each for each in factory.resolve(argument) if not each.id.startswith("vendor/"))
    return [
        lambda: np.matmul(x, y, out=z),
        lambda: torch.mm(a, b, out=out),
        factory.plan(argument, instance=own.id),
    ]


def _mean(launch: Launch, before: Launch | None) -> float:
    """A median would hide the few launches that wait for a core."""
    wait_until_idle()
    times, end = [], time.perf_counter() + _TURN
    while time.perf_counter() < end:
        if before:
            before()
        start = time.perf_counter()
        launch()
        times.append(time.perf_counter() - start)
    return sum(times) / len(times)


@contextlib.contextmanager
def _threads(count: int) -> Iterator[None]:
    """NumPy keeps one for each core, as it does whatever OMP_NUM_THREADS asks for."""
    usual = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(usual)


@contextlib.contextmanager
def _busy(count: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            command = [sys.executable, "-S", "-c", "while True: pass"]
            stack.callback(stack.enter_context(subprocess.Popen(command)).kill)
        yield
