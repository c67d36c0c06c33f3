"""What kernels/tma_layer.cuh takes."""

from typing import Any

import ckreg
from ckreg.cores import Chain

_HALVES = "float16", "bfloat16"
_STORED = {"int8": ("int8",), "quantized": ("fp8", "mxfp4", "int4"), "fp8": ("fp8",)}  # by b_type
_LONGEST = 2**28  # of a row, whose bytes are counted in 32 bits
_MOST_TILES = 2**31


def refusal(params: Any, chain: Chain, activations: str | None) -> str | None:
    """It reads the chain's tensors, whose alignment is all that it asks of an address."""
    up, down = chain.gemms
    x, weights = up.tensors[0], [up.tensor(0, up.b), down.tensor(0, down.b)]
    if x.dtype not in _HALVES:
        return f"x must be float16 or bfloat16, and it is {x.dtype}"
    taken = _STORED.get(params.b_type, (x.dtype,))
    for gemm, weight in zip(chain.gemms, weights, strict=True):
        if (stored := gemm.b_format.name if gemm.b_format else weight.dtype) not in taken:
            return f"{weight.name} must be {' or '.join(taken)}, and it is {stored}"
    if params.b_type == "fp8" and activations != "fp8":
        return "it rounds the tokens, so it needs activations='fp8'"
    _, choices, hidden, intermediate = sizes = down.extents[0].tolist()
    if not all(sizes):
        return "this core is for a layer that is not empty"
    if hidden % 8 or intermediate % 8 or max(hidden, intermediate) >= _LONGEST:
        return f"H and I must be multiples of 8 under 2**28, and are {hidden} and {intermediate}"
    if choices * (hidden + intermediate) >= 64 * _MOST_TILES:
        return "its tiles are too many to count in 32 bits"
    if x.strides[1] != 1 or (x.shape[0] > 1 and not 0 <= x.strides[0] < _LONGEST):
        return _said_of(x, "must have contiguous rows, in order and under 2**28 apart")
    if x.address % 16 or (x.shape[0] > 1 and x.strides[0] % 8):
        return _said_of(x, "must have rows that start on 16-byte boundaries")
    if reason := params.scales_refusal(up) or params.scales_refusal(down):
        return str(reason)
    if reason := _weight_refusal(weights[0]) or _weight_refusal(weights[1]):
        return reason
    if weights[0].strides[1] != 1 and intermediate * weights[0].itemsize % 16:
        return _said_of(weights[0], "must be contiguous along H, unless I is a multiple of 16")
    return None


def _weight_refusal(weight: ckreg.Tensor) -> str | None:
    between, *within = weight.strides
    if 1 not in within:
        return _said_of(weight, "must be contiguous along its rows or its columns")
    within.remove(1)
    strides = [each * weight.itemsize for each in within + [between] * (weight.shape[0] > 1)]
    if weight.address % 16 or any(s % 16 or not 0 < s < 2**36 for s in strides):
        rule = "must start on a 16-byte boundary, with strides that are positive multiples of it"
        return _said_of(weight, rule)
    if max(within) * max(weight.shape[1:]) * weight.itemsize >= 2**39:
        return _said_of(weight, "must span under 2**39 bytes for each expert")
    return None


def _said_of(tensor: ckreg.Tensor, rule: str) -> str:
    late = f" and it starts {tensor.address % 16} bytes past one" if tensor.address % 16 else ""
    return f"{tensor.name} {rule}; its strides are {list(tensor.strides)}{late}"
