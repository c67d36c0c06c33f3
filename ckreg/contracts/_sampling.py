"""A thinned copy of a large problem, whose reference is quick to compute."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ckreg.contracts._argument import Argument, Index
from ckreg.memory._tensor import Tensor, as_torch, view

A = TypeVar("A", bound=Argument)

ALL = slice(None)
# Primes, so that samples visit every place in a tile, and under 32, so that they visit every tile.
_STEPS = (31, 13, 7, 3)
_LEAST_SAMPLES = 4
# A whole reference takes about a second at most.
_MOST_FLOPS = 2**30
_MOST_ELEMENTS = 2**22


def thinned(argument: Argument) -> tuple[Argument, list[Index]] | None:
    """None if the problem is small, or its operation knows no way."""
    elements = sum(tensor.size for tensor in (*argument.inputs, *argument.outputs))
    if argument.flops <= _MOST_FLOPS and elements <= _MOST_ELEMENTS:
        return None
    return argument._thinned()


def every_few(extent: int, parts: int = 1) -> slice:
    """It ends on the last index, since edges are where kernels go wrong."""
    step = next((step for step in _STEPS if extent >= step * parts * _LEAST_SAMPLES), 1)
    return slice((extent - 1) % step, None, step)


def cut(argument: A, inputs: Sequence[Index], outputs: Sequence[Index]) -> A:
    return argument.with_tensors(
        *(
            [view(t.name, on_host(t, index)) for t, index in zip(tensors, indices, strict=True)]
            for tensors, indices in ((argument.inputs, inputs), (argument.outputs, outputs))
        )
    )


def on_host(tensor: Tensor, index: Index) -> NDArray[Any]:
    """`index` is for the last axes, and passes over those that are broadcast."""
    own = index[len(index) - len(tensor.shape) :]
    cut: Any = (..., *(ALL if n == 1 else part for n, part in zip(tensor.shape, own, strict=True)))
    if (array := as_torch(tensor)) is not None:
        return view(tensor.name, array[cut]).numpy()  # copies only the samples
    return np.asarray(tensor.numpy()[cut])
