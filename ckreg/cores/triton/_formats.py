"""Triton functions that load a quantized operand, as its rows by K.

The bits are decoded by integer operations, since the fp8 that gfx942 converts is another format.
"""

# Triton reads annotations as its own types, so only constants carry one.
# mypy: ignore-errors

import triton
import triton.language as tl

from ckreg.cores.triton._elements import along, start


@triton.jit
def quantized_lines(record, batch, row, end, chain: tl.constexpr):
    """For the values, the scales and any zeros, where the rows start and which are inside."""
    form: tl.constexpr = chain.format
    offsets, inside = along(record, row, end, chain.tensor(0), 0)
    lines = ((start(record, batch, chain.tensor(0)) + offsets, inside),)
    source = row
    if form.half_run > 0:
        run = row // form.half_run
        source = run // 2 * form.half_run + row % form.half_run + run % 2 * (end // 2)
    for step in tl.static_range(chain.steps()):
        offsets, _ = along(record, source // form.rows, end, chain.tensor(step + 1), 0)
        lines += ((start(record, batch, chain.tensor(step + 1)) + offsets, (row < end)[:, None]),)
    return lines


@triton.jit
def dequantized(record, lines, k, k_end, depth: tl.constexpr, chain: tl.constexpr):
    """In float32, with zeros past the end of K. `k` is a multiple of `depth`."""
    form: tl.constexpr = chain.format
    width: tl.constexpr = depth // form.packing
    first = k // depth * width  # which shows that vectors are aligned
    byte = first + tl.arange(0, width)
    offsets, inside = along(record, byte, k_end // form.packing, chain.tensor(0), 1)
    codes = tl.load(lines[0][0] + offsets, lines[0][1] & inside, 0).to(tl.int16)
    rows: tl.constexpr = codes.shape[0]
    if form.packing == 2:
        codes = tl.join(codes & 15, codes >> 4 & 15)

    # The step is cut into parts that each have one scale.
    part: tl.constexpr = min(form.depth or depth, depth)
    codes = codes.reshape(rows, depth // part, part)
    starts = k + part * tl.arange(0, depth // part)
    scales = _of_blocks(record, lines, starts, k_end, chain, 1)
    if form.name == "int8":
        x = codes.to(tl.float32)
    elif form.name == "fp8":
        x = _small_float(codes, 4, 3)
    elif form.name == "mxfp4":
        x, powers = _small_float(codes, 2, 1), scales.to(tl.int32) & 255
        scales = tl.maximum(powers << 23, 1 << 22).to(tl.float32, bitcast=True)  # 0 is subnormal
    elif chain.steps() > 1:
        zeros = _of_blocks(record, lines, starts, k_end, chain, 2).to(tl.int16) & 255
        x = (codes - zeros).to(tl.float32)
    else:
        x = (codes - 8).to(tl.float32)
    x = (x * scales.to(tl.float32)).reshape(rows, depth)
    whole: tl.constexpr = chain.first.columns.vector * form.packing  # as in `along`
    return tl.where((k + tl.arange(0, depth) < k_end // whole * whole)[None, :], x, 0)


@triton.jit
def _of_blocks(record, lines, k, k_end, chain: tl.constexpr, member: tl.constexpr):
    """The scales or the zeros at each `k`, as [rows, k, 1]."""
    depth: tl.constexpr = chain.format.depth
    blocks = k // depth if depth > 0 else tl.zeros_like(k)
    offsets, _ = along(record, blocks, k_end, chain.tensor(member), 1)
    inside = lines[member][1] & (k < k_end)[None, :]
    return tl.load(lines[member][0] + offsets, inside, 0)[:, :, None]


@triton.jit
def _small_float(codes, exponent: tl.constexpr, mantissa: tl.constexpr):
    """The fields are moved into a float16's, and one exact product mends the exponent's bias."""
    size: tl.constexpr = exponent + mantissa
    fields = codes & (2**size - 1)
    if size == 7:  # all ones are fp8's NaN, and their carry makes them float16's
        fields |= (fields + 1) & 128
    bits = (codes >> size << 15) | (fields << (10 - mantissa))
    return bits.to(tl.float16, bitcast=True).to(tl.float32) * 2 ** (16 - 2 ** (exponent - 1))
