"""Verifies and times instances on buffers that are ckreg's own."""

from collections.abc import Callable
from typing import NamedTuple

from ckreg._errors import is_out_of_memory, needing_memory
from ckreg._forks import delaying_forks
from ckreg.checking._harness import Harness
from ckreg.checking._reference import expect
from ckreg.contracts._argument import Argument
from ckreg.contracts._family import Instance
from ckreg.contracts._sampling import thinned
from ckreg.tuning._timing import falls_idle, median_seconds

_THREADED_FLOPS = 2**20  # a smaller product wakes no library's threads
_LONGEST_SPIN = 0.16  # seconds. A process that is busy for longer has other work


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
        self._places = sample[1] if sample else None
        self._expected = expect(sample[0] if sample else argument)
        self._harness = Harness(argument, copies=False)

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
        if stray := self._harness.stray_write():
            self._set_up()
            return Verdict(stray.message)
        return verdict

    @needing_memory("timing")
    def seconds(self, plan: Callable[[], object], warmup: int, repeat: int) -> float:
        # Or an instance would be charged for the spinning of the one before it.
        if self.argument.device == "cpu" and self.argument.flops >= _THREADED_FLOPS:
            falls_idle(_LONGEST_SPIN)
        return median_seconds(plan, self.argument.device, warmup, repeat)

    def _judge(self, launch: Callable[[], object]) -> Verdict:
        outputs = self._harness.run(launch, self._places)
        if fault := self._expected.mistake(outputs):
            fault = f"in a sample of the result, {fault}" if self.sampled else fault
        elif self.sampled and (unwritten := self._harness.unwritten(launch)):
            fault = unwritten.message
        return Verdict(fault, self._expected.largest_error(outputs), None if fault else launch)
