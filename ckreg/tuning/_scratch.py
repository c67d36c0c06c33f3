"""Stand-ins for a user's arrays, for candidates that are not trusted with the real ones."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckreg._forks import import_late
from ckreg.contracts._argument import Argument
from ckreg.contracts._arrays import Buffer, Slot, check_device
from ckreg.memory._allocation import allocate, check_fits
from ckreg.memory._dtypes import NUMPY
from ckreg.memory._tensor import Tensor, view

_ALIGNMENT = 256
_MARGIN = 16_384  # where a candidate that overruns a tensor does no harm
_DISTINCT_VALUES = 262_147  # a prime, so that their repetition lines up with no stride


def scratch(argument: Argument) -> Argument:
    """The same problem, with the same strides, alignment and aliasing, in new memory.

    A product's operands are random, since the user's may be zeros or not yet written. Offsets,
    and the inputs of a plugin's own kind of operation, are copied.
    """
    check_device(argument.device)
    count, tensors = len(argument.inputs), [*argument.inputs, *argument.outputs]
    copies, regions = tensors.copy(), _regions(tensors)
    check_fits("tuning", sum(high - low for low, high, _ in regions), argument.device)
    for low, high, members in regions:
        start = low // _ALIGNMENT * _ALIGNMENT - _MARGIN
        first = tensors[members[0]]
        memory = _bytes(high - start + _MARGIN, first.device)
        drawn = argument._takes_any_values(first)
        if drawn:
            _fill(memory, _random_bytes(first.dtype, members[0]))
        for i in members:
            t = tensors[i]
            place = (t.address - start) // t.itemsize
            slot = Slot(t.name, t.dtype, t.shape, t.strides, place, 0, False, False, None)
            copies[i] = view(t.name, Buffer(slot, memory, 0).array())
            if i < count and not drawn and t.size:
                begin, end = (edge - start for edge in t.span())
                _fill(memory[begin:end], _span(t))
    return argument.with_tensors(copies[:count], copies[count:])


def _regions(tensors: list[Tensor]) -> list[tuple[int, int, list[int]]]:
    """Runs of memory of one dtype, each with the tensors in it. Views of one array share a run."""
    regions: list[tuple[int, int, list[int]]] = []
    kinds = [
        (t.device, t.dtype, i if t.array is None or not t.size else -1)
        for i, t in enumerate(tensors)
    ]
    spans = [t.span() if t.size else (t.address, t.address) for t in tensors]
    for i in sorted(range(len(tensors)), key=lambda i: (kinds[i], spans[i])):
        low, high = spans[i]
        if regions and kinds[regions[-1][2][0]] == kinds[i] and low < regions[-1][1]:
            first, last, members = regions.pop()
            regions.append((first, max(last, high), [*members, i]))
        else:
            regions.append((low, high, [i]))
    return regions


def _bytes(size: int, device: str) -> Any:
    size = -(-size // _ALIGNMENT) * _ALIGNMENT
    if device == "cpu":
        memory = np.empty(size + _ALIGNMENT, np.uint8)
        return memory[-memory.ctypes.data % _ALIGNMENT :][:size]
    torch = import_late("torch")
    like = view("tuning", torch.empty(0, device=device))
    return allocate("tuning", "int8", (size,), like).array.view(torch.uint8)


def _random_bytes(dtype: str, seed: int) -> NDArray[np.uint8]:
    values = 2 * np.random.default_rng(seed).random(_DISTINCT_VALUES, np.float32) - 1
    scale = 127 if NUMPY[dtype].kind == "i" else 1
    return (values * scale).astype(NUMPY[dtype]).view(np.uint8)


def _span(tensor: Tensor) -> NDArray[np.uint8]:
    low, high = tensor.span()
    flat = Tensor(tensor.name, "int8", (high - low,), (1,), tensor.device, low, tensor.array)
    return flat.numpy().view(np.uint8)


def _fill(memory: Any, pattern: NDArray[np.uint8]) -> None:
    done = min(len(pattern), len(memory))
    if isinstance(memory, np.ndarray):
        memory[:done] = pattern[:done]
    else:
        memory[:done] = import_late("torch").from_numpy(pattern[:done].copy())
    while more := min(done, len(memory) - done):
        memory[done : done + more] = memory[:more]
        done += more
