"""The description of a fixed-NK grouped GEMM."""

import itertools
from collections.abc import Sequence
from typing import Any, Literal, Self

from msgspec.structs import replace

from ckreg._errors import ArgumentError
from ckreg.contracts._arrays import Arrays, Size
from ckreg.contracts._draw import Draw
from ckreg.contracts._elementwise import ACTIVATIONS, split_gate
from ckreg.memory._dtypes import FLOATS
from ckreg.operations._description import (
    GroupCount,
    MatrixProblem,
    Operand,
    Shaped,
    Spelling,
    matrix_orders,
    per_group,
    sample_layout,
    sample_options,
    shaped,
)
from ckreg.operations.fixed_nk._argument import GroupedGemmFixedNK


class GroupedGemmFixedNKProblem(MatrixProblem, kw_only=True):
    operation = GroupedGemmFixedNK

    n: Size
    ragged: Literal["m", "k"] = "m"  # the size that each group has its own of
    groups: GroupCount | None = None
    unused_rows: Size = 0  # after the last group
    a_extra: list[Operand | str] = []  # the members after the first
    a_op: Spelling | None = None
    b_extra: list[Operand | str] = []
    b_op: Spelling | None = None
    offsets_dtype: Literal["int32", "int64"] = "int32"
    offsets_on: Literal["device", "host"] = "device"

    def build(self, arrays: Arrays) -> GroupedGemmFixedNK:
        types = self.types()
        a_order, b_order, e_order = matrix_orders(self.layout)
        ends, sizes = self._ends_and_sizes()
        b_axes, e_axes = ("gkn", "mn") if self.ragged == "m" else ("kn", "gmn")

        def matrices(dtype: str, axes: str, order: list[int]) -> Shaped:
            stacked = order if len(axes) == 2 else [0, *(1 + axis for axis in order)]
            return Shaped(dtype, [sizes[axis] for axis in axes], stacked)

        def members(
            side: Literal["a", "b"], first: Shaped, axes: str, extra: list[Operand | str]
        ) -> Any:
            own = {axis: sizes[axis] for axis in axes}
            later = [shaped(f"{side}_extra", operand, types.a, own) for operand in extra]
            made = [self.operand(arrays, side, first)]
            made += [arrays.input(f"{side}{i}", *m) for i, m in enumerate(later, start=1)]
            return tuple(made) if later else made[0]

        a = members("a", matrices(types.a, "mk", a_order), "mk", self.a_extra)
        b = members("b", matrices(types.b, b_axes, b_order), b_axes, self.b_extra)
        shapes = []
        for operand in self.d_operands(bias="gn"):
            axes = operand if isinstance(operand, str) else operand.axes
            if self.ragged == "m" and {"g", "m"} <= set(axes):
                raise ArgumentError("ds: a D varies along the groups (g) or the rows (m), not both")
            shapes.append(shaped("ds", operand, types.d, {axis: sizes[axis] for axis in "gmn"}))
        e = matrices(types.e, e_axes, e_order)
        if split_gate(self.steps())[1]:
            if self.in_place:
                raise ArgumentError("in_place cannot go with a gate, which halves the columns")
            e.shape[-1] //= 2
        out, ds = self.result_and_ds(arrays, e, shapes)
        on_host = self.offsets_on == "host"
        offsets = arrays.input(
            "offsets", self.offsets_dtype, [len(ends)], values=ends, on_host=on_host
        )
        return GroupedGemmFixedNK(
            a, b, offsets, a_op=self.a_op, b_op=self.b_op, ds=ds, out=out, **self.options()
        )

    def _ends_and_sizes(self) -> tuple[list[int], dict[str, int]]:
        sizes: dict[str, Any] = {"m": self.m, "n": self.n, "k": self.k}
        for axis, size in sizes.items():
            if isinstance(size, list) and axis != self.ragged:
                raise ArgumentError(f"{axis} is a list, which needs `ragged: {axis}`")
        (own,) = per_group(self.groups, **{self.ragged: sizes[self.ragged]})
        ends = list(itertools.accumulate(own))
        if self.offsets_dtype == "int32" and ends[-1] >= 2**31:
            raise ArgumentError(
                f"{self.ragged} adds up to {ends[-1]:,} rows; set offsets_dtype to int64"
            )
        return ends, sizes | {"g": len(ends), self.ragged: ends[-1] + self.unused_rows}

    @classmethod
    def sample(cls, draw: Draw) -> Self:
        problem = cls._sample_ragged_m(draw)
        if draw.chance(0.2):
            return problem._with_ragged_k(draw)
        if problem.types().a != "int8" and not problem.in_place and draw.chance(0.3):
            steps = problem.steps()
            steps = steps[:-1] if steps and steps[-1] in ACTIVATIONS else steps
            activation = draw.choice(["silu", *ACTIVATIONS])
            gate = draw.choice(["halves", "halves", "interleaved"])
            problem.epilogue = [*steps, ["gated", activation, gate]]
            problem.n += problem.n % 2
        return problem

    def _in_format(self, draw: Draw, formats: Sequence[str]) -> Self:
        problem = super()._in_format(draw, formats)
        return replace(problem, a_extra=[], a_op=None, b_extra=[], b_op=None)

    def _with_ragged_k(self, draw: Draw) -> Self:
        depth = draw.depth if draw.deep else draw.rows
        self.ragged, self.k = "k", [depth() for _ in per_group(None, m=self.m)[0]]
        self.m = draw.extent()
        if draw.chance(0.6):  # as for a weight's gradient
            self.layout = "CRR"
        for members in self.b_extra, self.ds or []:
            for index, member in enumerate(members):
                operand = Operand(member) if isinstance(member, str) else member
                if members is self.b_extra:
                    operand.axes = operand.axes.replace("g", "")
                elif operand.axes == "mn":
                    operand.axes = "gmn"
                members[index] = operand if operand.dtype else operand.axes
        return self

    @classmethod
    def _sample_ragged_m(cls, draw: Draw) -> Self:
        layout, groups = sample_layout(draw), range(draw.integer(1, 3 if draw.large else 8))
        decode = not draw.deep and draw.chance(0.35)
        problem = cls(
            m=[draw.choice([0, 1, 1, 2, 4, 7]) if decode else draw.rows() for _ in groups],
            n=draw.extent(),
            k=draw.depth(),
            unused_rows=draw.integer(1, 20) if draw.chance(0.3) else 0,
            layout=layout,
            offsets_dtype="int64" if draw.chance(0.3) else "int32",
            offsets_on="host" if draw.chance(0.25) else "device",
            **sample_options(draw, "gn", ["mn", "n", "nm", "m", "g", "ng", ""]),
        )
        if draw.deep and draw.chance(0.4):  # few rows, for instances that take no more
            problem.m, problem.n = [draw.integer(4, 8) for _ in range(4)], 512
        if draw.aligned and "C" in layout[::2]:  # align the total, and not each group
            problem.unused_rows = -sum(per_group(None, m=problem.m)[0]) % 16
        types = problem.types()
        if types.a == "int8":
            return problem
        if types.b == "int8" and draw.chance(0.75):
            scale = draw.choice(["gn", "gn", "gn", "gk", "gkn", "gnk"])
            problem.b_extra, problem.b_op = [scale], "multiply"
        elif draw.chance(0.15):
            problem.b_extra, problem.b_op = _sample_members(draw, ["gkn", "gnk", "gn", "gk", "n"])
        if draw.chance(0.15):
            problem.a_extra, problem.a_op = _sample_members(draw, ["mk", "mk", "km", "m", "k"])
        return problem


def _sample_members(draw: Draw, axes: list[str]) -> tuple[list[Operand | str], Spelling]:
    extra: list[Operand | str] = [
        Operand(draw.choice(axes), draw.choice([None, *FLOATS])) for _ in range(draw.integer(1, 2))
    ]
    add_scale: Spelling = ["add_scale", *(draw.choice([0.5, -2, 1]) for _ in range(len(extra) + 1))]
    return extra, draw.choice(["add", "multiply", add_scale])
