"""The base of families whose kernels are built by ckreg_add_plugin."""

import functools
import json
import struct
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, get_args

import msgspec

from ckreg._argument import Argument
from ckreg._cards import driver_refusal
from ckreg._devices import current_stream, is_capturing, outlast_launch, synchronize
from ckreg._errors import ArgumentError, LaunchError, OutOfMemoryError, PluginError
from ckreg._family import Family, Support
from ckreg._memo import Memo
from ckreg._signature import Allocator, allocator
from ckreg._targets import Target, card_for
from ckreg._tensor import Tensor, is_torch
from ckreg.cores import _triton_launch
from ckreg.cores._cpu import CpuParams
from ckreg.cores._cuda import CudaParams, Gather
from ckreg.cores._gemm import ABI_VERSION, Gemm, M
from ckreg.cores._threads import follow_torch
from ckreg.cores._triton import TritonParams
from ckreg.cores._triton_launch import TritonKernel
from ckreg.cores._typical import typical
from ckreg.operations._product import MAX_K_BATCH

_CORES = get_args(CpuParams | CudaParams | TritonParams)

# Every instance of a family asks about the same argument, so it is lowered once.
_lowered: weakref.WeakKeyDictionary[Argument, dict[object, Gemm]] = weakref.WeakKeyDictionary()
_estimates: Memo[dict[object, float]] = Memo(16_384)  # groups, each of a few hundred bytes
# A CUDA graph may outlive the plan that it captured, and nothing says when it has gone.
_captured: dict[int, Any] = {}


class NativeFamily(Family):
    """A subclass names its compiled module and lowers its argument. The support rules and the cost
    model are those of the tile core that the row's `core` parameter names. Triton's rows are
    compiled at launch, with the module `_triton` that lies beside the compiled one."""

    kernels: ClassVar[ModuleType]
    Params: ClassVar[Any] = CpuParams | CudaParams | TritonParams

    def __init__(self, target: Target, params: Any) -> None:
        super().__init__(target, params)
        if self.kernels.ABI_VERSION != ABI_VERSION:
            raise PluginError(f"{self.name} was built for another version of ckreg; rebuild it")
        if isinstance(params, TritonParams):
            _triton_launch.check_row(str(self.kernels.__package__), target)
            self._left_out = _triton_launch.why_absent()
            return
        self._left_out = json.loads(self.kernels.LEFT_OUT).get(target.name)
        self._index = _compiled(self.kernels, self.Params).get((target.name, params))
        if self._index is None and self._left_out is None:
            raise PluginError(
                f"{self.name} was not compiled for {target} with {msgspec.to_builtins(params)}; "
                "rebuild the plugin"
            )

    @classmethod
    def catalog(cls) -> Path:
        """The rows that the build installed beside the module."""
        return Path(str(cls.kernels.__file__)).with_name("instances.yaml")

    @classmethod
    def lower(cls, argument: Any) -> Gemm:
        raise NotImplementedError

    @classmethod
    def gemm(cls, argument: Argument) -> Gemm:
        known = _lowered.setdefault(argument, {})
        if cls not in known:
            known[cls] = cls.lower(argument)
        return known[cls]

    def _as_run(self, argument: Argument) -> Gemm:
        if not isinstance(self.params, _CORES):
            return self.gemm(argument)
        known, key = _lowered.setdefault(argument, {}), (type(self), "on a core")
        if key not in known:
            known[key] = self.gemm(argument).as_run()
        return known[key]

    @property
    def _toolkit(self) -> str:
        """The version of CUDA that built the instance, if any did."""
        return (
            getattr(self.kernels, "CUDA_VERSION", "") if self.target.name.startswith("sm_") else ""
        )

    def why_absent(self) -> str | None:
        return self._left_out or driver_refusal(self._toolkit)

    def is_supported_argument(self, argument: Argument) -> Support:
        if not argument.outputs:
            return Support()
        gemm = self._as_run(argument)
        reason = self.params.refusal(gemm)
        if gemm.k_batch > MAX_K_BATCH:
            reason = "K must be at most 2**32 for int8 sums with a floating-point result"
        if not reason and isinstance(self.params, CudaParams):
            card = card_for(self.target, gemm.device)
            reason = driver_refusal(self._toolkit, card)
            if not reason and isinstance(self.params, Gather):
                reason = self.params.memory_refusal(gemm, card)
        return Support.refuse(reason) if reason else Support()

    def estimate(self, argument: Argument) -> float | None:
        if not argument.outputs:
            return None
        if isinstance(self.params, TritonParams):
            return self.params.seconds(argument, self.target)
        gemm = self._as_run(argument)
        if type(self.params) not in _CORES or not (found := typical(gemm)):
            return float(self.params.estimate(gemm, self.target))
        rounded, key = found
        if (known := _estimates.get(key)) is None:
            _estimates.put(key, known := {}, len(gemm.extents))
        card = self.target.device != "cpu" and card_for(self.target, gemm.device)
        if (own := (self.target.name, card, self.params)) not in known:
            known[own] = float(self.params.estimate(rounded, self.target))
        return known[own]

    def kernel(self, argument: Argument) -> "Kernel | TritonKernel":
        gemm = self._as_run(argument)
        if isinstance(self.params, TritonParams):
            return TritonKernel(str(self.kernels.__package__), self.params, self.target, gemm)
        if isinstance(self.params, CudaParams):
            gemm = self.params.arranged(gemm, card_for(self.target, gemm.device))
        make = functools.partial(self.kernels.Kernel, self._index)
        threaded = self.kernels if isinstance(self.params, CpuParams) else None
        return Kernel(make, gemm.encode(), gemm.address_order(), _place_of_rows(gemm), threaded)

    def repeatable(self, argument: Argument) -> "Kernel | TritonKernel | None":
        """The kernel, if other buffers with the same 16-byte alignment need no new support check
        and no Python. That is known only of the tile cores' own rules."""
        return self.kernel(argument) if _inherits(self, "is_supported_argument", "launch") else None

    def launch(self, argument: Argument) -> None:
        self.kernel(argument).run(_addresses(argument), argument.inputs[0])

    def prepare(self, argument: Argument) -> Callable[[], None]:
        if not argument.outputs:
            return lambda: None
        return self.kernel(argument).bind(_addresses(argument), argument.inputs[0])


def has_core_rules(family: Family) -> bool:
    """Whether only ckreg's own code decides where it ranks."""
    return _inherits(family, "is_supported_argument", "estimate")


def _inherits(family: Family, *methods: str) -> bool:
    inherited = all(getattr(type(family), name) is getattr(NativeFamily, name) for name in methods)
    return inherited and type(family.params) in _CORES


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
        self._native = _translated(make, encoded, len(order))
        self._workspace_bytes: int = self._native.workspace_bytes
        self._allocate: Allocator | None = None

    def with_rows(self, rows: int) -> "Kernel | None":
        """For a ragged problem, the same with another count of rows."""
        if self._rows_at is None:
            return None
        encoded = bytearray(self._encoded)
        struct.pack_into("=q", encoded, self._rows_at, rows)
        return Kernel(self._make, bytes(encoded), self._order, self._rows_at, self._threaded)

    def _workspace(self, like: Tensor) -> tuple[Any, int]:
        """An array, which must outlive the launch, and its address."""
        if not self._workspace_bytes:
            return None, 0
        if self._allocate is None:
            wanted = Tensor("the workspace", "int8", (self._workspace_bytes,), (1,))
            self._allocate = allocator(wanted, like)
        return self._allocate(like)

    def run(self, addresses: list[int], like: Tensor) -> None:
        """`like` supplies the device, the stream and the allocator."""
        if self._threaded:
            follow_torch(self._threaded)
        _array, workspace = self._workspace(like)
        ordered = [addresses[slot] for slot in self._order]
        _translated(self._native.bind_and_launch, ordered, workspace, current_stream(like))
        if workspace:
            outlast_launch(like)

    def bind(self, addresses: list[int], like: Tensor) -> Callable[[], None]:
        ordered = [addresses[slot] for slot in self._order]
        array, workspace = self._workspace(like)
        native, threaded = self._native, self._threaded

        def without_workspace() -> None:
            if threaded:
                follow_torch(threaded)
            _translated(native.launch, ordered, 0, current_stream(like))

        if array is None:
            return without_workspace

        streams = {current_stream(like)}
        if is_capturing(like):  # tables written now would exist only once the graph had run
            call = native.bind_and_launch
        else:
            call = native.launch
            _translated(native.bind, ordered, workspace, current_stream(like))
            synchronize(like)  # the plan may run on another stream

        def launch() -> None:
            stream = current_stream(like)
            if stream and is_capturing(like):
                _captured[workspace] = array
            elif stream not in streams and is_torch(array):
                # Or torch could hand the memory out again while this stream still reads it.
                array.record_stream(sys.modules["torch"].cuda.current_stream(array.device))
                streams.add(stream)
            _translated(call, ordered, workspace, stream)

        return launch


def _place_of_rows(gemm: Gemm) -> int | None:
    """In bytes from the end of the encoded problem, which ends with its extents and strides."""
    if not gemm.ragged or gemm.ranks[M] != 1 or len(gemm.extents) != 1:
        return None
    return 8 * int(gemm.modes(M).start - gemm.extents.size - gemm.strides.size)


def _addresses(argument: Argument) -> list[int]:
    return [tensor.address for tensor in (*argument.inputs, *argument.outputs)]


def _translated(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except ValueError as error:
        raise ArgumentError(str(error)) from None
    except MemoryError:
        raise OutOfMemoryError("the kernel's tables or buffers do not fit in memory") from None
    except RuntimeError as error:
        raise LaunchError(str(error)) from None


@functools.cache
def _compiled(kernels: ModuleType, schema: Any) -> dict[tuple[str, Any], int]:
    rows = map(json.loads, kernels.ROWS)
    return {
        (target, msgspec.convert(row, schema, strict=False)): i
        for i, (target, row) in enumerate(rows)
    }
