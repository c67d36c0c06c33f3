"""Tells that many torch tensors are as they were, in a few nanoseconds for each.

Asking a tensor for its address, sizes and storage takes longer than a small group's product. But
torch keeps all of that in three small objects, whose bytes NumPy can compare in one pass. A change
only sends the caller back to ask the tensors.
"""

import ctypes
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

# The words of each object that follow its reference counts.
_PYTHON_WORDS, _TENSOR_WORDS, _STORAGE_WORDS = range(2, 4), range(2, 23), range(2, 7)
_INLINE_AXES = 5  # the sizes of more lie elsewhere


def snapshot(tensors: Sequence[Any]) -> Callable[[], bool]:
    """A function that says whether nothing but their values has changed. False may be wrong.
    The caller keeps the tensors alive."""
    if _sees_changes() and all(tensor.ndim <= _INLINE_AXES for tensor in tensors):
        return _Snapshot(tensors)
    return bool


def may_gain_gradients_unseen(tensor: Any) -> bool:
    """torch gives a tensor a record for autograd when it first needs one, which a snapshot sees.
    It does not see a record change."""
    word = _autograd_word()
    return word is None or bool(_words_of(tensor)[word])


def _words_of(tensor: Any) -> list[int]:
    return list((ctypes.c_size_t * _TENSOR_WORDS.stop).from_address(tensor._cdata))


@functools.cache
def _autograd_word() -> int | None:
    torch = sys.modules["torch"]
    with torch.inference_mode(False):
        probe = torch.empty(1, dtype=torch.float32, device="cpu")
        before, after = _words_of(probe), _words_of(probe.requires_grad_())
    changed = [word for word in _TENSOR_WORDS if before[word] != after[word]]
    return changed[0] if len(changed) == 1 and not before[changed[0]] else None


class _Snapshot:
    def __init__(self, tensors: Sequence[Any]) -> None:
        self._storages = {tensor.untyped_storage() for tensor in tensors}
        # In this order, since each object keeps the next alive.
        parts = [
            _objects(list(map(id, tensors)), _PYTHON_WORDS),
            _objects([tensor._cdata for tensor in tensors], _TENSOR_WORDS),
            _objects([storage._cdata for storage in self._storages], _STORAGE_WORDS),
        ]
        self._parts = [(memory, places, memory[places].tobytes()) for memory, places in parts]

    def __call__(self) -> bool:
        for memory, places, before in self._parts:  # noqa: SIM110 (a generator takes longer)
            if memory[places].tobytes() != before:
                return False
        return True


def _objects(addresses: list[int], words: range) -> tuple[Any, Any]:
    """An array that has an element at every word from the first object to the last, and the
    objects' places in it. Only those are ever read."""
    low, size = min(addresses), 8 * len(words)
    places = (np.array(addresses) - low) // 8
    count = int(places.max()) + 1
    memory: Any = (ctypes.c_char * (8 * count + size)).from_address(low + 8 * words.start)
    return np.ndarray(count, f"V{size}", memory, strides=8), places


@functools.cache
def _sees_changes() -> bool:
    """Whether this build of torch keeps its fields within those words."""
    torch = sys.modules["torch"]
    changes: list[Callable[[Any], object]] = [
        lambda x: x.as_strided_((1, 1, 1, 2, 2), (0, 0, 0, 0, 0), 1),
        lambda x: x.as_strided_((1, 1, 1, 2, 2), (0, 0, 0, 0, 2)),
        lambda x: setattr(x, "data", x.view(torch.float32)),
        lambda x: torch.utils.swap_tensors(x, x.detach()),
        lambda x: x.untyped_storage().resize_(0).resize_(16),
    ]
    for change in changes:
        with torch.inference_mode(False):
            probe = torch.empty(8, dtype=torch.int32, device="cpu")
            probe = probe.as_strided_((1, 1, 1, 2, 2), (0, 0, 0, 0, 0))
            unchanged = _Snapshot([probe])
            change(probe)
        if unchanged():
            return False
    return True
