"""NumPy's rules for an einsum's dtype, and the dtypes in which the instances then compute it."""

import functools
from typing import Any

import numpy as np

from ckreg._errors import ArgumentError, ArgumentTypeError
from ckreg.memory._dtypes import COMPLEX, FLOATS, HALVES, NUMPY, PARTS, dtype_name

DType = np.dtype[Any]


def as_dtype(dtype: Any) -> DType:
    try:
        found: DType = np.dtype(dtype)
    except TypeError:
        return NUMPY[dtype_name(dtype)]  # torch's, or bfloat16 by name
    return found


@functools.lru_cache(maxsize=256)
def promoted(
    given: tuple[DType, ...], wanted: DType | None, out: DType | None, casting: Any, on_host: bool
) -> tuple[DType, DType | None, tuple[DType, ...]]:
    """The result's, the last contraction's if instances have it, and the operands' for those."""
    try:
        result = np.result_type(*given, *[out] * (out is not None)) if wanted is None else wanted
        casts = [(own, result) for own in given] + ([] if out is None else [(result, out)])
        refused = [(source, to) for source, to in casts if not np.can_cast(source, to, casting)]
    except ValueError as error:
        raise ArgumentError(str(error)) from None
    except TypeError:
        names = ", ".join(dict.fromkeys(map(str, given)))
        raise ArgumentTypeError(f"{names} have no common dtype; pass dtype=") from None
    if refused:
        raise ArgumentTypeError(
            "cannot cast {} to {}".format(*refused[0]) + f" according to the rule {casting!r}"
        )
    if result.kind not in "biufcO" and result.name not in FLOATS:
        raise ArgumentTypeError(f"the operands are {result}, which einsum does not take")
    if (name := result.name) not in FLOATS + COMPLEX:
        return result, None, (result.newbyteorder("="),) * len(given)
    if name in HALVES and len(given) > 2 and on_host:
        name = "float32"  # in which intermediate results neither round nor overflow
    whole, part = NUMPY[name], NUMPY[PARTS.get(name, name)]
    working = tuple(whole if own.kind == "c" else part for own in given)
    return result, whole if whole in working else part, working
