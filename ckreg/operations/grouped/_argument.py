"""Grouped GEMM: every group has its own M, N, K and strides."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from ckreg._errors import ArgumentError, ArgumentTypeError
from ckreg.contracts._argument import Argument, Index
from ckreg.contracts._buckets import bucket
from ckreg.contracts._sampling import ALL, cut, every_few
from ckreg.formats._format import Format
from ckreg.memory._tensor import Tensor
from ckreg.operations._product import Product, Term, as_list, check_rank, view_each
from ckreg.operations._quantized import (
    by_row,
    rows_of,
    shape_of,
    thinned_members,
    view_operand,
)

_PER_GROUP = "arrays, one for each group"


class GroupedGemm(Product):
    """E_g = epilogue(A_g[M_g,K_g] @ B_g[K_g,N_g], D_g...)."""

    kind = "grouped_gemm"

    def __init__(
        self,
        a: Sequence[Any],
        b: Sequence[Any],
        *,
        ds: Sequence[Sequence[Any]] = (),
        epilogue: Sequence[Any] = (),
        out: Sequence[Any] | None = None,
        out_dtype: Any = None,
        k_batch: int = 1,
    ) -> None:
        lists = {"a": a, "b": b} | {f"ds[{i}]": d for i, d in enumerate(as_list("ds", ds, "lists"))}
        (a_members, a_format), (b_members, b_format) = _operands("a", a), _operands("b", b)
        d_roles = [view_each(name, arrays, _PER_GROUP) for name, arrays in [*lists.items()][2:]]
        roles = [*([each[0] for each in side] for side in (a_members, b_members)), *d_roles]
        self.groups = groups = len(a)
        outs = [None] * groups if out is None else as_list("out", out, _PER_GROUP)
        for name, arrays in (lists | {"out": outs}).items():
            if len(arrays) != groups:
                raise ArgumentError(f"{name} has {len(arrays)} arrays, but a has {groups}")

        first = [role[0] if groups else Tensor("a", "float32", (), ()) for role in roles]
        self._set_formats(first[0], a_format, first[1], b_format)
        self._set_options(first[0].dtype, first[1].dtype, first[2:], epilogue, k_batch)
        outputs = []
        for g, (a_g, b_g, *ds_g) in enumerate(zip(*roles, strict=True)):
            if a_format:
                a_g = replace(a_g, shape=shape_of(a_g, a_format, weights=False))
            if b_format:
                b_g = replace(b_g, shape=shape_of(b_g, b_format, weights=True))
            check_rank(a_g, "M,K")
            check_rank(b_g, "K,N")
            if a_g.shape[1] != b_g.shape[0]:
                raise ArgumentError(
                    f"{a_g.name} has shape {list(a_g.shape)} and {b_g.name} has shape "
                    f"{list(b_g.shape)}: K is {a_g.shape[1]} in one and {b_g.shape[0]} in the other"
                )
            shape = a_g.shape[0], b_g.shape[1]
            for d in ds_g:
                d.broadcast_strides(shape, "the result")
            outputs.append(self._output(f"out[{g}]", outs[g], out_dtype, shape, a_g))
        for role in (
            *zip(*a_members, strict=True),
            *zip(*b_members, strict=True),
            *d_roles,
            outputs,
        ):
            for tensor in role:
                if tensor.dtype != role[0].dtype:
                    raise ArgumentTypeError(
                        f"{tensor.name} is {tensor.dtype}, but {role[0].name} is {role[0].dtype}"
                    )

        self._d_count = len(ds)
        inputs = [tensor for each in (*a_members, *b_members, *d_roles) for tensor in each]
        ds_at = range(len(inputs) - len(ds) * groups, len(inputs))
        super().__init__(inputs, outputs, [(i, i % groups) for i in ds_at])

    def _input(self, role: int, members: int = 1) -> list[tuple[Tensor, ...]]:
        """The members of one group's operand lie together."""
        first, end = role * self.groups, (role + members) * self.groups
        return [self.inputs[first + i : end : members] for i in range(members)]

    @property
    def a_members(self) -> list[tuple[Tensor, ...]]:
        """`a`, and then any scales and zeros, each for every group."""
        return self._input(0, len(self.a_steps) + 1)

    @property
    def b_members(self) -> list[tuple[Tensor, ...]]:
        return self._input(len(self.a_steps) + 1, len(self.b_steps) + 1)

    @property
    def a(self) -> tuple[Tensor, ...]:
        return self.a_members[0]

    @property
    def b(self) -> tuple[Tensor, ...]:
        return self.b_members[0]

    @property
    def ds(self) -> list[tuple[Tensor, ...]]:
        first = len(self.a_steps) + len(self.b_steps) + 2
        return [self._input(first + i)[0] for i in range(self._d_count)]

    @property
    def sizes(self) -> list[tuple[int, int, int]]:
        """M, N and K of each group."""
        per_byte = self.a_format.per_byte if self.a_format else 1
        pairs = zip(self.a, self.b, strict=True)
        return [(a.shape[0], b.shape[1], a.shape[1] * per_byte) for a, b in pairs]

    @property
    def e(self) -> tuple[Tensor, ...]:
        return self.outputs

    @property
    def flops(self) -> int:
        return sum(2 * m * n * k for m, n, k in self.sizes)

    def result(self, arrays: list[Any]) -> list[Any]:
        return list(arrays)

    def _roles(self) -> Sequence[Sequence[Tensor]]:
        return [*self.a_members, *self.b_members, *self.ds, self.e]

    def _terms(self) -> Iterator[Term]:
        parts = self.a_members, self.b_members, self.ds
        for g, (_, _, k) in enumerate(self.sizes):
            a, b, ds = ([role[g].numpy() for role in roles] for roles in parts)
            yield Term(rows_of(self.a_format, a), b, ds, k)

    def _key_roles(self) -> Sequence[Sequence[Tensor]]:
        return [role for role in self._roles() if role]

    def _key_sizes(self) -> str:
        """Groups with one N and K count together, so that rows may move among them."""
        rows = collections.defaultdict(list)
        for m, n, k in self.sizes:
            rows[k, n].append(m)
        return ", ".join(
            f"groups={len(each)} rows<={bucket(sum(each))} n={n} k={k}"
            for (k, n), each in sorted(rows.items())
        )

    def _gemms(self) -> list[tuple[int, int, int, int]]:
        return [(1, *sizes) for sizes in self.sizes]

    def _thinned(self) -> tuple[Argument, list[Index]]:
        places: list[Index] = [tuple(map(every_few, e.shape)) for e in self.e]
        a, b = list[Index](), list[Index]()
        for (rows, columns), (m, n, _) in zip(places, self.sizes, strict=True):
            a += thinned_members(self.a_format, len(self.a_steps) + 1, (rows, ALL), m)
            b += thinned_members(self.b_format, len(self.b_steps) + 1, (ALL, columns), n)
        small = cut(self, [*a, *b, *places * len(self.ds)], places)
        small.a_format, small.b_format = by_row(self.a_format), by_row(self.b_format)
        return small, places


def _operands(name: str, operands: Any) -> tuple[list[list[Tensor]], Format | None]:
    """The members of each group's, and the format that they share."""
    viewed = [
        view_operand(f"{name}[{g}]", operand, weights=name == "b")
        for g, operand in enumerate(as_list(name, operands, _PER_GROUP))
    ]
    formats = [format for _, format in viewed]
    if all(format and format.name == "int8" for format in formats):  # the longest row is the block
        formats = [max(filter(None, formats)) for _ in formats[:1]]
    for g, format in enumerate(formats):
        if format != formats[0]:
            raise ArgumentTypeError(
                f"{name}[{g}] is {_in_words(format)}, but {name}[0] is {_in_words(formats[0])}"
            )
    return [members for members, _ in viewed], formats[0] if formats else None


def _in_words(format: Format | None) -> str:
    if not format:
        return "not quantized"
    return f"{format.name} in blocks of {format.block}{' with zeros' * format.has_zeros}"
