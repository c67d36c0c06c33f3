"""Batched tensor contraction: a two-operand einsum."""

import collections
import functools
import math
import string
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy._core.einsumfunc import einsum as numpy_einsum  # a program may replace numpy.einsum

from ckreg.contracts._argument import Argument, Index
from ckreg.contracts._buckets import bucket
from ckreg.contracts._elementwise import Array
from ckreg.contracts._sampling import ALL, cut, every_few
from ckreg.memory._tensor import Tensor, view
from ckreg.operations._product import Product, Term, view_each
from ckreg.operations.contraction import _einsum


class Contraction(Product):
    """E = epilogue(einsum(spec, A, B), D...)."""

    kind = "contraction"

    def __init__(
        self,
        spec: str,
        a: Any,
        b: Any,
        *,
        ds: Sequence[Any] = (),
        epilogue: Sequence[Any] = (),
        out: Any = None,
        out_dtype: Any = None,
        k_batch: int = 1,
    ) -> None:
        left, right, d_views = view("a", a), view("b", b), view_each("ds", ds, "arrays")
        self.spec = spec
        self.einsum = _einsum.parse(spec, left.shape, right.shape)
        self._set_options(left.dtype, right.dtype, d_views, epilogue, k_batch)
        shape = [self.einsum.sizes[label] for label in self.einsum.e]
        for d in d_views:
            d.broadcast_strides(shape, "the result")
        e = self._output("out", out, out_dtype, shape, left)
        super().__init__([left, right, *d_views], [e], [(2 + i, 0) for i in range(len(d_views))])

    @property
    def a(self) -> Tensor:
        return self.inputs[0]

    @property
    def b(self) -> Tensor:
        return self.inputs[1]

    @property
    def ds(self) -> tuple[Tensor, ...]:
        return self.inputs[2:]

    @property
    def e(self) -> Tensor:
        return self.outputs[0]

    def index_strides(self) -> dict[str, list[int]]:
        """For each index, its stride in A, B, each D and E: zero where a tensor lacks it."""
        tensors = (*self.inputs, self.e)
        labels = self.einsum.a, self.einsum.b, *[self.einsum.e] * (len(self.ds) + 1)
        strides = {label: [0] * len(tensors) for label in self.einsum.sizes}
        for position, (tensor, own) in enumerate(zip(tensors, labels, strict=True)):
            shape = [self.einsum.sizes[label] for label in own]
            for label, stride in zip(own, tensor.broadcast_strides(shape, "the spec"), strict=True):
                strides[label][position] += stride  # an index given twice walks a diagonal
        return strides

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.einsum.sizes.values())

    def _terms(self) -> Iterator[Term]:
        k = math.prod(n for label, n in self.einsum.sizes.items() if label not in self.einsum.e)
        small = self.flops <= 2**20
        multiply = functools.partial(numpy_einsum, self.spec) if small else self._by_matmul
        yield Term([self.a.numpy()], [self.b.numpy()], [d.numpy() for d in self.ds], k, multiply)

    def _by_matmul(self, a: Array, b: Array) -> Array:
        """The same einsum through a BLAS, which older NumPy never uses with a batch index."""
        in_a, in_b, in_e, sizes = self.einsum
        batch = [label for label in in_e if label in in_a and label in in_b]
        m = [label for label in in_e if label not in in_b]
        n = [label for label in in_e if label not in in_a]
        k = [label for label in sizes if label in in_a and label in in_b and label not in in_e]

        def rearranged(x: Array, labels: Sequence[str], wanted: Sequence[str]) -> Array:
            number = list(sizes).index
            return np.asarray(numpy_einsum(x, list(map(number, labels)), list(map(number, wanted))))

        def matrices(x: Array, labels: Sequence[str], rows: list[str], columns: list[str]) -> Array:
            x = np.broadcast_to(x, [sizes[label] for label in labels])
            shape = [math.prod(sizes[label] for label in axis) for axis in (batch, rows, columns)]
            return rearranged(x, labels, batch + rows + columns).reshape(shape)

        e = matrices(a, in_a, m, k) @ matrices(b, in_b, k, n)
        e = e.reshape([sizes[label] for label in batch + m + n])
        return rearranged(e, batch + m + n, in_e).copy()

    def _key_sizes(self) -> str:
        """Indices are renamed in order of appearance. The rows are the first that only A and E
        have."""
        einsum = self.einsum
        names = {
            label: string.ascii_lowercase[i % 26] + "'" * (i // 26)
            for i, label in enumerate(dict.fromkeys([*einsum.a, *einsum.b]))
        }
        rows = next((each for each in einsum.a if each in einsum.e and each not in einsum.b), None)
        a, b, e = ("".join(names[label] for label in own) for own in (einsum.a, einsum.b, einsum.e))
        sizes = {name: f"={einsum.sizes[label]}" for label, name in names.items()}
        if rows is not None:
            sizes[names[rows]] = f"<={bucket(einsum.sizes[rows])}"
        return " ".join([f"{a},{b}->{e}", *map("".join, sizes.items())])

    def _gemms(self) -> list[tuple[int, int, int, int]]:
        einsum = self.einsum
        sizes: dict[str, int] = collections.defaultdict(lambda: 1)
        for label, size in einsum.sizes.items():
            owners = "m" * (label in einsum.a) + "n" * (label in einsum.b)
            sizes[owners if label in einsum.e else "k"] *= size
        return [(sizes["mn"], sizes["m"], sizes["n"], sizes["k"])]

    def _thinned(self) -> tuple[Argument, list[Index]]:
        einsum = self.einsum
        kept = {
            label: every_few(einsum.sizes[label])
            for label in einsum.e
            if (label in einsum.a) != (label in einsum.b)
        }
        left, right, place = (
            tuple(kept.get(label, ALL) for label in own) for own in (einsum.a, einsum.b, einsum.e)
        )
        small = cut(self, [left, right, *[place] * len(self.ds)], [place])
        small.einsum = _einsum.parse(small.spec, small.a.shape, small.b.shape)
        return small, [place]
