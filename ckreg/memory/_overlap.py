"""Refuses outputs that a launch could not write safely."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from ckreg._errors import ArgumentError
from ckreg.memory._tensor import Tensor

# Interleaved views, such as columns of one matrix, are compared in pairs up to this many pairs.
# Beyond it their bytes are marked on a map, which keeps the time linear.
_MOST_PAIRS = 4096


def check_outputs(
    inputs: Sequence[Tensor], outputs: Sequence[Tensor], in_place: set[tuple[int, int]]
) -> None:
    written = [tensor for tensor in outputs if tensor.array is not None]
    for tensor in written:
        if not tensor.writable:
            raise ArgumentError(f"{tensor.name} is read-only")
        if _overlaps_itself(tensor):
            raise ArgumentError(
                f"{tensor.name} overlaps itself: shape {list(tensor.shape)}, "
                f"strides {list(tensor.strides)}"
            )
    if not written:
        return

    same = {i for i, o in in_place if _same_view(inputs[i], outputs[o])}
    read = [t for i, t in enumerate(inputs) if i not in same and t.device == written[0].device]
    spans = [(*_span(t), t, False) for t in read if t.size and t.array is not None]
    spans += [(*_span(t), t, True) for t in written if t.size]
    spans.sort(key=lambda span: span[0])

    first, end = 0, 0
    for index, (low, high, _, _) in enumerate(spans):
        if low >= end:
            _check_cluster(spans[first:index], end)
            first = index
        end = max(end, high)
    _check_cluster(spans[first:], end)


def _memory(tensor: Tensor) -> NDArray[Any]:
    """The caller's own memory, never a stand-in."""
    return tensor.array if tensor.staged else tensor.as_host_memory()


def _span(tensor: Tensor) -> tuple[int, int]:
    return byte_bounds(tensor.array) if tensor.staged else tensor.span()


def _same_view(d: Tensor, e: Tensor) -> bool:
    if e.array is None or d.size != e.size or d.dtype != e.dtype or _span(d) != _span(e):
        return False
    return bool(_memory(d).squeeze().strides == _memory(e).squeeze().strides)


def _overlaps_itself(tensor: Tensor) -> bool:
    if not tensor.size:
        return False
    if not tensor.staged:
        reach = 0
        for stride, extent in sorted(zip(map(abs, tensor.strides), tensor.shape, strict=True)):
            if extent > 1 and stride <= reach:
                break
            reach += stride * (extent - 1)
        else:
            return False
    # Two elements that coincide differ first on some axis, and may be shifted to its start.
    memory = _memory(tensor)
    while memory.ndim:
        if np.shares_memory(memory[:1], memory[1:]):
            return True
        memory = memory[0, ...]
    return False


def _check_cluster(spans: list[tuple[int, int, Tensor, bool]], end: int) -> None:
    """Look closely at tensors whose address ranges chain together."""
    if len(spans) < 2:
        return
    written = [tensor for _, _, tensor, is_output in spans if is_output]
    tensors = written + [tensor for _, _, tensor, is_output in spans if not is_output]
    suspects = tensors[1:]
    if len(written) * len(tensors) > _MOST_PAIRS:
        suspects = _first_on_marked_bytes(tensors, len(written), spans[0][0], end)
    for tensor, output in itertools.product(suspects, written):
        if tensor is not output and np.shares_memory(_memory(tensor), _memory(output)):
            raise ArgumentError(
                f"{output.name} overlaps {tensor.name}; "
                "an output may only be the very same view as one of its own D tensors"
            )


def _first_on_marked_bytes(tensors: list[Tensor], written: int, low: int, end: int) -> list[Tensor]:
    marks = np.zeros(end - low, np.bool_)
    for index, tensor in enumerate(tensors):
        memory = _memory(tensor)
        shape, strides = (*memory.shape, memory.itemsize), (*memory.strides, 1)
        own = np.ndarray(shape, np.bool_, marks, memory.ctypes.data - low, strides)
        if own.any():
            return [tensor]
        if index < written:
            own[...] = True
    return []
