"""Checks instances on one problem, in full."""

import contextlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckreg._errors import OutOfMemoryError, PluginError, is_out_of_memory, needing_memory
from ckreg._forks import delaying_forks
from ckreg.checking._harness import GUARD_BYTES, Fault, Harness
from ckreg.checking._reference import expect
from ckreg.checking._verify import Expected
from ckreg.contracts._arrays import CopiedArrays, Init, RandomArrays, check_device
from ckreg.contracts._family import Instance
from ckreg.contracts._problem import Problem
from ckreg.memory._allocation import check_fits

# For each element: the reference, its bounds, and their temporaries in float64.
_REFERENCE_BYTES = 32

Outputs = list[NDArray[Any]]


class Trial:
    """The buffers and the reference are made once, for any number of instances."""

    @needing_memory("the problem")
    @delaying_forks()
    def __init__(
        self,
        problem: Problem,
        device: str = "cpu",
        *,
        init: Init = "decimal",
        seed: int = 0,
        guard: int = GUARD_BYTES,
    ) -> None:
        self.problem = problem
        check_device(device)
        slots = problem.laid_out()[1].slots
        check_fits("the problem", sum(2 * (slot.size + 2 * guard) for slot in slots), "cpu")
        arrays: RandomArrays | CopiedArrays
        arrays = host = RandomArrays(problem.storage, init, seed, guard)
        self.argument = self._on_host = problem.build(host)
        addresses = {buffer.array().ctypes.data for buffer in host.buffers}
        if any(t.size and t.address not in addresses for t in self._on_host.outputs):
            raise PluginError(f"{type(problem).__name__}.build must use arrays.output for outputs")
        if device != "cpu":
            self.argument = problem.build(arrays := CopiedArrays(problem.storage, host, device))
        names = [(buffer.slot.name, buffer.memory) for buffer in arrays.buffers]
        self._harness = Harness(self.argument, copies=True, names=names)
        self._written: Outputs = []
        self._known_right: Outputs | None = None
        self._expected: Expected | None = None

    @property
    def expected(self) -> Expected:
        if self._expected is None:
            tensors = (*self._on_host.inputs, *self._on_host.outputs)
            elements = max(map(self._on_host._widened_at_once, tensors))
            check_fits("the reference", _REFERENCE_BYTES * elements, "cpu")
            self._expected = expect(self._on_host)
        return self._expected

    def outputs(self) -> Outputs:
        """What the last launch wrote."""
        return self._written or self._harness.run(lambda: None)  # poison, if it raised

    @needing_memory("verifying")
    def fault(self, instance: Instance, *, repeat: bool = True) -> Fault | None:
        """The first promise that `instance` breaks. With `repeat` it also runs twice as a plan."""
        self.expected  # noqa: B018  (an error in the reference is not the instance's)
        harness, self._written = self._harness, []
        try:
            self._written = harness.run(lambda: instance.launch(self.argument))
            fault = harness.stray_write() or self._wrong_output()
            if fault or not repeat:
                return fault
            plan = instance.plan(self.argument)
            for ordinal in "first", "second":
                if not same_bits(self._written, harness.run(plan)):
                    message = f"the {ordinal} run of a plan gave other bits than the launch"
                    return harness.stray_write() or Fault("unrepeatable", message)
            return harness.stray_write()
        except Exception as error:
            with contextlib.suppress(Exception):  # a device may be unusable after an error
                harness.stray_write()  # repairs the buffers for the next instance
            if is_out_of_memory(error):  # which says nothing of whether the instance is right
                raise OutOfMemoryError(f"checking {instance.id} ran out of memory") from error
            return Fault("raised", f"raised {type(error).__name__}: {error}")

    def _wrong_output(self) -> Fault | None:
        if self._known_right is None or not same_bits(self._written, self._known_right):
            if mistake := self.expected.mistake(self._written):
                return Fault("wrong", mistake)
            self._known_right = self._written
        return None


def same_bits(these: Outputs, those: Outputs) -> bool:
    return all(
        np.array_equal(this.ravel().view(np.uint8), that.ravel().view(np.uint8))
        for this, that in zip(these, those, strict=True)
    )
