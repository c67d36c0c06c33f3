"""The description of a contraction."""

import math
import string
from typing import Any, Self

from ckreg._errors import ArgumentError
from ckreg.contracts._arrays import Arrays, Size
from ckreg.contracts._draw import Draw
from ckreg.operations._description import ProductProblem, Shaped, sample_options, shaped
from ckreg.operations.contraction import _einsum
from ckreg.operations.contraction._argument import Contraction

_DOTS = "..."
_TEXTBOOK_SPECS = (
    *("i,i->", "i,j->ij", "ij,j->i", "i,ij->j", "ij,ij->ij", "ij,jk->ik", "ik,kj->ij"),
    *("mk,kn->mn", "mk,nk->mn", "bij,bjk->bik", "bik,bkj->bij", "bmk,bkn->bmn"),
)


class ContractionProblem(ProductProblem, kw_only=True):
    operation = Contraction
    case_sensitive = ("spec", "sizes", "ds")

    spec: str
    sizes: dict[str, Size | list[Size]]  # of each index; a list for "..."

    def build(self, arrays: Arrays) -> Contraction:
        types = self.types()
        a_term, b_term, _ = _einsum.split(self.spec)
        a_shape, b_shape = self._shape(a_term), self._shape(b_term)
        try:
            einsum = _einsum.parse(self.spec, a_shape, b_shape)
        except ArgumentError as error:
            raise ArgumentError(f"spec: {error}") from None
        for label in self.sizes:
            if label not in a_term + b_term:
                raise ArgumentError(f"sizes: the index {label[:20]!r} is in neither operand")

        sizes = {label: einsum.sizes[label] for label in einsum.e}
        bias = "".join(label for label in einsum.e if label in b_term)
        shapes = [shaped("ds", operand, types.d, sizes) for operand in self.d_operands(bias)]
        a, b = arrays.input("a", types.a, a_shape), arrays.input("b", types.b, b_shape)
        e = Shaped(types.e, list(sizes.values()), list(range(len(sizes))))
        out, ds = self.result_and_ds(arrays, e, shapes)
        return Contraction(self.spec, a, b, ds=ds, out=out, **self.options())

    @classmethod
    def _plainer(cls) -> type["ContractionProblem"]:
        return TextbookContraction

    @classmethod
    def _sized(cls, fields: dict[str, Any], draw: Draw) -> dict[str, Any]:
        if "sizes" in fields or not isinstance(fields.get("spec"), str):
            return fields
        a, b, _ = _einsum.split(fields["spec"])
        sizes = {x: [2] if x == _DOTS else draw.choice([2, 8, 16, 72, 128]) for x in [*a, *b]}
        return {**fields, "sizes": sizes}

    def _shape(self, term: _einsum.Labels) -> list[int]:
        shape = []
        for label in term:
            if label not in self.sizes:
                raise ArgumentError(f"sizes: the index {label!r} has no size")
            size = self.sizes[label]
            if isinstance(size, list) and label != _DOTS:
                raise ArgumentError(f"sizes: the index {label!r} needs one number, not a list")
            shape += size if isinstance(size, list) else [size]
        return shape

    @classmethod
    def sample(cls, draw: Draw) -> Self:
        letters = iter(draw.shuffled(string.ascii_letters))
        sizes: dict[str, int] = {}

        def modes(extents: list[int]) -> list[str]:
            labels = [next(letters) for _ in extents]
            sizes.update(zip(labels, extents, strict=True))
            return labels

        batch = modes([draw.integer(1, 3) for _ in range(draw.choice([0, 0, 1, 1, 2]))])
        # As in a tensor times a matrix: B and the result end with different indices of N.
        crossed = draw.aligned and not draw.deep and draw.chance(0.2)
        m = modes(_sample_extents(draw))
        n = modes(draw.shuffled([8, 16, 24, 72])[:2] if crossed else _sample_extents(draw))
        one_k = draw.chance(0.85 if draw.aligned else 0.4) or draw.deep
        k = modes([draw.depth()] if one_k else _sample_extents(draw))
        if math.prod(sizes.values()) > 2**26:
            sizes.update(dict.fromkeys(batch, 1))

        def arranged(*axes: list[str]) -> str:
            labels = [label for axis in axes for label in axis]
            ends = [axis[-1] for axis in axes[1:] if axis]
            if not draw.aligned or not ends:
                return "".join(draw.shuffled(labels))
            last = ends[-1] if draw.chance(0.7) else ends[0]
            rest = [label for label in labels if label != last]
            return "".join([*(rest if draw.chance(0.6) else draw.shuffled(rest)), last])

        a, b, e = arranged(batch, m, k), arranged(batch, n, k), arranged(batch, m, n)
        if crossed:
            b, e = (term.replace(last, "") + last for term, last in zip((b, e), n, strict=True))
        if not draw.aligned and draw.chance(0.15):  # a diagonal, or an index that only A sums
            (label,) = modes([draw.integer(1, 3)])
            a += label * draw.integer(1, 2)
        bias = "".join(label for label in e if label in b)
        some = "".join(draw.shuffled([label for label in e if draw.chance(0.5)]))
        options = sample_options(draw, bias, [e, e, some])
        return cls(spec=f"{a},{b}->{e}", sizes={**sizes}, **options)


class TextbookContraction(ContractionProblem, kw_only=True):
    """For a family that knows its one spec by the letters, which random ones never match."""

    @classmethod
    def sample(cls, draw: Draw) -> Self:
        spec = draw.choice(_TEXTBOOK_SPECS)
        a, b, e = spec.replace("->", ",").split(",")
        sizes = {x: draw.integer(1, 3) if x == "b" else draw.extent() for x in sorted({*a, *b})}
        bias = "".join(label for label in e if label in b)
        return cls(spec=spec, sizes={**sizes}, **sample_options(draw, bias, [e]))


def _sample_extents(draw: Draw) -> list[int]:
    """The sizes of the indices of one axis, the fastest last."""
    if draw.deep or draw.chance(0.4):
        return [draw.extent()]
    if draw.aligned:
        outer = [draw.integer(1, 3 if draw.large else 2) for _ in range(draw.choice([1, 1, 2]))]
        return [*outer, draw.choice([64, 64, 64, 128, 32] if len(outer) == 1 else [64, 64, 16])]
    count = draw.choice([0, 2, 2, 2, 3])
    return [draw.integer(1, (17 if draw.large else 8) if count == 2 else 5) for _ in range(count)]
