"""Checks an AMD instance that has never run on its hardware, before its first launch there."""

import contextlib
import contextvars
import functools
import hashlib
import importlib.metadata
import itertools
import sys
import threading
import warnings
import weakref
from collections.abc import Iterator
from pathlib import Path

from ckreg._errors import ArgumentError
from ckreg._forks import delaying_forks
from ckreg.checking._samples import formats_among, samples
from ckreg.checking._trial import Trial
from ckreg.contracts._argument import Argument
from ckreg.contracts._family import Instance
from ckreg.contracts._problem import Problem
from ckreg.contracts._targets import AMD_CARDS
from ckreg.files._writing import cache_folder, replacing
from ckreg.memory._cards import device_model
from ckreg.memory._streams import is_capturing
from ckreg.problems import BUILT_IN

_OFFERS = 300
_ENOUGH_FLOPS = 2**21  # for several tiles, and several steps of K
_DISTRIBUTIONS = "ckreg", "torch", "triton", "triton-rocm", "pytorch-triton-rocm"

# For each device: what went wrong, "" if nothing did, or None if it has not been checked.
_verdicts: "weakref.WeakKeyDictionary[Instance, dict[str, str | None]]"
_verdicts = weakref.WeakKeyDictionary()
_suspended = contextvars.ContextVar("suspended", default=False)
_lock = threading.Lock()


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """For a caller that checks results itself, and must be able to run a disabled instance."""
    token = _suspended.set(True)
    try:
        yield
    finally:
        _suspended.reset(token)


def failure(instance: Instance, device: str) -> str | None:
    """Why the instance is disabled on a device that runs it, if it is."""
    if _is_unproven(instance) and (fault := _verdict(instance, device)):
        return f"it is disabled, since the check before its first launch failed: {fault}"
    return None


def passes(instance: Instance, argument: Argument) -> bool:
    """Runs the check if it is due. It cannot be while a graph is being captured."""
    if not (_is_unproven(instance) and argument.bound and argument.inputs):
        return True
    device = argument.device
    if _verdict(instance, device) is None:
        if is_capturing(argument.inputs[0]):
            raise ArgumentError(
                f"{instance.id} must be checked before its first launch, which a graph cannot "
                "capture; launch or plan the problem once before the capture"
            )
        with delaying_forks(), _lock, suspended():
            if _verdict(instance, device) is None:
                _check(instance, argument)
    return not _verdict(instance, device)


def _is_unproven(instance: Instance) -> bool:
    on_amd = instance.target.name in AMD_CARDS
    return on_amd and not instance.run_on_hardware and not _suspended.get()


def _verdict(instance: Instance, device: str) -> str | None:
    known = _verdicts.setdefault(instance, {})
    if device not in known:
        try:
            known[device] = _record(instance, device).read_text("utf-8", "replace")
        except OSError:
            known[device] = None
    return known[device]


def _check(instance: Instance, argument: Argument) -> None:
    device, record = argument.device, _record(instance, argument.device)
    if (problem := _small_problem(instance, argument)) is None:
        _verdicts[instance][device] = ""
        return
    # Whole numbers, whose sums are exact however an untried card rounds.
    fault = Trial(problem, device, init="integer").fault(instance, repeat=False)
    _verdicts[instance][device] = verdict = fault.message if fault else ""
    # An exception may come from a missing compiler, so a new process tries again.
    lasting = fault is None or fault.rule != "raised"
    if lasting:
        with contextlib.suppress(OSError):  # without a cache, each process checks for itself
            record.parent.mkdir(parents=True, exist_ok=True)
            # An empty file means that it passed, so the text must be there from the start.
            with replacing(record) as draft:
                draft.write_text(verdict, "utf-8")
    if fault:
        until = f"until {record} is deleted" if lasting else "in this process"
        warnings.warn(
            f"{instance.id} failed the check before its first launch, and is disabled {until}: "
            f"{verdict}\nPlease report this message to the authors of {instance.plugin}. The card "
            f"is {device_model(device)}, with {_versions()}. To repeat it, save the lines below "
            f"and run: ckreg check FILE --instance {instance.id}\n{problem.to_yaml()}",
            RuntimeWarning,
            stacklevel=2,
        )


def _small_problem(instance: Instance, argument: Argument) -> Problem | None:
    """A sample that the instance accepts, of the argument's formats and dtype if there is one."""
    schemas = [schema for schema in BUILT_IN if schema.operation.kind == argument.kind]
    best, best_merit = None, (False, False, False)
    offers = (itertools.islice(samples(s, 0, argument.features), _OFFERS) for s in schemas)
    for problem in itertools.chain.from_iterable(offers):
        described = problem.describe(argument.device)
        merit = (
            formats_among(described.features) == formats_among(argument.features),
            described.inputs[0].dtype == argument.inputs[0].dtype,
            described.flops > _ENOUGH_FLOPS,
        )
        better = described.flops and (best is None or merit > best_merit)
        if better and instance.is_supported_argument(described):
            best, best_merit = problem, merit
            if all(merit):
                break
    return best


def _record(instance: Instance, device: str) -> Path:
    facts = instance.id, instance.params, device_model(device), _versions(), sys.prefix
    return cache_folder() / "first-launch" / hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


@functools.cache
@delaying_forks()  # reading metadata imports its parser
def _versions() -> str:
    found = []
    for name in _DISTRIBUTIONS:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found.append(f"{name} {importlib.metadata.version(name)}")
    return ", ".join(found)
