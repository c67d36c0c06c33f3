"""What a tile core declares that it takes. All else is refused before its own rules run."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ckreg.cores._gemm import BATCH, Gemm, Signature, multiplied_as

Layout = Literal["groups", "batches", "modes", "ragged", "ragged_k", "family_tensors"]

# How to tell that a problem has each layout, and what a core without it needs.
_LAYOUTS: dict[Layout, tuple[Callable[[Gemm], bool], str]] = {
    "ragged": (lambda gemm: gemm.ragged, "rows that no offsets cut"),
    "ragged_k": (lambda gemm: gemm.ragged_k, "a K that no offsets cut"),
    "family_tensors": (lambda gemm: bool(gemm.family_slots), "tiles that no tensor places"),
    "groups": (lambda gemm: len(gemm.extents) > 1, "one group"),
    "modes": (lambda gemm: gemm.ranks != (1, 1, 1, 1), "plain matrices"),
    "batches": (lambda gemm: bool((gemm.extents[:, gemm.modes(BATCH)] != 1).any()), "no batch"),
}


class Dtypes(NamedTuple):
    """Those that go with one dtype of A. `members` are the later ones of A and of B."""

    b: tuple[str, ...]
    members: tuple[str, ...]
    d: tuple[str, ...]
    e: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Capabilities:
    dtypes: Mapping[str, Dtypes]  # by A's
    a_steps: tuple[str, ...]
    b_steps: tuple[str, ...]
    epilogue: tuple[str, ...]
    last_step: tuple[str, ...]  # further activations, which can only end the epilogue
    gates: tuple[str, ...]
    layouts: tuple[Layout, ...]  # beyond one product of two matrices
    split_k: bool
    # With a quantized A, `dtypes` must list what the operands are multiplied as.
    a_formats: tuple[str, ...] = ()
    b_formats: tuple[str, ...] = ()

    def refusal(self, gemm: Gemm) -> str | None:
        if reason := _signature_refusal(self, gemm.signature):
            return reason
        for found, needed in _unlisted_layouts(self):
            if found(gemm):
                return f"this core is for problems with {needed}"
        if gemm.k_batch > 1 and not self.split_k:
            return f"k_batch must be 1, and it is {gemm.k_batch}"
        return None


# Lists that several cores share. They are spelt out, so that no new name joins one unasked.
HALVES = "float16", "bfloat16"
FLOATS = *HALVES, "float32", "float64"
INTEGERS = "int8", "int32"
COMBINATIONS = "add", "multiply", "bilinear"
AFFINE = *COMBINATIONS, "scale"
STEPS = *AFFINE, "relu", "silu", "gelu", "fast_gelu"
INTEGER_STEPS = *AFFINE, "relu"  # all that an int32 result can have
GATES = "halves", "interleaved"
FORMATS = "int8", "fp8", "mxfp4", "int4"
LAYOUTS: tuple[Layout, ...] = "groups", "batches", "modes", "ragged", "ragged_k", "family_tensors"


def floating(b: tuple[str, ...], e: tuple[str, ...] = FLOATS) -> Dtypes:
    return Dtypes(b, members=(*FLOATS, "int8"), d=FLOATS + INTEGERS, e=e)


PRODUCTS = {
    "float16": floating(b=("float16", "int8")),
    "bfloat16": floating(b=("bfloat16", "int8")),
    "float32": floating(b=("float32",)),
    "float64": floating(b=("float64",)),
    "int8": Dtypes(b=("int8",), members=(), d=INTEGERS, e=(*FLOATS, "int32")),
}


def general(*a_dtypes: str) -> Capabilities:
    """Of a core that has a general loader and a general epilogue."""
    return Capabilities(
        dtypes={a: PRODUCTS[a] for a in a_dtypes},
        a_steps=COMBINATIONS,
        b_steps=COMBINATIONS,
        epilogue=STEPS,
        last_step=(),
        gates=GATES,
        layouts=LAYOUTS,
        split_k=True,
    )


@functools.cache
def _unlisted_layouts(core: Capabilities) -> list[tuple[Callable[[Gemm], bool], str]]:
    return [test for layout, test in _LAYOUTS.items() if layout not in core.layouts]


@functools.lru_cache(maxsize=4096)
def _signature_refusal(core: Capabilities, signature: Signature) -> str | None:
    dtypes, a_steps, b_steps, epilogue, gate, a_format, b_format = signature
    b, first_d = len(a_steps) + 1, len(a_steps) + len(b_steps) + 2
    a = multiplied_as(signature)
    if reason := (
        _format_refusal("b", b_format, core.b_formats)
        or _format_refusal("a", a_format, core.a_formats)
        or _unlisted("the type of a's products" if a_format else "a", [a], [*core.dtypes])
    ):
        return reason
    taken = core.dtypes[a]
    # The members and steps of a quantized operand are those of its format.
    a_members, b_members = dtypes[1:b], dtypes[b + 1 : first_d]
    if a_format:
        a_members = a_steps = ()
    if b_format:
        b_members = b_steps = ()
    return (
        _unlisted("b", [] if b_format else [dtypes[b]], taken.b)
        or _combination_refusal("a", a_steps, core.a_steps if taken.members else ())
        or _combination_refusal("b", b_steps, core.b_steps if taken.members else ())
        or _unlisted("a later member of a", a_members, taken.members)
        or _unlisted("a later member of b", b_members, taken.members)
        or _unlisted("each of ds", dtypes[first_d:-1], taken.d)
        or _unlisted("the result", dtypes[-1:], taken.e)
        or _epilogue_refusal(core, epilogue)
        or _unlisted("a step of an int32 result", epilogue * (dtypes[-1] == "int32"), INTEGER_STEPS)
        or _unlisted("the gate", [gate or "absent"], ["absent", *core.gates])
    )


def _format_refusal(side: str, format: str | None, listed: Sequence[str]) -> str | None:
    if format and not listed:
        return f"{side} must not be quantized, and it is {format}"
    return _unlisted(f"the format of {side}", [format] if format else [], listed)


def _combination_refusal(side: str, steps: Sequence[str], listed: Sequence[str]) -> str | None:
    if steps and not listed:
        return f"{side} must be one tensor, and it is {len(steps) + 1}"
    reason = _unlisted(f"{side}_op", steps, listed)
    return reason and reason.replace("bilinear", "add_scale")  # as a caller spells it


def _epilogue_refusal(core: Capabilities, steps: Sequence[str]) -> str | None:
    if not core.last_step:
        return _unlisted("an epilogue step", steps, core.epilogue)
    for place, step in enumerate(steps, start=1):
        if step not in core.epilogue and (step not in core.last_step or place < len(steps)):
            return (
                f"step {place} of {len(steps)} is {step}; an activation must be "
                f"{_either(core.last_step)}, and be the epilogue's last step"
            )
    return None


def _unlisted(what: str, names: Sequence[str], listed: Sequence[str]) -> str | None:
    name = next((name for name in names if name not in listed), None)
    return None if name is None else f"{what} must be {_either(listed)}, and it is {name}"


def _either(names: Sequence[str]) -> str:
    *others, last = names or ["absent"]
    return f"{', '.join(others)} or {last}" if others else last
