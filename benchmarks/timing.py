"""Times contestants in alternation and takes medians."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping

import torch

import ckreg
from ckreg.tuning._timing import falls_idle, median_seconds

Launch = Callable[[], object]

_CPU_TURN = 0.03


def medians(contestants: Mapping[str, Launch], device: str, rounds: int = 0) -> dict[str, float]:
    """Seconds for each. On a GPU, pass what `replayable` gives."""
    if device == "cpu":
        turns = [[_cpu_turn(each) for each in contestants.values()] for _ in range(rounds or 5)]
    else:
        events = [[_gpu_turn(each) for each in contestants.values()] for _ in range(rounds or 15)]
        torch.cuda.synchronize()
        turns = [[start.elapsed_time(end) / 1e3 for start, end in row] for row in events]
    return dict(zip(contestants, map(statistics.median, zip(*turns, strict=True)), strict=True))


def instance_medians(plans: Mapping[str, Launch], device: str, rounds: int) -> dict[str, float]:
    """As `medians`, for plans that share one pool of threads, and so need no pause between them.
    A turn's first run is not timed, since it wakes the threads and fills the caches."""
    if device != "cpu":
        return medians(plans, device, rounds)
    turns = [[median_seconds(plan, device, 1, 1) for plan in plans.values()] for _ in range(rounds)]
    return dict(zip(plans, map(statistics.median, zip(*turns, strict=True)), strict=True))


def replayable(launch: Launch, device: str) -> Launch:
    """Warms `launch` up. On a GPU, the function returned replays it as a CUDA graph."""
    launch()
    if device == "cpu":
        return launch
    graph = torch.cuda.CUDAGraph()  # type: ignore[no-untyped-call, unused-ignore]
    stream = _capture_stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        launch()  # libraries set up a workspace for each new stream
        graph.capture_begin()
        try:
            result = launch()
        finally:
            graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)

    def replay(buffers: object = launch) -> object:  # the graph holds only their addresses
        graph.replay()
        return result

    return replay


def ceilings(device: str) -> tuple[float, float]:
    """The FLOP/s of a large GEMM, by the faster of torch and ckreg, and the bytes/s of a copy."""
    side, dtype = (2048, torch.float32) if device == "cpu" else (8192, torch.bfloat16)
    a, b, c = torch.randn(3, side, side, dtype=dtype, device=device)
    source, copy = torch.ones(2, 2**27 if device == "cpu" else 2**28, device=device)
    launches = {
        "torch": lambda: torch.mm(a, b.T, out=c),
        "ckreg": lambda: ckreg.contract("mk,nk->mn", a, b, out=c),
        "copy": lambda: copy.copy_(source),
        "negation": lambda: torch.neg(source, out=copy),  # in a graph, a copy uses a slower engine
    }
    times = medians({name: replayable(each, device) for name, each in launches.items()}, device)
    multiplying, moving = min(times["torch"], times["ckreg"]), min(times["copy"], times["negation"])
    return 2 * side**3 / multiplying, 2 * source.nbytes / moving


def _cpu_turn(launch: Launch) -> float:
    wait_until_idle()
    times: list[float] = []
    while sum(times) < _CPU_TURN:
        start = time.perf_counter()
        launch()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def wait_until_idle() -> None:
    if not falls_idle(within=5):
        raise RuntimeError("a library's threads never stop spinning; unset OMP_WAIT_POLICY")


def _gpu_turn(launch: Launch) -> tuple[torch.Event, torch.Event]:
    start, end = torch.Event(enable_timing=True), torch.Event(enable_timing=True)
    # Overwriting L2 also keeps the card busy while the host queues the launch.
    _flush_buffer().zero_()
    start.record()
    launch()
    end.record()
    return start, end


@functools.cache
def _flush_buffer() -> torch.Tensor:
    return torch.empty(2**27, dtype=torch.int32, device="cuda")


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()  # type: ignore[no-untyped-call]
