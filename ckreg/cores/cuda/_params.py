"""Parameters of the CUDA tile cores in native/include/ckreg/cuda."""

import dataclasses
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ckreg.contracts._family import Params
from ckreg.contracts._targets import Target, card_for
from ckreg.cores._capabilities import (
    AFFINE,
    FLOATS,
    FORMATS,
    GATES,
    HALVES,
    LAYOUTS,
    STEPS,
    Capabilities,
    floating,
    general,
)
from ckreg.cores._codes import DTYPES
from ckreg.cores._gemm import CHEAP_ACTIVATIONS, Gemm, Integers, K, M, N, once_for_each
from ckreg.cores.cuda import _cost, _s8, _scales, _tma
from ckreg.cores.cuda._box import Box
from ckreg.cores.cuda._complex import ComplexTiles
from ckreg.cores.cuda._direct import Direct
from ckreg.cores.cuda._dmma import Dmma
from ckreg.cores.cuda._skinny import Skinny
from ckreg.memory._cards import Card

_PARAMETER_WORDS = 120  # of ProblemParameter in runtime.h
_RESERVED = 1024  # bytes of shared memory that CUDA takes for each block
_CHUNKS = "must be contiguous in aligned runs of 16 bytes"

# By the parameter `dtypes`.
_GATHER = {
    "half": general(*HALVES),
    "single": general(*HALVES, "float32"),
    "all": dataclasses.replace(general(*FLOATS, "int8"), a_formats=FORMATS, b_formats=FORMATS),
}
# By the parameter `b_type`.
_TMA = {
    b_type: Capabilities(
        dtypes={a: floating(b=(a if b_type == "same" else b_type,)) for a in HALVES},
        a_steps=(),
        b_steps=("multiply",),
        epilogue=STEPS,
        last_step=(),
        gates=GATES,
        layouts=LAYOUTS,
        split_k=True,
    )
    for b_type in ("same", "int8")
}
_TMA["quantized"] = dataclasses.replace(
    _TMA["same"],
    dtypes={a: floating(b=()) for a in HALVES},
    b_steps=(),
    layouts=("groups", "batches", "ragged", "family_tensors"),
    b_formats=("fp8", "mxfp4", "int4"),
)
_TMA["fp8"] = dataclasses.replace(
    _TMA["quantized"],
    dtypes={a: floating(b=()) for a in ("bfloat16", "float32")},
    a_formats=("fp8",),
    b_formats=("fp8",),
)
_PANELS = Capabilities(
    dtypes={a: floating(b=(a,)) for a in HALVES},
    a_steps=(),
    b_steps=(),
    epilogue=STEPS,
    last_step=(),
    gates=(),
    layouts=("batches", "modes"),
    split_k=False,
)
_STACKS = Capabilities(
    dtypes={a: floating(b=(a,), e=(a,)) for a in HALVES},
    a_steps=(),
    b_steps=(),
    epilogue=AFFINE,
    last_step=CHEAP_ACTIVATIONS,
    gates=(),
    layouts=("batches", "modes"),
    split_k=False,
)
_SMALL = dataclasses.replace(_STACKS, layouts=("groups",))


class Gather(Params, frozen=True, tag_field="core", tag="gather"):
    """All threads load a tile from any strides, then all multiply."""

    tile_m: Literal[32, 64, 128, 256]
    tile_n: Literal[64, 128, 256]
    stages: int  # steps of K in shared memory; all but one are prefetched
    blocks: int  # that share a multiprocessor, which caps the registers
    dtypes: Literal["half", "single", "all"]

    def refusal(self, gemm: Gemm) -> str | None:
        return _GATHER[self.dtypes].refusal(gemm)

    def dequantizes(self, gemm: Gemm) -> bool:
        """Whether the kernel for quantized operands runs it."""
        return self.dtypes == "all" and bool(gemm.b_format or _has_scaled_int8(gemm))

    def memory_refusal(self, gemm: Gemm, card: Card) -> str | None:
        """The other cores run only on Hopper, for whose shared memory they are compiled."""
        if (needed := self.shared_bytes(gemm)) <= card.shared_bytes:
            return None
        return f"it needs {needed:,} bytes of shared memory, and a block gets {card.shared_bytes:,}"

    def shared_bytes(self, gemm: Gemm) -> int:
        """At most. See GatherMemory in gather_core.cuh."""
        m, n, size = self.tile_m, self.tile_n, DTYPES[gemm.multiplied_as].size
        stages = self.stages * (max(m, 64) + n) * 128
        sums, results = m * (n + 1) * max(size, 4), m * (n + 8) * size
        tables = 8 * m + 48 * max(m, n) if self.dequantizes(gemm) else 16 * m + 24 * n
        return max(stages, sums, results) + 1536 + tables

    def arranged(self, gemm: Gemm, card: Card) -> Gemm:
        """The problem as this instance runs it."""
        return _split(gemm, self._tiling(gemm, card))

    def estimate(self, gemm: Gemm, target: Target) -> float:
        tiling = self._tiling(gemm, card_for(target, gemm.device))
        return _cost.gather(self, gemm, tiling, target.name)

    def _tiling(self, gemm: Gemm, card: Card) -> _cost.Tiling:
        step = 128 // DTYPES[gemm.multiplied_as].size
        fitting = (card.shared_bytes + _RESERVED) // (self.shared_bytes(gemm) + _RESERVED)
        blocks = min(self.blocks, max(fitting, 1))
        return _cost.Tiling(
            self.tile_m, self.tile_n, step, self.tile_m, 1, blocks, card.multiprocessors
        )


class Tma(Params, frozen=True, tag_field="core", tag="tma"):
    """Hopper's persistent kernel: the copy engine loads, and two warpgroups multiply."""

    tile_m: int
    tile_n: Literal[64, 128, 256]
    stages: int
    consumers: Literal["share", "alternate"]
    cluster: Literal[1, 2]
    blocks: Literal[1, 2]
    b_type: Literal["same", "int8", "quantized"]

    def refusal(self, gemm: Gemm) -> str | None:
        if self.b_type in ("quantized", "fp8") and not gemm.b_format:
            return "b must be quantized"
        if (
            reason := _TMA[self.b_type].refusal(gemm)
            or self.scales_refusal(gemm)
            or _tma.refusal(gemm)
        ):
            return reason
        if self.tile_m < _tma.BOX or self.b_type != "same":
            return _tma.said_of(gemm, 0, _tma.transposed(gemm, 0, M), "must be contiguous along K")
        return None

    def scales_refusal(self, gemm: Gemm) -> str | None:
        """The rules for the formats alone, which hold under a family's own loaders too."""
        return _scales.refusal(gemm)

    def arranged(self, gemm: Gemm, card: Card) -> Gemm:
        """The problem as this instance runs it."""
        return _split(_tma.boxed(gemm), self._tiling(gemm, card))

    def estimate(self, gemm: Gemm, target: Target) -> float:
        return _cost.tma(self, gemm, self._tiling(gemm, card_for(target, gemm.device)))

    def _tiling(self, gemm: Gemm, card: Card) -> _cost.Tiling:
        granule = 32 if gemm.ragged or len(gemm.extents) > 1 else min(self.tile_m, _tma.BOX)
        step = 64 if self.b_type in ("same", "int8") else _scales.STEP
        return _cost.Tiling(
            self.tile_m, self.tile_n, step, granule, self.cluster, self.blocks, card.multiprocessors
        )


class TmaS8(Tma, frozen=True, tag="tma_s8"):
    """The TMA kernel for int8 by int8."""

    b_type: Literal["same"]

    def refusal(self, gemm: Gemm) -> str | None:
        return _s8.refusal(gemm)

    def estimate(self, gemm: Gemm, target: Target) -> float:
        tiling = self._tiling(gemm, card_for(target, gemm.device))
        return _s8.seconds(gemm, tiling, in_turns=self.consumers == "alternate")

    def _tiling(self, gemm: Gemm, card: Card) -> _cost.Tiling:
        return super()._tiling(gemm, card)._replace(k=_s8.STEP)


class TmaFp8(Tma, frozen=True, tag="tma_fp8"):
    """The TMA kernel for fp8 by fp8, with scales for each block."""

    b_type: Literal["fp8"]  # type: ignore[assignment]

    def refusal(self, gemm: Gemm) -> str | None:
        return super().refusal(gemm) if gemm.a_format else "a must be quantized, as fp8"

    def scales_refusal(self, gemm: Gemm) -> str | None:
        return _scales.refusal(gemm) or _scales.fp8_refusal(gemm)


class Panels(Tma, frozen=True, tag="panels"):
    """Packs a panel of each operand, from any strides, for the TMA kernel to multiply."""

    b_type: Literal["same"]

    def refusal(self, gemm: Gemm) -> str | None:
        if reason := _PANELS.refusal(gemm) or _length_refusal(gemm):
            return reason
        _, m, n, k = (int(size[0]) for size in gemm.work)
        if not _tma.BOX < min(m, n) <= max(m, n) < 2**30:
            return f"M and N must be 65 to 2**30 to be cut into panels, and they are {m} and {n}"
        most = _cost.PANEL_BYTES // (2 * _tma.BOX)
        if not 0 < k <= most:
            return f"K must be 1 to {most} for a panel to fit its buffer, and it is {k}"
        return None

    def arranged(self, gemm: Gemm, card: Card) -> Gemm:
        _, *sizes = _cost.panels(gemm, self._tiling(gemm, card))
        return dataclasses.replace(gemm, family_words=tuple(map(int, sizes)))

    def estimate(self, gemm: Gemm, target: Target) -> float:
        return _cost.panels(gemm, self._tiling(gemm, card_for(target, gemm.device)))[0]


class Stacks(Params, frozen=True, tag_field="core", tag="stacks"):
    """Multiplies a small tile for each step along E's contiguous index, which B's is not."""

    stages: int

    def refusal(self, gemm: Gemm) -> str | None:
        if reason := _STACKS.refusal(gemm) or _length_refusal(gemm) or _cost.chain_refusal(gemm):
            return reason
        if (stacked := _tma.stacked(gemm)) is None:
            return "stacks are for a B and an E that are contiguous along different indices of N"
        if not gemm.extents.all():
            return "stacks are for a product that is not empty"
        if reason := _tma.refusal(stacked):
            return reason
        if stacked.varies_along(M) and stacked.varies_along(N):
            return "the ds must all be constant along a stack's rows, or all along its columns"
        flat = ~_tma.transposed(stacked, gemm.b, N)
        return _tma.said_of(stacked, gemm.b, flat, "must be contiguous along one index") or (
            _tma.said_of(stacked, -1, ~_in_chunks(stacked, -1, 0), _CHUNKS)
        )

    def arranged(self, gemm: Gemm, card: Card) -> Gemm:
        stacked = _tma.stacked(gemm) or gemm
        return dataclasses.replace(stacked, family_words=(int(stacked.varies_along(M)),))

    def estimate(self, gemm: Gemm, target: Target) -> float:
        return _cost.stacks(
            _tma.stacked(gemm) or gemm, card_for(target, gemm.device).multiprocessors
        )


class Small(Params, frozen=True, tag_field="core", tag="small"):
    """A block for each tile, with as little as can be between its start and its loads."""

    tile_m: Literal[64, 128]
    tile_n: Literal[64, 128]
    stages: int
    blocks: int

    def refusal(self, gemm: Gemm) -> str | None:
        if reason := _SMALL.refusal(gemm) or _cost.chain_refusal(gemm):
            return reason
        if gemm.varies_along(M):
            return "the ds must vary only along the index that the result is contiguous along"
        if (most := max(gemm.extents.max(), np.abs(gemm.strides).max())) >= 2**30:
            return f"sizes and strides must be under 2**30, and one is {most}"
        for tensor, rows in (0, M), (1, N):
            contiguous = np.where(gemm.strides[:, tensor, K] == 1, K, rows)
            if reason := _tma.said_of(gemm, tensor, ~_in_chunks(gemm, tensor, contiguous), _CHUNKS):
                return reason
        # Even an empty sum is stored.
        stored = dataclasses.replace(gemm, extents=gemm.extents + (np.arange(4) == K))
        return _tma.said_of(stored, -1, ~_in_chunks(gemm, -1, N), _CHUNKS)

    def arranged(self, gemm: Gemm, card: Card) -> Gemm:
        return gemm

    def estimate(self, gemm: Gemm, target: Target) -> float:
        multiprocessors = card_for(target, gemm.device).multiprocessors
        tiling = _cost.Tiling(self.tile_m, self.tile_n, 64, 8, 1, self.blocks, multiprocessors)
        return _cost.small(gemm, tiling)


CudaParams = (
    Gather
    | Tma
    | TmaS8
    | TmaFp8
    | Dmma
    | Skinny
    | Panels
    | Stacks
    | Small
    | Box
    | Direct
    | ComplexTiles
)


def _in_chunks(gemm: Gemm, tensor: int, mode: int | Integers) -> NDArray[np.bool_]:
    """For each group, whether a 16-bit tensor is made of aligned runs of eight along the mode."""
    strides, groups = gemm.strides[:, tensor], np.arange(len(gemm.extents))
    runs = (strides[groups, mode] == 1) & (gemm.extents[groups, mode] % 8 == 0)
    aligned = ((strides % 8 != 0).sum(axis=1) == 1) & (gemm.addresses[:, tensor] % 16 == 0)
    return np.asarray(runs & aligned)


@once_for_each
def _has_scaled_int8(gemm: Gemm) -> bool:
    """As in gather_quantized.cuh."""
    if gemm.signature[1:3] != ((), ("multiply",)) or gemm.ragged_k or gemm.any_rank:
        return False
    typed = gemm.dtypes[1] == "int8" and gemm.dtypes[2] in (*HALVES, "float32")
    return typed and bool((gemm.strides[:, 1:3, -1] == (1, 0)).all())


@once_for_each
def _length_refusal(gemm: Gemm) -> str | None:
    """For the cores that have no table for a problem that outgrows a kernel's parameter."""
    if (words := len(gemm.encode()) // 8 + len(gemm.tensors)) > _PARAMETER_WORDS:
        return f"its indices and steps must fit in {_PARAMETER_WORDS} words, and take {words}"
    return None


def _split(gemm: Gemm, tiling: _cost.Tiling) -> Gemm:
    splits = _cost.splits(gemm, tiling)
    return gemm if splits == gemm.k_batch else dataclasses.replace(gemm, k_batch=splits)
