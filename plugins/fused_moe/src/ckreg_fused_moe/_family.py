"""Two products whose batches, the experts, share the rows that the routing sorts."""

import importlib
from dataclasses import replace
from typing import Any

import numpy as np

import ckreg
from ckreg.cores import FORMAT_FEATURES, Chain, ChainFamily, Gemm, Step

from . import _tma, _tma_cost

_CACHE_LINE = 64
_MOST_ROWS = 2**30  # on NVIDIA, where they are counted in 32 bits


class FusedMoe(ChainFamily):
    name = "fused_moe"
    operation = ckreg.ExpertLayer
    features = "modifiers", "scales", *FORMAT_FEATURES
    kernels = importlib.import_module("._kernels", __package__)

    @classmethod
    def lower_chain(cls, argument: ckreg.ExpertLayer) -> Chain:
        x, (up, down), f = argument.x, argument.matrices, argument.activation
        gathered = _rows(argument, "the gathered tokens", x.dtype, argument.hidden)
        wide = _rows(argument, "the first product", argument.accumulator, up.shape[2])
        hidden = _rows(argument, "the activation", x.dtype, argument.intermediate)
        terms = _rows(argument, "the experts' results", argument.accumulator, argument.hidden)
        tensors = (*argument.inputs, argument.y, gathered, wide, hidden, terms)
        # The cores' epilogue has the plain activations. The rest take a pass of their own.
        if f.is_modified:
            first = _product(tensors, gathered, up, wide)
        else:
            first = _product(tensors, gathered, up, hidden, f.op, f.gate)

        zeros = ((*each.members, None, None)[2] for each in (up, down))
        given = x, *argument.up, *argument.down, argument.ids, argument.weights, argument.y, *zeros
        matrices = x, argument.ids, argument.weights, argument.y, gathered, wide, hidden, terms
        words = (  # struct Layer of kernels/layer.h
            *argument.ids.shape,
            *(word for t in matrices for word in (Chain.code(t.dtype), *t.strides)),
            *(f.is_modified, Chain.code(f.op), Chain.code(f.gate), f.square),
            *(f.alpha, f.gate_cap, f.up_cap, f.clamp, f.clamp_after, f.shift),
            Chain.code(f"dequantize_{argument.activations}" if argument.activations else "add"),
        )
        slots = tuple(0 if t is None else tensors.index(t) for t in given)
        products = first, _product(tensors, hidden, down, terms)
        may_round = argument.activations == "int8"
        return Chain(tuple(replace(each, may_round=may_round) for each in products), slots, words)

    # On the TMA core the layer has loaders and an epilogue of its own, and so its own rules.

    def is_supported_argument(self, argument: Any) -> ckreg.Support:
        most = max(argument.tokens * argument.top_k, argument.experts)
        if most > _MOST_ROWS and self.target.name.startswith("sm_"):
            return ckreg.Support.refuse(f"choices and experts must be at most 2**30, not {most}")
        # The chain shows a gathered copy, but the first product reads x itself.
        if self._core == "skinny" and argument.hidden > 1 and argument.x.strides[1] != 1:
            return ckreg.Support.refuse("x must be contiguous along its rows")
        if not self._on_tma:
            return super().is_supported_argument(argument)
        reason = _tma.refusal(self.params, self.chain(argument), argument.activations)
        return ckreg.Support.refuse(reason) if reason else ckreg.Support()

    def estimate(self, argument: Any) -> float | None:
        if not self._on_tma:
            return super().estimate(argument)
        return _tma_cost.best(self.params, self.target, self.chain(argument)).seconds

    def arrange(self, argument: Any) -> Chain:
        if not self._on_tma:
            return super().arrange(argument)
        up, down = (chain := self.chain(argument)).gemms
        splits = _tma_cost.best(self.params, self.target, chain).splits
        return replace(chain, gemms=(up, replace(down, k_batch=splits)))

    @property
    def _core(self) -> str:
        return str(self.params.__struct_config__.tag)

    @property
    def _on_tma(self) -> bool:
        return self._core in ("tma", "tma_fp8")


def _rows(argument: ckreg.ExpertLayer, name: str, dtype: str, columns: int) -> ckreg.Tensor:
    """A row for each choice. An odd number of cache lines spreads them over the cache's sets."""
    shape = argument.tokens * argument.top_k, columns
    itemsize = ckreg.Tensor(name, dtype, (), ()).itemsize
    lines = -(-columns * itemsize // _CACHE_LINE) | 1
    return ckreg.Tensor(name, dtype, shape, (lines * _CACHE_LINE // itemsize, 1), argument.device)


def _product(
    tensors: tuple[ckreg.Tensor, ...],
    a: ckreg.Tensor,
    matrices: Any,
    e: ckreg.Tensor,
    activation: str | None = None,
    gate: Any = None,
) -> Gemm:
    (experts, k, n), members, steps, format, bias = matrices
    a_row, a_k = a.broadcast_strides(a.shape, a.name)
    strides = {a: (0, a_row, 0, a_k)}  # along the experts, the rows, N and K
    weight = members[0]
    for member in members:
        shape = member.shape if format else weight.shape
        expert, along_k, along_n = member.broadcast_strides(shape, weight.name)
        strides[member] = expert, 0, along_n, along_k
    if bias is not None:
        expert, along_n = bias.broadcast_strides((experts, n), weight.name)
        strides[bias] = expert, 0, along_n, 0
    e_row, e_n = e.broadcast_strides(e.shape, e.name)
    strides[e] = 0, e_row, e_n, 0
    return Gemm(
        tensors=tensors,
        slots=np.array([list(map(tensors.index, strides))]),
        ranks=(1, 1, 1, 1),
        extents=np.array([[experts, a.shape[0], n, k]], np.int64),
        strides=np.array([list(strides.values())], np.int64),
        epilogue=tuple(Step(op) for op in (bias and "add", activation) if op),
        k_batch=1,
        b_steps=steps,
        ragged=True,
        gate=gate,
    )
