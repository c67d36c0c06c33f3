"""Launches a chain's products on the Triton core, with the family's own kernels between them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from ckreg._forks import import_late
from ckreg.contracts._argument import Argument
from ckreg.contracts._arrays import ALIGNMENT
from ckreg.contracts._targets import Target
from ckreg.cores._gemm import Gemm
from ckreg.cores.triton._launch import TritonKernel, program
from ckreg.cores.triton._params import TritonParams
from ckreg.memory._allocation import allocate
from ckreg.memory._streams import outlast_launch
from ckreg.memory._tensor import Tensor, reach

_PASS_WAVES = 4


class Pass(NamedTuple):
    """A launch of the kernel `name` in a family's `_triton`. Its arguments are the `words`, each a
    number or a tensor's address in 64 bits, and then the constants."""

    name: str
    workgroups: int
    words: tuple[Tensor | int, ...]
    constants: tuple[Any, ...] = ()


class TritonChain:
    """As TritonKernel. A tensor that is not the argument's gets a place in the workspace."""

    def __init__(
        self, package: str, params: TritonParams, target: Target, argument: Argument, chain: Any
    ) -> None:
        module = f"{package}._triton"
        places = {tensor: at for at, tensor in enumerate((*argument.inputs, *argument.outputs))}
        self._offsets = [0]

        def place(tensor: Tensor) -> int:
            if tensor not in places:
                size = reach(tensor.shape, tensor.strides) * tensor.itemsize if tensor.size else 0
                places[tensor] = len(places)
                self._offsets.append(self._offsets[-1] + size + -size % ALIGNMENT)
            return places[tensor]

        self.programs = []
        self._steps: list[Callable[[list[int], Tensor], None]] = []
        for step in import_late(module).steps(argument, chain, params.tile_m):
            if isinstance(step, Gemm):
                kernel, used = TritonKernel(package, params, target, step), step.address_order()
                slots = [place(t) if at in used else 0 for at, t in enumerate(step.tensors)]
                self.programs += kernel.programs
                self._steps.append(functools.partial(_multiply, kernel, slots))
            elif step.workgroups:
                own = program(module, step.name, _PASS_WAVES, 1, *step.constants)
                words = [(place(w), 0) if isinstance(w, Tensor) else (None, w) for w in step.words]
                self.programs.append(own)
                self._steps.append(functools.partial(_pass, own, step.workgroups, words))

    def run(self, addresses: list[int], like: Tensor) -> None:
        *starts, size = self._offsets
        workspace = allocate("the workspace", "int8", (size,), like)
        addresses = [*addresses, *(workspace.address + start for start in starts)]
        for step in self._steps:
            step(addresses, like)
        outlast_launch(like)

    def bind(self, addresses: list[int], like: Tensor) -> Callable[[], None]:
        return functools.partial(self.run, addresses, like)


def _multiply(kernel: TritonKernel, slots: list[int], addresses: list[int], like: Tensor) -> None:
    kernel.run([addresses[slot] for slot in slots], like)


def _pass(own: Any, workgroups: int, words: list[Any], addresses: list[int], like: Tensor) -> None:
    own.launch(like, (workgroups, 1), *(n if at is None else addresses[at] for at, n in words))
