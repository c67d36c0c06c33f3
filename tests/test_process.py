"""A launch lets other threads run, and reads and allocates no more than it promises."""

import sys
import threading

import numpy as np
import pytest
from support import factory, run_alone, whole

import ckreg


def test_a_launch_releases_the_gil():
    a = whole((256, 256), np.float32)
    plan, seen, launches = factory().plan(ckreg.GroupedGemm([a], [a])), [], []

    def work():
        while not seen and len(launches) < 5000:
            launches.append(plan())

    interval, thread = sys.getswitchinterval(), threading.Thread(target=work)
    sys.setswitchinterval(1000)  # this thread now runs again only if the other lets it
    try:
        thread.start()
        seen.append(len(launches))
    finally:
        sys.setswitchinterval(interval)
    thread.join()
    assert seen[0] < 5000


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
@pytest.mark.parametrize("planned", [False, True])
def test_torchs_count_of_threads_holds_in_every_thread(torch, monkeypatch, planned):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    run_alone(f"""
import os, threading, torch
torch.set_num_threads(1)
a, started = whole((512, 512), np.float32), []
plan = factory().plan(ckreg.Contraction("mk,kn", a, a))
def work():
    before = set(os.listdir("/proc/self/task"))
    plan() if {planned} else ckreg.contract("mk,kn", a, a)
    started.append(set(os.listdir("/proc/self/task")) - before)
(thread := threading.Thread(target=work)).start()
thread.join()
assert started == [set()], started
""")


def test_the_weights_of_an_empty_expert_are_not_read():
    run_alone("""
import ctypes, mmap
w = np.frombuffer(mmap.mmap(-1, 3 * 256 * 256), np.int8).reshape(3, 256, 256)
w[...] = 1
assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(w[1].ctypes.data), w[1].nbytes, 0) == 0
for rows in 2, 150:
    for weights in w, w.swapaxes(1, 2):
        a = np.ones((2 * rows, 256), bfloat16)
        argument = ckreg.GroupedGemmFixedNK(a, weights, [rows, rows, 2 * rows])
        for instance in supporting(argument):
            assert (instance.launch(argument) == 256).all()
""")


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_no_dequantised_or_transposed_copy_is_made():
    run_alone("""
def peak():
    return 1024 * int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
a, w = np.ones((80, 4096), bfloat16), np.ones((2, 4096, 4096), np.int8)
scale = np.ones((2, 4096, 1), bfloat16)
arguments = [
    ckreg.GroupedGemmFixedNK(a, (w, scale), [78, 80], b_op="multiply"),
    ckreg.Contraction("mk,gnk->nmg", a[:40], w),
]
instances = [supporting(argument) for argument in arguments]
before = peak()
for argument, each in zip(arguments, instances):
    for instance in each:
        instance.launch(argument)
assert peak() - before < w.nbytes, peak() - before  # a copy in bfloat16 would be twice that
""")
