"""Runs an operation on the local parts of DTensors, with no more communication than it needs."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from ckreg._errors import ArgumentError, ArgumentTypeError
from ckreg.torch import _fake
from ckreg.torch._rules import Axes, Inputs, Rules


def run(rules: Rules, call: Callable[..., Any], inputs: Inputs) -> Any:
    """Each dimension of the mesh splits one index of a product, or none. Tensors that lack the
    index are replicated, and if the result lacks it the ranks hold partial sums."""
    tensors = rules.tensors(inputs)
    mesh = _mesh(tensors)
    if not torch.compiler.is_compiling():
        _fake.check(rules, inputs)  # so that every rank raises, and none waits for the others
    shapes = rules.shapes(*inputs)
    axes, result_axes = rules.axes(*inputs)
    local, placements = list(tensors), []
    for product, shape in enumerate(shapes):
        own = slice(product, None, len(shapes))
        for tensor, each in zip(tensors[own], axes, strict=True):
            _check_shared(tensor, each)
        indices = [_indices(t.shape, each) for t, each in zip(tensors[own], axes, strict=True)]
        splits = [_split(tensors[own], indices, dimension) for dimension in range(mesh.ndim)]
        local[own] = [_local(t, i, splits) for t, i in zip(tensors[own], indices, strict=True)]
        placements.append(_placements(_indices(shape, result_axes), splits, Partial()))

    result = call(rules.with_tensors(inputs, local), local)
    parts = result if rules.gives_list else [result]
    whole = [
        DTensor.from_local(e, mesh, own, shape=torch.Size(shape), stride=_strides(shape))
        for e, own, shape in zip(parts, placements, shapes, strict=True)
    ]
    return whole if rules.gives_list else whole[0]


def _mesh(tensors: Sequence[Tensor]) -> Any:
    mesh, *others = [tensor.device_mesh for tensor in tensors if isinstance(tensor, DTensor)]
    for other in others:
        if other != mesh:
            raise ArgumentError(f"DTensors are on different meshes: {mesh} and {other}")
    return mesh


def _check_shared(tensor: Tensor, axes: Axes) -> None:
    """Offsets, which are never split, may be a plain tensor that is the same on every rank."""
    if not isinstance(tensor, DTensor) and (axes or tensor.is_floating_point()):
        raise ArgumentTypeError(
            f"a plain tensor of shape {list(tensor.shape)} is mixed with DTensors; "
            "say how the ranks share it with DTensor.from_local"
        )


def _indices(shape: Sequence[int], axes: Axes) -> list[str | None]:
    """Of each axis. One of size one broadcasts, so it stays whole."""
    padded = [*[None] * len(shape), *axes][len(axes) :]
    return [None if size == 1 else index for size, index in zip(shape, padded, strict=True)]


def _split(tensors: Sequence[Tensor], indices: Sequence[Axes], dimension: int) -> str | None:
    """The index on which the largest tensor is split already, since it costs the most to move."""
    split, most = None, -1
    for tensor, own in zip(tensors, indices, strict=True):
        placement = tensor.placements[dimension] if isinstance(tensor, DTensor) else None
        if type(placement) is Shard and own[placement.dim] and tensor.numel() > most:
            split, most = own[placement.dim], tensor.numel()
    return split


def _placements(indices: Axes, splits: Sequence[str | None], lacking: Any) -> list[Any]:
    return [
        Replicate() if not split else Shard(indices.index(split)) if split in indices else lacking
        for split in splits
    ]


def _local(tensor: Tensor, indices: Axes, splits: Sequence[str | None]) -> Tensor:
    if not isinstance(tensor, DTensor):
        return tensor
    tensor = tensor.redistribute(placements=_placements(indices, splits, Replicate()))
    return tensor.to_local(grad_placements=_placements(indices, splits, Partial()))


def _strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
