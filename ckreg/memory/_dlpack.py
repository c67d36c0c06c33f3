"""Reads the DLPack capsule of an array that is neither NumPy's nor torch's."""

import ctypes
import math
import sys
from typing import Any

from ckreg._errors import ArgumentError, ArgumentTypeError
from ckreg.memory._libraries import is_cupy, is_immutable, rocm_library

_CUDA = (2, 13)  # device memory, and managed memory
_ROCM = 10
_HOST = (1, 3, 11)  # plain memory, and that which CUDA or ROCm has pinned
_TYPE_CODES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_FLOAT8 = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
_FLOAT8_CODES = dict(enumerate(_FLOAT8, start=7))
_READ_ONLY, _COPIED = 1, 2
_LEGACY_STREAM = 1


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def current_stream(array: Any) -> int:
    """CuPy's current stream. Other libraries have none, and get the default stream."""
    if is_cupy(array):
        return int(sys.modules["cupy"].cuda.get_current_stream(array.device.id).ptr)
    return 0


def _export(name: str, array: Any) -> tuple[Any, bool]:
    """A capsule, and whether its memory is the host's."""
    kind, _ = array.__dlpack_device__()
    if kind == _ROCM and not rocm_library():
        raise ArgumentError(f"{name} is on an AMD card, which needs a ROCm build of torch")
    if kind in _CUDA and rocm_library():
        raise ArgumentError(f"{name} is on an NVIDIA card, and the installed torch is for ROCm")
    if kind not in (*_HOST, *_CUDA, _ROCM):
        raise ArgumentError(
            f"{name} is on DLPack device type {int(kind)}, not a cpu or cuda device"
        )
    default_stream = _LEGACY_STREAM if kind in _CUDA else 0
    options = {} if kind in _HOST else {"stream": current_stream(array) or default_stream}
    try:
        return array.__dlpack__(max_version=(1, 0), **options), kind in _HOST
    except TypeError:  # the protocol's way to find a producer from before version 1
        return array.__dlpack__(**options), kind in _HOST


def _open(name: str, capsule: Any) -> tuple[_Tensor, int]:
    """The tensor in a capsule, and its flags."""
    label = _capsule_name(capsule)
    pointer = _capsule_pointer(capsule, label)
    if label == b"dltensor":
        return _Tensor.from_address(pointer), 0
    if label != b"dltensor_versioned":  # a consumer renames the capsule whose memory it takes
        raise ArgumentTypeError(
            f"{name} exports a capsule named {label!r}, not an unused DLPack one"
        )
    managed = _Versioned.from_address(pointer)
    if (major := managed.version[0]) > 1:
        raise ArgumentTypeError(f"{name} exports DLPack version {major}, and ckreg reads version 1")
    if managed.flags & _COPIED:
        raise ArgumentTypeError(f"{name} exports a copy of itself; ckreg needs its own memory")
    return managed.tensor, managed.flags


def _dtype(code: int, bits: int) -> str:
    if code in _FLOAT8_CODES and bits == 8:
        return f"float8_{_FLOAT8_CODES[code]}"
    # DLPack packs narrower elements, where NumPy gives each a byte.
    return f"{'packed ' * (bits < 8)}{_TYPE_CODES.get(code, 'opaque')}{bits}"


def read(name: str, array: Any) -> dict[str, Any]:
    """The fields of a Tensor. The capsule is held, not consumed, so it frees its own memory."""
    try:
        capsule, on_host = _export(name, array)
        tensor, flags = _open(name, capsule)
    except ArgumentError:
        raise
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentTypeError(f"{name} cannot be exported through DLPack: {error}") from None
    if tensor.lanes != 1:
        raise ArgumentTypeError(f"{name} has elements of {tensor.lanes} lanes; ckreg needs scalars")
    if (tensor.device_type in _HOST) != on_host:
        raise ArgumentError(f"{name} exports memory of another device than the one that it names")
    shape = tuple(tensor.shape[axis] for axis in range(tensor.ndim))
    strides = tuple(
        tensor.strides[axis] if tensor.strides else math.prod(shape[axis + 1 :])
        for axis in range(tensor.ndim)
    )
    # CuPy divides a negative stride in bytes as if it had no sign.
    width = max(tensor.bits // 8, 1)
    strides = tuple(ctypes.c_int64(stride * width).value // width for stride in strides)
    if not tensor.data and all(shape):
        raise ArgumentTypeError(f"{name} has no memory: it exports a null address")
    return {
        "dtype": _dtype(tensor.code, tensor.bits),
        "shape": shape,
        "strides": strides,
        "device": "cpu" if on_host else f"cuda:{tensor.device_id}",
        "address": tensor.data + tensor.byte_offset,
        "writable": not (flags & _READ_ONLY or is_immutable(array)),
        "holder": capsule,
    }
