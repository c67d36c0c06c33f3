"""One view of NumPy arrays, torch tensors and anything else with DLPack."""

import ctypes
import math
import operator
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from ckreg._errors import ArgumentError, ArgumentTypeError
from ckreg.memory import _dlpack
from ckreg.memory._autograd import refuse_gradients
from ckreg.memory._driver import call_driver, on_device
from ckreg.memory._dtypes import BUILT_IN, COMPLEX, ITEMSIZE, NUMPY, added_name, numpy_name
from ckreg.memory._libraries import is_torch
from ckreg.memory._streams import synchronize

_word_at = ctypes.c_size_t.from_address
_BYTES = "uint8", "float8_e4m3fn", "float8_e8m0fnu", "float4_e2m1fn_x2"


class Lazy(NamedTuple):
    """A torch view that is conjugated or negated as it is read, and how it was seen."""

    array: Any
    seen: Any


class Tensor(msgspec.Struct, frozen=True, eq=False):
    """Sizes and strides, in elements, at an address. Without `array` it only describes a tensor."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: str = "cpu"
    address: int = 0
    array: Any = None
    writable: bool = True
    # What keeps `address` valid when `array` does not: a DLPack capsule, the storage that a torch
    # tensor had, or the stand-in for NumPy elements that are byte-swapped or split across words.
    # With a `Lazy`, it is `array` that stands in.
    holder: Any = None
    seen: Any = None  # the array's `_whereabouts` when it was viewed

    @classmethod
    def contiguous(cls, name: str, dtype: str, shape: Sequence[int], device: str) -> Self:
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        return cls(name, dtype, tuple(shape), tuple(strides), device)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled or deep-copied array lies at another address."""
        if self.array is None:
            return Tensor, msgspec.structs.astuple(self)
        return view_bytes if self.dtype == "int8" else view, (self.name, self.original)

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def staged(self) -> bool:
        """Whether kernels see a stand-in, which is copied at each launch."""
        return isinstance(self.holder, np.ndarray)

    @property
    def original(self) -> Any:
        """The array that the caller gave."""
        return self.holder.array if type(self.holder) is Lazy else self.array

    def check_unmoved(self) -> None:
        seen = self.holder.seen if type(self.holder) is Lazy else self.seen
        if seen and _whereabouts(self.name, self.original) != seen:
            raise ArgumentError(
                f"{self.name} has moved, or changed its shape, strides or dtype, since it was "
                "bound; make the argument and its plan again"
            )

    def span(self) -> tuple[int, int]:
        """The first byte that a tensor with elements touches, and the one after its last."""
        low = high = 0
        for extent, stride in zip(self.shape, self.strides, strict=True):
            if stride < 0:
                low += (extent - 1) * stride
            else:
                high += (extent - 1) * stride
        return self.address + low * self.itemsize, self.address + (high + 1) * self.itemsize

    def broadcast_strides(self, shape: Sequence[int], what: str) -> tuple[int, ...]:
        """The strides of this tensor broadcast to `shape`, which is the shape of `what`."""
        missing = len(shape) - len(self.shape)
        if missing < 0 or any(
            extent not in (1, wanted)
            for extent, wanted in zip(self.shape, shape[missing:], strict=True)
        ):
            raise ArgumentError(
                f"{self.name} has shape {list(self.shape)}, "
                f"which does not broadcast to {list(shape)}, the shape of {what}"
            )
        own = (s if extent != 1 else 0 for extent, s in zip(self.shape, self.strides, strict=True))
        return (*(0,) * missing, *own)

    def numpy(self) -> NDArray[Any]:
        """A NumPy view of a tensor on the host, or a copy of one on a GPU."""
        if self.array is None:
            raise ArgumentError(f"{self.name} is only a description: it has no buffer")
        self.check_unmoved()
        if self.device == "cpu":
            return self.as_host_memory()
        return _copy_to_host(self)

    def as_host_memory(self) -> NDArray[Any]:
        """An array at this address. On a GPU it serves only to reason about overlap."""
        if not self.size:
            return np.empty(self.shape, NUMPY[self.dtype])
        return np.asarray(_Exported(self)).view(NUMPY[self.dtype])


class Transposed(Tensor, frozen=True, eq=False):
    """Its last two axes are those of its array, exchanged."""

    def __reduce__(self) -> tuple[Any, ...]:
        if self.array is None:
            return super().__reduce__()
        return transposed, (view_bytes(self.name, self.original),)


def transposed(tensor: Tensor) -> Tensor:
    name, dtype, shape, strides, *rest = msgspec.structs.astuple(tensor)
    shape, strides = ((*each[:-2], each[-1], each[-2]) for each in (shape, strides))
    return Transposed(name, dtype, shape, strides, *rest)


class _Exported:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.__array_interface__ = {
            "version": 3,
            "typestr": f"V{tensor.itemsize}",
            "data": (tensor.address, not tensor.writable),
            "shape": tensor.shape,
            "strides": tuple(stride * tensor.itemsize for stride in tensor.strides),
        }


def numpy_address(array: Any) -> int:
    """PyArray_DATA, which NumPy's ABI puts first. `array.ctypes.data` takes six times as long."""
    return _word_at(id(array) + object.__basicsize__).value


def _whereabouts(name: str, array: Any) -> tuple[Any, ...]:
    """All that an array's library lets a program change in place, but its values."""
    if isinstance(array, np.ndarray):
        return numpy_address(array), array.shape, array.strides, array.dtype
    if is_torch(array):
        room = array.untyped_storage().nbytes()
        lazy = array.is_neg(), array.is_conj()
        return array.data_ptr(), array.shape, array.stride(), array.dtype, room, lazy
    return _of_export(_dlpack.read(name, array))


def _of_export(fields: dict[str, Any]) -> tuple[Any, ...]:
    return fields["address"], fields["shape"], fields["strides"], fields["dtype"]


def view(name: str, array: Any) -> Tensor:
    """Describe `array` without copying it. Errors call it `name`."""
    return _usable(view_as_it_is(name, array))


def view_bytes(name: str, array: Any) -> Tensor:
    """As `view`, but the bytes of the quantized formats are int8, whatever their library says."""
    tensor = view_as_it_is(name, array)
    is_bytes = tensor.dtype in _BYTES
    return msgspec.structs.replace(tensor, dtype="int8") if is_bytes else _usable(tensor)


def view_as_it_is(name: str, array: Any) -> Tensor:
    """Its dtype is its library's, and may be unknown."""
    if isinstance(array, np.ndarray):
        return _view_numpy(name, array)
    if is_torch(array):
        return _view_torch(name, array)
    if isinstance(array, Tensor):
        return msgspec.structs.replace(array, name=name)
    if _exports(array):
        fields = _dlpack.read(name, array)
        return Tensor(name, array=array, seen=_of_export(fields), **fields)
    raise ArgumentTypeError(
        f"{name} is a {type(array).__name__}; "
        "expected a NumPy array, a torch tensor or an array that exports DLPack"
    )


def _usable(tensor: Tensor) -> Tensor:
    if tensor.dtype not in BUILT_IN:
        tensor = _of_added_dtype(tensor)
    if tensor.address % tensor.itemsize:
        raise ArgumentError(f"{tensor.name} starts in the middle of a {tensor.itemsize}-byte word")
    return tensor


def _of_added_dtype(tensor: Tensor) -> Tensor:
    if dtype := added_name(tensor.dtype):
        return msgspec.structs.replace(tensor, dtype=dtype)
    hint = " outside a ckreg.Quantized" * (tensor.dtype in _BYTES)
    raise ArgumentTypeError(
        f"{tensor.name} has dtype {tensor.dtype}, which ckreg does not support{hint}"
    )


def _exports(array: Any) -> bool:
    """A JAX tracer has half of the protocol, and torch.fx's proxy has every attribute there is."""
    names = "__dlpack__", "__dlpack_device__"
    return all(hasattr(array, name) for name in names) and not hasattr(array, "__no_such_name__")


def _view_numpy(name: str, array: NDArray[Any]) -> Tensor:
    if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
        raise ArgumentTypeError(f"{name} is a masked array; pass {name}.filled(...) instead")
    native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    dtype = numpy_name(native)
    if dtype not in BUILT_IN and dtype not in _BYTES and not added_name(dtype):
        return Tensor(name, str(array.dtype), array.shape, ())
    flags = array.flags
    usable = flags.aligned and array.dtype.isnative
    if dtype in COMPLEX and array.size:  # which NumPy aligns only to their parts
        usable &= not any(each % array.itemsize for each in (numpy_address(array), *array.strides))
    stand_in = None if usable else array.astype(native)
    used = array if stand_in is None else stand_in
    strides = tuple(stride // used.itemsize for stride in used.strides)
    address = numpy_address(used) if used.size else 0
    seen = _whereabouts(name, array)
    return Tensor(
        name, dtype, used.shape, strides, "cpu", address, array, flags.writeable, stand_in, seen
    )


def _view_torch(name: str, array: Any) -> Tensor:
    torch = sys.modules["torch"]
    if array.layout is not torch.strided or array.is_nested:
        raise ArgumentTypeError(f"{name} is a sparse or nested tensor; ckreg needs a dense one")
    if not (array.is_cpu or array.is_cuda):
        raise ArgumentError(f"{name} is on {array.device}; ckreg runs on cpu and cuda devices")
    refuse_gradients([name], [array])
    if type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise ArgumentTypeError(
            f"{name} is a {type(array).__name__}, which has no memory that ckreg can read"
        )
    try:
        seen, storage = _whereabouts(name, array), array.untyped_storage()
    except RuntimeError:
        raise _without_memory(name) from None
    address, shape, strides, dtype, room, lazy = seen
    dtype = str(dtype).removeprefix("torch.")
    device = "cpu" if array.is_cpu else str(array.device)
    if all(shape):
        if (needed := (array.storage_offset() + reach(shape, strides)) * array.itemsize) > room:
            raise ArgumentError(
                f"{name} reaches byte {needed} of its storage, which has been resized to {room}"
            )
        if address == array.storage_offset() * array.itemsize or not address:
            raise _without_memory(name)
    if any(lazy):
        with torch.inference_mode(False):  # since a later launch writes it
            copy = torch.empty_like(array, requires_grad=False)
        copy.copy_(array.detach())
        return msgspec.structs.replace(_view_torch(name, copy), holder=Lazy(array, seen))
    return Tensor(name, dtype, tuple(shape), strides, device, address, array, True, storage, seen)


def reach(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from a torch tensor's first to past its last, if it has any."""
    elements: int = sum(map(operator.mul, shape, strides)) - sum(strides) + 1
    return elements


def _without_memory(name: str) -> ArgumentTypeError:
    return ArgumentTypeError(f"{name} has no memory of its own, as under torch.vmap or tracing")


def as_torch(tensor: Tensor) -> Any:
    """A view with the tensor's own dtype and axes, or None if torch cannot have one."""
    if not is_torch(array := tensor.array):
        return None
    array = array.detach().mT if isinstance(tensor, Transposed) else array.detach()
    if tensor.strides != array.stride():
        return None
    return array.view(sys.modules["torch"].int8) if tensor.dtype == "int8" else array


def _copy_to_host(tensor: Tensor) -> NDArray[Any]:
    dtype = NUMPY[tensor.dtype]
    if not tensor.size:
        return np.empty(tensor.shape, dtype)
    if (array := as_torch(tensor)) is not None:
        return view(tensor.name, array.cpu()).numpy()
    synchronize(tensor)
    low, high = tensor.span()
    memory = np.empty(high - low, np.uint8)
    pointers = ctypes.c_void_p(memory.ctypes.data), ctypes.c_void_p(low)
    with on_device(tensor.device):
        call_driver("cuMemcpyDtoH_v2", *pointers, ctypes.c_size_t(memory.size))
    strides = [stride * tensor.itemsize for stride in tensor.strides]
    return np.ndarray(tensor.shape, dtype, memory, tensor.address - low, strides)
