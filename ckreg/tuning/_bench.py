"""Verifies and times instances on buffers that are ckreg's own."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ckreg._errors import is_out_of_memory, needing_memory
from ckreg._forks import delaying_forks
from ckreg.checking._reference import expect
from ckreg.contracts._argument import Argument, Index
from ckreg.contracts._family import Instance
from ckreg.contracts._sampling import on_host, thinned
from ckreg.memory._dtypes import NUMPY
from ckreg.memory._tensor import Tensor
from ckreg.tuning._timing import median_seconds


class Verdict(NamedTuple):
    fault: str | None
    error: float | None = None  # the largest that was seen
    plan: Callable[[], object] | None = None  # when there is no fault
    out_of_memory: bool = False  # then the fault is the machine's


class Bench:
    """`make` gives the same problem on new buffers, and is called again if an instance spoils
    them. The arrays are NumPy's on the CPU and torch's on a GPU."""

    def __init__(self, make: Callable[[], Argument]) -> None:
        self._make = make
        self._set_up()

    @needing_memory("verifying on copies of the arrays")
    @delaying_forks()
    def _set_up(self) -> None:
        self.argument = argument = self._make()
        sample = thinned(argument)
        self.sampled = sample is not None
        whole: list[Index] = [(slice(None),) * len(tensor.shape) for tensor in argument.outputs]
        self._places = sample[1] if sample else whole
        self._expected = expect(sample[0] if sample else argument)

        written = {t.address for t in argument.outputs if t.size}
        read = {t.address for t in argument.inputs if t.size}
        self._inputs = [_bits(t) for t in argument.inputs if t.size and t.address not in written]
        self._sums = self._checksums()
        # An output that is also an input gets its values back before a run; others get poison.
        self._resets = [
            (_bits(t), _bits(t) + 0 if t.address in read else _poison(t))
            for t in argument.outputs
            if t.size
        ]

    @needing_memory("verifying")
    def verify(self, instance: Instance, k_batch: int | None = None) -> Verdict:
        """Both ways of running must be right: the launch, and the plan that will be timed."""
        argument = self.argument.with_tensors(self.argument.inputs, self.argument.outputs)
        argument.k_batch = k_batch or argument.k_batch
        try:
            verdict = self._judge(lambda: instance.launch(argument))
            if verdict.fault is None:
                verdict = self._judge(instance.plan(argument))
        except Exception as error:
            verdict = Verdict(f"raised {type(error).__name__}: {error}")
            if is_out_of_memory(error):
                verdict = Verdict(f"ran out of memory: {error}".rstrip(": "), out_of_memory=True)
        if self._checksums() != self._sums:
            self._set_up()
            return Verdict("wrote into an input")
        return verdict

    @needing_memory("timing")
    def seconds(self, plan: Callable[[], object], warmup: int, repeat: int) -> float:
        return median_seconds(plan, self.argument.device, warmup, repeat)

    def _judge(self, launch: Callable[[], object]) -> Verdict:
        for bits, value in self._resets:
            bits[...] = value
        launch()
        outputs = list(map(on_host, self.argument.outputs, self._places))
        if fault := self._expected.mistake(outputs):
            fault = f"in a sample of the result, {fault}" if self.sampled else fault
        elif self.sampled:
            fault = self._unwritten()
        return Verdict(fault, self._expected.largest_error(outputs), None if fault else launch)

    def _unwritten(self) -> str | None:
        for tensor in self.argument.outputs:
            if tensor.size and (_bits(tensor) == _poison(tensor)).any():
                return f"left elements of {tensor.name} unwritten"
        return None

    def _checksums(self) -> list[int]:
        """Sums that wrap in the elements' own width, which need no wider copy."""
        return [int(bits.sum(dtype=bits.dtype)) for bits in self._inputs]


def _bits(tensor: Tensor) -> Any:
    """The elements as integers, on their device."""
    name = f"int{8 * tensor.itemsize}"
    if tensor.device == "cpu":
        return tensor.numpy().view(np.dtype(name))
    return tensor.array.view(getattr(sys.modules["torch"], name))


def _poison(tensor: Tensor) -> int:
    """The bits of a NaN, or the least integer."""
    return -(1 << (8 * tensor.itemsize - 1)) if NUMPY[tensor.dtype].kind == "i" else -1
