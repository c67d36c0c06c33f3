"""The description of a layer of experts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import msgspec
import numpy as np

from ckreg.contracts._arrays import Arrays, Size
from ckreg.contracts._draw import Draw
from ckreg.contracts._elementwise import ACTIVATIONS, Array
from ckreg.contracts._problem import Problem
from ckreg.memory._dtypes import FLOATS, HALVES, dtype_name, is_integer
from ckreg.operations._description import (
    Dtypes,
    Spelling,
    check_no_dtype_of_b,
    matrix_orders,
    sample_layout,
)
from ckreg.operations._quantization import (
    PLAIN_LAYOUT,
    Spelt,
    quantized_input,
    sample_depth,
    sample_format,
    sample_tokens,
    settled_layout,
)
from ckreg.operations.expert_layer._argument import SWIGLU, ExpertLayer, scale_of_weights
from ckreg.operations.expert_layer._nonlinearity import MODIFIERS, NEED_A_GATE, NEED_SILU, parse

Routing = Literal["even", "skewed", "stray"]


class ExpertLayerProblem(Problem, kw_only=True):
    operation = ExpertLayer
    _reads_python = True
    _operands = "x", "up"

    dtype: str | Dtypes  # a is x's, b the experts', d the biases' and e the result's
    tokens: Size
    hidden: Size
    intermediate: Size
    experts: Size
    top_k: Size
    activation: Spelling | None = None
    biases: list[Literal["up", "down"]] = []
    layout: str = PLAIN_LAYOUT  # of x, both weights and the result
    format: Spelt = None  # of both weights
    activations: Literal["fp8", "int8"] | None = None
    routing: Routing = "even"
    ids_dtype: Literal["int32", "int64"] = "int64"
    weights_dtype: str = "float32"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.layout = settled_layout(self.layout, self.format)

    def build(self, arrays: Arrays) -> ExpertLayer:
        types = Dtypes(self.dtype) if isinstance(self.dtype, str) else self.dtype
        a = dtype_name(types.a)
        b, e, d = (dtype_name(each or a) for each in (types.b, types.e, types.d))
        x_order, weight_order, y_order = matrix_orders(self.layout)
        activation = SWIGLU if self.activation is None else self.activation
        wide = self.intermediate * (2 if parse(activation).gate else 1)

        def experts(name: str, k: int, n: int) -> Any:
            shape, order = [self.experts, k, n], [0, *(1 + axis for axis in weight_order)]
            scale = scale_of_weights(b, k)
            if self.format:
                check_no_dtype_of_b(self.dtype)
                return quantized_input(
                    arrays, name, self.format, a, shape, order, weights=True, size=scale
                )
            if not is_integer(b):
                return arrays.input(name, b, shape, order, scale=scale)
            codes = arrays.input(name, b, shape, order)
            return codes, arrays.input(f"{name}_scale", "float32", [shape[0], 1, n], scale=scale)

        x = arrays.input("x", a, [self.tokens, self.hidden], x_order)
        up, down = experts("up", self.hidden, wide), experts("down", self.intermediate, self.hidden)
        choices = [self.tokens, self.top_k]
        chosen = _Ids(self.routing, self.tokens, self.top_k, self.experts)
        ids = arrays.input("ids", self.ids_dtype, choices, values=chosen)
        weights = arrays.input("weights", dtype_name(self.weights_dtype), choices)
        biases = {
            f"{name}_bias": arrays.input(f"{name}_bias", d, [self.experts, n])
            for name, n in (("up", wide), ("down", self.hidden))
            if name in self.biases
        }
        out = arrays.output("y", e, [self.tokens, self.hidden], y_order)
        options = {"activation": activation, "activations": self.activations, "out": out}
        return ExpertLayer(x, up, down, ids, weights, **options, **biases)

    @classmethod
    def sample(cls, draw: Draw) -> Self:
        a = draw.choice([*HALVES * 3, "float32", "float32", "float64"] if draw.aligned else FLOATS)
        dtype = Dtypes(a, "int8" if a in HALVES and draw.chance(0.25) else None)
        dtype.e, dtype.d = (draw.choice(FLOATS) if draw.chance(0.15) else None for _ in range(2))
        long, short = draw.depth(), draw.extent()
        hidden, intermediate = (long, short) if draw.chance(0.5) else (short, long)
        return cls(
            dtype=dtype if dtype != Dtypes(a) else a,
            tokens=draw.choice([1, 1, 2, 5]) if draw.chance(0.3) else draw.rows(),
            hidden=hidden,
            intermediate=intermediate,
            experts=0 if draw.chance(0.02) else draw.integer(1, 4 if draw.large else 12),
            top_k=0 if draw.chance(0.02) else draw.integer(1, 2 if draw.large else 4),
            activation=_sample_activation(draw),
            biases=draw.choice([[], [], ["up", "down"], ["up", "down"], ["up"], ["down"]]),
            layout=sample_layout(draw),
            routing=draw.choice(["even", "skewed", "stray"]),
            ids_dtype=draw.choice(["int32", "int64"]),
            weights_dtype=draw.choice(["float32", a, draw.choice(FLOATS)]),
        )

    def _using(self, draw: Draw, dtypes: Sequence[str], activations: Sequence[str]) -> Self:
        changes: dict[str, Any] = {}
        if dtypes and (not activations or draw.chance(0.7)):
            new, usual = draw.choice(dtypes), draw.choice(FLOATS)
            a, b = draw.choice([(new, new), (new, new), (usual, new)])
            changes["dtype"] = Dtypes(a, b, draw.choice([None, "float32", *HALVES]), usual)
        if activations and ("dtype" not in changes or draw.chance(0.5)):
            name, gate = draw.choice(activations), draw.choice(["halves", "interleaved", None])
            changes["activation"] = ["gated", name, gate] if gate else name
        return msgspec.structs.replace(self, **changes)

    def _in_format(self, draw: Draw, formats: Sequence[str]) -> Self:
        name, tokens = draw.choice(formats), sample_tokens(draw)
        usual = "fp8" if name == "fp8" else "int8"
        return msgspec.structs.replace(
            self,
            format=sample_format(draw, name),
            activations=draw.choice([None, None, None, usual, usual, draw.choice(["fp8", "int8"])]),
            dtype=tokens
            if isinstance(self.dtype, str)
            else Dtypes(tokens, None, self.dtype.e, self.dtype.d),
            hidden=sample_depth(draw, self.hidden),
            intermediate=sample_depth(draw, self.intermediate),
            layout="RCR" if draw.chance(0.9 if draw.aligned else 0.6) else self.layout,
        )


@dataclass(frozen=True)
class _Ids:
    """Made only when an array is, since most problems are only described."""

    routing: Routing
    tokens: int
    top_k: int
    experts: int

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        random, count = np.random.default_rng(0), max(self.experts, 1)
        shape = self.tokens, self.top_k
        if self.routing == "stray":
            return random.integers(-2, count + 2, shape).astype(dtype)
        # Distinct, as a router's are, if there are enough.
        ids = np.sort(random.integers(0, max(count - self.top_k, 0) + 1, shape))
        ids += np.arange(self.top_k) + random.integers(0, count, (self.tokens, 1))
        if self.routing == "skewed":
            ids[::2] -= ids[::2, :1]
        return np.asarray(ids % count, dtype)


def _sample_activation(draw: Draw) -> Spelling | None:
    if draw.chance(0.3):
        return None
    op = draw.choice(["silu", "silu", *ACTIVATIONS])
    gate = draw.choice(["halves", "halves", "interleaved", "interleaved", None])
    words: list[str | float] = ["gated", op, gate] if gate else [op]
    allowed = [
        name
        for name in MODIFIERS
        if (gate or name not in NEED_A_GATE) and (op == "silu" or name not in NEED_SILU)
    ]
    for name in draw.shuffled(allowed)[: draw.choice([0, 0, 1, 2, 3])]:
        words += [name, *(draw.choice([0.25, 0.75, 1.702]) for _ in MODIFIERS[name])]
    return words
