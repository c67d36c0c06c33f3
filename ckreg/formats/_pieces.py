"""What encoding and decoding share. Both are written in what NumPy and torch spell alike."""

import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ckreg._forks import import_late
from ckreg.formats._format import Block
from ckreg.memory._libraries import is_torch

Place = tuple[int | slice, ...]

# A piece's temporaries stay in a CPU's cache, and keep a GPU busy for longer than their launches.
_ELEMENTS_ON_A_CPU, _ELEMENTS_ELSEWHERE = 2**19, 2**24


def library_of(array: Any) -> Any:
    return sys.modules["torch"] if is_torch(array) else np


def dtype_in(library: Any, name: str) -> Any:
    """NumPy gets its narrow types from ml_dtypes."""
    return getattr(library, name, None) or getattr(import_late("ml_dtypes"), name)


def pieces(shape: Sequence[int], block: Block, device: Any) -> Iterator[tuple[Place, Place]]:
    """A few rows or matrices of [...,N,K] at a time, and the place of their scales."""
    if not math.prod(shape) or str(device) == "meta":
        return
    *leading, n, k = shape
    most = _ELEMENTS_ON_A_CPU if str(device) == "cpu" else _ELEMENTS_ELSEWHERE
    if leading and (count := most // (n * k)):
        for outer in np.ndindex(*leading[:-1]):
            for first in range(0, leading[-1], count):
                place = *outer, slice(first, first + count)
                yield place, place
        return
    rows, count = block[0], max(most // (block[0] * k), 1)
    for outer in np.ndindex(*leading):
        for first in range(0, -(-n // rows), count):
            last = first + count
            yield (*outer, slice(first * rows, last * rows)), (*outer, slice(first, last))


def in_blocks(x: Any, block: Block) -> Any:
    """[...,N,K] as [...,N/rows,rows,K/depth,depth]. Partial blocks are filled with zeros."""
    (*leading, n, k), (rows, depth) = x.shape, block
    down, across = -(-n // rows), -(-k // depth)
    if n % rows or k % depth:
        shape = *leading, down * rows, across * depth
        x, part = library_of(x).zeros(shape, dtype=x.dtype, device=x.device), x
        x[..., :n, :k] = part
    return x.reshape(*leading, down, rows, across, depth)


def from_blocks(x: Any, n: int, k: int) -> Any:
    *leading, down, rows, across, depth = x.shape
    return x.reshape(*leading, down * rows, across * depth)[..., :n, :k]
