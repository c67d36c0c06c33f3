"""A launch that can be repeated on other arrays."""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from math import inf
from typing import Any

import numpy as np
from msgspec.structs import replace

from ckreg.contracts._argument import Argument
from ckreg.contracts._family import Instance
from ckreg.cores._family import NativeFamily
from ckreg.cores._kernel import Kernel
from ckreg.dispatch._signature import Signature, is_plain_torch
from ckreg.memory._allocation import Allocator, allocator, check_fits
from ckreg.memory._autograd import mark_written
from ckreg.memory._libraries import is_torch
from ckreg.memory._ordering import launch_in_order, left_on_host, refuse_capture, speakers
from ckreg.memory._streams import outlast_launch
from ckreg.memory._tensor import Tensor, reach, view

_REMEMBERED_PLACES = 8


class Launch:
    """An instance on one described problem. It holds none of the caller's arrays."""

    def __init__(self, instance: Instance, argument: Argument, placed: Sequence[Instance]) -> None:
        """`placed` are the instances whose own rules read addresses."""
        self.instance, self.placed = instance, bool(placed)
        self._asks_again = instance in placed
        family = instance.implementation
        self._kernel = family.repeatable(argument) if isinstance(family, NativeFamily) else None
        inputs, outputs = (
            [replace(t, address=0, array=None, holder=None, seen=None) for t in tensors]
            for tensors in (argument.inputs, argument.outputs)
        )
        self._argument = argument.with_tensors(inputs, outputs)
        self._in_python = None if self._kernel else _InPython(instance, argument, self._argument)
        self._torch_outputs = [i for i, t in enumerate(argument.outputs) if is_torch(t.array)]
        given = [*argument.inputs, *argument.outputs]
        self._speakers, self._on_host = speakers(given), left_on_host(given)
        self._measured = [i for i, tensor in enumerate(given) if is_plain_torch(tensor.array)]
        self._offsets = argument._host_offsets()
        self._like = _stand_in(argument.inputs[0])
        self._lay_out(inputs + outputs, argument.inputs[0], argument.outputs[0].array is None)

    def _lay_out(self, tensors: Sequence[Tensor], like: Tensor, allocates: bool) -> None:
        self._allocators, self._spans = [], []
        self._allowed: tuple[Hashable, ...] = ()
        self._last_safe: list[int] = []
        self._accepted: tuple[list[int], ...] = ()
        self._reaches = [_room_needed(tensors[i]) for i in self._measured]
        if allocates:
            outputs = tensors[len(self._argument.inputs) :]
            check_fits("the result", sum(t.size * t.itemsize for t in outputs), like.device)
            self._allocators = [allocator(tensor, like) for tensor in outputs]
        else:
            self._spans = [(i, *t.span()) for i, t in enumerate(tensors) if t.size]

    def with_rows(self, call: Signature) -> "Launch | None":
        """For a call of fixed NK that differs from this one's only in its count of rows."""
        rows, argument = call.shapes[0][0], self._argument
        if not isinstance(self._kernel, Kernel) or not (kernel := self._kernel.with_rows(rows)):
            return None
        (e,) = argument.outputs
        shapes = [*call.shapes[: len(argument.inputs)], (rows, e.shape[1])]
        pairs = zip((*argument.inputs, e), shapes, strict=True)
        tensors = [replace(t, shape=shape) if len(shape) == 2 else t for t, shape in pairs]
        other = object.__new__(Launch)
        vars(other).update(vars(self), _kernel=kernel)
        other._lay_out(tensors, replace(tensors[0], array=call.arrays[0]), bool(self._allocators))
        return other

    def __call__(self, call: Signature) -> Any:
        argument, count = self._argument, len(self._argument.inputs)
        like = self._like or replace(argument.inputs[0], array=call.arrays[0])
        for i in self._on_host:
            refuse_capture(argument.inputs[i].name, call.arrays[i], like)
        results, addresses = call.arrays[count:], call.addresses.copy()
        for allocate in self._allocators:
            array, address = allocate(like)
            results.append(array)
            addresses.append(address)
        if self._kernel is None:
            assert self._in_python
            run = functools.partial(self._in_python.run, call.arrays[:count] + results)
        else:
            run = self._kernel.run  # type: ignore[assignment]
        if self._speakers:
            libraries = [replace(like, array=call.arrays[i]) for i in self._speakers]
            launch_in_order(functools.partial(run, addresses, like), libraries)
        else:
            run(addresses, like)
        if self._torch_outputs:
            mark_written([results[i] for i in self._torch_outputs])
        return argument.result(results)

    def is_safe(self, call: Signature) -> bool:
        """Whether the tensors have their memory, offsets on the host are in order, and the tensors
        lie apart or meet just as they did in a call that was checked."""
        if any(map(operator.gt, self._reaches, call.rooms)):
            return False
        if self._asks_again and call.addresses not in self._accepted:
            return False
        if self._offsets:
            place, cut = self._offsets
            array = call.arrays[place]
            ends = [0, *(array if hasattr(array, "tolist") else view("", array).numpy()).tolist()]
            if ends[-1] > call.shapes[cut][0] or ends != sorted(ends):
                return False
        if not self._spans or (addresses := call.addresses) == self._last_safe:
            return True
        if (overlaps := self._overlaps(addresses)) and overlaps not in self._allowed:
            return False
        self._last_safe = addresses
        return True

    def allow(self, addresses: list[int]) -> None:
        """A call at these addresses was checked, and the instance accepted it."""
        if self._asks_again:
            self._accepted = (addresses, *self._accepted)[:_REMEMBERED_PLACES]
        if overlaps := self._overlaps(addresses):
            self._allowed = (overlaps, *self._allowed)[:_REMEMBERED_PLACES]

    def _overlaps(self, addresses: list[int]) -> tuple[tuple[int, int, int], ...]:
        """Each tensor that starts before an earlier one ends, the one before it, and how far."""
        spans = [(addresses[i] + low, addresses[i] + high, i) for i, low, high in self._spans]
        spans.sort()
        overlaps, end, previous = [], 0, 0
        for low, high, i in spans:
            if low < end:
                overlaps.append((i, previous, addresses[i] - addresses[previous]))
            if high > end:
                end = high
            previous = i
        return tuple(overlaps)


class _InPython:
    """Gives a family's `launch` an Argument, made from what the call's Signature has read."""

    def __init__(self, instance: Instance, argument: Argument, described: Argument) -> None:
        self._described, self._tensors = described, (*described.inputs, *described.outputs)
        self._launch: Callable[[Argument], None] = instance._run
        self._workspace: tuple[Tensor, Allocator] | None = None
        if (family := instance.implementation).rules_by_shape:  # it need not be asked again
            self._launch = instance._guarded(family.launch)
            if size := family.workspace_bytes(argument):
                check_fits("the workspace", size, argument.device)
                wanted = Tensor("the workspace", "int8", (size,), (1,), argument.device)
                self._workspace = wanted, allocator(wanted, argument.inputs[0])

    def run(self, arrays: list[Any], addresses: list[int], like: Tensor) -> None:
        count, places = len(self._described.inputs), zip(addresses, arrays, strict=True)
        tensors = [
            replace(tensor, address=address, array=array)
            for tensor, (address, array) in zip(self._tensors, places, strict=True)
        ]
        argument = self._described.with_tensors(tensors[:count], tensors[count:])
        if self._workspace is None:
            return self._launch(argument)
        wanted, allocate = self._workspace
        array, address = allocate(like)
        argument.workspace = replace(wanted, address=address, array=array)
        self._launch(argument)
        outlast_launch(like)


def _room_needed(tensor: Tensor) -> float:
    return reach(tensor.shape, tensor.strides) * tensor.itemsize if all(tensor.shape) else -inf


def _stand_in(like: Tensor) -> Tensor | None:
    """An empty array of the same library and device, if one is cheap to make."""
    if is_plain_torch(like.array):
        return Tensor(like.name, like.dtype, (0,), (1,), like.device, 0, like.array.new_empty(0))
    return view(like.name, np.empty(0)) if isinstance(like.array, np.ndarray) else None
