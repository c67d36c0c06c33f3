"""Stand-ins for a user's arrays, for candidates that are not trusted with the real ones."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckreg._forks import import_late
from ckreg.checking._harness import GUARD_BYTES
from ckreg.contracts._argument import Argument
from ckreg.contracts._arrays import ALIGNMENT, Buffer, Slot, check_device, poison
from ckreg.formats._random import Codes
from ckreg.memory._allocation import check_fits
from ckreg.memory._dtypes import NUMPY, PARTS, is_integer
from ckreg.memory._tensor import Tensor, view

_DISTINCT_VALUES = 262_147  # a prime, so that their repetition lines up with no stride


def scratch(argument: Argument) -> Argument:
    """The same problem, with the same strides, alignment and aliasing, between guard bands.

    A product's operands are random, since the user's may be zeros or not yet written. Offsets,
    and the inputs of a plugin's own kind of operation, are copied.
    """
    check_device(argument.device)
    count, tensors = len(argument.inputs), [*argument.inputs, *argument.outputs]
    copies, regions = tensors.copy(), _regions(tensors)
    check_fits("tuning", sum(high - low for low, high, _ in regions), argument.device)
    for low, high, members in regions:
        first = tensors[members[0]]
        start = low - low % ALIGNMENT // first.itemsize * first.itemsize
        length = -(-(high - start) // (8 * first.itemsize)) * 8  # whole words are summed faster
        run = Slot(first.name, first.dtype, (), (), 0, length, False, False, None)
        memory = Buffer.empty(run, GUARD_BYTES, first.device).memory
        inside = slice(GUARD_BYTES + low - start, GUARD_BYTES + high - start)
        memory[: inside.start] = memory[inside.stop :] = poison(NUMPY[first.dtype])
        codes, scale = argument._random_values(first)
        alike = all(argument._random_values(tensors[i])[0] == codes for i in members)
        if drawn := alike and argument._takes_any_values(first):
            _fill(memory[inside], _random_bytes(first.dtype, length, members[0], scale, codes))
        for i in members:
            t = tensors[i]
            place = (t.address - start) // t.itemsize
            slot = Slot(t.name, t.dtype, t.shape, t.strides, place, 0, False, False, None)
            copies[i] = view(t.name, Buffer(slot, memory, GUARD_BYTES).array())
            if i < count and not drawn and t.size:
                begin, end = (GUARD_BYTES + edge - start for edge in t.span())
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


def _random_bytes(
    dtype: str, count: int, seed: int, scale: float, codes: Codes | None = None
) -> NDArray[np.uint8]:
    if codes:
        valid = np.frombuffer(codes.valid, np.uint8)
        return np.random.default_rng(seed).choice(valid, min(count, _DISTINCT_VALUES))
    if dtype in PARTS:
        return _random_bytes(PARTS[dtype], 2 * count, seed, scale)
    values: NDArray[Any]
    values = 2 * np.random.default_rng(seed).random(min(count, _DISTINCT_VALUES), np.float32) - 1
    if is_integer(dtype):  # by way of int8, since a negative float has no unsigned value
        values = (127 * values).astype(np.int8)
    else:
        values *= scale
    return values.astype(NUMPY[dtype]).view(np.uint8)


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
