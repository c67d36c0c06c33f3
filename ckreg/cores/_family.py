"""The base of families whose kernels are built by ckreg_add_plugin."""

import functools
import json
import weakref
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, cast, get_args

import msgspec

from ckreg._errors import PluginError
from ckreg._memo import Memo
from ckreg.contracts._argument import MAX_K_BATCH, Argument
from ckreg.contracts._family import Family, Support
from ckreg.contracts._targets import Target, card_for
from ckreg.cores._gemm import ABI_VERSION, Gemm
from ckreg.cores._kernel import Kernel, place_of_rows, translated
from ckreg.cores._staging import Staged, Stager
from ckreg.cores._typical import typical
from ckreg.cores.cpu._params import CpuParams
from ckreg.cores.cuda._params import CudaParams, Gather, Panels
from ckreg.cores.triton import _launch
from ckreg.cores.triton._chain import TritonChain
from ckreg.cores.triton._launch import TritonKernel
from ckreg.cores.triton._params import TritonParams
from ckreg.memory._cards import driver_refusal

AnyKernel = Kernel | TritonKernel | TritonChain
_CORES = get_args(CpuParams | CudaParams | TritonParams | Staged)

# Every instance of a family asks about the same argument, so it is lowered once.
_lowered: weakref.WeakKeyDictionary[Argument, dict[object, Any]] = weakref.WeakKeyDictionary()
_cores: dict[type, dict[tuple[str, Any], "NativeFamily"]] = {}  # of each family, for staging
_estimates: Memo[dict[object, float]] = Memo(16_384)  # groups, each of a few hundred bytes


class NativeFamily(Family):
    """A subclass names its compiled module and lowers its argument. The support rules and the cost
    model are those of the tile core that the row's `core` parameter names. Triton's rows are
    compiled at launch, with the module `_triton` that lies beside the compiled one."""

    kernels: ClassVar[ModuleType]
    Params: ClassVar[Any] = CpuParams | CudaParams | TritonParams | Staged

    def __init__(self, target: Target, params: Any) -> None:
        super().__init__(target, params)
        self._rules = params
        if self.kernels.ABI_VERSION != ABI_VERSION:
            raise PluginError(f"{self.name} was built for another version of ckreg; rebuild it")
        if isinstance(params, TritonParams):
            _launch.check_row(str(self.kernels.__package__), target)
            self._left_out = _launch.why_absent()
            return
        self._left_out = json.loads(self.kernels.LEFT_OUT).get(target.name)
        self._index = _compiled(self.kernels, self.Params).get((target.name, params))
        if self._index is None and self._left_out is None:
            raise PluginError(
                f"{self.name} was not compiled for {target} with {msgspec.to_builtins(params)}; "
                "rebuild the plugin"
            )
        if isinstance(params, Staged):
            self._rules = Stager(target, self._siblings, self._make)
        elif isinstance(params, CpuParams | CudaParams) and not isinstance(params, Panels):
            _cores.setdefault(type(self), {})[target.name, params] = self

    def _siblings(self) -> list["NativeFamily"]:
        """The instances that staging may use. Hopper runs those of sm_80 too."""
        targets = self.target.name, {"sm_90a": "sm_80"}.get(self.target.name)
        return [each for each in _cores.get(type(self), {}).values() if each.target.name in targets]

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
        return cast(Gemm, known[cls])

    def _as_run(self, argument: Argument) -> Gemm:
        if not isinstance(self.params, _CORES):
            return self.gemm(argument)
        known, key = _lowered.setdefault(argument, {}), (type(self), "on a core")
        if key not in known:
            known[key] = self.gemm(argument).as_run()
        return cast(Gemm, known[key])

    def _share_lowering(self, argument: Argument, stand_in: Argument) -> None:
        """The tile core's own rules then read nothing of `stand_in`."""
        if isinstance(self.params, _CORES) and argument.outputs:
            _lowered.setdefault(stand_in, {})[type(self), "on a core"] = self._as_run(argument)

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
        reason = self._refusal(self._as_run(argument))
        return Support.refuse(reason) if reason else Support()

    def _refusal(self, gemm: Gemm) -> str | None:
        reason: str | None = self._rules.refusal(gemm)
        if gemm.k_batch > MAX_K_BATCH:
            reason = "K must be at most 2**32 for int8 sums with a floating-point result"
        if not reason and isinstance(self.params, CudaParams):
            card = card_for(self.target, gemm.device)
            reason = driver_refusal(self._toolkit, card)
            if not reason and isinstance(self.params, Gather):
                reason = self.params.memory_refusal(gemm, card)
        return reason

    def estimate(self, argument: Argument) -> float | None:
        if not argument.outputs:
            return None
        if isinstance(self.params, TritonParams):
            return self.params.seconds(argument, self.target)
        return self._seconds(self._as_run(argument))

    def _seconds(self, gemm: Gemm) -> float:
        if type(self.params) not in _CORES or not (found := typical(gemm)):
            return float(self._rules.estimate(gemm, self.target))
        rounded, key = found
        if (known := _estimates.get(key)) is None:
            _estimates.put(key, known := {}, len(gemm.extents))
        card = self.target.device != "cpu" and card_for(self.target, gemm.device)
        if (own := (self.target.name, card, self._rules)) not in known:
            known[own] = float(self._rules.estimate(rounded, self.target))
        return known[own]

    def kernel(self, argument: Argument) -> AnyKernel:
        gemm = self._as_run(argument)
        if isinstance(self.params, TritonParams):
            return TritonKernel(str(self.kernels.__package__), self.params, self.target, gemm)
        on_threads = self.target.device == "cpu" and isinstance(self.params, _CORES)
        threaded = self.kernels if on_threads else None
        if isinstance(self._rules, Stager):
            sequence, order = self._rules.kernel(gemm), list(range(len(gemm.tensors)))
            return Kernel(lambda *_: sequence, b"", order, None, threaded)
        gemm = self._arranged(gemm)
        return Kernel(
            self._make, gemm.encode(), gemm.address_order(), place_of_rows(gemm), threaded
        )

    def _arranged(self, gemm: Gemm) -> Gemm:
        if isinstance(self.params, CudaParams):
            return self.params.arranged(gemm, card_for(self.target, gemm.device))
        if isinstance(self.params, CpuParams) and hasattr(self.params, "arranged"):
            return self.params.arranged(gemm)
        return gemm

    def _make(self, encoded: bytes, addresses: int) -> Any:
        return self.kernels.Kernel(self._index, encoded, addresses)

    def _native(self, gemm: Gemm) -> tuple[Any, list[int]]:
        gemm = self._arranged(gemm)
        order = gemm.address_order()
        return translated(self._make, gemm.encode(), len(order)), order

    def _workspace_shown(self, argument: Argument) -> int | None:
        """A kernel knows it only once it is made, which needs its device."""
        if isinstance(self.params, TritonParams) or not argument.outputs:
            return None
        if self.why_absent() or not self.target.runs_on(argument.device):
            return None
        kernel = self.kernel(argument)
        return kernel.workspace_bytes if isinstance(kernel, Kernel) else None

    def repeatable(self, argument: Argument) -> AnyKernel | None:
        """The kernel, if a launch on other buffers with the same 16-byte alignment needs no
        Python. That is known only of the tile cores."""
        return self.kernel(argument) if _inherits(self, "launch", "workspace_bytes") else None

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
    homes = (next(base for base in type(family).__mro__ if name in vars(base)) for name in methods)
    inherited = all(home.__module__.startswith("ckreg.") for home in homes)
    return inherited and isinstance(family, NativeFamily) and type(family.params) in _CORES


def _addresses(argument: Argument) -> list[int]:
    return [tensor.address for tensor in (*argument.inputs, *argument.outputs)]


@functools.cache
def _compiled(kernels: ModuleType, schema: Any) -> dict[tuple[str, Any], int]:
    rows = map(json.loads, kernels.ROWS)
    return {
        (target, msgspec.convert(row, schema, strict=False)): i
        for i, (target, row) in enumerate(rows)
    }
