"""Tells which library an array is from, without importing any."""

import functools
import importlib.util
import sys
from pathlib import Path
from typing import Any

# Their DLPack capsules are from before the version that can say so.
_IMMUTABLE = ("jax", "jaxlib", "pyarrow", "tensorflow")


def is_torch(array: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def is_cupy(array: Any) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(array, cupy.ndarray)


def is_immutable(array: Any) -> bool:
    return type(array).__module__.partition(".")[0] in _IMMUTABLE


@functools.cache
def rocm_library() -> Path | None:
    """torch's HIP library, if it is a ROCm build. Then "cuda" devices are AMD's, as in torch."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    library = Path(spec.origin).with_name("lib") / "libtorch_hip.so"
    return library if library.exists() else None
