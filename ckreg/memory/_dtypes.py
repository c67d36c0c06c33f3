"""Element types, by their NumPy names, and the rules that pair them."""

import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckreg import _names
from ckreg._errors import ArgumentTypeError, PluginError
from ckreg._forks import import_late


@dataclass(frozen=True)
class DType:
    """An element type. `numpy` is the NumPy or ml_dtypes type that holds one element."""

    name: str
    bits: int
    numpy: Any


BUILT_IN = {
    each.name: each
    for each in [
        DType("float16", 16, "float16"),
        DType("bfloat16", 16, "bfloat16"),
        DType("float32", 32, "float32"),
        DType("float64", 64, "float64"),
        DType("int8", 8, "int8"),
        DType("int32", 32, "int32"),
        DType("int64", 64, "int64"),
        DType("complex64", 64, "complex64"),
        DType("complex128", 128, "complex128"),
    ]
}
HALVES = ("float16", "bfloat16")
FLOATS = (*HALVES, "float32", "float64")
INTEGERS = ("int8", "int32")
COMPLEX = ("complex64", "complex128")
PARTS = {"complex64": "float32", "complex128": "float64"}

_ALIASES = {
    "float16": ("fp16", "f16", "half"),
    "bfloat16": ("bf16",),
    "float32": ("fp32", "f32", "float", "single"),
    "float64": ("fp64", "f64", "double"),
    "int8": ("i8",),
    "int32": ("i32",),
    "complex64": ("cfloat",),
    "complex128": ("cdouble",),
}
SPELLINGS = {alias: name for name, aliases in _ALIASES.items() for alias in (name, *aliases)}

# A tensor may outlive the plugin of its dtype, so these keep every dtype that was ever added.
ITEMSIZE = {name: each.bits // 8 for name, each in BUILT_IN.items()}
_STORED_AS: dict[str, np.dtype[Any]] = {}


class _NumpyDtypes(Mapping[str, np.dtype[Any]]):
    def __getitem__(self, name: str) -> np.dtype[Any]:
        if name not in _STORED_AS:
            if name == "bfloat16":  # the import teaches NumPy the name, and takes longer than ours
                import_late("ml_dtypes")
            _STORED_AS[name] = np.dtype(BUILT_IN[name].numpy)
        return _STORED_AS[name]

    def __iter__(self) -> Iterator[str]:
        return iter(ITEMSIZE)

    def __len__(self) -> int:
        return len(ITEMSIZE)


NUMPY = _NumpyDtypes()


def checked(dtype: DType) -> DType:
    """With `numpy` as NumPy's own object. The reference must be able to hold its every value."""
    if dtype is BUILT_IN.get(dtype.name):
        return dtype
    import_late("ml_dtypes")
    try:
        stored = np.dtype(dtype.numpy)
        widest = 32 if _is_integer(stored) else 64
        real = _is_integer(stored) or import_late("ml_dtypes").finfo(stored).dtype == stored
    except (TypeError, ValueError):
        real = False
    if dtype.numpy is None or not real or not stored.isnative or 8 * stored.itemsize > widest:
        raise PluginError(
            f"the dtype {dtype.name} has numpy={dtype.numpy!r}; expected a floating-point type of "
            "at most 64 bits or an integer type of at most 32"
        )
    if not isinstance(dtype.bits, int) or -(-dtype.bits // 8) != stored.itemsize:
        raise PluginError(
            f"the dtype {dtype.name} has bits={dtype.bits!r}, "
            f"but an element of {stored.name} takes {stored.itemsize} byte(s)"
        )
    return DType(dtype.name, dtype.bits, stored)


def learn(dtype: DType) -> None:
    ITEMSIZE[dtype.name], _STORED_AS[dtype.name] = dtype.numpy.itemsize, dtype.numpy


def library_name(name: str) -> str:
    """What NumPy, torch and JAX call a dtype."""
    return name if name in BUILT_IN else NUMPY[name].name


def added_name(text: str) -> str | None:
    """Of a plugin's dtype, given that or the name that array libraries have for it."""
    added = _names.added("dtypes")
    if text in added:
        return text
    return next((name for name, each in added.items() if each.numpy.name == text), None)


@functools.lru_cache(maxsize=64)
def numpy_name(dtype: np.dtype[Any]) -> str:
    """Reading `dtype.name` takes microseconds."""
    return dtype.name


def dtype_name(dtype: Any) -> str:
    """The name of a dtype given as text, or as NumPy's or torch's object."""
    text = np.dtype(dtype).name if isinstance(dtype, type | np.dtype) else str(dtype)
    plain = dtype.name if isinstance(dtype, DType) else text.strip().lower().removeprefix("torch.")
    name = SPELLINGS.get(plain) or added_name(plain)
    if name is None:
        allowed = [*_ALIASES, *_names.added("dtypes")]
        hint = f". {plain} is a quantized format" * (plain in ("fp8", "mxfp4", "int4"))
        raise ArgumentTypeError(f"unknown dtype {text!r}; allowed: {', '.join(allowed)}{hint}")
    return name


def _is_integer(dtype: np.dtype[Any]) -> bool:
    return re.fullmatch(r"u?int\d+", dtype.name) is not None


def is_integer(name: str) -> bool:
    return name.startswith("int") if name in BUILT_IN else _is_integer(NUMPY[name])


def accumulator(a: str, b: str) -> str:
    """The type of the sums and of the epilogue."""
    if a in COMPLEX or b in COMPLEX:
        return a if a in COMPLEX else b
    return "int32" if is_integer(a) else "float64" if a == "float64" else "float32"


def check_pair(a: str, b: str) -> None:
    if a in COMPLEX or b in COMPLEX:
        if PARTS.get(a, a) != PARTS.get(b, b):
            raise ArgumentTypeError(
                f"a is {a} and b is {b}; complex64 goes with complex64 or float32, "
                "and complex128 with complex128 or float64"
            )
    elif a not in BUILT_IN or b not in BUILT_IN:
        _check_added_pair(a, b)
    elif not (a == b and a in (*FLOATS, "int8")) and not (a in HALVES and b == "int8"):
        raise ArgumentTypeError(
            f"a is {a} and b is {b}; they must both be one of {', '.join(FLOATS)} or int8, "
            "or a float16 or bfloat16 and b int8"
        )


def _check_added_pair(a: str, b: str) -> None:
    """The families that list a dtype say what it pairs with, wherever the sums have a meaning."""
    if is_integer(a) and not is_integer(b):
        raise ArgumentTypeError(f"a is {a}, which is summed in int32, so b cannot be {b}")
    if any(is_integer(each) and ITEMSIZE[each] > 2 for each in (a, b)):
        raise ArgumentTypeError(f"a is {a} and b is {b}; an integer operand has at most 16 bits")
