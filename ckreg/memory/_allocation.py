"""Allocates memory from the library that the caller's arrays come from."""

import ctypes
import functools
import math
import mmap
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from ckreg._errors import ArgumentTypeError, OutOfMemoryError
from ckreg.memory._dtypes import ITEMSIZE, NUMPY, library_name
from ckreg.memory._libraries import is_cupy, is_torch
from ckreg.memory._tensor import Tensor, numpy_address, view

Allocator = Callable[[Tensor], tuple[Any, int]]


def host_memory(container_limit: Path = Path("/sys/fs/cgroup/memory.max")) -> int:
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    try:
        return min(physical, int(container_limit.read_bytes()))
    except (OSError, ValueError):  # there is none, or it is "max"
        return physical


HOST_MEMORY = host_memory()
_HUGE_ARRAY = 2**22  # the bytes from which NumPy asks for huge pages


def check_fits(what: str, size: int, device: str) -> None:
    """The system promises host memory that it lacks and kills the process later, so ask first."""
    if size > (HOST_MEMORY if device == "cpu" else sys.maxsize):
        raise _too_large(what, size, device)


def _too_large(what: str, size: int, device: str) -> OutOfMemoryError:
    return OutOfMemoryError(f"{what} needs {size / 2**30:,.1f} GiB, more than {device} has free")


def allocate(name: str, dtype: str, shape: Sequence[int], like: Tensor) -> Tensor:
    """An uninitialised contiguous array of the same kind as `like`, on its device."""
    size = math.prod(shape) * ITEMSIZE[dtype]
    check_fits(name, size, like.device)
    try:
        array = _empty(dtype, tuple(shape), like)
    except (MemoryError, RuntimeError) as error:
        if "memory" not in f"{type(error)} {error}".lower():
            raise
        raise _too_large(name, size, like.device) from None
    tensor = replace(view(name, array), writable=True)  # nothing else has seen it yet
    if wants_huge_pages(size, like):
        ask_for_huge_pages(tensor.address, size)
    return tensor


def wants_huge_pages(size: int, like: Tensor) -> bool:
    """torch does not ask for them, and small ones can take longer to fault in than to compute."""
    on_linux_host = like.device == "cpu" and sys.platform == "linux"
    return on_linux_host and size >= _HUGE_ARRAY and is_torch(like.array)


def ask_for_huge_pages(address: int, size: int) -> None:
    """It is only advice, so a failure does not matter."""
    skipped = -address % mmap.PAGESIZE
    pages = ctypes.c_void_p(address + skipped), ctypes.c_size_t(size - skipped)
    _libc().madvise(*pages, mmap.MADV_HUGEPAGE)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def torch_dtype(dtype: str) -> Any:
    return _offered(sys.modules["torch"], dtype)


def _offered(library: Any, dtype: str) -> Any:
    if (found := getattr(library, library_name(dtype), None)) is None:
        raise ArgumentTypeError(f"{library.__name__} has no arrays of {dtype}")
    return found


def _empty(dtype: str, shape: tuple[int, ...], like: Tensor) -> Any:
    array = like.array
    if is_torch(array):
        torch = sys.modules["torch"]
        return torch.empty(shape, dtype=torch_dtype(dtype), device=array.device)
    if not isinstance(array, np.ndarray):
        if is_cupy(array):
            with array.device:
                return sys.modules["cupy"].empty(shape, NUMPY[dtype])
        if hasattr(array, "__array_namespace__"):
            library = array.__array_namespace__()
            return library.empty(shape, dtype=_offered(library, dtype), device=array.device)
        if like.device != "cpu":
            raise ArgumentTypeError(
                f"{like.name} is a {type(array).__name__}, whose library offers no way to "
                "allocate on the GPU; wrap it with torch.from_dlpack"
            )
    return np.empty(shape, NUMPY[dtype])


def allocator(wanted: Tensor, like: Tensor) -> Allocator:
    """Makes an array like `wanted` and gives its address, for any `like` of this kind and device.
    It holds no array."""
    name, dtype, shape, strides = wanted.name, wanted.dtype, wanted.shape, wanted.strides

    def general(like: Tensor) -> tuple[Any, int]:
        tensor = allocate(name, dtype, shape, like)
        return tensor.array, tensor.address

    if is_torch(like.array):
        # The compiler's allocators skip the dispatcher, which takes as long as they do.
        torch, index = sys.modules["torch"], like.array.get_device()
        allocators, own_dtype = torch._C._dynamo.guards, torch_dtype(dtype)
        empty = allocators._empty_strided_cpu if index < 0 else allocators._empty_strided_cuda
        size = wanted.size * wanted.itemsize
        huge = wants_huge_pages(size, like)

        def with_torch(like: Tensor) -> tuple[Any, int]:
            if index >= 0 and torch._C._cuda_getDevice() != index:
                return general(like)
            try:
                array = empty(shape, strides, own_dtype)
            except RuntimeError:
                return general(like)  # which says what did not fit
            address = array.data_ptr()
            if huge:
                ask_for_huge_pages(address, size)
            return array, address

        return with_torch

    def with_numpy(like: Tensor) -> tuple[Any, int]:
        try:
            array = np.empty(shape, NUMPY[dtype])
        except MemoryError:
            return general(like)
        return array, numpy_address(array)

    return with_numpy if isinstance(like.array, np.ndarray) else general
