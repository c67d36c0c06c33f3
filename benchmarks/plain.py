"""A product with no epilogue, in any dtype, beside the call that a user would make instead.

Every contestant allocates its result. A peer may return it in any order of strides, and so may
ckreg.einsum, but ckreg's other calls may not.
"""

import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

import ckreg
from benchmarks.timing import Launch, medians, replayable

_TOLERANCE = {"bfloat16": 2e-2, "float16": 3e-3, "float32": 1e-4, "float64": 1e-12, "int8": 0}
_TOLERANCE |= {"complex64": 1e-4, "complex128": 1e-12}
_MOST_RESERVED = 2**34
OURS, OWN, ANY_ORDER = "ckreg", "without vendor", "ckreg.einsum"


class View(NamedTuple):
    """How an operand departs from being contiguous."""

    order: tuple[int, ...] = ()  # its axes in memory, the slowest first
    margin: int = 0  # elements cut from the start of each run of the fastest axis
    step: int = 1  # of the fastest axis


@dataclass(frozen=True)
class Einsum:
    name: str
    dtype: str
    spec: str
    sizes: dict[str, int]
    views: tuple[View, View] = (View(), View())

    def __str__(self) -> str:
        sizes = " ".join(f"{index}={size}" for index, size in self.sizes.items())
        views = [
            f"{name}:{key}={value}".replace(" ", "")
            for name, view in zip("ab", self.views, strict=True)
            for key, value in view._asdict().items()
            if value != View._field_defaults[key]
        ]
        return " ".join([self.spec, sizes, *views])


@dataclass(frozen=True)
class Experts:
    """Weights are stored [G, N, K]."""

    name: str
    dtype: str
    rows: list[int]
    n: int
    k: int

    def __str__(self) -> str:
        return f"{len(self.rows)} experts, {sum(self.rows)} rows, n={self.n} k={self.k}"


Workload = Einsum | Experts


@dataclass(frozen=True)
class Result:
    """Times are in seconds. `chosen` has the instance behind OURS and OWN, and `permuted` the
    peers whose result is not contiguous, as ckreg's must be."""

    workload: Workload
    times: dict[str, float]
    peers: list[str]
    chosen: dict[str, str]
    permuted: list[str]
    instances: list[str] = field(default_factory=list)

    @property
    def peer(self) -> str:
        return min(self.peers, key=self.times.__getitem__)

    def speed_up(self, name: str = OURS) -> float:
        return self.times[self.peer] / self.times[name]


class _Calls(NamedTuple):
    argument: ckreg.Argument
    ours: Callable[[str | None], Any]  # given the instance to pin
    peers: dict[str, Launch]
    reference: Launch
    in_any_order: Callable[[], Any] | None = None


def contest(workload: Workload, device: str, instances: bool = False, rounds: int = 0) -> Result:
    if device != "cpu" and torch.cuda.memory_reserved() > _MOST_RESERVED:
        torch.cuda.empty_cache()  # the pools of earlier graphs, which a capture cannot free
    calls, expected = _draw(workload, device)
    ranked = [each.id for each in ckreg.default_factory().resolve(calls.argument)]
    chosen = {OURS: ranked[0], OWN: next(id for id in ranked if not id.startswith("vendor/"))}
    pins = {OURS: None} | {id: id for id in (ranked if instances else [chosen[OWN]])}
    pins.pop(ranked[0], None)

    launches = {name: lambda id=id: calls.ours(id) for name, id in pins.items()} | calls.peers
    if calls.in_any_order and not calls.in_any_order().is_contiguous():  # or it is the same launch
        launches[ANY_ORDER] = calls.in_any_order
    launches = {name: replayable(launch, device) for name, launch in launches.items()}
    limit = _TOLERANCE[workload.dtype] * expected.abs().max()
    permuted = []
    for name, launch in launches.items():
        # A peer may round its partial sums, which only makes it faster.
        slack = 10 if name in calls.peers else 1
        result = torch.as_tensor(launch())
        if not (error := (result - expected).abs().max()) <= slack * limit:
            raise ArithmeticError(f"{name} is wrong by {error:.2g} on {workload}")
        permuted += [] if result.is_contiguous() else [name]
    del expected, result
    times = medians(launches, device, rounds)
    times[ranked[0]] = times[OURS]
    times[OWN] = times[chosen[OWN]]
    times.setdefault(ANY_ORDER, times[OURS])
    return Result(workload, times, list(calls.peers), chosen, permuted, ranked if instances else [])


def _draw(workload: Workload, device: str) -> tuple[_Calls, torch.Tensor]:
    """Errors are judged by the result's size, so a lone sum that cancels is drawn again."""
    lone = isinstance(workload, Einsum) and workload.spec.endswith("->")
    usual = math.sqrt(math.prod(workload.sizes.values())) / 3 if lone else 0
    for seed in itertools.count():
        torch.manual_seed(seed)
        calls = (_einsum if isinstance(workload, Einsum) else _experts)(workload, device)
        expected = torch.as_tensor(calls.reference())
        if not lone or expected.abs() >= usual / 4:
            return calls, expected


def _random(shape: Sequence[int], dtype: str, device: str, view: View = View()) -> torch.Tensor:  # noqa: B008
    order = list(view.order or range(len(shape)))
    stored = [shape[axis] for axis in order]
    if stored:
        stored[-1] = stored[-1] * view.step + view.margin
    tensor = torch.empty(stored, dtype=getattr(torch, dtype), device=device)
    tensor = tensor.random_(-128, 128) if dtype == "int8" else tensor.uniform_(-1, 1)
    if stored:
        tensor = tensor[..., view.margin :: view.step]
    return tensor.permute([order.index(axis) for axis in range(len(order))])


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_complex():
        return tensor.cdouble()
    return tensor.float() if tensor.itemsize == 2 else tensor.double()


def _einsum(workload: Einsum, device: str) -> _Calls:
    spec, sizes = workload.spec, workload.sizes
    terms = spec.replace("->", ",").split(",")
    shapes = [[sizes[index] for index in term] for term in terms]
    a, b = (_random(shapes[i], workload.dtype, device, workload.views[i]) for i in (0, 1))
    peers: dict[str, Launch] = {"torch": lambda: torch.einsum(spec, a, b)}
    if workload.dtype == "int8":  # torch's einsum would sum in int8
        assert spec == "mk,nk->mn"
        peers = {"int_mm": lambda: torch._int_mm(a, b.T)}
    elif device == "cpu" and a.itemsize > 2:
        x, y = a.numpy(), b.numpy()
        peers["NumPy"] = lambda: np.einsum(spec, x, y, optimize=True)
        if math.prod(sizes.values()) <= 2 * sum(map(math.prod, shapes)):
            peers["NumPy's loops"] = lambda: np.einsum(spec, x, y)
    return _Calls(
        ckreg.Contraction(spec, a, b),
        lambda id: ckreg.contract(spec, a, b, instance=id),
        peers,
        lambda: torch.einsum(spec, _wide(a), _wide(b)),
        None if workload.dtype == "int8" else lambda: ckreg.einsum(spec, a, b),
    )


def _experts(workload: Experts, device: str) -> _Calls:
    dtype, n, k = workload.dtype, workload.n, workload.k
    ends = list(itertools.accumulate(workload.rows))
    spans = [(g, s) for g, s in enumerate(map(slice, [0, *ends], ends)) if s.stop > s.start]
    x, w = _random([ends[-1], k], dtype, device), _random([len(ends), n, k], dtype, device).mT
    offsets = torch.tensor(ends, dtype=torch.int32, device=device)

    def loop(multiply: Any, x: Any = x, w: Any = w, view: Any = lambda out: out) -> torch.Tensor:
        out = torch.empty(
            ends[-1],
            n,
            dtype=torch.int32 if dtype == "int8" else getattr(torch, dtype),
            device=device,
        )
        rows = view(out)
        for g, span in spans:
            multiply(x[span], w[g], out=rows[span])
        return out

    def in_float64(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
        out.copy_(a.double() @ b.double())

    offered: dict[str, Launch] = {
        "torch loop": lambda: loop(torch.mm),
        "grouped_mm": lambda: torch._grouped_mm(x, w, offsets),
    }
    if dtype == "int8":
        offered = {"int_mm loop": lambda: loop(torch._int_mm), "float64": lambda: loop(in_float64)}
    elif device == "cpu" and x.itemsize > 2:
        arrays = x.numpy(), w.numpy()
        offered["NumPy loop"] = lambda: loop(np.matmul, *arrays, torch.Tensor.numpy)
    elif dtype != "bfloat16":  # it would read the offsets on the host, and run the same loop
        del offered["grouped_mm"]
    return _Calls(
        ckreg.GroupedGemmFixedNK(x, w, offsets),
        lambda id: ckreg.grouped_gemm_fixed_nk(x, w, offsets, instance=id),
        {name: launch for name, launch in offered.items() if _is_accepted(launch)},
        lambda: torch.cat([_wide(x[span]) @ _wide(w[g]) for g, span in spans]),
    )


def _is_accepted(launch: Launch) -> bool:
    """Some of torch's calls take only aligned sizes."""
    try:
        launch()
    except RuntimeError:
        return False
    return True


HEADING = (
    "| Workload | dtype | Peer | ckreg | Speed-up | Without vendor | einsum | Instance |\n"
    "|---|---|---|--:|--:|--:|--:|---|"
)


def row(result: Result, label: str) -> str:
    """In microseconds."""
    times = {name: f"{seconds * 1e6:,.0f}" for name, seconds in result.times.items()}
    chosen = dict.fromkeys(
        id.removeprefix("wmma_").partition("/")[2] for id in result.chosen.values()
    )
    vendor = "vendor: " * result.chosen[OURS].startswith("vendor/")
    peer = result.peer + ", permuted" * (result.peer in result.permuted)
    cells = [
        *(label, result.workload.dtype, f"{peer} {times[result.peer]}", times[OURS]),
        *(f"{result.speed_up(name):.2f}" for name in (OURS, OWN, ANY_ORDER)),
        vendor + ", then ".join(chosen),
    ]
    others = (
        f"| | | | {times[id]} | | | | {id} |"
        for id in sorted(result.instances, key=result.times.__getitem__)
    )
    return "\n".join([f"| {' | '.join(cells)} |", *others])


def summary(results: Sequence[Result]) -> str:
    lines = []
    for name in OURS, OWN, ANY_ORDER:
        speed_ups = [result.speed_up(name) for result in results]
        slow = ", ".join(
            f"{sum(s < bar for s in speed_ups)} under {bar}" for bar in (0.9, 0.8, 0.6)
        )
        mean = statistics.geometric_mean(speed_ups)
        lines.append(
            f"{name}, on {len(results)}: geometric mean {mean:.2f}, worst {min(speed_ups):.2f}; "
            + slow
        )
    alike = [result.speed_up() for result in results if result.peer not in result.permuted]
    if 0 < len(alike) < len(results):
        lines.append(
            f"{OURS}, on the {len(alike)} whose peer's result is contiguous too: "
            f"worst {min(alike):.2f}; {sum(s < 0.8 for s in alike)} under 0.8"
        )
    return "\n".join(lines)
