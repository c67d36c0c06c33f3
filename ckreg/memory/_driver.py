"""Calls the CUDA driver, or HIP in its place."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import Any

from ckreg._errors import LaunchError
from ckreg._forks import import_late
from ckreg.memory._libraries import rocm_library

# HIP's functions that take the same arguments as the CUDA driver's.
_HIP_NAMES = {
    "cuStreamSynchronize": "hipStreamSynchronize",
    "cuStreamIsCapturing": "hipStreamIsCapturing",
    "cuMemcpyDtoH_v2": "hipMemcpyDtoH",
    "cuEventCreate": "hipEventCreateWithFlags",
    "cuEventRecord": "hipEventRecord",
    "cuEventDestroy_v2": "hipEventDestroy",
    "cuStreamWaitEvent": "hipStreamWaitEvent",
}


def ordinal(device: str) -> int:
    """0 for "cuda" and "cuda:0", and -1 for "cpu"."""
    return -1 if device == "cpu" else int(device.partition(":")[2] or 0)


@functools.cache
def cuda_driver() -> ctypes.CDLL | None:
    if rocm_library():
        return None
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    return driver if driver.cuInit(0) == 0 else None


@functools.cache
def _hip_runtime() -> ctypes.CDLL:
    """The very copy that torch uses: a look-up in its library reaches those that it links."""
    import_late("torch")
    return ctypes.CDLL(str(rocm_library()))


@contextlib.contextmanager
def on_device(device: str) -> Iterator[None]:
    """The caller's context if that is on `device`, or else the primary one."""
    index, current, context = ordinal(device), ctypes.c_int(), ctypes.c_void_p()
    if (driver := cuda_driver()) is None:
        with import_late("torch").cuda.device(index):
            yield
    elif not driver.cuCtxGetDevice(ctypes.byref(current)) and current.value == index:
        yield
    else:
        call_driver("cuDevicePrimaryCtxRetain", ctypes.byref(context), index)
        call_driver("cuCtxPushCurrent_v2", context)
        try:
            yield
        finally:
            call_driver("cuCtxPopCurrent_v2", ctypes.byref(context))


def call_driver(function: str, *arguments: Any) -> None:
    library = cuda_driver()
    if rocm_library():
        library, function = _hip_runtime(), _HIP_NAMES[function]
    if status := getattr(library, function)(*arguments):
        raise LaunchError(f"{function} failed with error {status}")
