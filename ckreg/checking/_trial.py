"""Runs instances on one problem, with poisoned outputs between guard bands."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckreg._errors import OutOfMemoryError, PluginError, is_out_of_memory, needing_memory
from ckreg._forks import delaying_forks
from ckreg.checking._reference import expect
from ckreg.checking._verify import Expected
from ckreg.contracts._arrays import CopiedArrays, Init, RandomArrays, check_device
from ckreg.contracts._family import Instance
from ckreg.contracts._problem import Problem
from ckreg.memory._allocation import check_fits

GUARD_BYTES = 16_384
# For each element: the reference, its bounds, and their temporaries in float64.
_REFERENCE_BYTES = 32

Bytes = NDArray[np.uint8]


class Fault(NamedTuple):
    rule: Literal["raised", "wrong", "wrote outside", "wrote an input", "unrepeatable", "k_batch"]
    message: str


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
        # No instance ever sees the originals. They feed the reference and restore the copies.
        originals = RandomArrays(problem.storage, init, seed, guard)
        self._untouched = problem.build(originals)
        copies = CopiedArrays(problem.storage, originals, device)
        self.argument = problem.build(copies)

        pairs = list(zip(copies.buffers, (b.memory for b in originals.buffers), strict=True))
        self._inputs = [pair for pair in pairs if not pair[0].slot.is_output]
        # A problem may ask for its outputs in any order, and give its Argument another.
        by_address = {b.array().ctypes.data: i for i, b in enumerate(originals.buffers)}
        if any(t.size and t.address not in by_address for t in self._untouched.outputs):
            raise PluginError(f"{type(problem).__name__}.build must use arrays.output for outputs")
        self._outputs = [
            pairs[by_address[tensor.address]] if tensor.size else None
            for tensor in self._untouched.outputs
        ]
        self._written = [pair for pair in pairs if pair[0].slot.is_output]
        self._known_right: list[Bytes] | None = None
        self._expected: Expected | None = None

    @property
    def expected(self) -> Expected:
        if self._expected is None:
            tensors = (*self._untouched.inputs, *self._untouched.outputs)
            check_fits("the reference", _REFERENCE_BYTES * max(t.size for t in tensors), "cpu")
            self._expected = expect(self._untouched)
        return self._expected

    def outputs(self) -> list[NDArray[Any]]:
        """What the last run wrote."""
        return [
            pair[0].elements(pair[0].read()) if pair else tensor.numpy()
            for pair, tensor in zip(self._outputs, self._untouched.outputs, strict=True)
        ]

    def run(self, launch: Callable[[], object]) -> list[Bytes]:
        """Poison the outputs and launch."""
        for buffer, original in self._written:
            buffer.write(original)
        launch()
        return self.written()

    def written(self) -> list[Bytes]:
        """A copy of every byte of the outputs' buffers."""
        return [buffer.read().copy() for buffer, _ in self._written]

    @needing_memory("verifying")
    def fault(self, instance: Instance, *, repeat: bool = True) -> Fault | None:
        """The first promise that `instance` breaks. With `repeat` it also runs twice as a plan."""
        self.expected  # noqa: B018  (an error in the reference is not the instance's)
        try:
            first = self.run(lambda: instance.launch(self.argument))
            fault = self._changed_input() or self._wrong_output(first)
            if fault or not repeat:
                return fault
            plan = instance.plan(self.argument)
            for ordinal in "first", "second":
                if not same_bits(first, self.run(plan)):
                    message = f"the {ordinal} run of a plan gave other bits than the launch"
                    return self._changed_input() or Fault("unrepeatable", message)
            return self._changed_input()
        except Exception as error:
            if self.argument.device == "cpu":  # a device may be unusable after an error
                self._changed_input()
            if is_out_of_memory(error):  # which says nothing of whether the instance is right
                raise OutOfMemoryError(f"checking {instance.id} ran out of memory") from error
            return Fault("raised", f"raised {type(error).__name__}: {error}")

    def _changed_input(self) -> Fault | None:
        """Also restores them, for the next instance."""
        fault = None
        for buffer, original in self._inputs:
            if not same_bits([buffer.read()], [original]):
                buffer.write(original)
                fault = Fault("wrote an input", f"wrote into the input {buffer.slot.name}")
        return fault

    def _wrong_output(self, written: list[Bytes]) -> Fault | None:
        if self._known_right is not None and same_bits(written, self._known_right):
            return None
        for (buffer, original), memory in zip(self._written, written, strict=True):
            outside = memory.copy()
            buffer.elements(outside)[...] = buffer.elements(original)
            if not same_bits([outside], [original]):
                count = np.count_nonzero(outside != original)
                message = f"wrote {count} bytes outside the elements of {buffer.slot.name}"
                return Fault("wrote outside", message)
        if mistake := self.expected.mistake(self.outputs()):
            return Fault("wrong", mistake)
        self._known_right = written
        return None


def same_bits(these: list[Bytes], those: list[Bytes]) -> bool:
    return all(np.array_equal(this, that) for this, that in zip(these, those, strict=True))
