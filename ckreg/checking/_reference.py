"""Computes the reference without endangering the process.

OpenBLAS ends the process when it cannot allocate, so NumPy, which raises, is asked for the room
first. A fork stops its threads, even under a running product.
"""

import functools

import numpy as np

from ckreg._errors import needing_memory
from ckreg._forks import delaying_forks
from ckreg.checking._verify import Expected
from ckreg.contracts._argument import Argument

_BLAS_BUFFER = 128 * 2**20  # at most; it is kept from the first product on
_BLAS_TABLES = 4 * 2**20  # for each product
_BYTES_PER_ELEMENT = 24  # its value, magnitude and error, in float64


@needing_memory("the reference")
@delaying_forks()
def expect(argument: Argument) -> Expected:
    _start_blas()
    operands = sorted(map(argument._widened_at_once, argument.inputs))[-2:]
    elements = sum(operands) + sum(tensor.size for tensor in argument.outputs)
    np.empty(_BYTES_PER_ELEMENT * elements + _BLAS_TABLES, np.uint8)
    return Expected(argument)


@functools.cache
def _start_blas() -> None:
    square = np.ones((256, 256))
    np.empty(_BLAS_BUFFER + _BLAS_TABLES, np.uint8)
    np.matmul(square, square)
