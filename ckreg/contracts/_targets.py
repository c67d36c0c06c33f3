"""Where instances run, and which of those places this host has."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ckreg import _names
from ckreg._errors import ArgumentError
from ckreg._forks import import_late
from ckreg.memory._cards import Card, installed_card

_CPU_FEATURES = {
    "cpu-avx512bf16": ("AVX512F", "AVX512BW", "AVX512DQ", "AVX512VL", "AVX512VBMI", "AVX512BF16"),
    "cpu-avx512": ("AVX512F", "AVX512BW", "AVX512DQ", "AVX512VL"),
    "cpu-avx2": ("AVX2", "FMA3", "F16C"),
    "cpu-generic": (),
}


class AmdCard(NamedTuple):
    instruction: str  # how the names of its matrix instructions start
    wave_size: int
    lds_bytes: int  # that one workgroup may use
    fewest_multiprocessors: int  # compute units, or on RDNA pairs of them
    siblings: tuple[str, ...] = ()  # architectures that use the same instances
    flushes: bool = False  # whether its 16-bit matrix instructions take subnormal values for zero


_RDNA3 = ("gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151", "gfx1152", "gfx1153")
AMD_CARDS = {
    "gfx90a": AmdCard("v_mfma", 64, 65_536, 104, flushes=True),
    "gfx942": AmdCard("v_mfma", 64, 65_536, 80),
    "gfx950": AmdCard("v_mfma", 64, 163_840, 256),
    "gfx1100": AmdCard("v_wmma", 32, 65_536, 1, _RDNA3),
    "gfx1201": AmdCard("v_wmma", 32, 65_536, 14, ("gfx1200",)),
}
# The multiprocessors of an H20 and of an A2, and the shared memory of sm_90 and of sm_86.
_LEAST_CARDS = {
    "sm_90a": Card(78, 232_448),
    "sm_80": Card(10, 101_376),
    **{name: Card(card.fewest_multiprocessors, card.lds_bytes) for name, card in AMD_CARDS.items()},
}
_GENERATIONS = {arch: name for name, card in AMD_CARDS.items() for arch in (name, *card.siblings)}


def architecture(name: object) -> str:
    """Without the features that follow it in a name such as "gfx942:sramecc+:xnack-"."""
    text = str(name).strip().lower()
    return text.partition(":")[0] if text.startswith("gfx") else text


@dataclass(frozen=True)
class Target:
    name: str
    device: str  # the kind of device whose arrays it takes: "cpu", or "cuda" for any GPU
    # Whether a device of that kind, such as "cuda:1", runs it. Without one, they all do.
    present: Callable[[str], object] | None = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        return self.name

    @staticmethod
    def named(name: "str | Target") -> "Target":
        return built_in_target(name) or target_among(name, _names.added("targets"))

    def runs_on(self, device: str) -> bool:
        """Whether this host's `device`, such as "cpu" or "cuda:1", can run the target's code."""
        if self.present is None and self.name in TARGETS:
            return self.name in host_targets(device)
        if device.partition(":")[0] != self.device:
            return False
        if device != "cpu" and installed_card(device) is None:
            return False
        return self.present is None or bool(self.present(device))

    def multiprocessors(self, device: str) -> int:
        """Of the card at `device` if it runs the target, or else of the least that does."""
        return card_for(self, device).multiprocessors


def built_in_target(name: str | Target) -> Target | None:
    plain = architecture(name)
    return TARGETS.get(_GENERATIONS.get(plain, plain))


def target_among(name: str | Target, added: Mapping[str, Target]) -> Target:
    if target := built_in_target(name) or added.get(architecture(name)):
        return target
    raise ArgumentError(f"unknown target {str(name)!r}; allowed: {', '.join([*TARGETS, *added])}")


TARGETS = {
    **{name: Target(name, "cpu") for name in _CPU_FEATURES},
    **{name: Target(name, "cuda") for name in ("sm_90a", "sm_80")},
    **{name: Target(name, "cuda") for name in AMD_CARDS},
}


@functools.cache
def host_targets(device: str) -> tuple[str, ...]:
    """The targets that a device of this host runs, the most specific first."""
    if device == "cpu":
        features = import_late("numpy._core._multiarray_umath").__cpu_features__
        return tuple(name for name, needs in _CPU_FEATURES.items() if all(map(features.get, needs)))
    if (card := installed_card(device)) is None:
        return ()
    if card.architecture:
        generation = _GENERATIONS.get(architecture(card.architecture))
        return (generation,) if generation else ()
    if card.capability == (9, 0):
        return ("sm_90a", "sm_80")
    return ("sm_80",) if card.capability >= (8, 0) else ()


def card_for(target: Target, device: str) -> Card:
    """The card at `device` if it runs the target, or else the least of those that do."""
    card = installed_card(device)
    if card and (target.name in host_targets(device) or target.name not in _LEAST_CARDS):
        return card
    return _LEAST_CARDS.get(target.name, _LEAST_CARDS["sm_80"])


def amd_architecture(device: str) -> str:
    """That of a card which a ROCm build of torch sees, or "" if it sees none there."""
    card = installed_card(device)
    return architecture(card.architecture) if card else ""
