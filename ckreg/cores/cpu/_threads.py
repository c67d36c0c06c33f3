"""OpenMP keeps a count of threads for each thread, and `torch.set_num_threads` is for them all."""

import ctypes
import sys
import threading
from types import ModuleType


class _Seen(threading.local):
    torch = False


_seen = _Seen()


def follow_torch(kernels: ModuleType) -> None:
    """Once in each thread, as torch's own operators do. A lower limit of the thread's stands."""
    if _seen.torch or not hasattr(torch := sys.modules.get("torch"), "get_num_threads"):
        return
    openmp = ctypes.CDLL(kernels.__file__)  # a look-up in it reaches the libraries that it links
    own = openmp.omp_get_max_threads()
    openmp.omp_set_num_threads(min(own, torch.get_num_threads()))  # type: ignore[union-attr]
    _seen.torch = True
