"""Grouped GEMM whose groups share N and K and split the rows of one A: an expert layer."""

import itertools
import math
import numbers
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from ckreg._errors import ArgumentError, ArgumentTypeError
from ckreg.contracts._argument import Argument, Index
from ckreg.contracts._buckets import ROW_BITS, bucket
from ckreg.contracts._elementwise import Array, gate_and_up, parse_combination, split_gate
from ckreg.contracts._sampling import ALL, cut, every_few
from ckreg.formats._quantized import Quantized
from ckreg.memory._dtypes import COMPLEX, FLOATS, is_integer
from ckreg.memory._tensor import Tensor, view
from ckreg.operations._product import (
    Product,
    Term,
    check_dtype,
    check_rank,
    check_values,
    view_each,
)
from ckreg.operations._quantized import (
    WEIGHTS_AT_ONCE,
    Viewed,
    by_row,
    rows_of,
    shape_of,
    thinned_members,
    view_operand,
)


class GroupedGemmFixedNK(Product):
    """E[rows of g] = epilogue(a_op(A...)[rows of g] @ b_op(B...)[g], D...), with A [rows,K],
    B [G,K,N] and `offsets` the G cumulative row ends. Rows after the last are zero.

    When B is [K,N] the offsets cut K instead, and E[g] = epilogue(A[:, g's] @ B[g's], D...[g])."""

    kind = "grouped_gemm_fixed_nk"

    def __init__(
        self,
        a: Any,
        b: Any,
        offsets: Any,
        *,
        a_op: Any = None,
        b_op: Any = None,
        ds: Sequence[Any] = (),
        epilogue: Sequence[Any] = (),
        out: Any = None,
        out_dtype: Any = None,
        k_batch: int = 1,
    ) -> None:
        (a_members, a_format), (b_members, b_format) = _members("a", a), _members("b", b)
        x, w = a_members[0], b_members[0]
        if b_format and not (a_op is None and b_op is None and (a_format or len(a_members) == 1)):
            raise ArgumentError("a_op and b_op, and so a list for a, cannot go with a Quantized")
        self._set_formats(x, a_format, w, b_format)
        if not b_format:
            self.a_steps = parse_combination("a", a_op, len(a_members))
            self.b_steps = parse_combination("b", b_op, len(b_members))
        self.ragged_k = len(w.shape) == 2
        x, w = (
            replace(t, shape=shape_of(t, format, weights=t is w))
            for t, format in ((x, a_format), (w, b_format))
        )
        if b_format and self.ragged_k:
            raise ArgumentError(
                f"b has shape {list(w.shape)}, so the offsets would cut K, and a quantized b must "
                "be [G,K,N]"
            )
        check_rank(x, "rows,K")
        check_rank(w, "K,N" if self.ragged_k else "G,K,N")
        (self.rows, self.k), (k, self.n) = x.shape, w.shape[-2:]
        if k != self.k:
            raise ArgumentError(
                f"{x.name} has shape {list(x.shape)} and {w.name} has shape {list(w.shape)}: K is "
                f"{self.k} in one and {k} in the other. Pass weights stored as [G,N,K] transposed"
            )
        ends = self._view_offsets(offsets)
        self.groups = ends.size
        if not self.ragged_k and self.groups != w.shape[0]:
            raise ArgumentError(
                f"offsets has {self.groups} entries, but b has {w.shape[0]} groups; "
                "give each group's last row plus one, with no leading zero"
            )
        d_views = view_each("ds", ds, "arrays")
        epilogue, self.gate = split_gate(epilogue)
        if self.gate:
            self._check_gate(x, w)
        for tensor in x, w:
            if tensor.dtype in COMPLEX:
                raise ArgumentTypeError(
                    f"{tensor.name} is {tensor.dtype}; only grouped_gemm and contract take complex "
                    "numbers"
                )
        self._set_options(x.dtype, w.dtype, d_views, epilogue, k_batch)
        if is_integer(self.dtype) and (self.a_steps or self.b_steps):
            raise ArgumentTypeError(f"a_op and b_op need a floating-point a, and a is {x.dtype}")
        for d in d_views:
            self.d_strides(d)
        shape = self.rows, self.n // 2 if self.gate else self.n
        e = self._output(
            "out", out, out_dtype, (self.groups, *shape) if self.ragged_k else shape, x
        )

        first_d = len(a_members) + len(b_members)
        # A per-group D is indexed by group and E by row, so one view cannot be both.
        in_place = [(first_d + i, 0) for i, d in enumerate(d_views) if len(d.shape) <= len(e.shape)]
        super().__init__(
            [*a_members, *b_members, *d_views, ends], [e], () if self.gate else in_place
        )

    def _check_gate(self, x: Tensor, w: Tensor) -> None:
        if self.ragged_k:
            raise ArgumentError(f"a gate needs b as [G,K,N], and it has shape {list(w.shape)}")
        if is_integer(x.dtype) and not self.a_format:
            raise ArgumentTypeError(f"a gate needs a floating-point a, and a is {x.dtype}")
        if self.n % 2:
            raise ArgumentError(f"a gate pairs the columns of b, and N is {self.n}, which is odd")

    def _view_offsets(self, offsets: Any) -> Tensor:
        if isinstance(offsets, list | tuple | range):
            for index, end in enumerate(offsets):
                if not isinstance(end, numbers.Integral):
                    raise ArgumentTypeError(f"offsets[{index}] is {end!r}; expected an integer")
            self._check_ends(offsets)
            return view("offsets", constant_offsets(offsets))
        tensor = view("offsets", offsets)
        check_dtype("offsets", tensor.dtype, ("int32", "int64"))
        check_rank(tensor, "G")
        if tensor.device == "cpu" and tensor.array is not None:
            self._check_ends(tensor.numpy().tolist())
        return tensor

    def _check_ends(self, ends: Sequence[int]) -> None:
        for index, (start, end) in enumerate(itertools.pairwise([0, *ends])):
            if end < 0:
                raise ArgumentError(f"offsets[{index}] is {end}, which is negative")
            if end < start:
                raise ArgumentError(
                    f"offsets[{index}] is {end}, less than offsets[{index - 1}], which is {start}"
                )
            if end > self._cut:
                raise ArgumentError(
                    f"offsets[{index}] is {end}, past the {self._cut} rows of "
                    f"{'b' if self.ragged_k else 'a'}"
                )

    @property
    def _cut(self) -> int:
        """The length of the axis that the groups share."""
        return self.k if self.ragged_k else self.rows

    @property
    def features(self) -> frozenset[str]:
        own = ["ragged_k"] if self.ragged_k else ["gate"] if self.gate else []
        return super().features.union(own)

    def may_be_on_host(self, tensor: Tensor) -> bool:
        return tensor is self.offsets and tensor.device == "cpu"

    @property
    def a(self) -> tuple[Tensor, ...]:
        return self.inputs[: len(self.a_steps) + 1]

    @property
    def b(self) -> tuple[Tensor, ...]:
        return self.inputs[len(self.a_steps) + 1 :][: len(self.b_steps) + 1]

    @property
    def ds(self) -> tuple[Tensor, ...]:
        return self.inputs[len(self.a_steps) + len(self.b_steps) + 2 : -1]

    @property
    def offsets(self) -> Tensor:
        return self.inputs[-1]

    @property
    def e(self) -> Tensor:
        return self.outputs[0]

    def d_strides(self, d: Tensor) -> tuple[int, ...]:
        """The strides of a D along groups, rows and columns."""
        if self.ragged_k:
            return d.broadcast_strides((self.groups, self.rows, self.n), "the result")
        if len(d.shape) >= 3:
            return d.broadcast_strides((self.groups, 1, self.n), "a per-group D")
        return (
            0,
            *d.broadcast_strides((self.rows, self.n), "the product" if self.gate else "the result"),
        )

    @property
    def flops(self) -> int:
        return 2 * self.rows * self.n * self.k

    @property
    def bytes_moved(self) -> int:
        """Each tensor once, less the weights of empty groups. It reads the offsets."""
        empty = sum(start == end for start, end in self._ranges()) if self.bound else 0
        weights = sum(b.size * b.itemsize for b in self.b if b.shape[-3:-2] == (self.groups,))
        return super().bytes_moved - weights * empty // max(self.groups, 1)

    def _ranges(self) -> list[tuple[int, int]]:
        """None at all for invalid offsets, which can be refused only on the host."""
        ends = [0, *self.offsets.numpy().tolist()]
        valid = ends == sorted(ends) and ends[-1] <= self._cut
        return list(itertools.pairwise(ends)) if valid else []

    def reference(self) -> list[Array]:
        if len(self._ranges()) < self.groups:
            return [np.full(self.e.shape, -(2.0**31) if self.e.dtype == "int32" else np.nan)]
        return super().reference()

    def error_bound(self) -> list[Array | float]:
        return [0.0] if len(self._ranges()) < self.groups else super().error_bound()

    def _terms(self) -> Iterator[Term]:
        a, b = ([member.numpy() for member in members] for members in (self.a, self.b))
        a = rows_of(self.a_format, a)
        if not self.b_format:
            a, b = ([np.broadcast_to(m, members[0].shape) for m in members] for members in (a, b))
        ds = [np.broadcast_to(d.numpy(), (self.groups, self.rows, self.n)) for d in self.ds]
        for g, (start, end) in enumerate(self._ranges()):
            own = slice(start, end)
            if self.ragged_k:
                yield Term(
                    [x[:, own] for x in a], [w[own] for w in b], [d[g] for d in ds], end - start
                )
            elif start < end:
                yield Term([x[own] for x in a], [w[g] for w in b], [d[g, own] for d in ds], self.k)

    def _assemble(self, values: list[Array]) -> list[Any]:
        if self.ragged_k:
            return [np.array(values).reshape(self.e.shape)]
        rest = np.zeros((self.rows - sum(map(len, values)), self.e.shape[1]))
        return [np.concatenate([*values, rest])]

    def _key_roles(self) -> Sequence[Sequence[Tensor]]:
        return [[tensor] for tensor in (*self.inputs[:-1], self.e)]  # all but the offsets

    def _key_sizes(self) -> str:
        if self.ragged_k:
            return f"groups={self.groups} m={self.rows} n={self.n} k<={bucket(self.k)}"
        return f"groups={self.groups} rows<={bucket(self.rows)} n={self.n} k={self.k}"

    def _gemms(self) -> list[tuple[int, int, int, int]]:
        if self.ragged_k:
            return [(self.groups, self.rows, self.n, math.ceil(self.k / max(self.groups, 1)))]
        # As if rows fell on the experts at random.
        groups, rows = self.groups, bucket(self.rows, ROW_BITS)
        busy = math.ceil(groups * (1 - (1 - 1 / max(groups, 1)) ** rows))
        return [(busy, math.ceil(rows / max(busy, 1)), self.n, self.k)]

    def _expected_bytes(self) -> int:
        idle = self.groups - self._gemms()[0][0]  # whose weights are never read
        stored = self.b if self.b_format else self.b[:1]
        each = sum(math.prod(member.shape[-2:]) * member.itemsize for member in stored)
        return super()._expected_bytes() - idle * each

    def _widened_at_once(self, tensor: Tensor) -> int:
        return (
            min(tensor.size, WEIGHTS_AT_ONCE) if self.b_format and tensor in self.b else tensor.size
        )

    def _takes_any_values(self, tensor: Tensor) -> bool:
        return tensor is not self.offsets

    def _thinned(self) -> tuple[Argument, list[Index]]:
        rows = every_few(self.rows, 1 if self.ragged_k else self.groups)
        columns = every_few(self.e.shape[-1])
        wide: slice | list[int] = columns
        if self.gate:
            gates, ups = (range(self.n)[part][columns] for part in gate_and_up(self.gate, self.n))
            wide = sorted([*gates, *ups])
        a = thinned_members(self.a_format, len(self.a), (rows, ALL), self.rows)
        b = thinned_members(self.b_format, len(self.b), (ALL, ALL, wide), self.n)
        ds = [(ALL, rows, wide)] * len(self.ds)
        place = (ALL, rows, columns)[-len(self.e.shape) :]
        small = cut(self, [*a, *b, *ds, (ALL,)], [place])
        if not self.ragged_k:
            ends = np.searchsorted(np.arange(self.rows)[rows], small.inputs[-1].numpy())
            small = small.with_tensors([*small.inputs[:-1], view("offsets", ends)], small.outputs)
        small.rows, small.n = small.a[0].shape[0], small.b[0].shape[-1]
        small.a_format, small.b_format = by_row(self.a_format), by_row(self.b_format)
        return small, [place]

    def _host_offsets(self) -> tuple[int, int] | None:
        if self.offsets.device != "cpu":
            return None
        return len(self.inputs) - 1, len(self.a) if self.ragged_k else 0

    def _takes_other_rows(self) -> bool:
        """Offsets split the rows at launch, so a tile core's rules can only bound their total."""
        if self.ragged_k or not 1 < self.rows < 2**30 or self.a_format != by_row(self.a_format):
            return False
        row_stride, column_stride = map(abs, self.e.strides)
        rows_lie_apart = row_stride > (self.e.shape[1] - 1) * column_stride
        return rows_lie_apart and all(b.shape[:-1] != (self.rows,) for b in self.b)


def constant_offsets(ends: Sequence[int]) -> Array:
    """An array that nothing can change, which a CUDA graph may therefore capture."""
    return np.frombuffer(struct.pack(f"{len(ends)}q", *ends), np.int64)


def _members(name: str, operand: Any) -> Viewed:
    if not (isinstance(operand, list | tuple) and operand):
        return view_operand(name, operand, weights=name == "b")
    if any(isinstance(member, Quantized) for member in operand):
        raise ArgumentTypeError(f"{name} is a list with a Quantized in it; pass that on its own")
    first, *later = view_each(name, operand, "arrays")
    for member in later:
        check_values(member, (*FLOATS, "int8"))
        member.broadcast_strides(first.shape, first.name)
    return Viewed([first, *later], None)
