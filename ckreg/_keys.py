"""The classes of problems that share one choice of instance.

A key is part of the store's format: spelling one differently loses every user's tuning.
"""

import ctypes
import functools
import platform
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ckreg._argument import Argument, layout
from ckreg._devices import cuda_driver, ordinal
from ckreg._forks import import_late
from ckreg._tensor import Tensor

VECTOR_BYTES = 16  # the widest alignment that the tile cores ask for


class Key(NamedTuple):
    operation: str
    dtypes: str
    layouts: str
    options: str
    sizes: str


@functools.cache
def device_model(device: str) -> str:
    """The name of a device that this host has."""
    if device == "cpu":
        text = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
        first = dict(re.findall(r"(?m)^(.*?)\s*: (.*)", text.partition("\n\n")[0]))
        name = " ".join(first.get("model name", platform.machine()).split())
        # A virtual machine may give one name to several generations.
        codes = [
            first[f] for f in ("cpu family", "model", "CPU implementer", "CPU part") if f in first
        ]
        return f"{name} ({'/'.join(codes)})" if codes else name
    if (driver := cuda_driver()) is None:  # an AMD card, which only torch reaches
        return str(import_late("torch").cuda.get_device_name(ordinal(device)))
    buffer = ctypes.create_string_buffer(256)
    driver.cuDeviceGetName(buffer, len(buffer), ordinal(device))
    return buffer.value.decode()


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
