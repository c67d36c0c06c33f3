"""What the GEMMs and the contraction share: a sum of products, then an epilogue."""

import functools
import math
import numbers
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ckreg._errors import ArgumentError, ArgumentTypeError
from ckreg._forks import import_late
from ckreg.contracts._argument import MAX_K_BATCH, Argument, Operation, layout
from ckreg.contracts._elementwise import (
    OPS,
    Array,
    Gate,
    Step,
    evaluate,
    evaluate_gated,
    parse_epilogue,
    without_unread,
)
from ckreg.formats._format import Format
from ckreg.formats._random import Codes, random_members
from ckreg.memory._dtypes import (
    BUILT_IN,
    COMPLEX,
    FLOATS,
    INTEGERS,
    NUMPY,
    PARTS,
    accumulator,
    check_pair,
    dtype_name,
    is_integer,
)
from ckreg.memory._tensor import Tensor, view
from ckreg.operations._quantized import (
    check_formats,
    dequantized,
    few_columns,
    key_words,
    rows_of,
    steps_of,
)


class Term(NamedTuple):
    """One product of the reference, on host arrays. A quantized A has scales for each row."""

    a: Sequence[Array]
    b: Sequence[Array]
    ds: Sequence[Array]
    k: int
    multiply: Callable[[Array, Array], Array] = np.matmul


class Product(Argument):
    a_steps: tuple[Step, ...] = ()
    b_steps: tuple[Step, ...] = ()
    gate: Gate | None = None  # with one, the last step of `epilogue` is its activation
    a_format: Format | None = None
    b_format: Format | None = None

    def _set_formats(
        self, a: Tensor, a_format: Format | None, b: Tensor, b_format: Format | None
    ) -> None:
        check_formats(a, a_format, b, b_format)
        if a_format:
            self.a_format, self.a_steps = a_format, steps_of(a_format, a.dtype)
        if b_format:
            self.b_format, self.b_steps = b_format, steps_of(b_format, a.dtype)

    def _set_options(
        self, a: str, b: str, ds: Sequence[Tensor], epilogue: Any, k_batch: int
    ) -> None:
        if self.b_format:
            a = b = "float32" if self.a_format else a
        check_pair(a, b)
        self.dtype = a
        self.accumulator = accumulator(a, b)
        self.epilogue = parse_epilogue(epilogue, len(ds), self.accumulator)
        self._added = frozenset(step.op for step in self.epilogue if step.op not in OPS)
        for d in ds:
            if self.accumulator in COMPLEX:
                check_dtype(d.name, d.dtype, (self.accumulator, PARTS[self.accumulator]))
            else:
                check_values(d, INTEGERS if is_integer(a) else FLOATS + INTEGERS)
        if not isinstance(k_batch, numbers.Integral) or not 1 <= k_batch <= MAX_K_BATCH:
            raise ArgumentError(f"k_batch is {k_batch!r}; allowed: 1 to {MAX_K_BATCH}")
        self.k_batch = int(k_batch)

    def _output(
        self, name: str, out: Any, out_dtype: Any, shape: Sequence[int], a: Tensor
    ) -> Tensor:
        dtype = None if out_dtype is None else dtype_name(out_dtype)
        if out is None:
            default = self.accumulator if self.accumulator in ("int32", *COMPLEX) else self.dtype
            e = Tensor.contiguous(name, dtype or default, shape, a.device)
        else:
            e = view(name, out)
            if e.shape != tuple(shape):
                raise ArgumentError(
                    f"{name} has shape {list(e.shape)}, but the result has shape {list(shape)}"
                )
            if dtype not in (None, e.dtype):
                raise ArgumentTypeError(f"{name} is {e.dtype}, but out_dtype is {dtype}")
        if self.accumulator in COMPLEX:
            check_dtype(name, e.dtype, [self.accumulator])
        elif e.dtype in BUILT_IN or is_integer(e.dtype):
            check_dtype(name, e.dtype, (*FLOATS, "int32") if is_integer(self.dtype) else FLOATS)
        return e

    @property
    def operation(self) -> Operation:
        roles = self._roles()
        return Operation(
            self.kind,
            tuple(role[0].dtype for role in roles if role),
            tuple("".join(sorted(set(map(layout, role)))) for role in roles if role),
            (self.a_steps, self.b_steps, self.epilogue, *filter(None, [self.gate])),
        )

    @property
    def features(self) -> frozenset[str]:
        return self._added.union(each.feature for each in (self.a_format, self.b_format) if each)

    def _roles(self) -> Sequence[Sequence[Tensor]]:
        """The tensors that play each part: one each, or one for each group."""
        return [(tensor,) for tensor in (*self.inputs, *self.outputs)]

    def _key_options(self) -> list[str]:
        parts = {"a_op": self.a_steps, "b_op": self.b_steps, "epilogue": self.epilogue}
        # A step's numbers do not change its speed.
        words = [
            f"{name}={','.join(s.op for s in steps)}" for name, steps in parts.items() if steps
        ]
        words += key_words("a_format", self.a_format, self.dtype)
        words += key_words("format", self.b_format, self.dtype)
        return [*words, f"gate={self.gate}"] if self.gate else words

    def _takes_any_values(self, tensor: Tensor) -> bool:
        return True

    def _random_values(self, tensor: Tensor) -> tuple[Codes | None, float]:
        roles = iter(self._roles() if self.b_format else ())
        for format in self.a_format, self.b_format:
            for values in random_members(format, 1.0) if format else [(None, 1.0)]:
                if tensor in next(roles, ()):
                    return values
        return None, 1.0

    @abstractmethod
    def _terms(self) -> Iterator[Term]: ...

    def _assemble(self, values: list[Array]) -> list[Any]:
        """The outputs, given one value for each term."""
        return values

    def reference(self) -> list[Array]:
        return self._assemble([self._evaluate(term, with_error=False)[0] for term in self._terms()])

    def error_bound(self) -> list[Array | float]:
        return self._assemble([self._evaluate(term, with_error=True)[1] for term in self._terms()])

    @np.errstate(over="ignore", invalid="ignore")
    def _evaluate(self, term: Term, with_error: bool) -> tuple[Array, Array]:
        total, error = self._sums(term, with_error and self.accumulator != "int32")
        epilogue, read = without_unread(self.epilogue)
        ds = [term.ds[i] for i in read]
        if self.outputs[0].dtype == "int32":  # exact, and wrapping as NumPy's integers do
            wrapped = total.astype(np.int64).astype(np.int32)
            x, _ = evaluate(epilogue, wrapped, (d.astype(np.int32) for d in ds))
            return np.asarray(x, np.float64), np.zeros(total.shape)
        if self.accumulator == "int32":  # in float64, whose whole numbers are exact or off by one
            x, slack = evaluate(epilogue, total, map(_wide, ds), 0.0, 2.0**-52)
            return np.asarray(x), np.where(np.broadcast_to(slack, total.shape) < 1, 0, slack)

        eps = float(np.finfo(self.accumulator).eps)
        finish = functools.partial(evaluate_gated, self.gate) if self.gate else evaluate
        x, error = finish(epilogue, total, map(_wide, ds), error, eps)
        return np.asarray(x), np.asarray(error)

    def _sums(self, term: Term, with_error: bool) -> tuple[Array, Any]:
        if self.a_format:
            a = self._rounded(dequantized(self.a_format, term.a))
        else:
            a = self._operand(self.a_steps, term.a)
        if not self.b_format:
            return self._multiplied(term, a, self._operand(self.b_steps, term.b), with_error)
        stored = [member.T for member in term.b]
        total, error = np.empty((2, len(a[0]), len(stored[0])))
        for columns in few_columns(term.k, len(stored[0])):
            weights = dequantized(self.b_format, rows_of(self.b_format, stored, columns)).T
            b = self._rounded(weights) if with_error else (weights, 0.0)
            total[:, columns], error[:, columns] = self._multiplied(term, a, b, with_error)
        return total, error

    def _multiplied(
        self, term: Term, left: tuple[Array, Any], right: tuple[Array, Any], with_error: bool
    ) -> tuple[Array, Any]:
        (a, a_error), (b, b_error) = left, right
        total = np.asarray(term.multiply(a, b))
        if not with_error:
            return total, 0.0
        # Rounding errors mostly cancel, except that matrix instructions truncate their sums.
        terms = term.k * (2 if self.accumulator in COMPLEX else 1)
        share = float(np.finfo(self.accumulator).eps) * (4 + 2 * math.sqrt(terms) + terms / 16)
        error = term.multiply(abs(a), share * abs(b) + b_error)
        if self.a_steps:
            error = error + term.multiply(a_error, abs(b) + b_error)
        return total, error

    def _operand(self, steps: Sequence[Step], members: Sequence[Array]) -> tuple[Array, Any]:
        if not steps:
            return _wide(members[0]), 0.0
        eps = float(np.finfo(self.accumulator).eps)
        return self._rounded(*evaluate(steps, _wide(members[0]), map(_wide, members[1:]), 0.0, eps))

    def _rounded(self, x: Array, error: Any = 0.0) -> tuple[Array, Any]:
        """An operand that is computed may be rounded to the matrix instruction's type."""
        # fp8's instructions keep fewer bits of a block's sum, which is allowed as much error.
        formats = [each.name for each in (self.a_format, self.b_format) if each]
        narrow = formats == ["fp8", "fp8"] or (
            self.a_format and self.outputs[0].dtype == "bfloat16"
        )
        rounded = import_late("ml_dtypes").finfo(NUMPY["bfloat16" if narrow else self.dtype])
        return x, error + float(rounded.eps) / 2 * (abs(x) + float(rounded.smallest_normal))


def _wide(array: Array) -> Array:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def check_dtype(name: str, dtype: str, allowed: Sequence[str]) -> None:
    if dtype not in allowed:
        raise ArgumentTypeError(f"{name} is {dtype}; allowed here: {', '.join(allowed)}")


def check_values(tensor: Tensor, allowed: Sequence[str]) -> None:
    """A plugin's dtype may go wherever one of ours of its kind may."""
    dtype = tensor.dtype
    if dtype in BUILT_IN or is_integer(dtype) not in map(is_integer, allowed):
        check_dtype(tensor.name, dtype, allowed)


def check_rank(tensor: Tensor, axes: str) -> None:
    if len(tensor.shape) != len(axes.split(",")):
        raise ArgumentError(f"{tensor.name} has shape {list(tensor.shape)}; expected [{axes}]")


def view_each(name: str, arrays: Any, what: str) -> list[Tensor]:
    return [view(f"{name}[{i}]", array) for i, array in enumerate(as_list(name, arrays, what))]


def as_list(name: str, items: Any, what: str) -> Sequence[Any]:
    if not isinstance(items, list | tuple):
        raise ArgumentTypeError(f"{name} is a {type(items).__name__}; expected a list of {what}")
    return items
