"""A pytest plugin for NumPy's own tests of einsum. Each call that NumPy takes is also given to
ckreg, which must agree, and the test then goes on with ckreg's result."""

import collections
import copy
import os

import numpy as np

import ckreg
from ckreg._einsum._steps import spec_and_operands

numpy_einsum = np.einsum
counts = collections.Counter()


def both(*arguments, **options):
    try:
        expected = numpy_einsum(*copy.deepcopy(arguments), **copy.deepcopy(options))
    except Exception:
        return numpy_einsum(*arguments, **options)  # whose own error the test expects
    kinds = {np.asarray(each).dtype.kind for each in spec_and_operands(arguments)[1]}
    if "O" in kinds or not isinstance(expected, np.ndarray | np.generic) or expected.dtype == "O":
        return numpy_einsum(*arguments, **options)
    limit = rounding(arguments, expected.dtype) if expected.dtype.kind in "fc" else 0
    result = ckreg.einsum(*arguments, **options)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    assert np.all(result == expected) or np.all(abs(result - expected) <= limit)
    counts[expected.dtype.kind] += 1
    # For the order "K", NumPy's strides follow its iterator's loops, and ours are C's or Fortran's.
    of_strides = "test_output_order" in os.environ["PYTEST_CURRENT_TEST"]
    return expected if of_strides and options.get("order", "k") == "k" else result


def rounding(arguments, dtype):
    """How far two orders of one sum may differ."""
    spec, operands = spec_and_operands(arguments)
    sizes = [abs(np.asarray(each, np.clongdouble)) for each in operands]
    terms = numpy_einsum(spec, *map(np.ones_like, sizes))
    return np.finfo(dtype).eps * (4 + 2 * np.sqrt(terms)) * numpy_einsum(spec, *sizes)


def pytest_collection_finish():
    np.einsum = both


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(
        f"compared: {counts['f'] + counts['c']} and {counts.total()} in all"
    )
