"""Runs an operation on the local parts of DTensors, and moves only those that do not match."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ckreg._errors import ArgumentError, ArgumentTypeError
from ckreg.torch import _fake
from ckreg.torch._rules import Axes, Inputs, Rules, is_known


def is_dtensor(tensor: Tensor) -> bool:
    """By name, since its module takes long to import."""
    return type(tensor).__name__ == "DTensor"


def run(rules: Rules, call: Callable[..., Any], inputs: Inputs) -> Any:
    """Each dimension of the mesh splits one index of a product, or none."""
    tensors = rules.tensors(inputs)
    mesh, shapes = _mesh(tensors), rules.shapes(*inputs)
    if not torch.compiler.is_dynamo_compiling():
        _fake.check(rules, inputs)  # so that every rank raises, and none waits for the others
    axes, result_axes = rules.axes(*inputs)
    local, layouts = list(tensors), []
    for product, shape in enumerate(shapes):
        places = range(product, len(tensors), len(shapes))
        indices = {
            place: _indices(tensors[place].shape, own)
            for place, own in zip(places, axes, strict=True)
            if _is_shared(tensors[place], own)
        }
        splits = [_split(tensors, indices, dimension) for dimension in range(mesh.ndim)]
        for place, own in indices.items():
            local[place] = _Local.apply(
                tensors[place], _Layout(mesh, tensors[place].shape, own, splits)
            )
        layouts.append(_Layout(mesh, shape, _indices(shape, result_axes), splits))

    result = call(rules.with_tensors(inputs, local), local)
    if rules.gives_list:
        return [_Whole.apply(part, layout) for part, layout in zip(result, layouts, strict=True)]
    return _Whole.apply(result, layouts[0])


def _mesh(tensors: Sequence[Tensor]) -> Any:
    mesh, *others = [tensor.device_mesh for tensor in tensors if is_dtensor(tensor)]
    for other in others:
        if other != mesh:
            raise ArgumentError(f"DTensors are on different meshes: {mesh} and {other}")
    return mesh


def _is_shared(tensor: Tensor, axes: Axes) -> bool:
    """Offsets, which are never split, may be a plain tensor that is the same on every rank."""
    if not is_dtensor(tensor) and (axes or tensor.is_floating_point()):
        raise ArgumentTypeError(
            f"a plain tensor of shape {list(tensor.shape)} is mixed with DTensors; "
            "say how the ranks share it with DTensor.from_local"
        )
    return is_dtensor(tensor)


def _indices(shape: Sequence[int], axes: Axes) -> Axes:
    """Of each axis. One of size one broadcasts, so it stays whole."""
    padded = [*[None] * len(shape), *axes][len(axes) :]
    return [None if is_known(n == 1) else index for n, index in zip(shape, padded, strict=True)]


def _split(tensors: Sequence[Tensor], indices: dict[int, Axes], dimension: int) -> str | None:
    """The index on which the largest tensor is split already, since it costs the most to move."""
    split, most = None, -1
    for place, own in indices.items():
        placement, size = tensors[place].placements[dimension], tensors[place].numel()
        if type(placement) is torch.distributed.tensor.Shard and own[placement.dim] and size > most:
            split, most = own[placement.dim], size
    return split


class _Layout:
    """How the ranks share a tensor. Where it lacks the split index, each rank reads all of it as
    an operand, and writes a partial sum of it as a result or a gradient."""

    def __init__(self, mesh: Any, shape: Sequence[int], indices: Axes, splits: Axes) -> None:
        api = torch.distributed.tensor
        self.mesh, self.shape = mesh, torch.Size(shape)
        self.read: list[Any] = []
        self.written: list[Any] = []
        for split in splits:
            lacks = split is not None and split not in indices
            placement = api.Shard(indices.index(split)) if split and not lacks else api.Replicate()
            self.read.append(placement)
            self.written.append(api.Partial() if lacks else placement)


class _Local(torch.autograd.Function):
    """This and `_Whole` are each other's gradients. DTensor's own conversions have the right first
    derivatives, but not the right second ones."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, layout: _Layout) -> Tensor:
        ctx.layout = layout
        return whole.redistribute(placements=layout.read).to_local().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Whole.apply(grad, ctx.layout), None


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, layout: _Layout) -> Tensor:
        ctx.layout = layout
        shape, part = layout.shape, local.detach().contiguous()
        strides = tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
        return torch.distributed.tensor.DTensor.from_local(
            part, layout.mesh, layout.written, shape=shape, stride=strides
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Local.apply(grad, ctx.layout), None
