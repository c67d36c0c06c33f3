"""Times a launch."""

import statistics
import sys
import time
from collections.abc import Callable

# Several times any L2. Writing it also keeps the card busy while the host queues the launch.
_FLUSH_BYTES = 2**28
_EVENT_RESOLUTION = 5e-7
_PAUSE = 0.02  # several ticks of the clock that counts other threads' time


def median_seconds(launch: Callable[[], object], device: str, warmup: int, repeat: int) -> float:
    """By the clock on the CPU. On a GPU, by events on torch's current stream, with a cold L2."""
    for _ in range(warmup):
        launch()
    if device == "cpu":
        return statistics.median(_on_host(launch) for _ in range(repeat))
    torch = sys.modules["torch"]
    with torch.cuda.device(device):
        flush = torch.empty(_FLUSH_BYTES // 4, dtype=torch.int32, device=device)
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeat)]
        for start, end in events:
            flush.zero_()
            start.record()
            launch()
            end.record()
        torch.cuda.synchronize()
    milliseconds = statistics.median(start.elapsed_time(end) for start, end in events)
    return max(float(milliseconds) / 1e3, _EVENT_RESOLUTION)


def falls_idle(within: float) -> bool:
    """Waits for it. A library's threads hold their cores after its call: OpenBLAS's for 0.1 s."""
    for _ in range(round(within / _PAUSE)):
        before = time.process_time()
        time.sleep(_PAUSE)
        if time.process_time() - before < _PAUSE / 10:
            return True
    return False


def _on_host(launch: Callable[[], object]) -> float:
    start = time.perf_counter()
    launch()
    return time.perf_counter() - start
