"""ckreg.einsum where scientists meet it: on new shapes, and inside whole programs."""

import importlib.util
import itertools
import re
import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import torch

import ckreg
from benchmarks.timing import wait_until_idle
from examples.science import circuit

_SPECS = "ij,jk->ik", "ijab,kb->ijka", "ijab,jb->ia", "bij,bjk->bik", "ijab,kb,ac->ijkc"
_SHAPES = 200
_CIRCUITS = {
    "cpu": [(5, 5, 10), (4, 6, 12), (5, 6, 10)],
    "cuda": [(7, 7, 8), (5, 5, 12), (4, 6, 16)],
}


def main(device: str, only: str) -> None:
    parts = [circuits] if device != "cpu" else [first_calls, circuits, coupled_cluster]
    for part in parts:
        if re.search(only, part.__name__):
            part(device)


def _timed(function: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - start, result


def first_calls(device: str) -> None:
    """Each shape is new to both, and has sizes from 2 to 9."""
    print("\n| A new shape | dtype | NumPy, µs | ckreg | Ratio | ckreg, again |")
    print("|---|---|--:|--:|--:|--:|")
    random = np.random.default_rng(0)
    for spec, dtype in itertools.product(_SPECS, ["float64", "complex128"]):
        terms, times = spec.partition("->")[0].split(","), []
        labels = sorted(set("".join(terms)))
        for number in random.choice(8 ** len(labels), _SHAPES, replace=False):
            sizes = {label: 2 + number // 8**i % 8 for i, label in enumerate(labels)}
            arrays = [random.random([sizes[i] for i in term]).astype(dtype) for term in terms]
            theirs, expected = _timed(np.einsum, spec, *arrays, optimize=True)
            ours, result = _timed(ckreg.einsum, spec, *arrays)
            times.append((theirs, ours, _timed(ckreg.einsum, spec, *arrays)[0]))
            np.testing.assert_allclose(result, expected, rtol=1e-12)
        theirs, ours, again = np.median(times, axis=0) * 1e6
        print(
            f"| `{spec}` | {dtype} | {theirs:.0f} | {ours:.0f} | {ours / theirs:.2f} | "
            f"{again:.0f} |"
        )


def circuits(device: str) -> None:
    """The first amplitude meets every shape for the first time, and the later ones none."""
    peer = "numpy" if device == "cpu" else "torch"
    print(
        f"\n| Circuit | Steps | Largest | {peer}, ms | ckreg | Speed-up | First: {peer} | ckreg |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for size in [(2, 2, 4), *_CIRCUITS[device]]:  # the first only loads both libraries
        spec, tensors = circuit.network(*size)
        expression = circuit.expression(spec, tensors)
        if device != "cpu":
            tensors = [torch.from_numpy(x).to(device) for x in tensors]

        def amplitude(
            backend: str, expression: Any = expression, tensors: Any = tensors
        ) -> complex:
            return complex(expression(*tensors, backend=backend))

        times: dict[str, list[float]] = {peer: [], "ckreg": []}
        values = []
        for backend in [*times] * 6:
            wait_until_idle()
            seconds, value = _timed(amplitude, backend)
            times[backend].append(seconds * 1e3)
            values.append(value)
        np.testing.assert_allclose(values, values[0], rtol=1e-3)
        theirs, ours = (statistics.median(each[1:]) for each in times.values())
        steps = expression.contraction_list
        largest = max(len(step[2].partition("->")[2]) for step in steps)
        if size in _CIRCUITS[device]:
            print(
                f"| {size[0]} x {size[1]}, depth {size[2]} | {len(steps)} | 2^{largest} | "
                f"{theirs:.1f} | {ours:.1f} | {theirs / ours:.2f} | {times[peer][0]:.0f} | "
                f"{times['ckreg'][0]:.0f} |"
            )


def coupled_cluster(device: str) -> None:
    if not importlib.util.find_spec("pyscf"):
        return print("\nThe coupled-cluster run needs pyscf.")
    from pyscf import lib

    from examples.science import coupled_cluster

    mean_field, own = coupled_cluster.hartree_fock("cc-pvtz"), lib.einsum
    print("\n| RCCSD with | Calls | In them, s | Whole run | Correlation energy |")
    print("|---|--:|--:|--:|--:|")
    for name, function in [("PySCF's einsum", own), ("ckreg's", ckreg.einsum)] * 3:
        calls: list[float] = []

        def einsum(
            *given: Any, function: Any = function, calls: Any = calls, **options: Any
        ) -> Any:
            with mock.patch.object(lib, "einsum", own):  # which calls itself
                seconds, result = _timed(function, *given, **options)
            calls.append(seconds)
            return result

        with mock.patch.object(lib, "einsum", einsum):
            seconds, energy = _timed(coupled_cluster.correlation_energy, mean_field)
        print(f"| {name} | {len(calls)} | {sum(calls):.2f} | {seconds:.2f} | {energy:.13f} |")
