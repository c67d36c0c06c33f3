"""The instance that runs a problem as several kernels of its family, through a workspace."""

import dataclasses
import math
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ckreg.contracts._family import Params
from ckreg.contracts._targets import Target
from ckreg.cores import _complex, _rearranging
from ckreg.cores._capabilities import FLOATS, general
from ckreg.cores._codes import DTYPES
from ckreg.cores._constants import Constants
from ckreg.cores._gemm import Gemm, once_for_each
from ckreg.cores._kernel import translated
from ckreg.cores._rearranging import Recipe
from ckreg.memory._dtypes import COMPLEX

_CONSTANTS = Constants(Path(__file__).with_name("staging.json"))
_CAPABILITIES = dataclasses.replace(general(*FLOATS, "int8"), a_steps=())
_MOST_MODES = 12  # kMostCopyRank in copy_core.cuh
_LEAST_SIDE = 4  # a copy repays itself only if its elements are used several times
# A tile's least side, and the multiply-adds of such tiles that take less than one more launch.
_SMALL = {"cpu": (8, 2**19), "cuda": (64, 2**26)}
_ALIGNMENT = 256
_BURST = 64  # the fewest bytes that a GPU's memory sends
_RELUCTANCE = 1.03  # a near tie goes to the instance that needs no workspace
_DIRECT = "direct", "loops", "complex"  # the cores that sum or copy one tensor


class Staged(Params, frozen=True, tag_field="core", tag="staged"):
    """Sums an index of one operand first, and copies what a fast core cannot take in place. On a
    GPU, the row's own kernel is that copy."""

    def refusal(self, gemm: Gemm) -> str | None:
        """The rules that do not depend on the family's other instances."""
        if reason := _complex.refusal(gemm) if _is_complex(gemm) else _CAPABILITIES.refusal(gemm):
            return reason
        if not gemm.extents.all(axis=1).any():
            return "staging is for a product that is not empty"
        if (modes := gemm.extents.shape[1]) > _MOST_MODES:
            return f"staging takes {_MOST_MODES} indices, and there are {modes} after merging"
        if not (_sums_first(gemm) or _to_copy(gemm)):
            return "nothing would gain from being summed first or copied"
        return None


class Core(Protocol):
    """An instance of the same family."""

    target: Target
    params: Any

    def _refusal(self, gemm: Gemm) -> str | None: ...

    def _native(self, gemm: Gemm) -> tuple[Any, list[int]]: ...


class _Stage(NamedTuple):
    gemm: Gemm
    core: Core | None  # or the copy
    seconds: float


class Stager:
    def __init__(self, target: Target, cores: Callable[[], Sequence[Core]], copy: Any) -> None:
        """`copy` makes the row's own kernel from an encoded problem."""
        self._on_gpu, self._device = target.device != "cpu", target.device
        self._cores, self._copy = cores, copy

    def refusal(self, gemm: Gemm) -> str | None:
        if reason := Staged().refusal(gemm):
            return reason
        if not any(core._refusal(gemm) is None for core in self._cores()):
            return "staging needs an instance of its family that takes the problem as it is"
        return None

    def estimate(self, gemm: Gemm, target: Target) -> float:
        batches, *sides = gemm.work
        side, small = _SMALL[self._device]
        if float(batches @ math.prod(each.clip(side).astype(float) for each in sides)) < small:
            return float(getattr(_CONSTANTS.on(gemm.device), f"small_{self._device}"))
        return sum(stage.seconds for stage in self._best(gemm))

    def kernel(self, gemm: Gemm) -> "_Sequence":
        stages = self._best(gemm)
        kernels = [s.core._native(s.gemm) if s.core else self._copier(s.gemm) for s in stages]
        product = next(stage.gemm for stage in stages if not stage.gemm.b_is_one)
        return _Sequence(kernels, product.tensors[len(gemm.tensors) :])

    def _best(self, gemm: Gemm) -> list[_Stage]:
        plans = [list(map(self._stage, recipe)) for recipe in _recipes(gemm)]
        plans = [plan for plan in plans if sum(stage.seconds for stage in plan) < math.inf]
        return min(plans or [[self._stage(gemm)]], key=lambda plan: sum(s.seconds for s in plan))

    def _stage(self, gemm: Gemm) -> _Stage:
        c = _CONSTANTS.on(gemm.device)
        if self._on_gpu and _is_copy(gemm):
            elements = float(gemm.extents.prod(axis=1).sum())
            size = DTYPES[gemm.dtypes[0]].size
            source, _, end = gemm.strides[0].tolist()
            step = min(filter(None, map(abs, source)), default=1)
            moved = size + min(step * size, _BURST)
            if 1 not in source or 1 not in end or source.index(1) != end.index(1):
                moved *= c.copy_transposing
            moving = math.hypot(moved / c.copy_bytes, 1 / c.copy_elements) * elements
            return _Stage(gemm, None, c.copy_launch + moving)
        cores = [
            core
            for core in self._cores()
            if (_name(core) in _DIRECT or not gemm.b_is_one) and core._refusal(gemm) is None
        ]
        # Each estimate takes time, and a gather is for what the others refuse.
        cores = [core for core in cores if _name(core) != "gather"] or cores
        times = [(float(core.params.estimate(gemm, core.target)), core) for core in cores]
        seconds, core = min(times, key=lambda pair: pair[0], default=(math.inf, None))
        share = getattr(c, f"helper_share_{self._device}") if gemm.b_is_one else _RELUCTANCE
        return _Stage(gemm, core, seconds * share)

    def _copier(self, gemm: Gemm) -> tuple[Any, list[int]]:
        bits = 16
        for address in gemm.addresses.ravel().tolist():
            bits |= address
        order = gemm.address_order()
        encoded = dataclasses.replace(gemm, family_words=(bits & -bits,)).encode()
        return translated(self._copy, encoded, len(order)), order


def _name(core: Core) -> str:
    return str(core.params.__struct_config__.tag)


def _is_copy(gemm: Gemm) -> bool:
    summed = (gemm.extents[:, -gemm.ranks[-1] :] != 1).any()
    return gemm.b_is_one and not summed and gemm.dtypes[0] == gemm.dtypes[-1]


def _is_complex(gemm: Gemm) -> bool:
    return gemm.dtypes[0] in COMPLEX or gemm.dtypes[gemm.b] in COMPLEX


def _sums_first(gemm: Gemm) -> bool:
    if _is_complex(gemm):  # of which only the CPU's core sums one tensor
        return gemm.device == "cpu" and any(_rearranging.lone_modes(gemm))
    return gemm.dtypes[0] == gemm.dtypes[gemm.b] != "int8" and any(_rearranging.lone_modes(gemm))


def _is_strict(gemm: Gemm) -> bool:
    return gemm.device != "cpu" and DTYPES[gemm.dtypes[0]].size <= 2


@once_for_each
def _to_copy(gemm: Gemm) -> tuple[_rearranging.Axes, dict[int, _rearranging.Mask]] | None:
    if _is_complex(gemm):  # whose cores are as quick in any layout
        return None
    _, m, n, k = gemm.work
    # Near counts of rows get one answer.
    if min((n if gemm.ragged else m).max(), n.max(), k.max()) < _LEAST_SIDE:
        return None
    axes, copied = _rearranging.misfits(gemm, _is_strict(gemm), with_result=True)
    return (axes, copied) if copied else None


_known: weakref.WeakKeyDictionary[Gemm, list[Recipe]] = weakref.WeakKeyDictionary()


def _recipes(gemm: Gemm) -> list[Recipe]:
    """The few that are likely to be best. Trying them all would take longer than most launches."""
    if gemm not in _known:
        recipes = _packings(gemm)
        if _sums_first(gemm):
            # A tensor core may still be quicker at the whole product than float32 is at the rest.
            narrow = DTYPES[gemm.dtypes[0]].size == 2
            recipes = recipes if narrow else []
            if narrow:
                recipes.append(_rearranging.summed_first(gemm, widen_both=False))
            *sums, rest = _rearranging.summed_first(gemm, widen_both=True)
            recipes += [[*sums, *recipe] for recipe in [[rest], *_packings(rest)]]
        _known[gemm] = recipes
    return _known[gemm]


def _packings(gemm: Gemm) -> list[Recipe]:
    if not (found := _to_copy(gemm)):
        return []
    strict = _is_strict(gemm)
    recipes = [_rearranging.packed(gemm, *found, strict)]
    if -1 in found[1]:
        axes, copied = _rearranging.misfits(gemm, strict, with_result=False)
        if copied or gemm.ranks != (1, 1, 1, 1):
            recipes.append(_rearranging.packed(gemm, axes, copied, strict))
    _, m, n, _ = gemm.work
    if strict and -1 in found[1] and n[0] < min(m[0], 96) and _is_plain(gemm):
        # Only M's side of a tile shrinks to fit.
        turned = gemm.transposed()
        recipes.append(_rearranging.packed(turned, *_rearranging.misfits(turned, True, True), True))
    return recipes


def _is_plain(gemm: Gemm) -> bool:
    one = len(gemm.extents) == 1 and not gemm.family_slots
    return one and gemm.first_d == 2 and gemm.dtypes[0] == gemm.dtypes[1]


class _Sequence:
    """Stands for one compiled kernel. Its addresses are those of the argument's tensors."""

    def __init__(self, kernels: list[tuple[Any, list[int]]], temporaries: Sequence[Any]) -> None:
        sizes = [tensor.size * tensor.itemsize for tensor in temporaries]
        sizes += [kernel.workspace_bytes for kernel, _ in kernels]
        starts, end = [], 0
        for size in sizes:
            starts.append(end)
            end += -(-size // _ALIGNMENT) * _ALIGNMENT
        self.workspace_bytes = end + _ALIGNMENT
        self._temporaries = starts[: len(temporaries)]
        self._kernels = list(zip(kernels, starts[len(temporaries) :], strict=True))

    def _each(self, method: str, addresses: list[int], workspace: int, stream: int) -> None:
        workspace += -workspace % _ALIGNMENT
        addresses = addresses + [workspace + start for start in self._temporaries]
        for (kernel, order), start in self._kernels:
            getattr(kernel, method)([addresses[slot] for slot in order], workspace + start, stream)

    def bind(self, addresses: list[int], workspace: int, stream: int) -> None:
        self._each("bind", addresses, workspace, stream)

    def launch(self, addresses: list[int], workspace: int, stream: int) -> None:
        self._each("launch", addresses, workspace, stream)

    def bind_and_launch(self, addresses: list[int], workspace: int, stream: int) -> None:
        self._each("bind_and_launch", addresses, workspace, stream)
