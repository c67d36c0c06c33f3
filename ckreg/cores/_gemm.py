"""An operation lowered to groups of batched GEMMs, which is all that the tile cores know."""

import dataclasses
import itertools
import math
import struct
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Generic, Literal, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from ckreg.contracts._elementwise import Step, without_unread
from ckreg.cores._codes import DTYPES, GATES, OPS, code_of
from ckreg.formats._format import Format
from ckreg.memory._driver import ordinal
from ckreg.memory._dtypes import ITEMSIZE
from ckreg.memory._tensor import Tensor

ABI_VERSION = 1
BATCH, M, N, K = range(4)
EXACT_DEPTH = 2**16  # int8 products that int32 can sum, with room for a share to be rounded up
CHEAP_ACTIVATIONS = "relu", "silu", "fast_gelu"  # which a CUDA core applies in its registers

Integers = NDArray[np.int64]
Answer = TypeVar("Answer")


class _kept(Generic[Answer]):
    """A cached property. Python 3.11's takes a lock, which a fork could copy while it is held."""

    def __init__(self, function: Callable[["Gemm"], Answer]) -> None:
        self._function = function

    def __get__(self, gemm: "Gemm", owner: type) -> Answer:
        answer = vars(gemm)[self._function.__name__] = self._function(gemm)
        return answer


class Work(NamedTuple):
    """For each group: how many GEMMs, and their sizes."""

    batches: Integers
    m: Integers
    n: Integers
    k: Integers


class Signature(NamedTuple):
    """The names in a problem, without its sizes."""

    dtypes: tuple[str, ...]
    a_steps: tuple[str, ...]
    b_steps: tuple[str, ...]
    epilogue: tuple[str, ...]
    gate: str | None
    a_format: str | None
    b_format: str | None


@dataclass(frozen=True, eq=False)
class Gemm:
    """Each of the axes batch, M, N and K holds one or more modes, the fastest first. A group's
    tensors are the members of A, the members of B, the Ds and E. For those of a quantized operand,
    see Format in problem.h."""

    tensors: tuple[Tensor, ...]  # the argument's inputs, then its outputs
    slots: Integers  # [group, tensor]: its place in `tensors`
    ranks: tuple[int, int, int, int]
    extents: Integers  # [group, mode]
    strides: Integers  # [group, tensor, mode]; zero where the extent is one
    epilogue: tuple[Step, ...]
    k_batch: int
    a_steps: tuple[Step, ...] = ()
    b_steps: tuple[Step, ...] = ()
    # Set when the batches share the rows of M among them, in a way known only at launch. A launch
    # is then reused with another extent of M, so nothing else here may depend on that extent.
    ragged: bool = False
    # Set when they share K in that way, and each has an E of its own.
    ragged_k: bool = False
    # With a gate, N counts B's columns and E has half as many. See Header in problem.h.
    gate: Literal["halves", "interleaved"] | None = None
    # Set when B is never read and counts as 1: E is A, summed over K. Only a direct core gets it.
    b_is_one: bool = False
    # Set when the family's kernels take batches and any rank, so that modes may change their axis.
    any_rank: bool = False
    # Set when the family's kernels may round A to int8, which only changes the expected time.
    may_round: bool = False
    # For the family's own scheduler: numbers, and tensors whose addresses follow the groups'.
    family_words: tuple[int, ...] = ()
    family_slots: tuple[int, ...] = ()

    @property
    def b(self) -> int:
        """The place of B's first member among a group's tensors. A's is 0 and E's is -1."""
        return len(self.a_steps) + 1

    @property
    def first_d(self) -> int:
        return self.b + len(self.b_steps) + 1

    @property
    def device(self) -> str:
        return self.tensors[0].device

    @_kept
    def dtypes(self) -> tuple[str, ...]:
        return tuple(self.tensors[slot].dtype for slot in self.slots[0])

    @_kept
    def a_format(self) -> Format | None:
        return _format(self.a_steps)

    @_kept
    def b_format(self) -> Format | None:
        return _format(self.b_steps)

    @property
    def multiplied_as(self) -> str:
        """The dtype to which the operands may be rounded once they are combined or dequantized."""
        return multiplied_as(self.signature)

    @_kept
    def signature(self) -> Signature:
        a, b, e = (
            tuple(s.op for s in each) for each in (self.a_steps, self.b_steps, self.epilogue)
        )
        a_format, b_format = (f.name if f else None for f in (self.a_format, self.b_format))
        return Signature(self.dtypes, a, b, e, self.gate, a_format, b_format)

    @_kept
    def addresses(self) -> Integers:
        return np.array([tensor.address for tensor in self.tensors], np.int64)[self.slots]

    def element_bytes(self, place: int) -> float:
        """Of the tensor there. A quantized operand's include its share of the scales and zeros."""
        if not (format := {0: self.a_format, self.b: self.b_format}.get(place)):
            return ITEMSIZE[self.dtypes[place]]
        of_a_block = ITEMSIZE[self.dtypes[place + 1]] + format.has_zeros
        return 1 / format.per_byte + of_a_block / math.prod(format.block)

    def tensor(self, group: int, place: int) -> Tensor:
        slot: int = self.slots[group, place]
        return self.tensors[slot]

    def modes(self, axis: int) -> slice:
        return slice(sum(self.ranks[:axis]), sum(self.ranks[: axis + 1]))

    @_kept
    def work(self) -> Work:
        """When ragged, the expected work if rows fall on the batches at random."""
        batches, m, n, k = (self.extents[:, self.modes(axis)].prod(axis=1) for axis in range(4))
        if self.ragged:
            busy = np.ceil(batches * (1 - (1 - 1 / np.maximum(batches, 1)) ** m)).astype(np.int64)
            batches, m = busy, -(-m // np.maximum(busy, 1))
        if self.ragged_k:
            k = -(-k // batches.clip(1))
        return Work(batches, m, n, k)

    @property
    def folds(self) -> bool:
        """Whether the epilogue comes to a scale and a bias, then at most one cheap activation."""
        ops = [step.op for step in self.epilogue]
        if ops and ops[-1] in CHEAP_ACTIVATIONS:
            ops.pop()
        return all(op in OPS and OPS[op].kind == "affine" for op in ops)

    def varies_along(self, axis: int) -> bool:
        """Whether any D does."""
        return bool(self.strides[:, self.first_d : -1, self.modes(axis)].any())

    def as_run(self) -> Self:
        """Less the Ds that no step reads. And a floating-point result must not wrap as int32 sums
        do, so a long K is split: the cores add such splits in 64 bits."""
        gemm = self
        epilogue, read = without_unread(self.epilogue)
        if epilogue != self.epilogue:
            kept = [*range(self.first_d), *(self.first_d + i for i in read), -1]
            slots, strides = self.slots[:, kept], self.strides[:, kept]
            gemm = dataclasses.replace(self, epilogue=epilogue, slots=slots, strides=strides)
        if self.multiplied_as == "int8" and self.dtypes[-1] != "int32":
            k = int(self.extents[:, self.modes(K)].prod(axis=1).max())
            if (splits := -(-k // EXACT_DEPTH)) > self.k_batch:
                gemm = dataclasses.replace(gemm, k_batch=splits)
        return gemm

    def transposed(self) -> Self:
        """The same product with the parts of A and B, and so of M and N, exchanged."""
        count, modes = self.strides.shape[1:]
        tensor_order = [*range(self.b, self.first_d), *range(self.b), *range(self.first_d, count)]
        mode_order = [i for axis in (BATCH, N, M, K) for i in range(modes)[self.modes(axis)]]
        return dataclasses.replace(
            self,
            slots=self.slots[:, tensor_order],
            ranks=(self.ranks[BATCH], self.ranks[N], self.ranks[M], self.ranks[K]),
            extents=self.extents[:, mode_order],
            strides=self.strides[:, tensor_order][:, :, mode_order],
            a_steps=self.b_steps,
            b_steps=self.a_steps,
        )

    def address_order(self) -> list[int]:
        """Which of `tensors` a launch takes the addresses of."""
        return [*self.slots.ravel().tolist(), *self.family_slots]

    def encode(self) -> bytes:
        """The words that native/include/ckreg/problem.h reads."""
        groups, count, _ = self.strides.shape
        header = [
            *(ABI_VERSION, ordinal(self.device), self.k_batch, groups),
            *itertools.accumulate(self.ranks, initial=0),
            *(self.b, self.first_d - self.b, count - 1 - self.first_d, len(self.epilogue)),
            *(*self.family_words, 0, 0, 0, 0)[:4],
            *(code_of("gate", self.gate, GATES), self.ragged_k),
            *(code_of("dtype", dtype, DTYPES) for dtype in self.dtypes),
        ]
        steps = (
            struct.pack("=qdd", code_of("step", op, OPS), alpha, beta)
            for op, alpha, beta in self.a_steps + self.b_steps + self.epilogue
        )
        records = np.concatenate([self.extents[:, None], self.strides], axis=1)
        return b"".join([np.array(header, np.int64).tobytes(), *steps, records.tobytes()])


def _format(steps: Sequence[Step]) -> Format | None:
    if not steps or (name := steps[0].op.removeprefix("dequantize_")) == steps[0].op:
        return None
    return Format(name, (int(steps[0].alpha), int(steps[0].beta)), len(steps) > 1)


def multiplied_as(signature: Signature) -> str:
    if not signature.a_format:
        return signature.dtypes[0]
    return "bfloat16" if signature.dtypes[-1] == "bfloat16" else "float32"


def encode_product(dtypes: Sequence[str], axes: Sequence[Sequence[Sequence[int]]]) -> bytes:
    """As `Gemm.encode` on the CPU, for one product with no epilogue, in a tenth of the time. Each
    axis lists its modes, as an extent and then the strides of A, B and E."""
    starts, modes = [0], list[Sequence[int]]()
    for axis in axes:
        modes += axis or [(1, 0, 0, 0)]
        starts.append(len(modes))
    header = ABI_VERSION, -1, 1, 1, *starts, 1, 1, 0, 0, 0, 0, 0, 0, GATES[None].code, 0
    codes = [DTYPES[dtype].code for dtype in dtypes]
    words = *header, *codes, *itertools.chain(*zip(*modes, strict=True))
    return struct.pack(f"={len(words)}q", *words)


def once_for_each(function: Callable[[Gemm], Answer]) -> Callable[[Gemm], Answer]:
    """Every instance asks the same questions of one problem."""
    answers: weakref.WeakKeyDictionary[Gemm, Answer] = weakref.WeakKeyDictionary()

    @wraps(function)
    def remembering(gemm: Gemm) -> Answer:
        if gemm not in answers:
            answers[gemm] = function(gemm)
        return answers[gemm]

    return remembering
