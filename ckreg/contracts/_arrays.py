"""The tensors of a described problem: where their elements lie, and the buffers behind them."""

import collections
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from ckreg._errors import ArgumentError, OutOfMemoryError
from ckreg._forks import import_late
from ckreg.files._schemas import not_one_of
from ckreg.formats._random import Codes
from ckreg.memory._allocation import torch_dtype
from ckreg.memory._dtypes import ITEMSIZE, NUMPY, PARTS, is_integer
from ckreg.memory._tensor import Tensor, view

Size = Annotated[int, msgspec.Meta(ge=0, le=2**40)]
Axes = Annotated[tuple[int, ...], msgspec.Meta(max_length=64)]
Init = Literal["decimal", "integer", "wide"]

ALIGNMENT = 256


class Storage(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """How a tensor departs from being packed and aligned. Counts are in elements."""

    order: Axes | None = None  # its axes, from the slowest to the fastest
    pad: Size | tuple[Size, ...] = 0  # after each run of the fastest axis; one for each group
    step: Annotated[int, msgspec.Meta(ge=1, le=2**40)] = 1  # the stride of the fastest axis
    offset: Size = 0  # from an aligned address
    flip: Axes = ()  # axes with a negative stride
    broadcast: Axes = ()  # axes with a stride of zero


_PACKED = Storage()


class Slot(msgspec.Struct, frozen=True):
    """The place of one tensor in a buffer of its own. Counts are in elements."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    start: int
    length: int
    is_output: bool
    on_host: bool
    values: Any
    scale: float = 1.0  # of random values
    codes: Codes | None = None  # or the bytes that they are drawn from

    @property
    def size(self) -> int:
        return self.length * ITEMSIZE[self.dtype]


class Arrays:
    """Hands a Problem its tensors. This class only describes them; subclasses add buffers."""

    def __init__(self, storage: Mapping[str, Storage], device: str) -> None:
        self._storage = storage
        self._device = device
        self.slots: list[Slot] = []
        self._counts: collections.Counter[str] = collections.Counter()  # of slots, by name

    def input(
        self,
        name: str,
        dtype: str,
        shape: Sequence[int],
        order: Iterable[int] | None = None,
        *,
        values: Any = None,
        scale: float = 1.0,
        on_host: bool = False,
    ) -> Any:
        """An array of `values`, or of random ones times `scale`. `order` lists its axes from the
        slowest to the fastest. `name` is its key in the description's `storage`."""
        return self._add(name, dtype, tuple(shape), order, False, on_host, values, scale)

    def output(
        self,
        name: str,
        dtype: str,
        shape: Sequence[int],
        order: Iterable[int] | None = None,
        *,
        also_read: bool = False,
    ) -> Any:
        """An array filled with NaN, or with random values if it is `also_read` as an input."""
        return self._add(name, dtype, tuple(shape), order, True, False, None if also_read else ...)

    def _drawn(
        self,
        name: str,
        dtype: str,
        shape: tuple[int, ...],
        order: Iterable[int],
        codes: Codes | None,
        scale: float,
    ) -> Any:
        return self._add(name, dtype, shape, order, False, False, None, scale, codes)

    def _add(
        self,
        name: str,
        dtype: str,
        shape: tuple[int, ...],
        order: Iterable[int] | None,
        is_output: bool,
        on_host: bool,
        values: Any,
        scale: float = 1.0,
        codes: Codes | None = None,
    ) -> Any:
        storage = self._storage.get(name, _PACKED)
        if storage is not _PACKED:
            _check_storage(name, storage, len(shape), is_output)
        pad, group = storage.pad, self._counts[name]
        if not isinstance(pad, int):
            pad = pad[group] if group < len(pad) else 0  # `_check_names` refuses too few
        self._counts[name] += 1
        axes = list(storage.order or order or range(len(shape)))
        strides, stride = [0] * len(shape), storage.step
        for axis in reversed(axes):
            if axis not in storage.broadcast:
                strides[axis] = stride
                stride = stride * max(shape[axis], 1) + (pad if axis == axes[-1] else 0)
        if stride * ITEMSIZE[dtype] >= 2**62:
            raise OutOfMemoryError(f"{name}, of shape {list(shape)}, is too large for any memory")
        start, length = storage.offset, storage.offset
        if all(shape):
            reaches = [(extent - 1) * s for extent, s in zip(shape, strides, strict=True)]
            length += 1 + sum(reaches)
            for axis in set(storage.flip):
                start, strides[axis] = start + reaches[axis], -strides[axis]
        place = tuple(strides), start, length
        slot = Slot(name, dtype, shape, *place, is_output, on_host, values, scale, codes)
        self.slots.append(slot)
        return self._make(slot)

    def _check_names(self) -> None:
        """Once every tensor is made: that `storage` speaks of just these."""
        for name, storage in self._storage.items():
            if not (count := self._counts.get(name)):
                raise ArgumentError(f"storage: {not_one_of('tensor', name, self._counts)}")
            if not isinstance(storage.pad, int) and len(storage.pad) != count:
                has = f"there are {count} groups" if count > 1 else f"{name} is one tensor"
                raise ArgumentError(
                    f"storage.{name}.pad is a list of {len(storage.pad)}, but {has}"
                )

    def _make(self, slot: Slot) -> Any:
        device = "cpu" if slot.on_host else self._device
        address = slot.start * ITEMSIZE[slot.dtype]
        return Tensor(slot.name, slot.dtype, slot.shape, slot.strides, device, address)


def _check_storage(name: str, storage: Storage, rank: int, is_output: bool) -> None:
    axes = list(range(rank))
    if storage.order is not None and sorted(storage.order) != axes:
        raise ArgumentError(f"storage.{name}.order must hold each of the axes {axes} once")
    for field, listed in ("flip", storage.flip), ("broadcast", storage.broadcast):
        if not set(listed) <= set(axes):
            raise ArgumentError(f"storage.{name}.{field} is {list(listed)}; allowed axes: {axes}")
    if is_output and storage.broadcast:
        raise ArgumentError(f"storage.{name}.broadcast would make an output overlap itself")


@functools.cache
def poison(dtype: np.dtype[Any]) -> int:
    """The byte which, repeated, is a NaN of this dtype, or an unlikely value if none is."""
    values = np.arange(256, dtype=np.uint8).repeat(dtype.itemsize).view(dtype)
    with np.errstate(invalid="ignore"):
        return int(max(np.flatnonzero(values != values), default=0xA5))


@dataclass
class Buffer:
    """The bytes of one slot, with `guard` more on each side: a NumPy array or a torch tensor."""

    slot: Slot
    memory: Any
    guard: int

    @classmethod
    def empty(cls, slot: Slot, guard: int, device: str = "cpu") -> "Buffer":
        size = slot.size + 2 * guard
        if device != "cpu":
            torch = _torch()
            try:
                return cls(slot, torch.empty(size, dtype=torch.uint8, device=device), guard)
            except torch.OutOfMemoryError:
                raise OutOfMemoryError(f"{slot.name} does not fit on {device}") from None
        if not guard:  # an allocation of the exact size, so that sanitizers see its ends
            return cls(slot, np.empty(size, np.uint8), 0)
        memory = np.empty(size + ALIGNMENT, np.uint8)
        return cls(slot, memory[-memory.ctypes.data % ALIGNMENT :][:size], guard)

    def elements(self, memory: NDArray[np.uint8]) -> NDArray[Any]:
        """The tensor within `memory`, which is this buffer's bytes or a copy of them."""
        slot, dtype = self.slot, NUMPY[self.slot.dtype]
        strides = [stride * dtype.itemsize for stride in slot.strides]
        return np.ndarray(
            slot.shape, dtype, memory, self.guard + slot.start * dtype.itemsize, strides
        )

    def write(self, memory: NDArray[np.uint8]) -> None:
        if isinstance(self.memory, np.ndarray):
            self.memory[...] = memory
        else:
            self.memory.copy_(_torch().from_numpy(memory))

    def array(self) -> Any:
        if isinstance(self.memory, np.ndarray):
            return self.elements(self.memory)
        slot, itemsize = self.slot, ITEMSIZE[self.slot.dtype]
        flipped = zip(slot.shape, slot.strides, strict=True)
        back = sum((1 - extent) * stride for extent, stride in flipped if stride < 0)
        array = self.memory.view(torch_dtype(slot.dtype)).as_strided(
            slot.shape, list(map(abs, slot.strides)), self.guard // itemsize + slot.start - back
        )
        if not back:
            return array
        # torch has no negative strides, though other GPU libraries do.
        tensor = view(slot.name, array)
        address = tensor.address + back * itemsize
        return msgspec.structs.replace(tensor, strides=slot.strides, address=address)


class RandomArrays(Arrays):
    """NumPy arrays of seeded random values. Every byte around the elements is poison."""

    def __init__(self, storage: Mapping[str, Storage], init: Init, seed: int, guard: int) -> None:
        super().__init__(storage, "cpu")
        self._random, self._init, self._guard = np.random.default_rng(seed), init, guard
        self.buffers: list[Buffer] = []

    def _make(self, slot: Slot) -> Any:
        buffer = Buffer.empty(slot, self._guard)
        # Among codes, 0xff is fp8's NaN and MXFP4's infinite scale.
        buffer.memory[...] = 0xFF if slot.codes else poison(NUMPY[slot.dtype])
        array = buffer.array()
        if slot.values is None:
            # Filling in the order of memory is several times faster.
            ordered = array.transpose(np.argsort([-abs(stride) for stride in slot.strides]))
            if slot.codes:
                codes = slot.codes.whole if self._init == "integer" else slot.codes.valid
                places = self._random.integers(0, len(codes), ordered.shape, np.uint8)
                values = np.frombuffer(codes, np.int8)[places]
            else:
                values = self._values(slot.dtype, ordered.shape)
            ordered[...] = values if slot.scale == 1 else values * np.float32(slot.scale)
        elif slot.values is not ...:
            array[...] = slot.values
        self.buffers.append(buffer)
        return array

    def _values(self, dtype: str, shape: tuple[int, ...]) -> NDArray[Any]:
        if part := PARTS.get(dtype):
            return np.asarray(self._values(part, shape) + 1j * self._values(part, shape))
        if self._init == "integer":
            return self._random.integers(-3, 4, shape, np.int8)
        if is_integer(dtype):
            return self._random.integers(-128, 128, shape, np.int8)
        precision = np.float64 if dtype == "float64" else np.float32
        values = 2 * self._random.random(math.prod(shape), precision).reshape(shape) - 1
        return np.asarray(values**5 if self._init == "wide" else values)


class CopiedArrays(Arrays):
    """Copies of the buffers of `source` on a device, for a problem that is built a second time."""

    def __init__(self, storage: Mapping[str, Storage], source: RandomArrays, device: str) -> None:
        super().__init__(storage, device)
        self._originals = iter(source.buffers)
        self.buffers: list[Buffer] = []

    def _make(self, slot: Slot) -> Any:
        original = next(self._originals)
        buffer = Buffer.empty(slot, original.guard, "cpu" if slot.on_host else self._device)
        buffer.write(original.memory)
        self.buffers.append(buffer)
        return buffer.array()


def check_device(device: str) -> None:
    """Refuse a device on which no arrays can be made."""
    kind, colon, index = device.partition(":")
    if device != "cpu" and (kind != "cuda" or (colon and not index.isdecimal())):
        raise ArgumentError(f"unknown device {device!r}; allowed: cpu, cuda, cuda:N")
    if kind == "cuda" and int(index or 0) >= (count := _torch().cuda.device_count()):
        raise ArgumentError(f"there is no device {device}: torch sees {count} GPU(s)")


def _torch() -> Any:
    try:
        return import_late("torch")
    except ImportError:
        raise ArgumentError("making arrays on a GPU needs torch, which is not installed") from None
