"""Triton functions that address and combine the elements of a tile."""

# Triton reads annotations as its own types, so only constants carry one.
# mypy: ignore-errors

import triton
import triton.language as tl

from ckreg.cores.triton.elements import activate, dtype


@triton.jit
def _offsets(record, index, axis: tl.constexpr, alignment: tl.constexpr):
    """From flat indices to elements, taking off the fastest mode's coordinate each time."""
    if axis.walk == "unit":
        offsets = index.to(tl.int64)
    else:
        faster = tl.cast(0, tl.int64)
        for mode in tl.static_range(axis.rank - 1):
            extent = tl.load(record + axis.extents + mode).to(index.dtype)
            faster += (index % extent).to(tl.int64) * tl.load(record + axis.strides + mode)
            index //= extent
        offsets = index.to(tl.int64) * tl.load(record + axis.strides + axis.rank - 1)
        # The compiler cannot see the table, so it is told what the host found there. A hint
        # belongs to the operation before it, and would be lost with a call or a sum with zero.
        if axis.rank > 1:
            offsets += faster
        if alignment > 1:
            vector: tl.constexpr = axis.vector
            offsets = tl.max_contiguous(tl.multiple_of(offsets, alignment), vector)
    return offsets


@triton.jit
def start(record, batch, tensor: tl.constexpr):
    """A pointer to the first element of one batch."""
    axis: tl.constexpr = tensor.batch
    address = tl.load(record + tensor.address)
    if axis.walk != "constant":
        address += _offsets(record, batch, axis, 1) * (dtype(tensor.dtype).primitive_bitwidth // 8)
    first = address.to(tl.pointer_type(dtype(tensor.dtype)))
    if tensor.alignment > 1:
        first = tl.multiple_of(first, 16)
    return first


@triton.jit
def along(record, index, end, tensor: tl.constexpr, dimension: tl.constexpr):
    """The offsets of a tile's rows (dimension 0) or columns, and which come before `end`."""
    axis: tl.constexpr = tensor.columns if dimension else tensor.rows
    if axis.walk == "constant":
        offsets, inside = tl.zeros([1], tl.int64), tl.full([1], True, tl.int1)
    else:
        offsets = _offsets(record, index, axis, tensor.alignment)
        inside = index < end // axis.vector * axis.vector  # shows that vectors are whole
    return tl.expand_dims(offsets, 1 - dimension), tl.expand_dims(inside, 1 - dimension)


@triton.jit
def apply(table, x, d, chain: tl.constexpr, step: tl.constexpr):
    """One step. `d` matters only if the step reads a tensor."""
    op: tl.constexpr = chain.op(step)
    numbers = (table + chain.numbers + 2 * step).to(tl.pointer_type(tl.float64))
    if op == "add":
        x += d
    elif op == "multiply":
        x *= d
    elif op == "bilinear":
        x = tl.load(numbers).to(x.dtype) * x + tl.load(numbers + 1).to(x.dtype) * d
    elif op == "scale":
        x *= tl.load(numbers).to(x.dtype)
    else:
        x = activate(x, op)
    return x
