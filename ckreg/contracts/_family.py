"""The contract between ckreg and a kernel: Family, which a plugin writes, and Instance."""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol, TypeVar

import msgspec
import numpy as np

from ckreg._errors import ArgumentError, UnsupportedError
from ckreg._forks import delaying_forks
from ckreg.contracts._argument import Argument
from ckreg.contracts._problem import Problem
from ckreg.contracts._runs import Plan, check_arrays, surrounded
from ckreg.contracts._targets import Target
from ckreg.memory._allocation import allocate
from ckreg.memory._libraries import is_immutable
from ckreg.memory._streams import is_capturing, outlast_launch, synchronize
from ckreg.memory._workspace import Kept

Result = TypeVar("Result")


@dataclass(frozen=True)
class Support:
    """True, or false with a reason that names the rule and the offending value."""

    supported: bool = True
    reason: str = ""

    @classmethod
    def refuse(cls, reason: str) -> "Support":
        return cls(False, reason)

    def __bool__(self) -> bool:
        return bool(self.supported)


class Params(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The base of a family's parameter schema. A catalog row's `params` must match it."""


class Family:
    """One parameterised kernel. ckreg makes an object of the class for each row of the catalog."""

    name: ClassVar[str]
    operation: type[Argument]  # `__init__` may set it, if the rows differ in it
    Params: ClassVar[Any] = Params  # a subclass of Params, or a tagged union of them
    features: ClassVar[Collection[str]] = ()  # those of `Argument.features` that it knows
    # Whether its support check, estimate and workspace read no address beyond 16-byte alignment,
    # and the first two answer alike for near counts of fixed NK's rows. They are then asked less.
    rules_by_shape: ClassVar[bool] = False
    fork_safe: ClassVar[bool] = True  # if not, another thread's fork waits for a launch to end

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        spellings = {"is_supported_argument", "IsSupportedArgument"}
        own = next(vars(base) for base in cls.__mro__ if spellings & vars(base).keys())
        if "is_supported_argument" not in own:
            cls.is_supported_argument = own["IsSupportedArgument"]  # type: ignore[method-assign]

    def __init__(self, target: Target, params: Any) -> None:
        self.target = target
        self.params = params

    def is_supported_argument(self, argument: Any) -> Support:
        """Whether `launch` would be right. It must answer from the sizes, strides and addresses
        alone, since the buffers and the target may both be absent."""
        raise NotImplementedError

    def launch(self, argument: Any) -> None:
        """Write every element of `argument.outputs`."""
        raise NotImplementedError

    def prepare(self, argument: Any) -> Callable[[], None]:
        """A launch for a plan to repeat. Override it to build tables or a workspace once."""
        return functools.partial(self.launch, argument)

    def estimate(self, argument: Any) -> float | None:
        """The expected time of a supported argument in seconds, if the family can tell.
        `math.inf` makes the instance a last resort, which tuning does not change."""
        return None

    def workspace_bytes(self, argument: Any) -> int:
        """The scratch memory that `launch` and `prepare` find in `argument.workspace`."""
        return 0

    def why_absent(self) -> str | None:
        """What keeps this installation from launching the instance, such as a missing compiler."""
        return None


class Probation(Protocol):
    """Tries an instance on a device before it is trusted there."""

    def failure(self, instance: "Instance", device: str) -> str | None: ...

    def passes(self, instance: "Instance", argument: Argument) -> bool: ...


@dataclass(frozen=True, eq=False)
class Instance:
    """A family, its parameters and a target."""

    id: str
    implementation: Family = field(repr=False)
    plugin: str = field(default="", repr=False)
    run_on_hardware: bool = field(default=False, repr=False)
    _probation: Probation | None = field(default=None, repr=False)

    @property
    def family(self) -> str:
        return self.implementation.name

    @property
    def target(self) -> Target:
        return self.implementation.target

    @property
    def params(self) -> Any:
        return self.implementation.params

    def runs_here(self, device: str | None = None) -> Support:
        """Whether this host, or one device of it, can launch the instance."""
        device = device or self.target.device
        try:
            reason = self.implementation.why_absent()
        except Exception as error:
            reason = f"its why_absent raised {type(error).__name__}: {error}"
        if reason:
            return Support.refuse(reason)
        try:
            if self.target.runs_on(device):
                return Support()
        except Exception as error:
            name = type(error).__name__
            return Support.refuse(f"the `present` of {self.target} raised {name}: {error}")
        return Support.refuse(f"this host has no {device} device that runs {self.target}")

    def is_supported_argument(self, argument: Argument | Problem) -> Support:
        """For arrays, whether a launch would be right. For a description, whether it would be
        on a host that has the target."""
        if isinstance(argument, Problem):
            argument = argument.describe(self.target.device)
        family = self.implementation
        kind = family.operation.kind
        if argument.kind != kind:
            return Support.refuse(f"computes {kind}, not {argument.kind}")
        if argument.device.partition(":")[0] != self.target.device:
            return Support.refuse(
                f"runs on {self.target.device}, and the arrays are on {argument.device}"
            )
        if argument.bound and not (present := self.runs_here(argument.device)):
            return present
        on_probation = self._probation if argument.bound else None
        if on_probation and (failure := on_probation.failure(self, argument.device)):
            return Support.refuse(failure)
        # A plugin's operation may have overridden `features` without these.
        if unknown := (argument.features | argument._added).difference(family.features):
            return Support.refuse(f"its family's features do not include {min(unknown)}")
        try:
            answer = family.is_supported_argument(argument)
        except (Exception, SystemExit) as error:
            return Support.refuse(f"its support check raised {type(error).__name__}: {error}")
        if isinstance(answer, Support) and answer.reason and not answer:
            return Support.refuse(answer.reason)
        if isinstance(answer, Support | bool | np.bool_):
            return Support() if answer else Support.refuse("its support check gave no reason")
        return Support.refuse(f"its support check returned {answer!r}, not a Support")

    IsSupportedArgument = is_supported_argument

    def launch(self, argument: Argument) -> Any:
        """Run once and return the result."""
        argument = self._accept(argument)
        return surrounded(argument, functools.partial(self._run, argument))()

    def _run(self, argument: Argument) -> None:
        launch = self._guarded(self.implementation.launch)
        if not (size := self.implementation.workspace_bytes(argument)):
            return launch(argument)
        launch(provided := _with_workspace(argument, size))
        outlast_launch(provided.inputs[0])

    def _guarded(self, function: Callable[..., Result]) -> Callable[..., Result]:
        if self.implementation.fork_safe:
            return function
        return functools.partial(_without_forks, function)

    def plan(self, argument: Argument) -> Callable[[], Any]:
        """A function that runs on the current contents of these arrays and returns the result."""
        accepted = self._accept(argument)
        # A result that must not change is written once, so each run makes another.
        if any(is_immutable(tensor.array) for tensor in accepted.outputs):
            return functools.partial(self.launch, argument)
        return Plan(accepted, self._prepare(accepted))

    def _prepare(self, argument: Argument) -> Callable[[], None]:
        prepare = self._guarded(self.implementation.prepare)
        if not (size := self.implementation.workspace_bytes(argument)):
            return self._guarded(prepare(argument))
        provided, like = _with_workspace(argument, size), argument.inputs[0]
        assert provided.workspace is not None
        kept = Kept(provided.workspace.array, provided.workspace.address, like)
        prepared = self._guarded(prepare(provided))
        if not is_capturing(like):
            synchronize(like)  # the plan may run on another stream than its tables were written on

        def launch() -> None:
            kept.use_on(argument.stream)
            prepared()

        return launch

    def _accept(self, argument: Argument) -> Argument:
        if not (isinstance(argument, Argument) and argument.bound):
            raise ArgumentError(
                "a launch needs an Argument with arrays, such as GroupedGemm(a, b) or "
                "problem.bind()"
            )
        check_arrays(argument)
        support = self.is_supported_argument(argument)
        if support and self._probation and not self._probation.passes(self, argument):
            support = self.is_supported_argument(argument)
        if not support:
            raise UnsupportedError(f"{self.id} refuses this problem: {support.reason}")
        return argument.allocated()


def _without_forks(function: Callable[..., Result], *arguments: Any) -> Result:
    with delaying_forks():
        return function(*arguments)


def _with_workspace(argument: Argument, size: int) -> Argument:
    provided = argument.with_tensors(argument.inputs, argument.outputs)
    provided.workspace = allocate("the workspace", "int8", (size,), argument.inputs[0])
    return provided
