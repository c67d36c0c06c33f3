"""The fields that the descriptions of the operations share."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self

import msgspec

from ckreg._errors import ArgumentError
from ckreg.contracts._activations import is_activation
from ckreg.contracts._arrays import Arrays, Size
from ckreg.contracts._draw import Draw
from ckreg.contracts._elementwise import Step
from ckreg.contracts._problem import Problem
from ckreg.files._reader import MOST_VALUES
from ckreg.memory._dtypes import COMPLEX, FLOATS, HALVES, PARTS, dtype_name, is_integer
from ckreg.operations._quantization import (
    PLAIN_LAYOUT,
    Spelt,
    quantized_input,
    sample_depth,
    sample_format,
    sample_tokens,
    settled_layout,
)

Spelling = str | list[str | float]  # relu, or [scale, 0.5]
GroupCount = Annotated[int, msgspec.Meta(ge=1, le=MOST_VALUES)]


class Dtypes(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    a: str
    b: str | None = None  # a's
    e: str | None = None  # a's, or int32 for int8, or b's if that is complex
    d: str | None = None  # e's


class Operand(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """A tensor that broadcasts to another. It varies along `axes`, listed the slowest first."""

    axes: str
    dtype: str | None = None


class Types(NamedTuple):
    a: str
    b: str
    d: str
    e: str


class Shaped(NamedTuple):
    dtype: str
    shape: list[int]
    order: list[int]


class ProductProblem(Problem, kw_only=True):
    _reads_python = True

    dtype: str | Dtypes
    epilogue: list[Spelling] | str = []
    ds: list[Operand | str] | None = None  # by default, a bias for each step that reads a tensor
    k_batch: int = 1
    in_place: bool = False  # the first D is the result's own memory

    def types(self) -> Types:
        given = Dtypes(self.dtype) if isinstance(self.dtype, str) else self.dtype
        a, b = dtype_name(given.a), dtype_name(given.b or given.a)
        e = dtype_name(given.e or (b if b in COMPLEX else "int32" if is_integer(a) else a))
        d = dtype_name(given.d or ("int32" if is_integer(a) else e))
        return Types(a, b, d, e)

    def _using(self, draw: Draw, dtypes: Sequence[str], activations: Sequence[str]) -> Self:
        changes: dict[str, Any] = {}
        if draw.chance(0.3):
            changes |= {"epilogue": [], "ds": None, "in_place": False, "k_batch": 1}
        if dtypes and (not activations or draw.chance(0.7)):
            new, other, usual = draw.choice(dtypes), draw.choice(dtypes), draw.choice(FLOATS)
            if new in COMPLEX:
                return self._in_complex(draw, new)
            a, b = draw.choice([*[(new, new)] * 3, (new, other), (usual, new), (new, usual)])
            e = draw.choice([None, None, "float32", "float32", *HALVES, other])
            changes["dtype"] = Dtypes(usual, e=new) if draw.chance(0.1) else Dtypes(a, b, e)
        if activations and ("dtype" not in changes or draw.chance(0.5)):
            steps, name = list(changes.get("epilogue", self.steps())), draw.choice(activations)
            if steps and isinstance(gate := steps[-1], list) and gate[0] == "gated":
                changes["epilogue"] = [*steps[:-1], ["gated", name, gate[2]]]
            else:
                changes["epilogue"] = [*(s for s in steps if not is_activation(s)), name]
        return msgspec.structs.replace(self, **changes)

    def _in_complex(self, draw: Draw, whole: str) -> Self:
        part = PARTS[whole]
        dtype = draw.choice([*[Dtypes(whole)] * 3, Dtypes(whole, part), Dtypes(part, whole)])
        steps = [step for step in self.steps() if not is_activation(step)]
        ds = self.ds and [d if isinstance(d, str) else Operand(d.axes, part) for d in self.ds]
        return msgspec.structs.replace(self, dtype=dtype, epilogue=steps, ds=ds, k_batch=1)

    def options(self) -> dict[str, Any]:
        return {"epilogue": self.steps(), "k_batch": self.k_batch}

    def steps(self) -> list[Spelling]:
        return [self.epilogue] if isinstance(self.epilogue, str) else self.epilogue

    def d_operands(self, bias: str) -> Sequence[Operand | str]:
        count = sum(map(_reads_tensor, self.steps()))
        operands = [bias] * count if self.ds is None else self.ds
        if self.in_place and not operands:
            raise ArgumentError("in_place needs an epilogue step that reads a D")
        return operands

    def result_and_ds(
        self, arrays: Arrays, e: Shaped, ds: Sequence[Shaped]
    ) -> tuple[Any, list[Any]]:
        if self.in_place and self.ds and (ds[0].dtype, ds[0].shape) != (e.dtype, e.shape):
            raise ArgumentError(
                f"in_place makes the first D the result, which is {e.dtype} of shape {e.shape}, "
                f"but ds makes it {ds[0].dtype} of shape {ds[0].shape}"
            )
        out = arrays.output("e", *e, also_read=self.in_place)
        return out, [
            out if self.in_place and i == 0 else arrays.input(f"d{i}", *d) for i, d in enumerate(ds)
        ]


class MatrixProblem(ProductProblem, kw_only=True):
    """What the two grouped GEMMs share."""

    m: Size | list[Size]  # the rows of each group
    n: Size | list[Size]
    k: Size | list[Size]
    layout: str = PLAIN_LAYOUT
    format: Spelt = None  # of B
    a_format: Spelt = None  # with one, `dtype` is the result's

    def __post_init__(self) -> None:
        super().__post_init__()
        self.layout = settled_layout(self.layout, self.format)

    def operand(self, arrays: Arrays, name: Literal["a", "b"], matrices: Shaped) -> Any:
        format = self.a_format if name == "a" else self.format
        if not format:
            return arrays.input(name, *matrices)
        check_no_dtype_of_b(self.dtype)
        return quantized_input(arrays, name, format, *matrices, weights=name == "b")

    def _in_format(self, draw: Draw, formats: Sequence[str]) -> Self:
        name = draw.choice(formats)
        changes: dict[str, Any] = {"format": sample_format(draw, name)}
        if draw.chance(0.45 if name in ("fp8", "int8") else 0.15):
            own = name if name in ("fp8", "int8") and draw.chance(0.8) else draw.choice(formats)
            changes["a_format"] = sample_format(draw, own, weights=False)
        e = None if isinstance(self.dtype, str) else self.dtype.e
        changes["dtype"] = Dtypes(sample_tokens(draw), e=e) if e else sample_tokens(draw)
        depths = [sample_depth(draw, k) for k in per_group(None, k=self.k)[0]]
        changes["k"] = depths if isinstance(self.k, list) else depths[0]
        changes["layout"] = "RCR" if draw.chance(0.9 if draw.aligned else 0.6) else self.layout
        return msgspec.structs.replace(self, **changes)


def check_no_dtype_of_b(dtype: str | Dtypes) -> None:
    if isinstance(dtype, Dtypes) and dtype.b:
        raise ArgumentError("format says how the weights are stored, so dtype cannot have a b")


def _reads_tensor(step: Spelling) -> bool:
    return bool(step) and Step(str(step if isinstance(step, str) else step[0])).reads_tensor


def tidied(operand: Operand | str) -> Operand:
    operand = Operand(operand) if isinstance(operand, str) else operand
    return Operand(operand.axes.replace(" ", ""), operand.dtype)


def shaped(field: str, operand: Operand | str, dtype: str, sizes: Mapping[str, int]) -> Shaped:
    """An operand that broadcasts to a tensor with the axes `sizes`, less its leading ones."""
    operand = tidied(operand)
    axes = operand.axes
    if len(set(axes)) != len(axes) or not set(axes) <= set(sizes):
        letters = ", ".join(label for label in sizes if len(label) == 1)
        raise ArgumentError(f"{field} has the axes {axes[:60]!r}; allowed, each once: {letters}")
    labels = list(sizes)
    labels = labels[min(map(labels.index, axes), default=len(labels)) :]
    order = sorted(range(len(labels)), key=lambda axis: axes.find(labels[axis]))
    shape = [sizes[label] if label in axes else 1 for label in labels]
    return Shaped(dtype_name(operand.dtype) if operand.dtype else dtype, shape, order)


def matrix_orders(layout: str) -> list[list[int]]:
    """The order of the axes of A, B and E."""
    if len(layout) != 3 or not set(layout.upper()) <= set("RC"):
        raise ArgumentError(
            f"layout: {layout[:20].upper()!r} is not allowed; give R (row-major) or "
            "C (column-major) for each of A, B and E, such as RCR"
        )
    return [[0, 1] if letter == "R" else [1, 0] for letter in layout.upper()]


def per_group(groups: int | None, **sizes: int | list[int]) -> list[list[int]]:
    """Each size as a list with one value for each group."""
    counts = {name: len(size) for name, size in sizes.items() if isinstance(size, list)}
    if groups is not None:
        counts = {"groups": groups, **counts}
    first, count = next(iter(counts.items()), ("", 1))
    for name, other in counts.items():
        if not other:
            raise ArgumentError(f"{name}: the list is empty; a problem needs at least one group")
        if other != count:
            raise ArgumentError(f"{name} has {other} values, but {first} gives {count} groups")
    return [size if isinstance(size, list) else [size] * count for size in sizes.values()]


def sample_layout(draw: Draw) -> str:
    if draw.chance(0.8 if draw.aligned else 0.5):
        return draw.choice(["RCR", "RCR", "RRR", "RRR", "CRR"])
    return "".join(draw.choice("RC") for _ in range(3))


def sample_options(draw: Draw, bias: str, other_ds: Sequence[str]) -> dict[str, Any]:
    """Values for the fields of ProductProblem. The first of `other_ds` has the result's axes."""
    a = draw.choice([*HALVES * 3, "float32", "float32", "float64"] if draw.aligned else FLOATS)
    if not draw.deep and draw.chance(0.07):
        a = "int8"
    dtype = Dtypes(a, "int8" if a in HALVES and draw.chance(0.25) else None)
    if draw.chance(0.12):
        dtype.e = draw.choice(FLOATS)
    if draw.deep and dtype.e in HALVES:  # would round away the trace of the order of a sum
        dtype.e = None

    activations = ["relu"] if a == "int8" else ["relu", "silu", "fast_gelu", "fast_gelu", "gelu"]
    factors = [-2, 3] if a == "int8" else [-1.5, 0.25, 2]
    epilogue: list[Spelling] = []
    ds: list[Operand | str] = []
    if draw.chance(0.35):
        pass
    elif draw.chance(0.6 if draw.aligned else 0.3):
        ds += [bias] * draw.chance(0.75)
        epilogue += ["add"] * len(ds) + [draw.choice(activations)] * draw.chance(0.6)
    else:
        for _ in range(draw.integer(1, 4)):
            x, y = draw.choice(factors), draw.choice(factors)
            steps: list[Spelling] = ["add", "multiply", ["bilinear", x, y], ["scale", x]]
            epilogue.append(draw.choice([*steps, draw.choice(activations)]))
            if _reads_tensor(epilogue[-1]):
                axes = draw.choice([bias, *other_ds])
                types = ["int8", "int32"] if a == "int8" else [*FLOATS, "int8"]
                ds.append(Operand(axes, draw.choice(types)) if draw.chance(0.25) else axes)
    if in_place := bool(ds) and (a != "int8" or not dtype.e) and draw.chance(0.12):
        ds[0] = other_ds[0]
    return {
        "dtype": dtype if dtype.b or dtype.e else a,
        "epilogue": epilogue,
        "ds": ds or None,
        "k_batch": draw.k_batch(),
        "in_place": in_place,
    }
