"""Compiles and launches the Triton tile core. Triton is imported when the first one is needed."""

import functools
import importlib.util
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ckreg._errors import LaunchError, PluginError
from ckreg._forks import delaying_forks, import_late
from ckreg.contracts._targets import AMD_CARDS, Target
from ckreg.cores._gemm import Gemm
from ckreg.cores.triton._params import TritonParams
from ckreg.cores.triton._variant import Table, arranged, variant
from ckreg.memory._allocation import allocate
from ckreg.memory._driver import ordinal
from ckreg.memory._libraries import is_torch
from ckreg.memory._streams import current_stream, is_capturing, outlast_launch, synchronize
from ckreg.memory._tensor import Tensor

_KERNELS = "ckreg.cores.triton._kernels"
_WORDS_AT_ONCE = 64
_TILES_AT_ONCE = 2**21  # HIP counts a grid's threads in 32 bits
_MOST_SPLITS = 2**16 - 1  # the second extent of a grid

# A graph may be replayed long after its plan has gone, and it reads the plan's table.
_captured_tables: dict[int, Tensor] = {}


@functools.cache
def check_row(package: str, target: Target) -> None:
    if target.name.startswith("cpu-"):
        raise PluginError(f"the Triton core runs on a GPU, and the target is {target}")
    if importlib.util.find_spec("._triton", package) is None:
        raise PluginError(f"the Triton core needs the module {package}._triton")


@functools.cache
def why_absent() -> str | None:
    for package in "triton", "torch":  # Triton finds its devices through torch
        if importlib.util.find_spec(package) is None:
            return f"it needs {package}, which is not installed"
    return None


class Program:
    """A kernel with its constants. Every other argument is a 64-bit word."""

    def __init__(self, module: str, name: str, waves: int, stages: int, *constants: Any) -> None:
        self._module, self._name, self.constants = module, name, constants
        self._options = {"num_warps": waves, "num_stages": stages, "enable_fp_fusion": True}
        self._loaded: dict[str, Any] = {}

    def kernel(self) -> Any:
        return getattr(import_late(self._module), self._name)

    def compile(self, gpu: Any) -> Any:
        """For a `GPUTarget`. Triton keeps the result on disk, where a launch finds it."""
        triton, kernel = import_late("triton"), self.kernel()
        names = kernel.arg_names
        constants = dict(
            zip(names[len(names) - len(self.constants) :], self.constants, strict=True)
        )
        types = {"words": ("i64",) * _WORDS_AT_ONCE, **dict.fromkeys(constants, "constexpr")}
        signature = {name: types.get(name, "i64") for name in names}
        source = triton.compiler.ASTSource(kernel, signature, constants)
        with delaying_forks():
            return triton.compile(source, gpu, self._options)

    def launch(self, like: Tensor, grid: tuple[int, int], *words: Any) -> None:
        try:
            with _torch().cuda.device(ordinal(like.device)):
                if like.device not in self._loaded:  # for the card itself, which may be a sibling
                    driver = import_late("triton.runtime").driver.active
                    self._loaded[like.device] = self.compile(driver.get_current_target())
                runner = self._loaded[like.device][(*grid, 1)]
                runner(*words, *self.constants, stream=current_stream(like))
        except Exception as error:
            raise LaunchError(f"Triton raised {type(error).__name__}: {error}") from error


program = functools.cache(Program)
WRITE_WORDS = Program(_KERNELS, "write_words", 1, 1)


def _torch() -> ModuleType:
    return import_late("torch")


class TritonKernel:
    """The kernels for one problem. They run on any buffers of the same sizes, strides and
    alignment, given the addresses of the inputs and then the outputs."""

    def __init__(self, package: str, params: TritonParams, target: Target, gemm: Gemm) -> None:
        """`package` is the plugin's. Its module `_triton` holds a `Schedule`."""
        family = import_late(f"{package}._triton")
        gemm = arranged(gemm)
        self._table = Table(gemm)
        self._schedule = family.Schedule(gemm, params.tile_m, params.tile_n)
        flushes = target.name in AMD_CARDS and AMD_CARDS[target.name].flushes
        self._variant = v = variant(gemm, params, self._schedule.tiles, gemm.k_batch > 1, flushes)
        # Further splits would have no step of K to sum.
        self._splits = max(
            1, min(gemm.k_batch, -(-self._table.longest_k // v.tile_k), _MOST_SPLITS)
        )
        stages, locate = 2 if params.pipeline == "v3" else 1, self._schedule.locate
        self.programs = [program(_KERNELS, "multiply", params.waves, stages, v, locate)]
        if v.split:
            self.programs.append(program(_KERNELS, "add_splits", 4, 1, v, locate))

    def run(self, addresses: list[int], like: Tensor) -> None:
        """`like` supplies the device, the stream and the allocator."""
        if self._schedule.tiles:
            self._launch(*self._upload(addresses, like), like)

    def bind(self, addresses: list[int], like: Tensor) -> Callable[[], None]:
        if self._schedule.reads_host or not self._schedule.tiles or is_capturing(like):
            return functools.partial(self.run, addresses, like)
        table, schedule = self._upload(addresses, like)
        synchronize(like)  # the plan may run on another stream
        home = current_stream(like)

        def launch() -> None:
            if is_capturing(like):
                _captured_tables[table.address] = table
            elif current_stream(like) != home and is_torch(table.array):
                # Or torch could hand the table out again while this stream still reads it.
                table.array.record_stream(_torch().cuda.current_stream(table.array.device))
            self._launch(table, schedule, like)

        return launch

    def _upload(self, addresses: list[int], like: Tensor) -> tuple[Tensor, int]:
        """The table, and the address of the schedule at its end."""
        words = self._table.words(addresses)
        schedule = len(words)
        words += self._schedule.words(addresses)
        words += [0] * (-len(words) % _WORDS_AT_ONCE)
        table = allocate("the kernel's table", "int8", (8 * len(words),), like)
        for first in range(0, len(words), _WORDS_AT_ONCE):
            part = tuple(words[first : first + _WORDS_AT_ONCE])
            WRITE_WORDS.launch(like, (1, 1), table.address + 8 * first, part)
        return table, table.address + 8 * schedule

    def _launch(self, table: Tensor, schedule: int, like: Tensor) -> None:
        v, sums, tiles = self._variant, self._table.partial_sums, self._schedule.tiles
        shape = self._splits, sums
        partial = allocate("the partial sums", v.accumulator, shape, like) if v.split else None
        for first in range(0, tiles, _TILES_AT_ONCE):
            count = min(_TILES_AT_ONCE, tiles - first)
            words = table.address, schedule, partial.address if partial else 0, sums, first
            self.programs[0].launch(like, (count, self._splits), *words)
            if v.split:
                strips = v.tile_m // import_late(_KERNELS).STRIP.value
                self.programs[1].launch(like, (count, strips), *words, self._splits)
        outlast_launch(like)
