"""The benchmarks give the peers a fair turn."""

import os
import subprocess
import sys
from unittest import mock

import pytest
from support import ROOT


class Clock:
    """A process in which some thread is busy until `busy_until`."""

    now = busy_until = used = 0.0

    def perf_counter(self):
        return self.now

    def process_time(self):
        return self.used

    def sleep(self, seconds):
        self.used += max(0, min(seconds, self.busy_until - self.now))
        self.now += seconds


@pytest.fixture
def timing(monkeypatch):
    pytest.importorskip("torch", reason="needs torch")
    with mock.patch.dict(os.environ):  # the import clears variables that later tests inherit
        from benchmarks import timing

    monkeypatch.setattr(timing, "time", Clock())
    monkeypatch.setattr("ckreg.tuning._timing.time", timing.time)
    return timing


@pytest.mark.parametrize("spin", [0, 0.1, 1])
def test_a_turn_waits_for_the_last_contestants_threads(timing, spin):
    clock = timing.time

    def spinner():
        clock.sleep(0.004)
        clock.busy_until = clock.now + spin

    def follower():
        clock.sleep(0.002 if clock.now < clock.busy_until else 0.001)

    times = timing.medians({"spinner": spinner, "follower": follower}, "cpu")
    assert times == pytest.approx({"spinner": 0.004, "follower": 0.001})


def test_threads_that_never_rest_are_an_error(timing):
    timing.time.busy_until = float("inf")
    with pytest.raises(RuntimeError, match="never stop spinning"):
        timing.medians({"any": lambda: timing.time.sleep(0.001)}, "cpu")


def test_a_peer_is_not_held_to_older_kernels():
    program = "import os, benchmarks; print(os.environ.get('OPENBLAS_CORETYPE'))"
    printed = subprocess.check_output(
        [sys.executable, "-c", program],
        cwd=ROOT,
        env={**os.environ, "OPENBLAS_CORETYPE": "Haswell"},
        text=True,
    )
    assert printed == "None\n"
