"""Grouped GEMM: every group has its own M, N, K and strides."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

from ckreg._errors import ArgumentError, ArgumentTypeError
from ckreg.contracts._argument import Argument, Index
from ckreg.contracts._buckets import bucket
from ckreg.contracts._sampling import ALL, cut, every_few
from ckreg.memory._tensor import Tensor
from ckreg.operations._product import Product, Term, as_list, check_rank, view_each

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
        roles = [view_each(name, arrays, _PER_GROUP) for name, arrays in lists.items()]
        self.groups = groups = len(a)
        outs = [None] * groups if out is None else as_list("out", out, _PER_GROUP)
        for name, arrays in (lists | {"out": outs}).items():
            if len(arrays) != groups:
                raise ArgumentError(f"{name} has {len(arrays)} arrays, but a has {groups}")

        first = [role[0] if groups else Tensor("a", "float32", (), ()) for role in roles]
        self._set_options(first[0].dtype, first[1].dtype, first[2:], epilogue, k_batch)
        outputs = []
        for g, (a_g, b_g, *ds_g) in enumerate(zip(*roles, strict=True)):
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
        for role in (*roles, outputs):
            for tensor in role:
                if tensor.dtype != role[0].dtype:
                    raise ArgumentTypeError(
                        f"{tensor.name} is {tensor.dtype}, but {role[0].name} is {role[0].dtype}"
                    )

        self._d_count = len(ds)
        inputs = [tensor for role in roles for tensor in role]
        super().__init__(inputs, outputs, [(i, i % groups) for i in range(2 * groups, len(inputs))])

    def _input(self, role: int) -> tuple[Tensor, ...]:
        return self.inputs[role * self.groups : (role + 1) * self.groups]

    @property
    def a(self) -> tuple[Tensor, ...]:
        return self._input(0)

    @property
    def b(self) -> tuple[Tensor, ...]:
        return self._input(1)

    @property
    def ds(self) -> list[tuple[Tensor, ...]]:
        return [self._input(2 + i) for i in range(self._d_count)]

    @property
    def e(self) -> tuple[Tensor, ...]:
        return self.outputs

    @property
    def flops(self) -> int:
        return sum(2 * e.size * a.shape[1] for a, e in zip(self.a, self.e, strict=True))

    def result(self, arrays: list[Any]) -> list[Any]:
        return list(arrays)

    def _roles(self) -> Sequence[Sequence[Tensor]]:
        return [self.a, self.b, *self.ds, self.e]

    def _terms(self) -> Iterator[Term]:
        for a, b, *ds in zip(self.a, self.b, *self.ds, strict=True):
            yield Term([a.numpy()], [b.numpy()], [d.numpy() for d in ds], a.shape[1])

    def _key_roles(self) -> Sequence[Sequence[Tensor]]:
        return [role for role in self._roles() if role]

    def _key_sizes(self) -> str:
        """Groups with one N and K count together, so that rows may move among them."""
        rows = collections.defaultdict(list)
        for a, b in zip(self.a, self.b, strict=True):
            rows[b.shape].append(a.shape[0])
        return ", ".join(
            f"groups={len(each)} rows<={bucket(sum(each))} n={n} k={k}"
            for (k, n), each in sorted(rows.items())
        )

    def _gemms(self) -> list[tuple[int, int, int, int]]:
        pairs = zip(self.a, self.b, strict=True)
        return [(1, a.shape[0], b.shape[1], b.shape[0]) for a, b in pairs]

    def _thinned(self) -> tuple[Argument, list[Index]]:
        places: list[Index] = [tuple(map(every_few, e.shape)) for e in self.e]
        a, b = [(rows, ALL) for rows, _ in places], [(ALL, columns) for _, columns in places]
        return cut(self, [*a, *b, *places * len(self.ds)], places), places
