"""Runs a problem on every installed instance that accepts it."""

import functools
import gc
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import ckreg
from ckreg.checking._trial import Trial
from ckreg.contracts import _targets
from ckreg.memory import _cards, _dlpack

ROOT = Path(__file__).parents[1]
OWN_PLUGINS = "fused_moe", "wmma_contraction", "wmma_fixed_nk", "xdl_grouped"
bfloat16 = ml_dtypes.bfloat16


@functools.cache
def factory():
    return ckreg.Factory(ckreg.Registry(strict=True))


@functools.cache
def own_factory():
    """Our own kernels, without the libraries' that `vendor` offers."""
    return ckreg.Factory(ckreg.Registry(only=OWN_PLUGINS, strict=True))


def supporting(argument):
    """The instances that accept `argument`. One must be our own, and the rest must say why not."""
    verdicts = factory().explain(argument)
    for instance, support in verdicts:
        assert support or (support.reason and "support check" not in support.reason), (
            f"{instance.id}: {support.reason}"
        )
    instances = [instance for instance, support in verdicts if support]
    if all(instance.plugin == "vendor" for instance in instances):
        raise own_factory().unsupported(argument)
    return instances


def fail_with(faults, context=""):
    """One short message for all the instances that failed."""
    if faults:
        lines = [f"{id}: {message[:200]}" for id, message in faults.items()]
        pytest.fail("\n".join([*lines, context]), pytrace=False)


def assert_right(problem, device, *, repeat=True, **options):
    """Right values, intact guard bands and inputs, and the same bits again from a plan."""
    trial = Trial(problem, device, **options)
    faults = {i.id: trial.fault(i, repeat=repeat) for i in supporting(trial.argument)}
    fail_with({id: f.message for id, f in faults.items() if f}, problem.to_yaml()[:600])


def for_each_instance(argument):
    """Decorates a function of an instance, and calls it at once for each that accepts."""

    def run(test):
        faults = {}
        for instance in supporting(argument):
            try:
                test(instance)
            except AssertionError as error:
                faults[instance.id] = " ".join(str(error).split())
        fail_with(faults)

    return run


def whole(shape, dtype=np.float16, seed=0):
    """Small whole numbers, whose products and short sums are exact in every dtype."""
    if np.dtype(dtype).kind == "c":
        return np.asarray(whole(shape, float, seed) + 1j * whole(shape, float, seed + 1000), dtype)
    return np.random.default_rng([seed, *shape]).integers(-2, 3, shape).astype(dtype)


def poisoned(shape, dtype=np.float16):
    return np.full(shape, np.nan, dtype)


def on(device, array):
    if device == "cpu":
        return array
    import torch

    if array.dtype == bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device)
    return torch.from_numpy(array).to(device)


def wide(array):
    """On the host, in float64 or complex128."""
    if isinstance(array, np.ndarray):
        return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)
    return (array.cdouble() if array.is_complex() else array.double()).numpy(force=True)


def assert_equal(array, expected):
    values = wide(array)
    assert values.shape == np.shape(expected), f"shape {values.shape}, not {np.shape(expected)}"
    wrong = np.argwhere(values != expected)
    assert not len(wrong), f"{len(wrong)} wrong, first {values[*wrong[0]]} at {wrong[0].tolist()}"


def only(result):
    return result[0] if isinstance(result, list) else result


def captured(torch, launch):
    """A graph of the launch, and the result that a replay writes."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):  # torch.cuda.graph would also collect garbage, which is slow
        gc.disable()  # freeing an earlier test's context or graph would spoil the capture
        graph.capture_begin()
        try:
            result = only(launch())
        finally:
            gc.enable()
            graph.capture_end()
    return graph, result


def run_alone(script):
    """In a new process, where a crash fails only this test and the peak memory is its own."""
    preamble = "import ckreg, numpy as np\nfrom support import *\n"
    command = [sys.executable, "-c", preamble + script]
    done = subprocess.run(command, cwd=ROOT / "tests", capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr


def forget_cards():
    for cached in _cards.installed_card, _cards.driver_version, _targets.host_targets:
        cached.cache_clear()


def altered(array, flags=0, major=1, **fields):
    """NumPy's DLPack capsule of the array, saying something else."""
    capsule = array.__dlpack__(max_version=(1, 0))
    address = _dlpack._capsule_pointer(capsule, b"dltensor_versioned")
    managed = _dlpack._Versioned.from_address(address)
    managed.flags, managed.version[0] = flags, major
    for name, value in fields.items():
        setattr(managed.tensor, name, value)
    return capsule


def fast_gelu(x):
    return 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
