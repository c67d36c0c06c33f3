"""ckreg.einsum."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy._core.einsumfunc import einsum as numpy_einsum  # a program may replace numpy.einsum

from ckreg._einsum._arrays import PLAIN, NumPy, library_of
from ckreg._einsum._pairs import are_ready, contract_pair, in_pairs
from ckreg._einsum._promotion import DType, as_dtype, promoted
from ckreg._einsum._steps import (
    Shapes,
    Step,
    Subscripts,
    frozen,
    spec_and_operands,
    steps_for,
    subscripts_of,
)
from ckreg._errors import ArgumentError, ArgumentTypeError
from ckreg.memory._libraries import is_immutable, is_torch
from ckreg.operations.contraction._einsum import index_sizes, spelt

_ORDERS: dict[str | None, str] = {None: "K"} | {letter: letter.upper() for letter in "KACFkacf"}
_spelt = functools.lru_cache(maxsize=1024)(spelt)


def einsum(
    *arguments: Any,
    out: Any = None,
    dtype: Any = None,
    order: str | None = "K",
    casting: str = "safe",
    optimize: Any = False,
) -> Any:
    """As numpy.einsum, on NumPy's, torch's or any DLPack arrays. The operands are always
    contracted in pairs, in the order that opt_einsum finds."""
    spec, operands = spec_and_operands(arguments)
    usual = out is None and dtype is None and casting == "safe" and type(optimize) is bool
    if (
        usual
        and len(operands) == 2
        and are_ready(*operands)
        and not _is_column_major(order, operands)
    ):
        x = contract_pair(spec, operands[0], operands[1], _ORDERS[order] == "K")
        return x if x.ndim or is_torch(x) else x[()]

    library = library_of(operands if out is None else [*operands, out])
    plain = library is PLAIN
    arrays = [x if plain and type(x) is np.ndarray else library.take(x) for x in operands]
    shapes = tuple([x.shape for x in arrays])
    subscripts, search = subscripts_of(spec, shapes), frozen(optimize)
    written = None if out is None else _checked_out(library, out, subscripts, shapes)
    given, wanted = tuple(map(library.dtype, arrays)), None if dtype is None else as_dtype(dtype)
    # When it optimizes, NumPy assigns its result to `out` without asking.
    checked = None if optimize else written
    result, made, working = promoted(given, wanted, checked, casting, library.on_host)

    # Column-major is the transpose of the reversed spec's row-major.
    if turned := _is_column_major(order, arrays) and out is None:
        subscripts = Subscripts(subscripts.terms, subscripts.output[::-1])
    if turned or len(arrays) == 1:
        index_sizes(subscripts.terms, shapes)  # so that a mistake has the caller's own letters
        spec = _spelt(*subscripts)

    if len(arrays) == 1 and set(subscripts.terms[0]) == set(subscripts.output):
        x, made = library.rearranged(spec, arrays[0]), given[0]
    elif made is None and not library.on_host:
        raise ArgumentTypeError(
            f"the result is {result}, and on a GPU einsum sums only floating-point and complex "
            "numbers; ckreg.contract multiplies int8"
        )
    else:
        if working != given:
            triples = zip(arrays, given, working, strict=True)
            arrays = [x if own == to else library.convert(x, to) for x, own, to in triples]
        if len(arrays) == 1:  # a sum is a contraction with the number one
            arrays.append(library.one(np.zeros((), working[0]).real.dtype))
            spec = spec.replace("->", ",->")
        steps = [Step(0, 1, spec)] if len(arrays) == 2 else steps_for(subscripts, shapes, search)
        if made is None:
            index_sizes(subscripts.terms, shapes)
            x, made = _by_numpy(library, steps, arrays), result
        else:
            as_it_is = written is not None and written == made == result
            free = _ORDERS[order] == "K" and out is None and (plain or is_torch(library.like))
            x = in_pairs(contract_pair, steps, arrays, out if as_it_is else None, any_order=free)

    if made != result:
        x = library.convert(x, result)
    if out is None:
        return library.give(x.T if turned else x)
    if x is not out:
        library.store(out, x)
    return out


def _checked_out(library: NumPy, out: Any, subscripts: Subscripts, shapes: Shapes) -> DType:
    if not hasattr(out, "__dlpack__") or (is_torch(library.like) and not is_torch(out)):
        raise ArgumentTypeError(f"out is a {type(out).__name__}; expected an array like the others")
    taken, sizes = library.take(out), index_sizes(subscripts.terms, shapes)
    if list(taken.shape) != (shape := [sizes[label] for label in subscripts.output]):
        raise ArgumentError(f"out has shape {list(taken.shape)}, but the result has shape {shape}")
    if is_immutable(out) or (isinstance(taken, np.ndarray) and not taken.flags.writeable):
        raise ArgumentError("out is read-only")
    return library.dtype(taken)


def _is_column_major(order: str | None, arrays: Sequence[Any]) -> bool:
    if (letter := _ORDERS.get(order)) is None:
        raise ArgumentError(f"order is {order!r}; allowed: K, A, C, F")
    if type(arrays[0]) is not np.ndarray or letter == "C":
        return False
    if letter == "F":
        return True
    if not arrays[0].flags.f_contiguous or not all(x.flags.f_contiguous for x in arrays):
        return False
    return letter == "A" or not all(x.flags.c_contiguous for x in arrays)


def _by_numpy(library: NumPy, steps: list[Step], arrays: list[Any]) -> Any:
    """For a dtype that no instance has. NumPy's loops are exact in integers."""
    arrays = list(map(library.to_numpy, arrays))

    def pair(spec: str, a: Any, b: Any) -> Any:
        return np.asarray(numpy_einsum(spec, a, b), a.dtype)

    return library.from_numpy(in_pairs(pair, steps, arrays, None))
