"""What is computed (Operation), and on which arrays (Argument)."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import msgspec
from numpy.typing import NDArray

from ckreg._errors import ArgumentError, ArgumentTypeError
from ckreg.formats._random import Codes
from ckreg.memory._allocation import allocate, check_fits
from ckreg.memory._dtypes import BUILT_IN, COMPLEX
from ckreg.memory._overlap import check_outputs
from ckreg.memory._streams import current_stream
from ckreg.memory._tensor import Tensor

MAX_K_BATCH = 65_536

Index = tuple[slice | list[int], ...]


@dataclass(frozen=True)
class Operation:
    """What is computed, without sizes."""

    kind: str
    dtypes: tuple[str, ...]
    layouts: tuple[str, ...]
    options: tuple[Hashable, ...] = ()


class Argument(ABC):
    """A problem bound to arrays. Each kind of operation is a subclass.

    A subclass keeps its tensors nowhere but in `inputs` and `outputs`, so that ckreg can run the
    same problem on other buffers. An output without an array is allocated at launch.
    """

    kind: ClassVar[str]
    k_batch = 1
    workspace: Tensor | None = None  # at a launch, the bytes that the family asked for
    _added: frozenset[str] = frozenset()  # its complex dtypes, and the names that plugins brought

    def __init__(
        self,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        in_place: Sequence[tuple[int, int]] = (),
    ) -> None:
        """`in_place` pairs an input's index with that of an output that may be the same view."""
        self.inputs = tuple(inputs)
        self.outputs = tuple(outputs)
        for tensor in (*self.inputs, *self.outputs):
            if tensor.device != self.device and not self.may_be_on_host(tensor):
                raise ArgumentError(
                    f"{tensor.name} is on {tensor.device}, "
                    f"but {self.inputs[0].name} is on {self.device}"
                )
            if tensor.dtype not in BUILT_IN or tensor.dtype in COMPLEX:
                self._added |= {tensor.dtype}
        check_outputs(self.inputs, self.outputs, set(in_place))

    def may_be_on_host(self, tensor: Tensor) -> bool:
        """Whether `tensor` may stay on the host while the others are on a GPU."""
        return False

    @property
    def device(self) -> str:
        return self.inputs[0].device if self.inputs else "cpu"

    @property
    def stream(self) -> int:
        """The caller's current stream, as the address of a CUstream or hipStream_t. 0 on a CPU."""
        return current_stream(self.inputs[0]) if self.inputs else 0

    @property
    def bound(self) -> bool:
        """False for a problem that was only described, which resolves but cannot launch."""
        return all(tensor.array is not None for tensor in self.inputs[:1])

    @property
    def operation(self) -> Operation:
        tensors = (*self.inputs, *self.outputs)
        return Operation(self.kind, tuple(t.dtype for t in tensors), tuple(map(layout, tensors)))

    @property
    def features(self) -> frozenset[str]:
        """What changes the meaning of this problem so much that a family which overlooked it
        would be wrong. Only a family that lists them all in its own `features` is asked."""
        return self._added

    @property
    def flops(self) -> int:
        return 0

    @property
    def bytes_moved(self) -> int:
        """Each tensor, read or written once."""
        return _bytes_of(self)

    @abstractmethod
    def reference(self) -> list[NDArray[Any]]:
        """The right value of each output, computed by NumPy in double precision and not rounded."""

    def error_bound(self) -> list[NDArray[Any] | float]:
        """How far each output may be from the reference before it is rounded to its dtype."""
        return [0.0] * len(self.outputs)

    def result(self, arrays: list[Any]) -> Any:
        """What a launch returns, given the arrays of the outputs."""
        return arrays[0]

    def with_tensors(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Self:
        """The same problem on other buffers of the same shapes. Nothing is checked again."""
        other = copy.copy(self)
        other.inputs, other.outputs = tuple(inputs), tuple(outputs)
        return other

    def allocated(self) -> Self:
        """This argument with fresh arrays for the outputs that have none."""
        missing = [tensor for tensor in self.outputs if tensor.array is None]
        if not missing:
            return self
        check_fits("the result", sum(t.size * t.itemsize for t in missing), self.device)
        outputs = [self._allocate(t) if t.array is None else t for t in self.outputs]
        return self.with_tensors(self.inputs, outputs)

    def _allocate(self, wanted: Tensor) -> Tensor:
        like = self.inputs[0]
        made = allocate(wanted.name, wanted.dtype, wanted.shape, like)
        if made.dtype != wanted.dtype:  # JAX narrows 64-bit types unless it is told not to
            raise ArgumentTypeError(
                f"{made.name} must be {wanted.dtype}, but the library of {like.name} "
                f"made it {made.dtype}"
            )
        return made

    # What tuning, ranking and dispatch ask. These answers suit any operation, and one that knows
    # better gives its own.

    def _key_roles(self) -> Sequence[Sequence[Tensor]]:
        """The tensors whose dtypes and layouts are in its tuning key, by the part that they play.
        This and the next two are part of the store's format."""
        return [[tensor] for tensor in (*self.inputs, *self.outputs)]

    def _key_sizes(self) -> str:
        return " ".join("x".join(map(str, t.shape)) or "1" for t in (*self.inputs, *self.outputs))

    def _key_options(self) -> list[str]:
        if not (options := self.operation.options):
            return []
        return [msgspec.json.encode(options, enc_hook=repr, order="deterministic").decode()]

    def _gemms(self) -> list[tuple[int, int, int, int]]:
        """How many GEMMs of each M, N and K it is expected to be, if it is any."""
        return []

    def _expected_bytes(self) -> int:
        """Unlike `bytes_moved`, it may not read a tensor, which could synchronise."""
        return _bytes_of(self)

    def _takes_any_values(self, tensor: Tensor) -> bool:
        """Whether tuning may put random values in the place of this tensor's."""
        return False

    def _random_values(self, tensor: Tensor) -> tuple[Codes | None, float]:
        """The bytes that they are drawn from, or else their factor: they are between -1 and 1."""
        return None, 1.0

    def _widened_at_once(self, tensor: Tensor) -> int:
        """How many of its elements the reference holds in double precision."""
        return tensor.size

    def _thinned(self) -> "tuple[Argument, list[Index]] | None":
        """The problem on some rows and columns with all of K, and their place in each output."""
        return None

    def _host_offsets(self) -> tuple[int, int] | None:
        """The place of an input on the host whose values must rise from zero, and of the input
        whose rows they must not pass. A remembered launch checks that and no other value."""
        return None

    def _takes_other_rows(self) -> bool:
        """Whether it stays as valid, and as supported by the tile cores, with a near count of
        rows in every matrix that has as many as the first."""
        return False


def _bytes_of(argument: Argument) -> int:
    return sum(tensor.size * tensor.itemsize for tensor in (*argument.inputs, *argument.outputs))


def layout(tensor: Tensor) -> str:
    """R or C when the last or next-to-last axis is contiguous, else its number, or S for none."""
    axes = [axis for axis, extent in enumerate(tensor.shape) if extent > 1]
    unit = [axis for axis in axes if tensor.strides[axis] == 1]
    if not unit:
        return "S" if axes and tensor.size else "R"
    return {1: "R", 2: "C"}.get(len(tensor.shape) - unit[-1], str(unit[-1]))
