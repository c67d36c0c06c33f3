"""Reads from a call's arrays, as quickly as Python can, all that its description depends on."""

import sys
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from ckreg.formats._quantized import Quantized
from ckreg.memory._autograd import is_watching
from ckreg.memory._libraries import is_torch
from ckreg.memory._tensor import numpy_address, view_as_it_is
from ckreg.tuning._keys import VECTOR_BYTES

_torch_types: set[type] = set()


class LazyView(Exception):
    """A torch tensor's values are not those in its memory."""


def resolved(operand: Any) -> Any:
    """With a copy in the place of each lazy view."""
    if type(operand) in (tuple, list):
        return type(operand)(map(resolved, operand))
    return operand.resolve_conj().resolve_neg() if type(operand) in _torch_types else operand


class Signature:
    """Two calls with equal `facts` and `shapes` differ only in their addresses and their values."""

    __slots__ = ("_holders", "addresses", "arrays", "facts", "rooms", "shapes")

    def __init__(
        self, operands: Iterable[Any], options: Iterable[Any], is_call: bool = True
    ) -> None:
        """`operands` are arrays, Quantized, None, and lists of them. Anything else raises."""
        self.facts: list[object] = [_frozen(options)]
        self.shapes: list[tuple[int, ...]] = []
        self.arrays: list[Any] = []
        self.addresses: list[int] = []
        self.rooms: list[int] = []  # the bytes from each torch tensor to the end of its storage
        self._holders: list[Any] = []
        self._read(operands)
        if is_call and _torch_types and is_watching():
            raise TypeError("only a full description can tell what torch is following")

    def _read(self, operands: Iterable[Any]) -> None:
        facts = self.facts
        for x in operands:
            kind = type(x)
            if kind in _torch_types:
                shape, address = x.shape, x.data_ptr()
                refused = x.requires_grad and sys.modules["torch"].is_grad_enabled()
                facts += x.dtype, x.stride(), x.device, refused, address % VECTOR_BYTES
                if x.is_neg() or x.is_conj():
                    raise LazyView
                storage = x.untyped_storage()
                start = storage.data_ptr()
                self.rooms.append(start and start + storage.nbytes() - address)
            elif kind is np.ndarray:
                shape, address = x.shape, numpy_address(x)
                facts += x.dtype, x.strides, x.flags.writeable, address % VECTOR_BYTES
            elif kind is tuple or kind is list:
                facts.append(len(x))
                if x:
                    self._read(x)
                continue
            elif x is None:
                facts.append(None)
                continue
            elif kind is Settled:
                facts.append(x.facts)
                self.shapes += x.read.shapes
                self.arrays += x.read.arrays
                self.addresses += x.read.addresses
                self.rooms += x.read.rooms
                continue
            elif kind is Quantized:
                facts += x.format, x.block, x.transposed
                self._read((x.values, x.scales, x.zeros))
                continue
            elif is_torch(x) and kind in (plain := _plain_torch_types()):
                _torch_types.update(plain)
                self._read([x])
                continue
            else:
                t = view_as_it_is("", x)
                shape, address = t.shape, t.address
                facts += (
                    kind,
                    t.dtype,
                    t.strides,
                    t.device,
                    t.writable,
                    t.staged,
                    address % VECTOR_BYTES,
                )
                self._holders.append(t.holder)
            self.shapes.append(shape)
            self.arrays.append(x)
            self.addresses.append(address)


class Settled(Quantized):
    """One that is read once, since only its owner can move or reshape its torch tensors."""

    __slots__ = ("facts", "read")

    def __init__(self, q: Quantized) -> None:
        for name in Quantized.__slots__:
            setattr(self, name, getattr(q, name))
        self.read = Signature([q], (), is_call=False)
        self.facts = sys.intern(repr(self.read.facts))  # which is hashed only once


def is_plain_torch(array: Any) -> bool:
    """Whether a Signature has measured its room."""
    return type(array) in _torch_types


def _plain_torch_types() -> tuple[type, ...]:
    torch = sys.modules["torch"]
    return torch.Tensor, torch.nn.Parameter


def _frozen(options: Iterable[Any]) -> Hashable:
    """Hashable, and telling apart what Python takes for equal: 1 and 1.0, 0.0 and -0.0."""
    frozen: list[object] = []
    for option in options:
        kind = type(option)
        if option is None or kind is str or kind is int:
            frozen.append(option)
        elif kind is tuple or kind is list:
            frozen.append(_frozen(option) if option else ())
        else:
            frozen.append((kind, option or repr(option)))
    return tuple(frozen)
