"""Element types, by their NumPy names, and the rules that pair them."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ckreg._errors import ArgumentTypeError
from ckreg._forks import import_late

# In the order of `DType` in native/include/ckreg/problem.h.
ITEMSIZE = {
    "float16": 2,
    "bfloat16": 2,
    "float32": 4,
    "float64": 8,
    "int8": 1,
    "int32": 4,
    "int64": 8,
}
HALVES = ("float16", "bfloat16")
FLOATS = (*HALVES, "float32", "float64")
INTEGERS = ("int8", "int32")

_ALIASES = {
    "float16": ("fp16", "f16", "half"),
    "bfloat16": ("bf16",),
    "float32": ("fp32", "f32", "float", "single"),
    "float64": ("fp64", "f64", "double"),
    "int8": ("i8",),
    "int32": ("i32",),
}
_SPELLINGS = {alias: name for name, aliases in _ALIASES.items() for alias in (name, *aliases)}


@functools.cache
def _numpy_dtype(name: str) -> np.dtype[Any]:
    if name not in ITEMSIZE:
        raise KeyError(name)
    if name == "bfloat16":  # the import teaches NumPy the name, and takes longer than all of ours
        import_late("ml_dtypes")
    return np.dtype(name)


class _NumpyDtypes(Mapping[str, np.dtype[Any]]):
    def __getitem__(self, name: str) -> np.dtype[Any]:
        return _numpy_dtype(name)

    def __iter__(self) -> Iterator[str]:
        return iter(ITEMSIZE)

    def __len__(self) -> int:
        return len(ITEMSIZE)


NUMPY = _NumpyDtypes()


@functools.lru_cache(maxsize=64)
def numpy_name(dtype: np.dtype[Any]) -> str:
    """Reading `dtype.name` takes microseconds."""
    return dtype.name


def dtype_name(dtype: Any) -> str:
    """The name of a dtype given as text, or as NumPy's or torch's object."""
    text = np.dtype(dtype).name if isinstance(dtype, type | np.dtype) else str(dtype)
    name = _SPELLINGS.get(text.strip().lower().removeprefix("torch."))
    if name is None:
        raise ArgumentTypeError(f"unknown dtype {text!r}; allowed: {', '.join(_ALIASES)}")
    return name


def accumulator(a: str) -> str:
    """The type of the sums and of the epilogue, for an A of this type."""
    return {"float64": "float64", "int8": "int32"}.get(a, "float32")


def check_pair(a: str, b: str) -> None:
    if not (a == b and a in (*FLOATS, "int8")) and not (a in HALVES and b == "int8"):
        raise ArgumentTypeError(
            f"a is {a} and b is {b}; they must both be one of {', '.join(FLOATS)} or int8, "
            "or a float16 or bfloat16 and b int8"
        )
