"""Scratch memory that a launch takes from the caller's library."""

import sys
from typing import Any

from ckreg.memory._libraries import is_torch
from ckreg.memory._streams import current_stream, is_capturing
from ckreg.memory._tensor import Tensor

# A CUDA graph may outlive the plan that it captured, and nothing says when it has gone.
_captured: dict[int, Any] = {}


class Kept:
    """The workspace of a plan, which may run on any stream."""

    def __init__(self, array: Any, address: int, like: Tensor) -> None:
        self._array, self._address, self._like = array, address, like
        self._streams = {current_stream(like)}

    def use_on(self, stream: int) -> None:
        if stream and is_capturing(self._like):
            _captured[self._address] = self._array
        elif stream not in self._streams and is_torch(array := self._array):
            # Or torch could hand the memory out again while this stream still reads it.
            array.record_stream(sys.modules["torch"].cuda.current_stream(array.device))
            self._streams.add(stream)
