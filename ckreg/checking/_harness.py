"""Watches what a launch does to guarded, poisoned buffers, for checking and for tuning."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckreg._forks import import_late
from ckreg.contracts._argument import Argument, Index
from ckreg.contracts._arrays import poison
from ckreg.contracts._sampling import on_host
from ckreg.memory._dtypes import NUMPY
from ckreg.memory._libraries import is_torch
from ckreg.memory._tensor import Tensor

GUARD_BYTES = 16_384


class Fault(NamedTuple):
    rule: Literal["raised", "wrong", "wrote outside", "wrote an input", "unrepeatable", "k_batch"]
    message: str


class Harness:
    """The argument's arrays must be ckreg's own, since the whole allocation behind each is watched:
    its guard bands and gaps as well as its elements.

    With `copies`, memory is compared with a copy on the host, and repaired from it. Without, it is
    summed on its device, which takes no more memory. `names` are pairs of a name and an array, for
    messages to use in place of the tensors' names.
    """

    def __init__(
        self, argument: Argument, *, copies: bool, names: Iterable[tuple[str, Any]] = ()
    ) -> None:
        self._allocations: dict[int, _Allocation] = {}
        for name, array in names:
            self._watch(name, array)
        for tensor in argument.inputs:
            self._watch(tensor.name, _array(tensor))
        read = {tensor.address for tensor in argument.inputs if tensor.size}
        self._outputs: list[_Output] = []
        for tensor in argument.outputs:
            allocation = self._watch(tensor.name, _array(tensor))
            output = _Output(tensor, allocation)
            allocation.outputs.append(output)
            # An output that is also read gets its values back before each run.
            if tensor.address in read or (copies and (output.words != output.poison).any()):
                output.initial = output.words + 0
            self._outputs.append(output)
        self._reset()
        self._parts = [
            (allocation, part, _host_copy(part) if copies else _checksum(part))
            for allocation in self._allocations.values()
            for part in allocation.parts()
        ]

    def run(self, launch: Callable[[], object], places: list[Index] | None = None) -> list[Any]:
        """Poison the outputs and launch. Gives a copy of each output, or of its `places`."""
        self._reset()
        launch()
        if places is None:
            return [output.read() for output in self._outputs]
        pairs = zip(self._outputs, places, strict=True)
        return [on_host(output.tensor, place).copy() for output, place in pairs]

    def unwritten(self, launch: Callable[[], object]) -> Fault | None:
        """Searches all of the outputs of the last run, which `launch` repeats."""
        for output in self._outputs:
            if output.initial is None and (left := output.words == output.poison).any():
                # A right result may have those bits too, but then it has them whatever was there.
                self._reset()
                output.words[...] = ~output.poison
                launch()
                if (left & (output.words != output.poison)).any():
                    return Fault("wrong", f"left elements of {output.tensor.name} unwritten")
        return None

    def stray_write(self) -> Fault | None:
        """A change to anything but the elements of the outputs. It may poison those again."""
        for output in self._outputs:
            if not output.is_packed:
                output.reset()
        counts: dict[_Allocation, int] = {}
        for allocation, part, before in self._parts:
            if isinstance(before, int):
                if _checksum(part) != before:
                    counts[allocation] = 0
            elif count := _repair(part, before):
                counts[allocation] = counts.get(allocation, 0) + count
        for allocation in counts:
            if not allocation.outputs:
                return Fault("wrote an input", f"wrote into the input {allocation.name}")
        for allocation, count in counts.items():
            what = f"{count} bytes outside" if count else "outside"
            return Fault("wrote outside", f"wrote {what} the elements of {allocation.name}")
        return None

    def _reset(self) -> None:
        for output in self._outputs:
            output.reset()

    def _watch(self, name: str, array: Any) -> "_Allocation":
        allocation = _Allocation(name, array)
        return self._allocations.setdefault(allocation.address, allocation)


class _Allocation:
    """All the bytes that an array is a view of, on its device."""

    def __init__(self, name: str, array: Any) -> None:
        self.name = name
        self.outputs: list[_Output] = []
        if is_torch(array):
            storage, uint8 = array.untyped_storage(), import_late("torch").uint8
            self.address: int = storage.data_ptr()
            self.bytes: Any = array.new_empty(0, dtype=uint8).set_(storage)
        else:
            while isinstance(array.base, np.ndarray):
                array = array.base
            self.address, end = np.lib.array_utils.byte_bounds(array)
            flat = Tensor(name, "int8", (end - self.address,), (1,), "cpu", self.address, array)
            self.bytes = flat.as_host_memory().view(np.uint8)

    def words(self, start: int, stop: int, width: int) -> Any:
        """As integers of `width` bytes, which every library can compare, whatever they hold."""
        library = np if isinstance(self.bytes, np.ndarray) else import_late("torch")
        return self.bytes[start:stop].view(getattr(library, f"int{8 * width}"))

    def parts(self) -> Iterator[Any]:
        """What must not change: all but the packed outputs, in the widest words that fit."""
        spans = sorted(output.span for output in self.outputs if output.is_packed)
        edges = [0, *itertools.chain(*spans), len(self.bytes)]
        for start, stop in zip(edges[::2], edges[1::2], strict=True):
            if start < stop:
                yield self.words(start, stop, math.gcd(start, stop, 8))


class _Output:
    """`words` are its elements, each split along one more axis if no integer has its size. Reversed
    axes run forwards in them, since torch has no negative strides."""

    def __init__(self, tensor: Tensor, allocation: _Allocation) -> None:
        self.tensor = tensor
        self.initial: Any = None
        width = math.gcd(tensor.itemsize, 8)
        self.poison = int.from_bytes([poison(NUMPY[tensor.dtype])] * width, signed=True)
        low, high = tensor.span()
        self.span = low - allocation.address, high - allocation.address
        self.is_packed = 0 < tensor.size * tensor.itemsize == high - low
        if not tensor.size:
            self.words: Any = np.empty(0, f"i{width}")
            return
        parts = tensor.itemsize // width
        shape, strides = list(tensor.shape), [abs(stride) * parts for stride in tensor.strides]
        if parts > 1 or not shape:
            shape, strides = [*shape, parts], [*strides, 1]
        flat = allocation.words(*self.span, width)
        if isinstance(flat, np.ndarray):
            self.words = np.ndarray(shape, flat.dtype, flat, 0, [s * width for s in strides])
        else:
            self.words = flat.as_strided(shape, strides)

    def reset(self) -> None:
        self.words[...] = self.poison if self.initial is None else self.initial

    def read(self) -> NDArray[Any]:
        tensor = self.tensor
        elements = _host_copy(self.words).reshape(-1).view(NUMPY[tensor.dtype])
        reversed_axes = tuple(axis for axis, stride in enumerate(tensor.strides) if stride < 0)
        return np.asarray(np.flip(elements.reshape(tensor.shape), reversed_axes))


def _array(tensor: Tensor) -> Any:
    known = isinstance(tensor.array, np.ndarray) or is_torch(tensor.array)
    return tensor.array if known else tensor.numpy()


def _host_copy(array: Any) -> NDArray[Any]:
    if isinstance(array, np.ndarray):
        return array.copy()
    return np.ascontiguousarray(array.to("cpu", copy=True).numpy())


def _checksum(words: Any) -> int:
    """It wraps in the words' own width, which needs no wider copy."""
    return int(words.sum(dtype=words.dtype))


def _repair(words: Any, before: NDArray[Any]) -> int:
    """How many bytes had changed."""
    is_numpy = isinstance(words, np.ndarray)
    now = words if is_numpy else words.cpu().numpy()
    if np.array_equal(now, before):
        return 0
    count = np.count_nonzero(now.view(np.uint8) != before.view(np.uint8))
    words[...] = before if is_numpy else import_late("torch").from_numpy(before).to(words.device)
    return int(count)
