"""Each token through the experts that were chosen for it, and the weighted sum of their results."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from ckreg._errors import ArgumentError, ArgumentTypeError
from ckreg._forks import import_late
from ckreg.contracts._activations import BUILT_IN as OWN_ACTIVATIONS
from ckreg.contracts._argument import Argument, Index, Operation, layout
from ckreg.contracts._buckets import ROW_BITS, bucket
from ckreg.contracts._elementwise import Array, Step
from ckreg.contracts._sampling import ALL, cut, every_few
from ckreg.formats._format import Format
from ckreg.formats._quantized import Quantized
from ckreg.formats._random import Codes, random_members
from ckreg.memory._dtypes import BUILT_IN, FLOATS, HALVES, NUMPY, accumulator, dtype_name
from ckreg.memory._tensor import Tensor, view
from ckreg.operations._product import check_dtype, check_rank, check_values
from ckreg.operations._quantized import (
    WEIGHTS_AT_ONCE,
    by_row,
    check_formats,
    key_words,
    shape_of,
    steps_of,
    thinned_members,
    view_operand,
)
from ckreg.operations.expert_layer import _reference
from ckreg.operations.expert_layer._nonlinearity import parse

SWIGLU = "gated", "silu", "halves"


class Projection(NamedTuple):
    """[E,K,N], and what broadcasts to [E,1,N] and to [E,N]. With a format, the first two count
    bytes and blocks."""

    weight: Tensor
    scale: Tensor | None
    bias: Tensor | None


class Matrices(NamedTuple):
    """All of `up` or of `down`, in any format."""

    shape: tuple[int, ...]  # [E,K,N]
    members: tuple[Tensor, ...]  # the values, and any scales and zeros
    steps: tuple[Step, ...]  # which fold the later members into the first
    format: Format | None
    bias: Tensor | None


class ExpertLayer(Argument):
    """y[t] is the sum over j of weights[t,j] times expert e = ids[t,j] of x[t], which is
    activation(x[t] @ up[e] + up_bias[e]) @ down[e] + down_bias[e].

    An id outside 0..E-1 contributes nothing. `up` and `down` may each be a Quantized, or a pair:
    the weights, and a scale for each of their columns."""

    kind = "expert_layer"

    def __init__(
        self,
        x: Any,
        up: Any,
        down: Any,
        ids: Any,
        weights: Any,
        *,
        activation: Any = SWIGLU,
        up_bias: Any = None,
        down_bias: Any = None,
        activations: str | None = None,
        out: Any = None,
        out_dtype: Any = None,
    ) -> None:
        self.activation = parse(activation)
        if self.activation.op not in OWN_ACTIVATIONS:
            self._added = frozenset([self.activation.op])
        if not isinstance(activations, str | None) or activations not in (None, "fp8", "int8"):
            raise ArgumentError(f"activations is {activations!r}; allowed: None, 'fp8', 'int8'")
        self.activations = activations
        if isinstance(x, Quantized):
            raise ArgumentTypeError(
                "x is a Quantized; pass it unrounded, with activations='fp8' or 'int8'"
            )
        tokens = view("x", x)
        check_rank(tokens, "T,H")
        check_values(tokens, FLOATS)
        first = _matrices("up", up, up_bias, tokens, "E,H,2I" if self.activation.gate else "E,H,I")
        second = _matrices("down", down, down_bias, tokens, "E,I,H")
        self._formats, self._steps = (first.format, second.format), (first.steps, second.steps)
        self.tokens, self.hidden = tokens.shape
        self.experts, self.intermediate, _ = second.shape
        self._check_sizes(tokens, first, second)
        _check_columns(first)
        _check_columns(second)
        choices = _choices(ids, weights, self.tokens)
        self.top_k = choices[0].shape[1]
        self.accumulator = accumulator(tokens.dtype, tokens.dtype)

        # In the order of the call's arguments.
        members = [t for each in (first, second) for t in (*each.members, None, None)[:3]]
        given = [tokens, *members, *choices, first.bias, second.bias]
        inputs = [tensor for tensor in given if tensor is not None]
        places = iter(range(len(inputs)))
        self._places = [None if tensor is None else next(places) for tensor in given]
        super().__init__(inputs, [_output(out, out_dtype, tokens)])

    def _check_sizes(self, x: Tensor, up: Matrices, down: Matrices) -> None:
        wide = self.intermediate * (2 if self.activation.gate else 1)
        if down.shape[2] != self.hidden or up.shape != (self.experts, self.hidden, wide):
            raise ArgumentError(
                f"x has shape {list(x.shape)}, up {list(up.shape)} and down {list(down.shape)}; "
                f"{'with' if self.activation.gate else 'without'} a gate they must be [T,H], "
                f"[E,H,{'2I' if self.activation.gate else 'I'}] and [E,I,H]. "
                "Pass weights stored as [E,N,K] transposed"
            )

    def _given(self, *parts: int) -> list[Any]:
        places = (self._places[part] for part in parts)
        return [None if place is None else self.inputs[place] for place in places]

    @property
    def x(self) -> Tensor:
        return self.inputs[0]

    @property
    def up(self) -> Projection:
        return Projection(*self._given(1, 2, 9))

    @property
    def down(self) -> Projection:
        return Projection(*self._given(4, 5, 10))

    @property
    def matrices(self) -> tuple[Matrices, Matrices]:
        """Those of `up` and of `down`."""
        return self._matrices(0, 1, 2, 3, 9), self._matrices(1, 4, 5, 6, 10)

    def _matrices(self, which: int, *parts: int) -> Matrices:
        *members, bias = self._given(*parts)
        format, steps = self._formats[which], self._steps[which]
        shape = shape_of(members[0], format, weights=True)
        return Matrices(shape, tuple(members[: len(steps) + 1]), steps, format, bias)

    @property
    def ids(self) -> Tensor:
        ids: Tensor = self._given(7)[0]
        return ids

    @property
    def weights(self) -> Tensor:
        weights: Tensor = self._given(8)[0]
        return weights

    @property
    def y(self) -> Tensor:
        return self.outputs[0]

    @property
    def operation(self) -> Operation:
        tensors = (*self.inputs, self.y)
        dtypes, layouts = tuple(t.dtype for t in tensors), tuple(map(layout, tensors))
        return Operation(self.kind, dtypes, layouts, (self.activation, *self._extras()))

    def _extras(self) -> list[str]:
        words = [tensor.name for tensor in (*self.up[1:], *self.down[1:]) if tensor is not None]
        for name, format in zip(("up", "down"), self._formats, strict=True):
            words += key_words(name, format, self.x.dtype)
        return [*words, f"activations={self.activations}"] if self.activations else words

    @property
    def features(self) -> frozenset[str]:
        pairs = zip(self._formats, self._steps, strict=True)
        stored = [format.feature if format else "scales" for format, steps in pairs if steps]
        return self._added.union(stored, ["modifiers"] * self.activation.is_modified)

    @property
    def flops(self) -> int:
        columns = self.up.weight.shape[2] + self.intermediate
        return 2 * self.tokens * self.top_k * self.hidden * columns

    @property
    def bytes_moved(self) -> int:
        """Each tensor once, less the experts that no token chose. It reads the ids."""
        if not self.bound:
            return self._expected_bytes()
        return self._bytes_with(len(self._chosen(self.ids.numpy())))

    def _chosen(self, ids: Array) -> list[int]:
        return [expert for expert in np.unique(ids).tolist() if 0 <= expert < self.experts]

    def _bytes_with(self, busy: int) -> int:
        stored = (each.members if each.format else each.members[:1] for each in self.matrices)
        weights = sum(t.size * t.itemsize for members in stored for t in members)
        return super()._expected_bytes() - weights * (self.experts - busy) // max(self.experts, 1)

    def reference(self) -> list[Array]:
        return [self._evaluate(None)[0]]

    def error_bound(self) -> list[Array | float]:
        stored = import_late("ml_dtypes").finfo(NUMPY[self.x.dtype])
        quantized = bool(self.activations or any(self._formats))
        sums = np.finfo(self.accumulator)
        precision = _reference.Precision(sums, stored, self.activations, independent=quantized)
        return [self._evaluate(precision)[1]]

    @np.errstate(all="ignore")
    def _evaluate(self, precision: _reference.Precision | None) -> tuple[Array, Array]:
        x, ids, weights = self.x.numpy(), self.ids.numpy(), self.weights.numpy()
        on_host = [(_on_host(each), each.format) for each in self.matrices]
        total, error = np.zeros(self.y.shape), np.zeros(self.y.shape)
        for expert in self._chosen(ids):
            tokens, slots = np.nonzero(ids == expert)
            first, second = (
                _reference.Linear._make([*(p if p is None else p[expert] for p in parts), format])
                for parts, format in on_host
            )
            y, y_error = _reference.expert(x[tokens], first, self.activation, second, precision)
            factors = weights[tokens, slots, None].astype(np.float64)
            np.add.at(total, tokens, factors * y)
            if precision:
                adding = float(precision.sums.eps) * (self.top_k + 2) * (abs(y) + y_error)
                np.add.at(error, tokens, abs(factors) * (y_error + adding))
        return total, error

    def _key_roles(self) -> Sequence[Sequence[Tensor]]:
        return [[self.x], [self.up.weight], [self.down.weight], [self.y]]

    def _key_sizes(self) -> str:
        return (
            f"experts={self.experts} top_k={self.top_k} tokens<={bucket(self.tokens)} "
            f"hidden={self.hidden} intermediate={self.intermediate}"
        )

    def _key_options(self) -> list[str]:
        f = self.activation  # whose numbers do not change its speed
        words = [f"activation={f.op}", *[f"gate={f.gate}"] * bool(f.gate)]
        return [*words, *["modified"] * f.is_modified, *self._extras()]

    def _gemms(self) -> list[tuple[int, int, int, int]]:
        """As if choices fell on the experts at random."""
        rows = bucket(self.tokens * self.top_k, ROW_BITS)
        busy = math.ceil(self.experts * (1 - (1 - 1 / max(self.experts, 1)) ** rows))
        shapes = (each.shape for each in self.matrices)
        return [(busy, math.ceil(rows / max(busy, 1)), n, k) for _, k, n in shapes]

    def _expected_bytes(self) -> int:
        return self._bytes_with(self._gemms()[0][0])

    def _takes_any_values(self, tensor: Tensor) -> bool:
        return tensor is not self.ids

    def _random_values(self, tensor: Tensor) -> tuple[Codes | None, float]:
        for shape, members, _, format, _ in self.matrices:
            if format and tensor in members:
                size = scale_of_weights("float32", shape[1])
                return random_members(format, size)[members.index(tensor)]
            if tensor is members[-1]:
                return None, scale_of_weights(members[0].dtype, shape[1])
        return None, 1.0

    def _widened_at_once(self, tensor: Tensor) -> int:
        if tensor is self.up.weight or tensor is self.down.weight:
            return min(tensor.size, WEIGHTS_AT_ONCE + self.tokens * tensor.shape[2])
        return tensor.size

    def _thinned(self) -> tuple[Argument, list[Index]]:
        """Every column of `up` is in each sum, so only those of `down` can be left out."""
        rows, columns = every_few(self.tokens), every_few(self.hidden)
        by_token, by_column, whole = (rows, ALL), (ALL, ALL, columns), (ALL, ALL, ALL)
        down = thinned_members(self._formats[1], 3, by_column, self.hidden)
        parts = [by_token, whole, whole, whole, *down, by_token, by_token, whole, by_column]
        indices = [part for part, at in zip(parts, self._places, strict=True) if at is not None]
        small = cut(self, indices, [(rows, columns)])
        small._formats = self._formats[0], by_row(self._formats[1])
        return small, [(rows, columns)]


def scale_of_weights(dtype: str, depth: int) -> float:
    """For random ones, so that their products stay near one: a gate of larger ones would overflow
    float16. It is a power of two, which keeps sums of whole numbers exact."""
    return 2.0 ** (2 - depth.bit_length() // 2 - 7 * (dtype == "int8"))


def _matrices(name: str, operand: Any, bias: Any, x: Tensor, axes: str) -> Matrices:
    if isinstance(operand, Quantized):
        members, format = view_operand(name, operand, weights=True)
        check_formats(x, None, members[0], format)
    else:
        members, format = _unquantized(name, operand, x, axes), None
    shape = shape_of(members[0], format, weights=True)
    check_rank(replace(members[0], shape=shape), axes)
    steps = steps_of(format, x.dtype) if format else (Step("multiply"),) * (len(members) - 1)
    bias = None if bias is None else view(f"{name}_bias", bias)
    return Matrices(shape, tuple(members), steps, format, bias)


def _unquantized(name: str, operand: Any, x: Tensor, axes: str) -> list[Tensor]:
    paired = isinstance(operand, list | tuple)
    if paired and len(operand) != 2:
        raise ArgumentTypeError(
            f"{name} is a {type(operand).__name__} of {len(operand)}; "
            f"expected one array [{axes}], or a pair of that and its scales"
        )
    weight = view(name, operand[0] if paired else operand)
    if weight.dtype in BUILT_IN and x.dtype in BUILT_IN:
        allowed = [x.dtype, *["int8"] * (x.dtype in HALVES)]
        if weight.dtype not in allowed:
            raise ArgumentTypeError(
                f"{name} is {weight.dtype}; with x in {x.dtype} it must be {' or '.join(allowed)}"
            )
    if weight.dtype == "int8" and not paired:
        raise ArgumentTypeError(f"{name} is int8, so it must be a pair: (codes, scales [E,1,N])")
    return [weight, view(f"{name}_scale", operand[1])] if paired else [weight]


def _check_columns(matrices: Matrices) -> None:
    (experts, _, n), (weight, *others), _, format, bias = matrices
    scale = others[0] if others and not format else None
    for tensor, shape in (scale, (experts, 1, n)), (bias, (experts, n)):
        if tensor is not None:
            check_values(tensor, FLOATS)
            tensor.broadcast_strides(shape, f"the experts and columns of {weight.name}")


def _choices(ids: Any, weights: Any, tokens: int) -> tuple[Tensor, Tensor]:
    chosen, factors = view("ids", ids), view("weights", weights)
    check_dtype("ids", chosen.dtype, ("int32", "int64"))
    check_values(factors, FLOATS)
    if len(chosen.shape) != 2 or chosen.shape != factors.shape or chosen.shape[0] != tokens:
        raise ArgumentError(
            f"ids has shape {list(chosen.shape)} and weights {list(factors.shape)}; "
            f"both must be [T,k], and x has {tokens} tokens"
        )
    return chosen, factors


def _output(out: Any, out_dtype: Any, x: Tensor) -> Tensor:
    dtype = None if out_dtype is None else dtype_name(out_dtype)
    y = Tensor.contiguous("out", dtype or x.dtype, x.shape, x.device)
    if out is not None:
        y = view("out", out)
        if y.shape != x.shape:
            raise ArgumentError(
                f"out has shape {list(y.shape)}, but the result has shape {list(x.shape)}"
            )
        if dtype not in (None, y.dtype):
            raise ArgumentTypeError(f"out is {y.dtype}, but out_dtype is {dtype}")
    check_values(y, FLOATS)
    return y


def _on_host(matrices: Matrices) -> list[Any]:
    """The arrays of a Linear, with the experts as their first axis."""
    (experts, _, n), members, _, format, bias = matrices
    weight, scale, zeros = (*(member.numpy() for member in members), None, None)[:3]
    if scale is not None and not format:
        scale = np.broadcast_to(scale, (experts, 1, n))
    return [weight, scale, bias and np.broadcast_to(bias.numpy(), (experts, n)), zeros]
