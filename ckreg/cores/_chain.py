"""Products that one launch computes back to back, on one tile core."""

import struct
from dataclasses import dataclass, replace
from typing import Any, cast

from ckreg.contracts._argument import Argument
from ckreg.contracts._family import Support
from ckreg.cores._codes import DTYPES, GATES, OPS, code_of
from ckreg.cores._family import AnyKernel, NativeFamily, _lowered
from ckreg.cores._gemm import Gemm
from ckreg.cores._kernel import Kernel
from ckreg.cores.cuda._params import CudaParams
from ckreg.cores.triton._chain import TritonChain
from ckreg.cores.triton._params import TritonParams


@dataclass(frozen=True, eq=False)
class Chain:
    """The `tensors` of each product go on, after the argument's, with descriptions of those that
    the kernel keeps in its workspace."""

    gemms: tuple[Gemm, ...]
    slots: tuple[int, ...]  # the argument's tensors whose addresses the kernel is given
    words: tuple[int | float, ...] = ()  # for the family's own code, as int64 or double

    @staticmethod
    def code(name: str | None) -> int:
        """Of a dtype, a step or a gate, in native/include/ckreg/codes.h."""
        tables: dict[str | None, Any] = {**DTYPES, **OPS, **GATES}  # type: ignore[dict-item]
        return code_of("name", name, tables)

    def encode(self) -> bytes:
        """The words that native/include/ckreg/problem.h reads."""
        first, *later = (gemm.encode() for gemm in self.gemms)
        kinds = "".join("d" if isinstance(word, float) else "q" for word in self.words)
        trailer = b"".join([*later, struct.pack(f"={kinds}", *self.words)])
        return first + struct.pack("=q", len(trailer) // 8) + trailer


class ChainFamily(NativeFamily):
    """The row's core must support every product, and the estimate is the sum of their times."""

    @classmethod
    def lower_chain(cls, argument: Any) -> Chain:
        raise NotImplementedError

    @classmethod
    def chain(cls, argument: Argument) -> Chain:
        known = _lowered.setdefault(argument, {})
        if cls not in known:
            known[cls] = cls.lower_chain(argument)
        return cast(Chain, known[cls])

    def _share_lowering(self, argument: Argument, stand_in: Argument) -> None:
        _lowered.setdefault(stand_in, {})[type(self)] = self.chain(argument)

    def is_supported_argument(self, argument: Argument) -> Support:
        reason = next(filter(None, map(self._refusal, self.chain(argument).gemms)), None)
        return Support.refuse(reason) if reason else Support()

    def estimate(self, argument: Argument) -> float | None:
        if isinstance(self.params, TritonParams):
            return self.params.seconds(argument, self.target)
        return sum(map(self._seconds, self.chain(argument).gemms))

    def arrange(self, argument: Argument) -> Chain:
        """The chain as this instance runs it. A CUDA core chooses the splits of each product."""
        chain = self.chain(argument)
        if not isinstance(self.params, CudaParams):
            return chain
        return replace(chain, gemms=tuple(map(self._arranged, chain.gemms)))

    def kernel(self, argument: Argument) -> AnyKernel:
        chain = self.arrange(argument)
        if isinstance(self.params, TritonParams):
            package = str(self.kernels.__package__)
            return TritonChain(package, self.params, self.target, argument, chain)
        threaded = self.kernels if self.target.device == "cpu" else None
        return Kernel(self._make, chain.encode(), list(chain.slots), None, threaded)
