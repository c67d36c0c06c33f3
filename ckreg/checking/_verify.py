"""Decides whether outputs are right."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckreg._errors import PluginError
from ckreg.contracts._argument import Argument
from ckreg.memory._dtypes import BUILT_IN, NUMPY, PARTS, is_integer


class Expected:
    """An element is right when it is the rounding, to its dtype, of some value within the error
    bound of the reference. Integers must be exact, and only a NaN matches a NaN."""

    def __init__(self, argument: Argument) -> None:
        """Reads the inputs, so make it before a launch that writes over a D."""
        self._outputs = argument.outputs
        # Copied if it is a view, as it may be of memory that a launch changes.
        self._references = [
            np.require(np.asarray(value), None, "O") for value in argument.reference()
        ]
        shapes = [value.shape for value in self._references]
        if shapes != [tensor.shape for tensor in self._outputs]:
            raise PluginError(f"the reference of {argument.kind} has not the shapes of its outputs")
        self._ranges = [
            _range(reference, bound, tensor.dtype)
            for reference, bound, tensor in zip(
                self._references, argument.error_bound(), self._outputs, strict=True
            )
        ]

    def mistake(self, outputs: Sequence[NDArray[Any]]) -> str | None:
        """What is wrong with the first wrong output."""
        for tensor, output, reference, (low, high) in zip(
            self._outputs, outputs, self._references, self._ranges, strict=True
        ):
            values = output.astype(low.dtype, copy=False)
            right = (low.real <= values.real) & (values.real <= high.real)
            if tensor.dtype in PARTS:
                right &= (low.imag <= values.imag) & (values.imag <= high.imag)
            if not right.all():
                right |= np.isnan(reference) & np.isnan(values)
                right |= values == reference  # an infinity has no bound
                if tensor.dtype not in BUILT_IN:
                    right |= _past_the_largest(values, low, high) & np.isfinite(reference)
            if not right.all():
                at = np.unravel_index(np.argmin(right), output.shape)
                return (
                    f"{tensor.name}{list(map(int, at))} is {values[at].item():.7g}, not "
                    f"{reference[at]:.7g}; {right.size - np.count_nonzero(right)} of "
                    f"{right.size} elements are wrong"
                )
        return None

    def largest_error(self, outputs: Sequence[NDArray[Any]]) -> float:
        errors = [
            abs(output.astype(np.result_type(reference, np.float64)) - reference).max(initial=0)
            for output, reference in zip(outputs, self._references, strict=True)
        ]
        return float(np.max(errors, initial=0))


def _past_the_largest(values: NDArray[Any], low: NDArray[Any], high: NDArray[Any]) -> Any:
    """In a dtype without infinities, an edge that overflows is NaN, as a result that does is."""
    open_below, open_above = np.isnan(low), np.isnan(high)
    within = (open_below & (values <= high)) | (open_above & (low <= values))
    return within | ((open_below | open_above) & np.isnan(values))


def _rounded(values: NDArray[Any], dtype: str) -> NDArray[Any]:
    """Once. Some releases of ml_dtypes go through float32, so that step rounds to odd here."""
    if dtype not in ("float16", "float32", "float64"):
        near = values.astype(np.float32)
        bits = near.view(np.uint32) - (abs(near) > abs(values)) | (near != values)
        values = np.asarray(bits, np.uint32).view(np.float32)
    return values.astype(NUMPY[dtype])


def _range(reference: NDArray[Any], bound: Any, dtype: str) -> tuple[NDArray[Any], NDArray[Any]]:
    if is_integer(dtype):
        return reference, reference
    if dtype in PARTS:  # the corners of a square
        with np.errstate(over="ignore", invalid="ignore"):
            low, high = (np.asarray(reference + sign * (1 + 1j) * bound, dtype) for sign in (-1, 1))
        return low, high
    compared = np.float64 if dtype == "float64" else np.float32  # NumPy compares others slowly
    with np.errstate(over="ignore", invalid="ignore"):
        low, high = (
            _rounded(np.asarray(edge), dtype).astype(compared, copy=False)
            for edge in (reference - bound, reference + bound)
        )
    return low, high
