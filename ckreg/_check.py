"""Holds instances to the promise that supported means correct."""

import collections
import itertools
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import msgspec

from ckreg._api import default_factory
from ckreg._errors import ArgumentError, PluginError
from ckreg.checking import _first_launch
from ckreg.checking._harness import Fault
from ckreg.checking._samples import added_among, can_sample, deep_samples, samples, simpler
from ckreg.checking._trial import Trial, same_bits
from ckreg.contracts._argument import Argument
from ckreg.contracts._arrays import check_device
from ckreg.contracts._family import Instance
from ckreg.contracts._problem import Problem
from ckreg.dispatch._factory import Factory
from ckreg.files._schemas import not_one_of
from ckreg.formats._format import FORMAT_FEATURES
from ckreg.memory._dtypes import FLOATS
from ckreg.registry._registry import Registry

Status = Literal["passed", "failed", "untested", "skipped"]

_OFFERS_PER_PROBLEM = 50  # how hard to look for problems that a narrow instance accepts
_SPLIT_OFFERS = 400
_SPLIT_PROBES = 6
_SHRINK_RUNS = 150


@dataclass(eq=False)
class Outcome:
    """`untested` means that it accepted no real work, and `skipped` that it cannot run here."""

    instance: Instance
    status: Status = "untested"
    problems: int = 0
    reason: str = ""
    reproducer: Problem | None = None

    def __str__(self) -> str:
        detail = self.reason or f"{self.problems} problem{'s' * (self.problems != 1)}"
        line = f"{self.status:8}  {self.instance.id}: {detail}"
        if self.reproducer is None:
            return line
        return f"{line}\n{textwrap.indent(self.reproducer.to_yaml().rstrip(), '    ')}"


@dataclass(repr=False)
class Report:
    """True when some instance passed, and none failed or was left untested."""

    outcomes: list[Outcome]

    def __bool__(self) -> bool:
        return {outcome.status for outcome in self.outcomes} - {"skipped"} == {"passed"}

    def summary(self) -> str:
        counts = collections.Counter(outcome.status for outcome in self.outcomes)
        return ", ".join(f"{count} {status}" for status, count in counts.items()) or "no instances"

    def __repr__(self) -> str:
        bad = [each for each in self.outcomes if each.status in ("failed", "untested")]
        return "\n".join([*map(str, bad), self.summary()])


@_first_launch.suspended()
def check(
    plugin: str | None = None,
    *,
    factory: Factory | None = None,
    instances: Sequence[Instance] | None = None,
    problems: Sequence[Problem] | None = None,
    count: int = 64,
    seed: int = 0,
    progress: Callable[[Outcome], object] = lambda outcome: None,
) -> Report:
    """Run each instance on `count` seeded problems that it accepts, or on the given `problems`.

    In a test: `report = ckreg.check("name")`, then `assert report, str(report)`.
    """
    factory = factory or _factory_with(plugin)
    chosen = factory.instances() if instances is None else instances
    if plugin is not None:
        _require_loaded(factory, plugin)
        chosen = [instance for instance in chosen if instance.plugin == plugin]
    outcomes = [Outcome(instance) for instance in chosen]

    batches: dict[tuple[str, str, tuple[str, ...]], list[Outcome]] = {}
    for outcome in outcomes:
        instance = outcome.instance
        if reason := _why_not_here(instance):
            outcome.status, outcome.reason = "skipped", reason
        else:
            family = instance.implementation
            dtypes, activations = added_among(family.features)
            added = dtypes + activations + tuple(f for f in FORMAT_FEATURES if f in family.features)
            key = family.operation.kind, instance.target.device, added
            batches.setdefault(key, []).append(outcome)
    for (kind, device, added), batch in batches.items():
        schema = factory.registry.operations.get(kind)
        if problems is not None:
            own = [problem for problem in problems if problem.operation.kind == kind]
            _try(batch, own, device, len(own), progress, drawn=False)
            _probe_split(batch, _with_nearby_splits(own), device)
        elif schema is None or not can_sample(schema):
            for outcome in batch:
                outcome.reason = f"no plugin gives {kind} a Problem with a sample() method"
        else:
            offers = _offers(batch, schema, seed, count * _OFFERS_PER_PROBLEM, added)
            _try(batch, offers, device, count, progress, drawn=True)
            if "k_batch" in schema.__struct_fields__:
                offers = itertools.islice(deep_samples(schema, seed), _SPLIT_OFFERS)
                _probe_split(batch, offers, device)
    return Report(outcomes)


def _factory_with(plugin: str | None) -> Factory:
    """On the registry of the one-call functions, which has what this process registered, unless
    the plugin has been installed or mended since that was loaded."""
    registry = default_factory().registry
    if plugin is not None and all(p.name != plugin or p.error for p in registry.plugins):
        fresh = Registry()
        if any(p.name == plugin for p in fresh.plugins):
            registry = fresh
    return Factory(registry)


def _offers(
    batch: list[Outcome], schema: type[Problem], seed: int, most: int, features: Sequence[str]
) -> Iterator[Problem]:
    yield from itertools.islice(samples(schema, seed, features), most)
    if (plainer := schema._plainer()) and any(each.status == "untested" for each in batch):
        yield from itertools.islice(samples(plainer, seed, features), most)


def _require_loaded(factory: Factory, name: str) -> None:
    records = [record for record in factory.registry.plugins if record.name == name]
    if not records:
        raise ArgumentError(not_one_of("plugin", name, (p.name for p in factory.registry.plugins)))
    for record in records:
        if record.error:
            raise PluginError(f"plugin {name} failed to load: {record.error}")


def _why_not_here(instance: Instance) -> str:
    if not (present := instance.runs_here()):
        return present.reason
    try:
        check_device(instance.target.device)
    except ArgumentError as error:
        return str(error)
    return ""


def _try(
    batch: list[Outcome],
    problems: Iterable[Problem],
    device: str,
    count: int,
    progress: Callable[[Outcome], object],
    drawn: bool,
) -> None:
    refusals = {outcome.instance: collections.Counter[str]() for outcome in batch}
    for problem in problems:
        waiting = [
            each
            for each in batch
            if each.status == "untested" or (each.status == "passed" and each.problems < count)
        ]
        if not waiting:
            break
        # Most offers to a narrow instance are refused, and a description is far cheaper to make.
        described, trial = problem.describe(device), None
        for outcome in waiting:
            instance = outcome.instance
            if support := instance.is_supported_argument(described):
                trial = trial or Trial(problem, device)
                support = instance.is_supported_argument(trial.argument)
            if not support or trial is None:
                refusals[instance][support.reason] += 1
                continue
            if _computes(described) or not drawn:
                outcome.status = "passed"
            outcome.problems += 1
            if fault := trial.fault(instance):
                smallest = problem
                if drawn:
                    smallest, fault = _shrunk(instance, problem, fault)
                _fail(outcome, smallest, fault)
            progress(outcome)
    for outcome in batch:
        if outcome.status == "untested":
            outcome.reason = "accepted no problem" + " but empty ones" * bool(outcome.problems)
            for reason, _ in refusals[outcome.instance].most_common(1):
                outcome.reason += f"; most often: {reason}"


def _computes(argument: Argument) -> bool:
    """An operation that counts no FLOPs, such as a transpose, works when no tensor is empty."""
    return argument.flops > 0 or all(t.size for t in (*argument.inputs, *argument.outputs))


def _fail(outcome: Outcome, problem: Problem, fault: Fault) -> None:
    outcome.status, outcome.reason, outcome.reproducer = "failed", fault.message, problem


def _shrunk(instance: Instance, problem: Problem, fault: Fault) -> tuple[Problem, Fault]:
    """A smaller problem on which the instance breaks the same rule."""
    device, runs = instance.target.device, 0
    if fault.rule == "raised" and device != "cpu":
        return problem, fault  # the device may now fail whatever it is given
    while True:
        for smaller in simpler(problem):
            if not instance.is_supported_argument(smaller.describe(device)):
                continue
            if (runs := runs + 1) > _SHRINK_RUNS:
                return problem, fault
            again = Trial(smaller, device).fault(instance)
            if again and again.rule == fault.rule:
                problem, fault = smaller, again
                break
        else:
            return problem, fault


def _probe_split(batch: list[Outcome], problems: Iterable[Problem], device: str) -> None:
    """A kernel that ignores k_batch is still right, but a real split changes how long sums round.
    One split may match the kernel's own blocks, so only a row of equal results is a fault."""
    unchanged: dict[Outcome, list[Problem]] = {o: [] for o in batch if o.status == "passed"}
    for split in problems:
        waiting = [outcome for outcome, seen in unchanged.items() if len(seen) < _SPLIT_PROBES]
        if not waiting:
            break
        if not _shows_rounding(split.describe(device)):
            continue
        pair = split, msgspec.structs.replace(split, k_batch=1)
        for described in (problem.describe(device) for problem in pair):
            waiting = [each for each in waiting if each.instance.is_supported_argument(described)]
        trials = [Trial(problem, device, init="wide") for problem in pair if waiting]
        for outcome in waiting:
            if _same_either_way(outcome, trials):
                unchanged[outcome].append(split)
            else:
                del unchanged[outcome]
    for outcome, seen in unchanged.items():
        if seen:
            message = "ignores k_batch: a split sum has the very same bits as the whole one"
            _fail(outcome, seen[0], Fault("k_batch", message))


def _shows_rounding(argument: Argument) -> bool:
    elements = sum(tensor.size for tensor in argument.outputs)
    many_long_sums = elements >= 4096 and argument.flops >= 2 * 900 * elements
    return argument.k_batch > 1 and argument.inputs[0].dtype in FLOATS and many_long_sums


def _same_either_way(outcome: Outcome, trials: list[Trial]) -> bool:
    for trial in trials:
        if fault := trial.fault(outcome.instance, repeat=False):
            _fail(outcome, trial.problem, fault)
            return False
    split, whole = (trial.outputs() for trial in trials)
    return same_bits(split, whole)


def _with_nearby_splits(problems: Iterable[Problem]) -> Iterator[Problem]:
    for problem in problems:
        if (k_batch := getattr(problem, "k_batch", 1)) > 1:
            for other in dict.fromkeys([k_batch, 3, 5, 7]):
                yield msgspec.structs.replace(problem, k_batch=other)
