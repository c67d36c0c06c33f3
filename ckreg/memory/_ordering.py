"""Puts a launch in order with the work of every library whose arrays it uses.

It goes on the current stream of its first operand's library. torch and CuPy reuse memory in the
order of a stream, so events suffice for them. No other library shows its stream, and none but the
host can keep it from reading a result, or reusing an operand's memory, too soon.
"""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

from ckreg._errors import ArgumentError
from ckreg.memory._driver import call_driver, on_device
from ckreg.memory._libraries import is_torch
from ckreg.memory._streams import current_stream, is_capturing, shows_stream, synchronize
from ckreg.memory._tensor import Tensor

_WITHOUT_TIMING = 2


def speakers(tensors: Sequence[Tensor]) -> list[int]:
    """The place of one tensor for each library on the GPU, or none if one stream orders all."""
    first: dict[object, int] = {}
    for place, tensor in enumerate(tensors):
        if tensor.device != "cpu" and tensor.array is not None:
            first.setdefault(is_torch(tensor.array) or type(tensor.array), place)
    places = list(first.values())
    return [] if len(places) == 1 and shows_stream(tensors[places[0]]) else places


def launch_in_order(launch: Callable[[], None], tensors: Sequence[Tensor]) -> None:
    """`tensors` are the speakers."""
    like = tensors[0]
    if is_capturing(like):  # whoever replays the graph orders it
        return launch()
    own = current_stream(like)
    # Exporting through DLPack has made the default stream wait for the other libraries.
    others = set(map(current_stream, tensors)) - {own}
    with on_device(like.device):
        for other in others:
            _follow(own, other)
        launch()
        for other in others:
            _follow(other, own)
    if not all(map(shows_stream, tensors)):
        synchronize(like)


def _follow(stream: int, leader: int) -> None:
    event = ctypes.c_void_p()
    call_driver("cuEventCreate", ctypes.byref(event), _WITHOUT_TIMING)
    try:
        call_driver("cuEventRecord", event, ctypes.c_void_p(leader))
        call_driver("cuStreamWaitEvent", ctypes.c_void_p(stream), event, 0)
    finally:
        call_driver("cuEventDestroy_v2", event)


def left_on_host(tensors: Sequence[Tensor]) -> list[int]:
    """The places of the tensors that the host reads for a launch on a GPU."""
    return [place for place, tensor in enumerate(tensors) if tensor.device != tensors[0].device]


def refuse_capture(name: str, array: Any, like: Tensor) -> None:
    """A graph would replay the values that a host array has now. Those of a list are in a
    copy that cannot change: in `bytes`, or in a tensor that only ckreg.torch holds."""
    constant = isinstance(getattr(array, "base", None), bytes) or hasattr(array, "_from_a_list")
    if not constant and is_capturing(like):
        raise ArgumentError(
            f"{name} is on the host, where a CUDA graph cannot see it change; "
            f"move it to {like.device}, or pass a list if it never changes"
        )
