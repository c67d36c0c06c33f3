"""Memory and streams, borrowed from the library that the caller's arrays come from."""

import contextlib
import ctypes
import functools
import math
import mmap
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from ckreg import _dlpack
from ckreg._dtypes import ITEMSIZE, NUMPY
from ckreg._errors import ArgumentTypeError, LaunchError, OutOfMemoryError
from ckreg._forks import import_late
from ckreg._tensor import Tensor, is_torch, view


def host_memory(container_limit: Path = Path("/sys/fs/cgroup/memory.max")) -> int:
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    try:
        return min(physical, int(container_limit.read_bytes()))
    except (OSError, ValueError):  # there is none, or it is "max"
        return physical


HOST_MEMORY = host_memory()
_HUGE_ARRAY = 2**22  # the bytes from which NumPy asks for huge pages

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


def _empty(dtype: str, shape: tuple[int, ...], like: Tensor) -> Any:
    array = like.array
    if is_torch(array):
        torch = sys.modules["torch"]
        return torch.empty(shape, dtype=getattr(torch, dtype), device=array.device)
    if not isinstance(array, np.ndarray):
        if _dlpack.is_cupy(array):
            with array.device:
                return sys.modules["cupy"].empty(shape, NUMPY[dtype])
        if hasattr(array, "__array_namespace__"):
            library = array.__array_namespace__()
            return library.empty(shape, dtype=getattr(library, dtype), device=array.device)
        if like.device != "cpu":
            raise ArgumentTypeError(
                f"{like.name} is a {type(array).__name__}, whose library offers no way to "
                "allocate on the GPU; wrap it with torch.from_dlpack"
            )
    return np.empty(shape, NUMPY[dtype])


def shows_stream(like: Tensor) -> bool:
    """Whether its library has a current stream, in whose order it also reuses memory."""
    return is_torch(like.array) or _dlpack.is_cupy(like.array)


def outlast_launch(like: Tensor) -> None:
    """For the caller of a launch, before it lets go of memory that `like`'s library gave."""
    if like.device != "cpu" and not shows_stream(like):
        synchronize(like)


def current_stream(like: Tensor) -> int:
    """The caller's stream on the device of `like`, as an address."""
    if like.device == "cpu":
        return 0
    if is_torch(like.array):
        # torch.cuda.current_stream builds an object, which takes longer than our launch.
        stream: int = sys.modules["torch"]._C._cuda_getCurrentRawStream(like.array.get_device())
        return stream
    return _dlpack.current_stream(like.array)


def stream_reader(like: Tensor) -> Callable[[], int]:
    """`current_stream` for many launches, with no Python in it for torch. It holds only the
    arrays of other libraries on a GPU."""
    if like.device == "cpu":
        return int
    if is_torch(like.array):
        raw_stream = sys.modules["torch"]._C._cuda_getCurrentRawStream
        return functools.partial(raw_stream, like.array.get_device())
    return functools.partial(_dlpack.current_stream, like.array)


@functools.cache
def cuda_driver() -> ctypes.CDLL | None:
    if _dlpack.rocm_library():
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
    return ctypes.CDLL(str(_dlpack.rocm_library()))


def synchronize(like: Tensor) -> None:
    """Wait for the caller's stream."""
    if like.device == "cpu":
        return
    if is_torch(like.array):
        sys.modules["torch"].cuda.current_stream(like.array.device).synchronize()
    else:
        with on_device(like.device):
            call_driver("cuStreamSynchronize", ctypes.c_void_p(current_stream(like)))


def is_capturing(like: Tensor) -> bool:
    """Whether the caller's stream is recording a CUDA graph."""
    stream = current_stream(like)
    status = ctypes.c_int()
    if stream:
        call_driver("cuStreamIsCapturing", ctypes.c_void_p(stream), ctypes.byref(status))
    return bool(status.value)


def copy_to_host(tensor: Tensor) -> NDArray[Any]:
    dtype = NUMPY[tensor.dtype]
    if not tensor.size:
        return np.empty(tensor.shape, dtype)
    if is_torch(tensor.array) and tensor.strides == tensor.array.stride():
        return view(tensor.name, tensor.array.detach().cpu()).numpy()
    synchronize(tensor)
    low, high = tensor.span()
    memory = np.empty(high - low, np.uint8)
    pointers = ctypes.c_void_p(memory.ctypes.data), ctypes.c_void_p(low)
    with on_device(tensor.device):
        call_driver("cuMemcpyDtoH_v2", *pointers, ctypes.c_size_t(memory.size))
    strides = [stride * tensor.itemsize for stride in tensor.strides]
    return np.ndarray(tensor.shape, dtype, memory, tensor.address - low, strides)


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
    if _dlpack.rocm_library():
        library, function = _hip_runtime(), _HIP_NAMES[function]
    if status := getattr(library, function)(*arguments):
        raise LaunchError(f"{function} failed with error {status}")
