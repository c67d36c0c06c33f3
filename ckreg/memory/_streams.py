"""The caller's stream, which is that of the library that its arrays come from."""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from ckreg.memory import _dlpack
from ckreg.memory._driver import call_driver, on_device
from ckreg.memory._libraries import is_cupy, is_torch

if TYPE_CHECKING:
    from ckreg.memory._tensor import Tensor


def shows_stream(like: "Tensor") -> bool:
    """Whether its library has a current stream, in whose order it also reuses memory."""
    return is_torch(like.array) or is_cupy(like.array)


def current_stream(like: "Tensor") -> int:
    """The caller's stream on the device of `like`, as an address."""
    if like.device == "cpu":
        return 0
    if is_torch(like.array):
        # torch.cuda.current_stream builds an object, which takes longer than our launch.
        stream: int = sys.modules["torch"]._C._cuda_getCurrentRawStream(like.array.get_device())
        return stream
    return _dlpack.current_stream(like.array)


def stream_reader(like: "Tensor") -> Callable[[], int]:
    """`current_stream` for many launches, with no Python in it for torch. It holds only the
    arrays of other libraries on a GPU."""
    if like.device == "cpu":
        return int
    if is_torch(like.array):
        raw_stream = sys.modules["torch"]._C._cuda_getCurrentRawStream
        return functools.partial(raw_stream, like.array.get_device())
    return functools.partial(_dlpack.current_stream, like.array)


def synchronize(like: "Tensor") -> None:
    """Wait for the caller's stream."""
    if like.device == "cpu":
        return
    if is_torch(like.array):
        sys.modules["torch"].cuda.current_stream(like.array.device).synchronize()
    else:
        with on_device(like.device):
            call_driver("cuStreamSynchronize", ctypes.c_void_p(current_stream(like)))


def outlast_launch(like: "Tensor") -> None:
    """For the caller of a launch, before it lets go of memory that `like`'s library gave."""
    if like.device != "cpu" and not shows_stream(like):
        synchronize(like)


def is_capturing(like: "Tensor") -> bool:
    """Whether the caller's stream is recording a CUDA graph."""
    stream = current_stream(like)
    status = ctypes.c_int()
    if stream:
        call_driver("cuStreamIsCapturing", ctypes.c_void_p(stream), ctypes.byref(status))
    return bool(status.value)
