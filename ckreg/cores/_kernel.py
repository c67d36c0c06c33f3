"""Launches the compiled kernel of one problem."""

import struct
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ckreg._errors import ArgumentError, LaunchError, OutOfMemoryError
from ckreg.cores._gemm import Gemm, M
from ckreg.cores.cpu._threads import follow_torch
from ckreg.memory._allocation import Allocator, allocator
from ckreg.memory._libraries import is_torch
from ckreg.memory._streams import (
    current_stream,
    is_capturing,
    outlast_launch,
    stream_reader,
    synchronize,
)
from ckreg.memory._tensor import Tensor
from ckreg.memory._workspace import Kept


class Kernel:
    """A compiled kernel for one problem. It runs on any buffers of the same sizes, strides and
    alignment, given the addresses of the inputs and then the outputs."""

    def __init__(
        self,
        make: Callable[..., Any],
        encoded: bytes,
        order: list[int],
        rows_at: int | None,
        threaded: ModuleType | None,
    ) -> None:
        """`threaded` is its module, if it runs on OpenMP's threads."""
        self._threaded = threaded
        self._make, self._encoded, self._order, self._rows_at = make, encoded, order, rows_at
        self._native = translated(make, encoded, len(order))
        self.workspace_bytes: int = self._native.workspace_bytes
        self._allocate: Allocator | None = None
        self._stream: Callable[[], int] | None = None

    def with_rows(self, rows: int) -> "Kernel | None":
        """For a ragged problem, the same with another count of rows."""
        if self._rows_at is None:
            return None
        encoded = bytearray(self._encoded)
        struct.pack_into("=q", encoded, self._rows_at, rows)
        return Kernel(self._make, bytes(encoded), self._order, self._rows_at, self._threaded)

    def _workspace(self, like: Tensor) -> tuple[Any, int]:
        """An array, which must outlive the launch, and its address."""
        if not self.workspace_bytes:
            return None, 0
        if self._allocate is None:
            wanted = Tensor("the workspace", "int8", (self.workspace_bytes,), (1,))
            self._allocate = allocator(wanted, like)
        return self._allocate(like)

    def run(self, addresses: list[int], like: Tensor) -> None:
        """`like` supplies the device, the stream and the allocator."""
        if self._threaded:
            follow_torch(self._threaded)
        if self._stream is None and (like.device == "cpu" or is_torch(like.array)):
            self._stream = stream_reader(like)
        stream = self._stream() if self._stream else current_stream(like)
        _array, workspace = self._workspace(like) if self.workspace_bytes else (None, 0)
        ordered = list(map(addresses.__getitem__, self._order))
        translated(self._native.bind_and_launch, ordered, workspace, stream)
        if workspace:
            outlast_launch(like)

    def bind(self, addresses: list[int], like: Tensor) -> Callable[[], None]:
        ordered = [addresses[slot] for slot in self._order]
        array, workspace = self._workspace(like)
        native, threaded, read_stream = self._native, self._threaded, stream_reader(like)

        def without_workspace() -> None:
            if threaded:
                follow_torch(threaded)
            translated(native.launch, ordered, 0, read_stream())

        if array is None:
            return without_workspace

        kept = Kept(array, workspace, like)
        if is_capturing(like):  # tables written now would exist only once the graph had run
            call = native.bind_and_launch
        else:
            call = native.launch
            translated(native.bind, ordered, workspace, current_stream(like))
            synchronize(like)  # the plan may run on another stream

        def launch() -> None:
            kept.use_on(stream := read_stream())
            translated(call, ordered, workspace, stream)

        return launch


def place_of_rows(gemm: Gemm) -> int | None:
    """In bytes from the end of the encoded problem, which ends with its extents and strides."""
    if not gemm.ragged or gemm.ranks[M] != 1 or len(gemm.extents) != 1:
        return None
    return 8 * int(gemm.modes(M).start - gemm.extents.size - gemm.strides.size)


def translated(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except ValueError as error:
        raise ArgumentError(str(error)) from None
    except MemoryError:
        raise OutOfMemoryError("the kernel's tables or buffers do not fit in memory") from None
    except RuntimeError as error:
        raise LaunchError(str(error)) from None
