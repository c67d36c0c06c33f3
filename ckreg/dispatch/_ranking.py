"""The expected time of an instance on a problem, by which the factory ranks."""

import contextlib

from ckreg.contracts._argument import Argument
from ckreg.contracts._estimate import estimate_seconds
from ckreg.contracts._family import Instance


def expected_seconds(instance: Instance, argument: Argument) -> float:
    with contextlib.suppress(Exception):  # a plugin's broken estimate must not stop the others
        seconds = instance.implementation.estimate(argument)
        if seconds is not None and seconds >= 0:
            return float(seconds)
    m, n, k = (getattr(instance.params, f"tile_{axis}", 1) for axis in "mnk")
    tiled = all(isinstance(size, int) and size > 0 for size in (m, n, k))
    return estimate_seconds(argument, instance.target, (m, n, k) if tiled else (1, 1, 1))
