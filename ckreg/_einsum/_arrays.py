"""What an einsum needs of its operands' library, beside contractions."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy._core.einsumfunc import einsum as numpy_einsum  # a program may replace numpy.einsum

from ckreg._errors import ArgumentError, ArgumentTypeError
from ckreg.memory._autograd import refuse_gradients
from ckreg.memory._dtypes import NUMPY
from ckreg.memory._libraries import is_cupy, is_torch
from ckreg.memory._tensor import view

_DLPACK_CPU = 1


class NumPy:
    """Also for scalars and lists, and for the host arrays of a library that is not torch."""

    on_host = True

    def __init__(self, like: Any = None) -> None:
        """`like` is an array of the library whose results are wanted."""
        self.like = like

    def take(self, x: Any) -> Any:
        if isinstance(x, np.ma.MaskedArray):
            view("an operand", x)  # which refuses it
        if _is_foreign(x) and not hasattr(x, "__array__"):
            return np.from_dlpack(x)
        try:
            return np.asarray(x)
        except ValueError as error:
            raise ArgumentError(f"an operand is not an array: {error}") from None

    def give(self, x: Any) -> Any:
        if hasattr(self.like, "__array_namespace__"):
            return self.like.__array_namespace__().asarray(x)
        return x if x.ndim else x[()]

    def dtype(self, x: Any) -> np.dtype[Any]:
        dtype: np.dtype[Any] = x.dtype
        return dtype

    def convert(self, x: Any, dtype: np.dtype[Any]) -> Any:
        return x.astype(dtype)

    def one(self, dtype: np.dtype[Any]) -> Any:
        return np.ones((), dtype)

    def rearranged(self, spec: str, x: Any) -> Any:
        """An einsum that only permutes axes and takes diagonals: a view, if there are views."""
        return np.asarray(numpy_einsum(spec, x))

    def store(self, out: Any, x: Any) -> None:
        np.copyto(out if isinstance(out, np.ndarray) else view("out", out).numpy(), x, "unsafe")

    def to_numpy(self, x: Any) -> Any:
        return x

    def from_numpy(self, x: Any) -> Any:
        return x


class Torch(NumPy):
    def __init__(self, like: Any) -> None:
        self.like, self.on_host, self._torch = like, like.is_cpu, sys.modules["torch"]

    def take(self, x: Any) -> Any:
        if is_torch(x):
            refuse_gradients(["an operand"], [x])
            return x
        if _is_foreign(x):
            return self._torch.from_dlpack(x)
        _check_may_move(x, self)
        return self.from_numpy(super().take(x))

    def give(self, x: Any) -> Any:
        return x

    def dtype(self, x: Any) -> np.dtype[Any]:
        name = str(x.dtype).removeprefix("torch.")
        try:
            return NUMPY[name] if name in NUMPY else np.dtype(name)
        except TypeError:
            raise ArgumentTypeError(f"an operand is {name}, which einsum does not take") from None

    def convert(self, x: Any, dtype: np.dtype[Any]) -> Any:
        return x.to(self._own(dtype))

    def one(self, dtype: np.dtype[Any]) -> Any:
        return self._torch.ones((), dtype=self._own(dtype), device=self.like.device)

    def rearranged(self, spec: str, x: Any) -> Any:
        return self._torch.einsum(spec, x)

    def store(self, out: Any, x: Any) -> None:
        out.copy_(x)

    def to_numpy(self, x: Any) -> Any:
        return x.numpy(force=True)

    def from_numpy(self, x: Any) -> Any:
        own = self._own(x.dtype)
        plain = np.array(x, np.float32 if x.dtype.name == "bfloat16" else x.dtype.name, order="C")
        return self._torch.from_numpy(plain).to(self.like.device, own)

    def _own(self, dtype: np.dtype[Any]) -> Any:
        if not isinstance(own := getattr(self._torch, dtype.name, None), self._torch.dtype):
            raise ArgumentTypeError(f"torch has no tensors of {dtype}")
        return own


class OnGpu(NumPy):
    """A library whose functions are NumPy's, such as CuPy or JAX."""

    on_host = False

    def __init__(self, like: Any) -> None:
        if not (is_cupy(like) or hasattr(like, "__array_namespace__")):
            raise ArgumentTypeError(
                f"an operand is a {type(like).__name__}, whose library offers no way to allocate "
                "on the GPU; wrap it with torch.from_dlpack"
            )
        self.like = like
        self._library = sys.modules["cupy"] if is_cupy(like) else like.__array_namespace__()

    def take(self, x: Any) -> Any:
        if _is_foreign(x):
            return x if type(x) is type(self.like) else self._library.from_dlpack(x)
        _check_may_move(x, self)
        return self._beside(super().take(x))

    def give(self, x: Any) -> Any:
        return x

    def one(self, dtype: np.dtype[Any]) -> Any:
        return self._beside(np.ones((), dtype))

    def rearranged(self, spec: str, x: Any) -> Any:
        return self._library.einsum(spec, x)

    def store(self, out: Any, x: Any) -> None:
        out[...] = x

    def _beside(self, x: Any) -> Any:
        if not is_cupy(self.like):
            return self._library.asarray(x, device=self.like.device)
        with self.like.device:
            return self._library.asarray(x)


PLAIN = NumPy()


def library_of(operands: Sequence[Any]) -> NumPy:
    """torch if any is its tensor, and else that of the first which is not NumPy's."""
    foreign = [x for x in operands if type(x) is not np.ndarray and _is_foreign(x)]
    if not foreign:
        return PLAIN
    for x in foreign:
        if is_torch(x):
            return Torch(x)
    on_gpu = [x for x in foreign if x.__dlpack_device__()[0] != _DLPACK_CPU]
    return OnGpu(on_gpu[0]) if on_gpu else NumPy(foreign[0])


def _is_foreign(x: Any) -> bool:
    return hasattr(x, "__dlpack__") and not isinstance(x, np.ndarray | np.generic)


def _check_may_move(x: Any, library: NumPy) -> None:
    if isinstance(x, np.ndarray) and x.ndim and not library.on_host:
        raise ArgumentError("an operand is on cpu, and another is on a GPU")
