"""The classes of problems that share one choice of instance.

A key is part of the store's format: spelling one differently loses every user's tuning.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ckreg.contracts._argument import Argument, layout
from ckreg.memory._tensor import Tensor

VECTOR_BYTES = 16  # the widest alignment that the tile cores ask for


class Key(NamedTuple):
    operation: str
    dtypes: str
    layouts: str
    options: str
    sizes: str


def key_of(argument: Argument) -> Key:
    roles = argument._key_roles()
    dtypes, layouts = " ".join([role[0].dtype for role in roles]), " ".join(map(_layout, roles))
    options = " ".join([f"k_batch={argument.k_batch}", *argument._key_options()])
    return Key(argument.kind, dtypes, layouts, options, argument._key_sizes())


def _layout(role: Sequence[Tensor]) -> str:
    """The contiguous axes, and the bytes to which every run along them is aligned."""
    bits = VECTOR_BYTES
    for tensor in role:
        steps = 0
        for extent, stride in zip(tensor.shape, tensor.strides, strict=True):
            if extent > 1 and stride != 1:
                steps |= stride
        if all(tensor.shape):
            bits |= tensor.address | steps * tensor.itemsize
    return f"{''.join(sorted(set(map(layout, role))))}/{bits & -bits}"
