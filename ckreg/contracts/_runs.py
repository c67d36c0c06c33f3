"""What surrounds a family's launch. A plan outlives the moment at which it was checked, so each of
its runs looks again at whatever may have changed."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ckreg.contracts._argument import Argument
from ckreg.memory._autograd import mark_written, refuse_gradients
from ckreg.memory._libraries import is_torch
from ckreg.memory._ordering import launch_in_order, left_on_host, refuse_capture, speakers
from ckreg.memory._snapshot import may_gain_gradients_unseen, snapshot
from ckreg.memory._streams import is_capturing, shows_stream
from ckreg.memory._tensor import Tensor


def check_arrays(argument: Argument) -> None:
    """Refuse an argument whose arrays are no longer as it saw them."""
    tensors = [*argument.inputs, *argument.outputs]
    _check_torch([tensor for tensor in tensors if is_torch(tensor.array)])
    for tensor in tensors:
        if isinstance(tensor.array, np.ndarray):
            tensor.check_unmoved()
    _check_others(_exported(tensors), tensors)


def surrounded(argument: Argument, launch: Callable[[], None]) -> Callable[[], Any]:
    """The launch in order with other work, with its stand-ins current, returning the result."""
    tensors = [*argument.inputs, *argument.outputs]
    if libraries := [tensors[place] for place in speakers(tensors)]:
        launch = functools.partial(launch_in_order, launch, libraries)
    on_host = [tensors[place] for place in left_on_host(tensors)]
    staged_inputs = [tensor for tensor in argument.inputs if tensor.staged]
    staged_outputs = [tensor for tensor in argument.outputs if tensor.staged]
    lazy_inputs = [tensor for tensor in argument.inputs if tensor.original is not tensor.array]
    lazy_outputs = [tensor for tensor in argument.outputs if tensor.original is not tensor.array]
    lazy, arrays = lazy_inputs + lazy_outputs, [tensor.original for tensor in argument.outputs]
    written = list(filter(is_torch, arrays))

    def run() -> Any:
        for tensor in on_host:
            refuse_capture(tensor.name, tensor.array, tensors[0])
        for tensor in staged_inputs:
            np.copyto(tensor.holder, tensor.array)
        if lazy:
            _check_torch(lazy)
            for tensor in lazy_inputs:
                tensor.array.copy_(tensor.original)
        if arrays:
            launch()
        for tensor in lazy_outputs:
            tensor.original.copy_(tensor.array)
        for tensor in staged_outputs:
            np.copyto(tensor.array, tensor.holder)
        if written:
            mark_written(written)
        return argument.result(arrays)

    return run


class Plan:
    """Runs for as long as its arrays stay where they are."""

    def __init__(self, argument: Argument, launch: Callable[[], None]) -> None:
        self._run = surrounded(argument, launch)
        self._tensors = tensors = [*argument.inputs, *argument.outputs]
        self._torches = [t for t in tensors if is_torch(t.array)]
        if self._torches:
            self._remember()
        self._exported = _exported(tensors)
        # NumPy does not resize an array that is weakly referenced, even when told not to check.
        arrays = [t.array for t in tensors if isinstance(t.array, np.ndarray)]
        arrays += [array.base for array in arrays if isinstance(array.base, np.ndarray)]
        self._pins = list(map(weakref.ref, arrays))

    def _remember(self) -> None:
        self._unchanged = snapshot([t.array for t in self._torches])
        watched = [t for t in self._torches if may_gain_gradients_unseen(t.array)]
        self._names, self._arrays = [t.name for t in watched], [t.array for t in watched]

    def __call__(self) -> Any:
        if self._torches:
            refuse_gradients(self._names, self._arrays)
            if not self._unchanged():
                _check_torch(self._torches)
                self._remember()
        if self._exported:
            _check_others(self._exported, self._tensors)
        return self._run()


def _check_torch(tensors: Sequence[Tensor]) -> None:
    if tensors:
        refuse_gradients([t.name for t in tensors], [t.original for t in tensors])
    for tensor in tensors:
        tensor.check_unmoved()


def _exported(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Those of which only DLPack is known. Exporting one again also follows its producer."""
    return [
        t for t in tensors if t.seen and not isinstance(t.array, np.ndarray) and not shows_stream(t)
    ]


def _check_others(exported: Sequence[Tensor], tensors: Sequence[Tensor]) -> None:
    if exported and not is_capturing(tensors[0]):  # an export may use the default stream
        for tensor in exported:
            tensor.check_unmoved()
