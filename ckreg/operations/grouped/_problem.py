"""The description of a grouped GEMM."""

from typing import Self

from ckreg._errors import ArgumentError
from ckreg.contracts._arrays import Arrays
from ckreg.contracts._draw import Draw
from ckreg.files._reader import MOST_VALUES
from ckreg.operations._description import (
    GroupCount,
    MatrixProblem,
    Shaped,
    matrix_orders,
    per_group,
    sample_layout,
    sample_options,
    shaped,
    tidied,
)
from ckreg.operations.grouped._argument import GroupedGemm


class GroupedGemmProblem(MatrixProblem, kw_only=True):
    operation = GroupedGemm

    groups: GroupCount | None = None

    def build(self, arrays: Arrays) -> GroupedGemm:
        types, operands = self.types(), self.d_operands(bias="n")
        a_order, b_order, e_order = matrix_orders(self.layout)
        sizes = per_group(self.groups, m=self.m, n=self.n, k=self.k)
        if len(sizes[0]) * (3 + len(operands)) > MOST_VALUES:
            raise ArgumentError(
                f"{len(sizes[0]):,} groups of {3 + len(operands)} tensors expand past "
                f"the limit of {MOST_VALUES:,} values"
            )
        a, b, out, ds = [], [], [], []
        operands = list(map(tidied, operands))
        for m, n, k in zip(*sizes, strict=True):
            a.append(self.operand(arrays, "a", Shaped(types.a, [m, k], a_order)))
            b.append(self.operand(arrays, "b", Shaped(types.b, [k, n], b_order)))
            shapes = [shaped("ds", operand, types.d, {"m": m, "n": n}) for operand in operands]
            e, own_ds = self.result_and_ds(arrays, Shaped(types.e, [m, n], e_order), shapes)
            out.append(e)
            ds.append(own_ds)
        return GroupedGemm(a, b, ds=list(zip(*ds, strict=True)), out=out, **self.options())

    @classmethod
    def sample(cls, draw: Draw) -> Self:
        layout, groups = sample_layout(draw), range(draw.integer(1, 3 if draw.large else 6))
        rows = draw.rows if layout[0] == layout[2] == "R" else draw.extent
        return cls(
            m=[rows() for _ in groups],
            n=draw.extent() if draw.chance(0.5) else [draw.extent() for _ in groups],
            k=draw.depth() if draw.chance(0.5) else [draw.depth() for _ in groups],
            layout=layout,
            **sample_options(draw, "n", ["mn", "mn", "nm", "m", ""]),
        )
