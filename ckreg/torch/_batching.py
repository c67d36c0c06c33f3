"""Hands an operation's batching rule to torch's two vmaps."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from ckreg.torch._rules import Inputs, Rules, is_known, nest

_LEGACY_LEVELS = 64


def vmap_rule(rules: Rules) -> Callable[..., Any]:
    def rule(info: Any, dims: Inputs, *inputs: Any) -> tuple[Any, int]:
        axes = rules.tensors(dims)
        tensors = [
            tensor if axis is None else tensor.movedim(axis, 0)
            for tensor, axis in zip(rules.tensors(inputs), axes, strict=True)
        ]
        batched = [axis is not None for axis in axes]
        return _run(rules, inputs, tensors, batched, info.batch_size), 0

    return rule


def legacy_kernel(rules: Rules) -> Callable[..., Any]:
    """For the vmap behind `is_grads_batched` and `vectorize`, which has no hook of its own."""

    def kernel(*inputs: Any) -> Any:
        tensors = rules.tensors(inputs)
        batches = list(map(_innermost_batch, tensors))
        level, size = max(batches)
        batched = [own == level for own, _ in batches]
        tensors = [
            torch._remove_batch_dim(tensor, level, size, 0) if has else tensor
            for tensor, has in zip(tensors, batched, strict=True)
        ]
        result = _run(rules, inputs, tensors, batched, size)
        return tree_map(lambda e: torch._add_batch_dim(e.contiguous(), 0, level), result)

    return kernel


def _innermost_batch(tensor: Tensor) -> tuple[int, int]:
    """Its level and size. Removing a level that a tensor lacks gives the size that is asked for."""
    if torch._C._functorch.is_legacy_batchedtensor(tensor):
        for level in reversed(range(_LEGACY_LEVELS)):
            first, second = (torch._remove_batch_dim(tensor, level, n, 0).shape[0] for n in (0, 1))
            if first == second:
                return level, first
    return -1, 0


def _run(
    rules: Rules, inputs: Inputs, tensors: list[Tensor], batched: list[bool], size: int
) -> Any:
    if is_known(size == 0):  # one sample of zeros gives the shapes, and keeps the graph connected
        tensors = [
            tensor.sum(0, keepdim=True, dtype=tensor.dtype) if has else tensor
            for tensor, has in zip(tensors, batched, strict=True)
        ]
        return tree_map(lambda e: e[:0], _run(rules, inputs, tensors, batched, 1))
    inputs = rules.with_tensors(inputs, tensors)
    return rules.batch(inputs, nest(rules.form(inputs), batched), size)


def samples(tensors: Sequence[Tensor], batched: Sequence[bool], size: int) -> list[list[Tensor]]:
    """The tensors of each sample."""
    columns = [t.unbind() if has else [t] * size for t, has in zip(tensors, batched, strict=True)]
    return [[column[index] for column in columns] for index in range(size)]
