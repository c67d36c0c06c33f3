"""Too little memory is an OutOfMemoryError, and never a verdict on an instance."""

import json
import subprocess
import sys

import numpy as np
import pytest
from sample_plugins import Matmul, factory_of, plugin_of, source_of

import ckreg
from ckreg.checking import _verify
from ckreg.contracts import _targets
from ckreg.tuning import _bench

pytestmark = [pytest.mark.usefixtures("store"), pytest.mark.filterwarnings("error::RuntimeWarning")]

SMALL = "operation: grouped_gemm\ndtype: float32\nm: 5\nn: 8\nk: 12\n"
PROBLEM = ckreg.problems.GroupedGemmProblem(dtype="float32", m=5, n=8, k=12)

# Raises the limit a step at a time until tuning fits: in a new process, and then in finer steps.
SWEEP = """
import resource, numpy as np, ckreg
from pathlib import Path
a, b = np.ones((1024, 64), np.float32), np.ones((64, 1024), np.float32)
argument, factory = ckreg.GroupedGemm([a], [b]), ckreg.Factory()
factory.plan(argument)()
soft, hard = resource.getrlimit(resource.RLIMIT_AS)
for step in 2**22, 2**18:
    for room in range(step, 2**31, step):
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + room, hard))
        try:
            factory.tune(argument, 0)
            break
        except ckreg.OutOfMemoryError:
            pass
        finally:
            resource.setrlimit(resource.RLIMIT_AS, (soft, hard))
    assert factory.explain(argument)[0][1].source == "tuned"
    assert room > step or step < 2**22  # by the second sweep, the heap may have room of its own
"""


def too_much(*_):
    np.empty(2**60, np.uint8)


def family(name, estimate, **members):
    return type(name, (Matmul,), {"name": name, "estimate": lambda *_: estimate, **members})


@pytest.mark.skipif(sys.platform != "linux", reason="reads the memory in use from /proc")
def test_tuning_under_a_rising_limit_on_memory(monkeypatch):
    monkeypatch.setenv("MALLOC_ARENA_MAX", "1")  # a further arena would hold room in reserve
    command = [sys.executable, "-W", "error", "-c", SWEEP]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.parametrize(
    "place",
    [
        (_verify.Expected, "__init__"),
        (_verify.Expected, "mistake"),
        (Matmul, "launch"),
        (Matmul, "prepare"),
        (_bench, "median_seconds"),
    ],
    ids=lambda place: place[1],
)
def test_wherever_memory_runs_out(monkeypatch, store, place):
    factory = factory_of(Matmul)
    monkeypatch.setattr(*place, too_much)
    with pytest.raises(ckreg.OutOfMemoryError):
        factory.tune(PROBLEM.bind())
    assert not store.exists()
    if place[0] is not _bench:
        with pytest.raises(ckreg.OutOfMemoryError):
            ckreg.check(factory=factory, problems=[PROBLEM])


def test_torchs_error_is_recognised(torch, device):
    def launch(*_):
        torch.empty(2**50, dtype=torch.uint8, device=device)

    with pytest.raises(ckreg.OutOfMemoryError, match="greedy/cpu-generic/only ran out of memory"):
        factory_of(family("greedy", 1e-9, launch=launch)).tune(PROBLEM.bind())


def test_no_winner_is_stored_over_an_untuned_choice_that_did_not_fit(store):
    both = factory_of(family("greedy", 1e-9, launch=too_much), family("modest", 1e-6))
    with pytest.raises(ckreg.OutOfMemoryError):
        both.tune(PROBLEM.bind())
    assert not store.exists()


def test_a_rival_that_does_not_fit_is_left_out():
    both = factory_of(family("greedy", 1e-6, launch=too_much), family("modest", 1e-9))
    with pytest.warns(RuntimeWarning, match="greedy/cpu-generic/only: ran out of memory"):
        assert both.tune(PROBLEM.bind(), 60).family == "modest"


def test_a_full_card_does_not_disable_an_instance_at_its_first_launch(monkeypatch):
    monkeypatch.setitem(_targets.TARGETS, "gfx942", ckreg.Target("gfx942", "cpu"))
    monkeypatch.setattr(_targets, "host_targets", lambda device: ("gfx942",))
    registry = ckreg.Registry(only=[])
    (instance,) = registry.register(plugin_of(Matmul, target="gfx942"), "matmul").instances
    ones = np.ones((2, 2), np.float32)
    with monkeypatch.context() as full, pytest.raises(ckreg.OutOfMemoryError):
        full.setattr(Matmul, "launch", too_much)
        instance.launch(ckreg.GroupedGemm([ones], [ones]))
    assert (instance.launch(ckreg.GroupedGemm([ones], [ones]))[0] == 2).all()


def test_profile_does_not_call_it_wrong(cli, install, write):
    install("greedy", source_of("greedy", "def launch(self, argument): raise MemoryError"))
    status, out, _ = cli("profile", write(SMALL), "--repeat", 1, "--json")
    assert status == 0
    assert json.loads(out)["refusals"]["it ran out of memory"] == ["greedy/cpu-generic/only"]
