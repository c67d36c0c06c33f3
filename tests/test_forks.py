"""A child is whole, whatever another thread was doing when it was forked."""

import functools
import subprocess
import sys
import threading

import pytest
from support import ROOT

from ckreg import _forks

pytestmark = pytest.mark.usefixtures("store")

# A thread runs work(), and the main one forks wherever that calls pause(). Each child works too.
FORKER = """
import faulthandler, os, queue, sys, threading, time, traceback, warnings
import numpy as np
import ckreg

warnings.simplefilter("error", RuntimeWarning)
places, forked = queue.Queue(), threading.Event()
forked.set()

def pause(place):
    if threading.current_thread() is worker and forked.is_set():
        forked.clear()
        places.put(place)
        forked.wait(0.2)

class PauseImports:
    def find_spec(self, name, *_):
        pause(name)

def pausing(function):
    return lambda *arguments: (pause(function.__name__), function(*arguments))[1]

x = np.ones((4, 4), np.float32)
{}

def status_of_work():
    try:
        work()
    except BaseException:
        traceback.print_exc()
        return 1
    return 0

statuses = dict()
worker = threading.Thread(target=lambda: (statuses.update(own=status_of_work()), places.put(None)))
sys.meta_path.insert(0, PauseImports())
worker.start()
while place := places.get():
    if not (child := os.fork()):
        faulthandler.dump_traceback_later(60, exit=True)
        os._exit(status_of_work())
    forked.set()
    statuses[place] = child
statuses |= dict((place, os.waitpid(id, 0)[1]) for place, id in statuses.items() if place != "own")
assert len(statuses) > 1 and not any(statuses.values()), statuses
"""

WORK = {
    "the first call": """
def work():
    assert (ckreg.contract("ik,kj", x, x) == 4).all()
    assert (ckreg.contract("ik,kj", x, x, out_dtype="bfloat16") == 4).all()
    assert (ckreg.grouped_gemm([x], [x])[0] == 4).all()
    assert (ckreg.grouped_gemm_fixed_nk(x, x[None], [4]) == 4).all()
""",
    "tuning": """
def work():
    argument = ckreg.GroupedGemmFixedNK((x, x), x[None], [4], a_op="add")
    ckreg.default_factory().tune(argument, 0)
""",
    "checking": """
def work():
    assert ckreg.check("wmma_fixed_nk", problems=[problem])
problem = ckreg.problems.GroupedGemmFixedNKProblem(dtype="bf16", m=[3, 4], n=5, k=6)
""",
    "storing": """
from ckreg.tuning import _store
_store._read_entries = pausing(_store._read_entries)
def work():
    _store.user_store().add([_store.Entry(*[str(os.getpid())] * 8, 1.0)])
""",
    "registering": """
from ckreg.registry import _registry
from sample_plugins import Matmul, plugin_of
registry, _registry.clash = ckreg.Registry(only=[]), pausing(_registry.clash)
def work():
    name = f"family{os.getpid()}"
    registry.register(plugin_of(type(name, (Matmul,), dict(name=name))), name)
""",
    "a plugin that logs": """
import logging, types
def load():
    pause("the hook")
    logging.getLogger("a plugin")
plugin = types.SimpleNamespace(CKREG_API_VERSION=1, ckreg_families=ckreg.hookimpl(load))
def work():
    ckreg.Registry(only=[]).register(plugin, "logs")
ckreg._forks._MOST_SECONDS = None
""",
    "torch": """
import torch, ckreg.torch
def work():
    w = torch.ones(4, 4, requires_grad=True)
    assert (ckreg.torch.contract("ik,kj", w, w) == 4).all()
    assert (ckreg.contract("ik,kj", w.detach().bfloat16(), w.detach().bfloat16()) == 4).all()
""",
}


@pytest.mark.parametrize("name", WORK)
def test_a_fork_while_another_thread_works(name):
    if name == "torch":
        pytest.importorskip("torch")
    command = [sys.executable, "-c", FORKER.format(WORK[name])]
    done = subprocess.run(command, cwd=ROOT / "tests", capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]


def test_a_plugin_may_fork_while_it_loads(install):
    source = """
import os, ckreg
CKREG_API_VERSION = 1
ckreg_families = ckreg.hookimpl(lambda: [])
ckreg._forks._MOST_SECONDS = None
if not os.fork():
    os._exit(len(ckreg.Registry(only=[]).plugins))
assert os.wait()[1] == 0
"""
    install("forking", source)
    code = f"import sys; sys.path[:0] = {sys.path[:1]}; import ckreg; ckreg.Registry(strict=True)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=300)


def test_work_that_delays_forks_does_not_exclude_other_work():
    both = threading.Barrier(2, timeout=60)
    thread = threading.Thread(target=_forks.delaying_forks()(both.wait))
    thread.start()
    with _forks.delaying_forks():
        both.wait()
    thread.join()
    assert not both.broken


def test_no_class_has_a_cached_property():
    """Before Python 3.12 it holds a lock, shared by the class, while it computes."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("ckreg")]
    classes = {each for m in modules for each in vars(m).values() if isinstance(each, type)}
    assert not [
        f"{each.__name__}.{name}"
        for each in classes
        for name, member in vars(each).items()
        if each.__module__.startswith("ckreg") and isinstance(member, functools.cached_property)
    ]
