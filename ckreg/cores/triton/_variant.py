"""What the Triton kernels are specialised on, and the table that holds everything else.

A variant fixes dtypes, ranks, steps and which axes are contiguous. Sizes, strides, addresses and
the steps' numbers are 64-bit words on the device:

    alpha, beta of each step | a record for each group | the family's schedule
    record: M, N, first partial sum | extent[modes] | for each tensor: address, stride[modes]
"""

import dataclasses
import itertools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from ckreg.contracts._elementwise import Step
from ckreg.cores._codes import DTYPES, OPS
from ckreg.cores._gemm import BATCH, Gemm, Integers, K, M, N
from ckreg.formats._format import Format
from ckreg.memory._dtypes import accumulator

if TYPE_CHECKING:
    from ckreg.cores.triton._params import TritonParams

VECTOR_BYTES = 16
PARTIAL_VECTOR = 4  # a row of partial sums is padded to a multiple of this
_GATE_RUNS = 16, 8, 1  # long enough for a vector of int8, or of a 16-bit type, if they divide
_EXTENTS = 3  # where they start in a record
_NARROW = 2**30  # below it, indices are 32-bit with room for a tile. Offsets never are


@dataclass(frozen=True)
class Axis:
    """How one tensor's elements lie along one axis. `extents` and `strides` are record words."""

    walk: Literal["constant", "unit", "strided"]
    vector: int  # elements that are contiguous and aligned together
    rank: int
    extents: int
    strides: int


@dataclass(frozen=True)
class Access:
    """One tensor: M by K, K by N or M by N. A member of a quantized B is N by K."""

    dtype: str
    address: int  # its word in a record
    alignment: int  # in elements, of each vector
    batch: Axis
    rows: Axis
    columns: Axis


@dataclass(frozen=True)
class Blocks:
    """How an operand is quantized."""

    name: str
    packing: int  # values in a byte
    rows: int
    depth: int  # zero for all of K, whose size is then no reason to compile again
    half_run: int  # as `Variant.gate_run`, if N takes each half of B's rows in turn


@dataclass(frozen=True)
class Chain:
    """A, B or E with its steps. A kernel can index a constant only through a method."""

    first: Access
    ops: tuple[str, ...]
    tensors: tuple[Access | None, ...]  # that the steps read
    numbers: int  # the word of the first step's alpha
    format: Blocks | None = None

    def steps(self) -> int:
        return len(self.ops)

    def op(self, step: int) -> str:
        return self.ops[step]

    def reads(self, step: int) -> bool:
        return self.tensors[step] is not None

    def tensor(self, member: int) -> Access | None:
        """`first`, and then what each step reads."""
        return (self.first, *self.tensors)[member]


@dataclass(frozen=True)
class Variant:
    tile_m: int
    tile_n: int
    tile_k: int
    operands: str  # the dtype that they are multiplied in
    watched: bool  # whether a tile with tiny operands is multiplied again, in float32
    accumulator: str
    finished: str  # the dtype of the epilogue
    index: str
    split: bool
    ragged: bool
    gate_run: int  # columns of the gate, which as many of `up` follow. Zero without a gate
    first_record: int
    record_words: int
    a: Chain
    b: Chain
    e: Chain


def arranged(gemm: Gemm) -> Gemm:
    """The same product, in the form that the kernels take."""
    return _halves_side_by_side(_scaled_after(gemm))


def _scaled_after(gemm: Gemm) -> Gemm:
    """Scales of B that are constant along K can multiply the sums instead, as the first Ds."""
    scales = gemm.strides[:, gemm.b + 1 : gemm.first_d, gemm.modes(K)]
    may_be_empty = gemm.ragged_k or not gemm.work.k.all()  # and then no scale may reach the sum
    if {step.op for step in gemm.b_steps} != {"multiply"} or scales.any() or may_be_empty:
        return gemm
    return dataclasses.replace(gemm, b_steps=(), epilogue=gemm.b_steps + gemm.epilogue)


def _halves_side_by_side(gemm: Gemm) -> Gemm:
    """N becomes three modes that take a run of each half in turn, so that a tile has both."""
    if gemm.gate != "halves":
        return gemm
    mode = gemm.modes(N).start
    half = int(gemm.extents[0, mode]) // 2
    run = next(run for run in _GATE_RUNS if half % run == 0)
    thrice = np.insert(np.arange(gemm.extents.shape[1]), mode, [mode, mode])
    extents, strides = gemm.extents[:, thrice], gemm.strides[:, :, thrice]
    extents[:, mode : mode + 3] = run, 2, half // run
    strides[:, :-1, mode : mode + 3] *= 1, half, run
    strides[:, -1, mode : mode + 3] *= 1, run, 2 * run  # E's columns stay in their order
    ranks = gemm.ranks[BATCH], gemm.ranks[M], 3, gemm.ranks[K]
    return dataclasses.replace(gemm, ranks=ranks, extents=extents, strides=strides)


def _gate_run(gemm: Gemm) -> int:
    return int(gemm.extents[0, gemm.modes(N).start]) if gemm.gate == "halves" else 1


def cut_axis(gemm: Gemm) -> int | None:
    """The axis that the offsets cut, where no vector can be known to be whole."""
    return M if gemm.ragged else K if gemm.ragged_k else None


def vector_axis(
    gemm: Gemm, place: int, axes: tuple[int, int], group: int | None = None
) -> int | None:
    """The axis along which a tensor is whole, aligned vectors, in one group or in all."""
    chosen = slice(None) if group is None else slice(group, group + 1)
    extents, strides = gemm.extents[chosen], gemm.strides[chosen, place]
    read = np.concatenate([extents[:, gemm.modes(axis)] for axis in axes], axis=1).all(axis=1)
    extents, strides = extents[read], strides[read]
    if format := {0: gemm.a_format, gemm.b: gemm.b_format}.get(place):
        extents[:, gemm.modes(K)] //= format.per_byte
    length = VECTOR_BYTES // DTYPES[gemm.dtypes[place]].size
    if (gemm.addresses[chosen, place][read] % VECTOR_BYTES).any():
        return None
    if gemm.gate == "interleaved" and place in (-1, gemm.slots.shape[1] - 1):
        extents[:, gemm.modes(N)] //= 2
    for axis in axes:
        mode = gemm.modes(axis).start
        whole = (strides[:, mode] == 1).all() and not (extents[:, mode] % length).any()
        aligned = not (np.delete(strides, mode, axis=1) % length).any()
        if whole and aligned and axis != cut_axis(gemm):
            return axis
    return None


def variant(gemm: Gemm, params: "TritonParams", tiles: int, split: bool, flushes: bool) -> Variant:
    """If the matrix instructions take subnormal values for zero, float32's are used instead: for
    float16 always, since most weights hold some, and for bfloat16 where a tile does."""
    a, e = gemm.multiplied_as, gemm.dtypes[-1]
    operands = "float32" if flushes and a == "float16" else a
    count, modes = gemm.strides.shape[1:]
    a_words, b_words, e_words = (2 * len(s) for s in (gemm.a_steps, gemm.b_steps, gemm.epilogue))
    largest = max(tiles * params.tile_m, _sizes(gemm).max())
    if gemm.a_format:
        a_chain = _quantized(gemm, 0, M, gemm.a_format)
    else:
        a_chain = _chain(gemm, 0, (M, K), gemm.a_steps, 1, 0)
    if gemm.b_format:
        b_chain = _quantized(gemm, gemm.b, N, gemm.b_format)
    else:
        b_chain = _chain(gemm, gemm.b, (K, N), gemm.b_steps, gemm.b + 1, a_words)
    return Variant(
        tile_m=params.tile_m,
        tile_n=params.tile_n,
        tile_k=params.tile_k // (2 if DTYPES[operands].size > 2 else 1),
        operands=operands,
        watched=flushes and a == "bfloat16",
        accumulator=accumulator(a, a),
        finished="float64" if a == "int8" and e != "int32" else accumulator(a, a),
        index="int32" if largest < _NARROW else "int64",
        split=split,
        ragged=gemm.ragged,
        gate_run=_gate_run(gemm) if gemm.gate else 0,
        first_record=a_words + b_words + e_words,
        record_words=_EXTENTS + modes + count * (1 + modes),
        a=a_chain,
        b=b_chain,
        e=_chain(gemm, count - 1, (M, N), gemm.epilogue, gemm.first_d, a_words + b_words),
    )


def _chain(
    gemm: Gemm, place: int, axes: tuple[int, int], steps: tuple[Step, ...], read: int, numbers: int
) -> Chain:
    """`read` is the place of the first tensor that a step reads."""
    later = (_access(gemm, each, axes, may_be_thin=True) for each in itertools.count(read))
    tensors = tuple(next(later) if OPS[step.op].reads_tensor else None for step in steps)
    first = _access(gemm, place, axes, may_be_thin=False)
    return Chain(first, tuple(step.op for step in steps), tensors, numbers)


def _quantized(gemm: Gemm, place: int, rows: int, format: Format) -> Chain:
    def of_blocks(member: int) -> Access:
        """Indexed by block. The first mode of an axis has the stride of the whole."""
        address = _address(gemm, member)
        modes = (gemm.modes(axis).start for axis in (BATCH, rows, K))
        axes = (Axis("strided", 1, 1, _EXTENTS + mode, address + 1 + mode) for mode in modes)
        return Access(gemm.dtypes[member], address, 1, *axes)

    steps = gemm.b_steps if place else gemm.a_steps
    others = tuple(of_blocks(place + 1 + step) for step in range(len(steps)))
    depth = 0 if format.name == "int8" else format.block[1]
    half_run = _gate_run(gemm) if rows == N and gemm.gate == "halves" else 0
    blocks = Blocks(format.name, format.per_byte, format.block[0], depth, half_run)
    values = _access(gemm, place, (rows, K), may_be_thin=False)
    return Chain(values, tuple(step.op for step in steps), others, 0, blocks)


def _address(gemm: Gemm, place: int) -> int:
    return int(_EXTENTS + gemm.extents.shape[1] * (place + 1) + place)


def _access(gemm: Gemm, place: int, axes: tuple[int, int], may_be_thin: bool) -> Access:
    """A tensor that `may_be_thin` is loaded as one row or column where it is broadcast."""
    address = _address(gemm, place)
    along = vector_axis(gemm, place, axes[::-1])
    length = 1 if along is None else VECTOR_BYTES // DTYPES[gemm.dtypes[place]].size

    def axis(which: int) -> Axis:
        modes, rank = gemm.modes(which), gemm.ranks[which]
        strides, extents = gemm.strides[:, place, modes], gemm.extents[:, modes]
        walk: Literal["constant", "unit", "strided"] = "strided"
        if which != along and may_be_thin and not strides.any():
            walk = "constant"
        elif which != BATCH and along in (None, which) and rank == 1:
            walk = "unit" if strides.any() and (strides == 1)[extents > 1].all() else walk
        vector = length if which == along else 1
        return Axis(walk, vector, rank, _EXTENTS + modes.start, address + 1 + modes.start)

    return Access(gemm.dtypes[place], address, length, axis(BATCH), *map(axis, axes))


def _sizes(gemm: Gemm) -> Integers:
    """[group, axis]"""
    return np.stack([gemm.extents[:, gemm.modes(axis)].prod(axis=1) for axis in range(4)], axis=1)


class Table:
    """The words of a problem, less its addresses and its schedule."""

    def __init__(self, gemm: Gemm) -> None:
        sizes = _sizes(gemm)
        self.longest_k = int(sizes[:, K].max())
        batches = 1 if gemm.ragged else sizes[:, BATCH]
        sums = batches * sizes[:, M] * (-(-sizes[:, N] // PARTIAL_VECTOR) * PARTIAL_VECTOR)
        self.partial_sums = int(sums.sum())  # of one split
        steps = gemm.a_steps + gemm.b_steps + gemm.epilogue
        self._numbers = np.array([step[1:] for step in steps], np.float64).view(np.int64).ravel()
        self._heads = np.column_stack([sizes[:, M:K], sums.cumsum() - sums, gemm.extents])
        self._strides, self._slots = gemm.strides, gemm.slots

    def words(self, addresses: list[int]) -> list[int]:
        starts = np.array(addresses, np.int64)[self._slots]
        tensors = np.concatenate([starts[:, :, None], self._strides], axis=2)
        records = np.concatenate([self._heads, tensors.reshape(len(starts), -1)], axis=1)
        return [*self._numbers.tolist(), *records.ravel().tolist()]
