"""Resolves a problem to the instances that support it, ranks them and dispatches."""

import contextlib
import difflib
import math
import numbers
import os
import time
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

import msgspec

from ckreg._errors import ArgumentError, ArgumentTypeError, OutOfMemoryError, UnsupportedError
from ckreg.checking import _first_launch
from ckreg.contracts._argument import Argument
from ckreg.contracts._family import Instance, Support
from ckreg.contracts._problem import Problem, build_problem, read_fields
from ckreg.contracts._runs import check_arrays
from ckreg.contracts._targets import TARGETS, Target
from ckreg.cores._family import NativeFamily
from ckreg.dispatch._first_stage import computing, schemas_with
from ckreg.dispatch._ranking import Ranked, best_first, expected_seconds
from ckreg.files._documents import Document
from ckreg.memory._cards import device_model
from ckreg.memory._dtypes import COMPLEX, FLOATS, ITEMSIZE
from ckreg.memory._streams import is_capturing
from ckreg.memory._tensor import Tensor
from ckreg.registry._catalog import choose_instances
from ckreg.registry._registry import Registry
from ckreg.tuning._bench import Bench
from ckreg.tuning._keys import key_of
from ckreg.tuning._race import Candidate, Outcome, race
from ckreg.tuning._scratch import scratch
from ckreg.tuning._store import Entry, Store, user_store

Verdicts = list[tuple[Instance, Support]]
Result = TypeVar("Result")

TUNING_SECONDS = 10.0
_REFUSALS_IN_AN_ERROR = 5


@dataclass(frozen=True)
class Choice(Support):
    """The answer of an instance that supports a problem, with what gave it its rank."""

    source: Literal["pinned", "tuned", "estimated"] = "estimated"
    seconds: float = 0.0  # measured if tuned, else estimated
    fell_to_catch_all: bool = False  # it takes any strides, and all that are choosier refuse
    workspace_bytes: int | None = None  # None if that is known only on its device


class Factory:
    """Chooses among a registry's instances. A `catalog` file selects, orders or disables them."""

    def __init__(
        self, registry: Registry | None = None, *, catalog: str | os.PathLike[str] | None = None
    ) -> None:
        if not isinstance(registry, Registry | None):
            raise ArgumentTypeError(
                f"registry is a {type(registry).__name__}; expected a Registry. "
                "A catalog is passed as catalog=..."
            )
        self.registry = Registry() if registry is None else registry
        self._catalog = None if catalog is None else Document.read(catalog)
        self._chosen: tuple[tuple[Instance, ...] | None, dict[Instance, int]] = (None, {})
        self._tiers()

    def instances(
        self, *, operation: str | None = None, target: str | Target | None = None, **fields: Any
    ) -> list[Instance]:
        """Those listed, whether or not this host can run them. With keywords, those that compute
        such an operation at some size. `fields` are spelt as in a description."""
        fields = {name: value for name, value in fields.items() if value is not None}
        listed = list(self._tiers())
        if target is not None:
            wanted = Target.named(target)
            listed = [instance for instance in listed if instance.target == wanted]
        if operation is None and not fields:
            return listed
        answers = computing(
            listed, schemas_with(self.registry.operations, operation, fields), fields
        )
        return [instance for instance in listed if answers.get(instance)]

    def instance(self, id: str) -> Instance:
        if not isinstance(id, str):
            raise ArgumentTypeError(f"instance is a {type(id).__name__}; expected an instance's id")
        known = {instance.id: instance for instance in self._tiers()}
        if id in known:
            return known[id]
        if any(instance.id == id for instance in self.registry.instances):
            raise ArgumentError(f"the catalog leaves out the instance {id}")
        close = difflib.get_close_matches(id, known, 3)
        hint = f"the nearest are {', '.join(close)}" if close else "`ckreg list` shows the ids"
        raise ArgumentError(f"unknown instance {id!r}; {hint}")

    def read(self, path: str | os.PathLike[str]) -> Problem:
        """The problem in a description file."""
        document = Document.read(path)
        return build_problem(document, *read_fields(document, self.registry.operations))

    def resolve(
        self, problem: Argument | Problem, target: str | Target | None = None
    ) -> list[Instance]:
        """The instances that support `problem`, best first: those that this host runs, or else
        those of `target`, which need not be present."""
        return [each.instance for each in self._ask(problem, target)[0]]

    def explain(
        self,
        problem: Argument | Problem,
        target: str | Target | None = None,
        *,
        instance: str | None = None,
    ) -> Verdicts:
        """Every instance with its answer: a Choice for each that `resolve` gives, then the
        refusals by a family's own rules, then the instances that are for another target, device
        or operation. The one whose id is `instance` is pinned, and comes first."""
        pinned = None if instance is None else self.instance(instance)
        ranked, refusals = self._ask(problem, target)
        tiers, fallen = self._tiers(), _fallen_devices(ranked, refusals)
        verdicts: Verdicts = []
        for each in ranked:
            fell = each.instance.target.device in fallen
            alone = self._catalog is not None and list(tiers.values()).count(each.tier) == 1
            if each.instance is pinned or (alone and each is ranked[0] and not pinned):
                choice = Choice(source="pinned", seconds=each.estimate)
            elif each.tuned and not each.is_last_resort:
                choice = Choice(source="tuned", seconds=each.tuned.seconds, fell_to_catch_all=fell)
            else:
                choice = Choice(source="estimated", seconds=each.estimate, fell_to_catch_all=fell)
            size = _workspace_bytes(each.instance, each.argument)
            verdicts.append((each.instance, replace(choice, workspace_bytes=size)))
        verdicts += refusals

        asked = {each for each, _ in verdicts}
        others = [each for each in tiers if each not in asked]
        others.sort(key=lambda each: each.implementation.operation.kind != _kind(problem))
        verdicts += [(each, is_candidate(each, problem, target)) for each in others]
        return sorted(verdicts, key=lambda pair: pair[0] is not pinned)

    def select(self, argument: Argument, instance: str | None = None) -> Instance:
        """The best instance for `argument`, or the one whose id is `instance`."""
        if instance is not None:
            return self.instance(instance)
        for each in self._ask(argument, None)[0]:
            if _first_launch.passes(each.instance, argument):
                return each.instance
        raise self.unsupported(argument)

    def plan(self, argument: Argument, instance: str | None = None) -> Callable[[], Any]:
        """Select and prepare once. The function returned launches and gives the result."""
        if isinstance(argument, Problem):
            raise ArgumentError("a problem without arrays cannot be planned; call its bind() first")
        chosen = self.select(argument, instance)
        try:
            return chosen.plan(argument)
        except OutOfMemoryError as error:
            if instance is not None:
                raise
            reason = str(error)  # the error itself would keep a result alive, in its frames
        return self._with_less_memory(Instance.plan, argument, chosen, reason)

    def _with_less_memory(
        self,
        start: Callable[[Instance, Argument], Result],
        argument: Argument,
        failed: Instance,
        reason: str,
    ) -> Result:
        """Start the best instance whose workspace fits, as that of `failed` did not."""
        argument.allocated()  # raises if it is the result that does not fit
        tiers, too_much = self._tiers(), _workspace_bytes(failed, argument)
        for each in self._ask(argument, None)[0]:
            if each.instance is failed or each.tier != tiers.get(failed):  # a catalog's order pins
                continue
            size = _workspace_bytes(each.instance, argument)
            if size and too_much is not None and size >= too_much:
                continue
            if _first_launch.passes(each.instance, argument):
                with contextlib.suppress(OutOfMemoryError):
                    return start(each.instance, argument)
                too_much = size or too_much
        raise OutOfMemoryError(reason)

    def tune(self, argument: Argument, budget: float = TUNING_SECONDS) -> Instance:
        """Verify and time the likeliest instances for about `budget` seconds, on copies of the
        arrays. The winner is returned, and stored for problems like this one."""
        if not isinstance(argument, Argument) or not argument.bound:
            raise ArgumentError("only an Argument with arrays can be tuned; bind() a Problem first")
        check_arrays(argument)
        if argument.inputs and is_capturing(argument.inputs[0]):
            raise ArgumentError("tuning cannot run while a CUDA graph is being captured")
        outcome, _ = self._tune(argument, lambda: scratch(argument), budget)
        for instance, fault in outcome.faults.items():
            warnings.warn(f"tuning disqualified {instance.id}: {fault}", RuntimeWarning, 2)
        return outcome.winner

    def _tune(
        self, argument: Argument, make: Callable[[], Argument], budget: float
    ) -> tuple[Outcome, bool]:
        """`make` gives `argument` on buffers to try instances on. Also says if it was saved."""
        if not isinstance(budget, numbers.Real) or math.isnan(budget) or budget < 0:
            raise ArgumentError(f"budget is {budget!r}; expected zero or more seconds")
        deadline = time.monotonic() + budget
        if not (ranked := self._ask(argument, None)[0]):
            raise self.unsupported(argument)
        # A catalog's order outranks tuning. The last winner defends its place.
        rivals = best_first((r for r in ranked if r.tier == ranked[0].tier), tuned=False)
        candidates = [
            Candidate(each.instance, each.estimate, each is rivals[0] or each.tuned is not None)
            for each in rivals
            if each is rivals[0] or not each.is_last_resort
        ]
        outcome = race(Bench(make), candidates, deadline)
        winner = outcome.winner
        value = winner.id, self._version(winner), outcome.seconds[winner]
        untuned = outcome.seconds.get(outcome.untuned)
        entry = Entry(device_model(argument.device), *key_of(argument), *value, untuned)
        return outcome, user_store().remember(entry)

    def unsupported(
        self, problem: Argument | Problem, target: str | Target | None = None
    ) -> UnsupportedError:
        """The error for a problem that nothing supports, with the nearest refusals."""
        kind = _kind(problem)
        refusals = self._ask(problem, target)[1] or [
            (instance, support)
            for instance, support in self.explain(problem, target)
            if instance.implementation.operation.kind == kind
        ]
        if isinstance(problem, Argument):
            refusals.sort(key=lambda pair: not problem.device.startswith(pair[0].target.device))
        lines = [f"no instance supports this {kind}" + (f" on {target}" if target else "")]
        for reason, (first, *rest) in list(by_reason(refusals).items())[:_REFUSALS_IN_AN_ERROR]:
            lines.append(f"{first.id}{f' and {len(rest)} more' if rest else ''}: {reason}")
        if not refusals:
            lines.append("no listed instance computes that operation")
        lines += [f"plugin {p.name} failed: {p.error}" for p in self.registry.plugins if p.error]
        return UnsupportedError("\n  ".join(lines))

    def _state(self) -> object:
        """Changes whenever a choice might."""
        return self.registry.plugins, Store.changes

    def _tiers(self) -> dict[Instance, int]:
        """The listed instances and their tiers, found again when a plugin has come or gone."""
        (seen, tiers), instances = self._chosen, self.registry.instances
        if seen is not instances:
            if self._catalog is None:
                tiers = dict.fromkeys(instances, 0)
            else:
                tiers = choose_instances(self._catalog, instances)
            self._chosen = instances, tiers
        return tiers

    def _version(self, instance: Instance) -> str:
        plugins = self.registry.plugins
        return next((p.version for p in plugins if p.name == instance.plugin and not p.error), "")

    def _is_named_by(self, entry: Entry, instance: Instance) -> bool:
        return entry.instance == instance.id and entry.plugin_version == self._version(instance)

    def _ask(
        self, problem: Argument | Problem, target: str | Target | None
    ) -> tuple[list[Ranked], Verdicts]:
        """The candidates that support the problem, best first, and those that refuse it."""
        kind, tiers = _kind(problem), self._tiers()
        target = None if target is None else Target.named(target)
        arguments: dict[str, Argument] = {}
        accepted: dict[str, list[Instance]] = {}
        refused = []
        place = problem.device if target is None and isinstance(problem, Argument) else None
        for instance in tiers:
            family = instance.implementation
            device = family.target.device
            if family.operation.kind != kind or (place and not place.startswith(device)):
                continue  # as `is_candidate` would, without wording the reason
            if place and family.target.name in TARGETS and not family.target.runs_on(place):
                continue
            if not is_candidate(instance, problem, target):
                continue
            if device not in arguments:
                arguments[device] = _argument_for(problem, device, target)
            if support := instance.is_supported_argument(arguments[device]):
                accepted.setdefault(device, []).append(instance)
            else:
                refused.append((instance, support))

        ranked = []
        for device, instances in accepted.items():
            argument = arguments[device]
            entry = _stored(argument) if instances[0].runs_here(argument.device) else None
            for each in instances:
                # An entry whose instance refuses, is gone or has a new version is a miss.
                tuned = entry if entry and self._is_named_by(entry, each) else None
                expected = expected_seconds(each, argument)
                ranked.append(Ranked(each, argument, tiers[each], tuned, *expected))
        return best_first(ranked), refused


def _stored(argument: Argument) -> Entry | None:
    choices = user_store().choices()
    return choices.get((device_model(argument.device), key_of(argument))) if choices else None


def _workspace_bytes(instance: Instance, argument: Argument) -> int | None:
    family = instance.implementation
    with contextlib.suppress(Exception):  # a family need not be able to answer for a description
        compiled = family._workspace_shown(argument) if isinstance(family, NativeFamily) else 0
        return None if compiled is None else compiled + int(family.workspace_bytes(argument))
    return None


def _fallen_devices(ranked: list[Ranked], refusals: Verdicts) -> set[str]:
    """Where only instances that take any layout are left, and a choosier one refuses. The
    catch-all of another dtype is not choosier."""
    fallen = set()
    for device, argument in {r.instance.target.device: r.argument for r in ranked}.items():
        own, *others = (_awkward(argument, dtype) for dtype in (None, *FLOATS, *COMPLEX))
        left = [each.instance for each in ranked if each.instance.target.device == device]
        refusing = [each for each, _ in refusals if each.target.device == device]
        if all(each.is_supported_argument(own) for each in left) and not all(
            any(map(each.is_supported_argument, others)) for each in refusing
        ):
            fallen.add(device)
    return fallen


def _awkward(argument: Argument, dtype: str | None) -> Argument:
    """A description with no tensor aligned or contiguous, and operands of `dtype` if given."""

    def moved(t: Tensor) -> Tensor:
        kind = dtype if dtype and t.dtype in (*FLOATS, *COMPLEX, "int8") else t.dtype
        strides = tuple(3 * stride for stride in t.strides)
        return Tensor(t.name, kind, t.shape, strides, t.device, ITEMSIZE[kind])

    return argument.with_tensors([*map(moved, argument.inputs)], [*map(moved, argument.outputs)])


def is_candidate(
    instance: Instance, problem: Argument | Problem, target: str | Target | None = None
) -> Support:
    """Whether the instance is for this operation and place, before its own rules are asked."""
    if (kind := instance.implementation.operation.kind) != _kind(problem):
        return Support.refuse(f"computes {kind}, not {_kind(problem)}")
    if target is not None:
        if instance.target != Target.named(target):
            return Support.refuse(f"is for {instance.target}, not {target}")
        return Support()
    if isinstance(problem, Problem):
        return instance.runs_here()
    if not problem.device.startswith(instance.target.device):
        return Support.refuse(
            f"runs on {instance.target.device}, and the arrays are on {problem.device}"
        )
    return instance.runs_here(problem.device)


def by_reason(refusals: Iterable[tuple[Instance, Support]]) -> dict[str, list[Instance]]:
    groups: dict[str, list[Instance]] = {}
    for instance, support in refusals:
        groups.setdefault(support.reason, []).append(instance)
    return groups


def _kind(problem: Argument | Problem) -> str:
    if isinstance(problem, Argument):
        return problem.kind
    if isinstance(problem, Problem):
        return problem.operation.kind
    raise ArgumentTypeError(f"expected an Argument or a Problem, not a {type(problem).__name__}")


def _argument_for(problem: Argument | Problem, device: str, target: Target | None) -> Argument:
    if isinstance(problem, Problem):
        return problem.describe(device)
    if target is None:
        return problem
    # Keep sizes, strides and alignment, and let go of the arrays, which may be somewhere else.
    inputs, outputs = (
        [
            msgspec.structs.replace(t, array=None, device=device)
            if t.device == problem.device
            else t
            for t in tensors
        ]
        for tensors in (problem.inputs, problem.outputs)
    )
    return problem.with_tensors(inputs, outputs)
