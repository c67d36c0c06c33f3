"""What the support rules and the ranking need to know of a device."""

import ctypes
import functools
import platform
import re
import sys
from pathlib import Path
from typing import NamedTuple

from ckreg._forks import import_late
from ckreg.memory._driver import cuda_driver, ordinal
from ckreg.memory._libraries import rocm_library

# CUdevice_attribute
_MULTIPROCESSORS, _MAJOR, _MINOR, _SHARED_BYTES = 16, 75, 76, 97
_SLOW_FLOAT64 = re.compile(r"\bH(20|800)(?!\d)")


class Card(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # that one block may use
    capability: tuple[int, int] = (0, 0)  # of an NVIDIA card
    architecture: str = ""  # of an AMD card
    slow_float64: bool = False  # of a Hopper card whose float64 units are mostly disabled


@functools.cache
def installed_card(device: str) -> Card | None:
    if device == "cpu":
        return None
    return _amd_card(ordinal(device)) if rocm_library() else _nvidia_card(ordinal(device))


def _amd_card(index: int) -> Card | None:
    cuda = import_late("torch").cuda
    if not cuda.is_available() or index >= cuda.device_count():
        return None
    card = cuda.get_device_properties(index)
    return Card(
        card.multi_processor_count, card.shared_memory_per_block, architecture=card.gcnArchName
    )


def _nvidia_card(index: int) -> Card | None:
    driver, values = cuda_driver(), []
    for attribute in _MULTIPROCESSORS, _SHARED_BYTES, _MAJOR, _MINOR:
        value = ctypes.c_int()
        if driver is None or driver.cuDeviceGetAttribute(ctypes.byref(value), attribute, index):
            return None
        values.append(value.value)
    multiprocessors, shared_bytes, major, minor = values
    slow = (major, minor) == (9, 0) and _SLOW_FLOAT64.search(_nvidia_name(index))
    return Card(multiprocessors, shared_bytes, (major, minor), slow_float64=bool(slow))


@functools.cache
def driver_version() -> tuple[int, int] | None:
    """The latest CUDA that this host's driver runs."""
    driver, version = cuda_driver(), ctypes.c_int()
    if driver is None or driver.cuDriverGetVersion(ctypes.byref(version)):
        return None
    return version.value // 1000, version.value % 1000 // 10


def driver_refusal(built_with: str, card: Card | None = None) -> str | None:
    """Machine code runs on any driver of its major version. A card after Hopper gets only PTX,
    which the driver must be new enough to compile."""
    if not built_with or (driver := driver_version()) is None:
        return None
    major, minor = map(int, built_with.split(".")[:2])
    needed = major, minor if card and card.capability > (9, 0) else 0
    if driver >= needed:
        return None
    return (
        f"it was built with CUDA {major}.{minor}, and the driver is for CUDA "
        f"{driver[0]}.{driver[1]}; update the driver or rebuild the plugin"
    )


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
    if cuda_driver() is None:  # an AMD card, which only torch reaches
        return str(import_late("torch").cuda.get_device_name(ordinal(device)))
    return _nvidia_name(ordinal(device))


def _nvidia_name(index: int) -> str:
    buffer = ctypes.create_string_buffer(256)
    if driver := cuda_driver():
        driver.cuDeviceGetName(buffer, len(buffer), index)
    return buffer.value.decode()
