"""The Triton tile core. A family adds only `locate`, which says where each tile is."""

# Triton reads annotations as its own types, so only constants carry one.
# mypy: ignore-errors

import triton
import triton.language as tl

from ckreg.cores.triton import _variant
from ckreg.cores.triton._elements import along, apply, start
from ckreg.cores.triton._formats import dequantized, quantized_lines
from ckreg.cores.triton.elements import dtype, rounded

STRIP = tl.constexpr(16)  # rows that one workgroup of `add_splits` finishes
_BAND = tl.constexpr(8)  # rows of tiles that run side by side, and share B in the cache
# The `_size` of 2**-56. With no bfloat16 under it but zero, no product or sum is subnormal.
_TINY = tl.constexpr(((127 - 56) << 8) - 1)
_SHORT_STEP = tl.constexpr(16)
_SPOILT = tl.constexpr(2)  # what `locate` says of a block that is to be NaN
_PARTIAL_VECTOR = tl.constexpr(_variant.PARTIAL_VECTOR)


@triton.jit
def multiply(
    table, schedule, partial, split_sums, first_tile, v: tl.constexpr, locate: tl.constexpr
):
    """One tile of E, or under split-K one split of its sums."""
    table = table.to(tl.pointer_type(tl.int64))
    record, batch, m_span, n_span, k_span, zero = _tile(table, schedule, first_tile, v, locate)
    m_first, m_end = m_span
    if m_first >= m_end:
        return
    n_first, n_end = n_span
    k_first, k_end = k_span
    m, n = m_first + tl.arange(0, v.tile_m), n_first + tl.arange(0, v.tile_n)

    first_step, end_step = 0, tl.cdiv(k_end - k_first, v.tile_k)
    if v.split:
        share = tl.cdiv(end_step, tl.num_programs(1))
        first_step = tl.program_id(1) * share
        end_step = tl.minimum(first_step + share, end_step)

    a_chain: tl.constexpr = v.a
    b_chain: tl.constexpr = v.b
    a_lines = _lines(record, batch, m, m_end, a_chain, 0)
    b_lines = _lines(record, batch, n, n_end, b_chain, 1)
    k_first += first_step * v.tile_k
    steps = end_step - first_step
    operands: tl.constexpr = dtype(v.operands)
    sums = tl.full([v.tile_m, v.tile_n], 0, dtype(v.accumulator))
    a_least = tl.full([v.tile_m, v.tile_k], -1, tl.int16).to(tl.uint16)
    b_least = tl.full([v.tile_k, v.tile_n], -1, tl.int16).to(tl.uint16)
    for step in range(steps):
        k = k_first + step * v.tile_k
        a = _operand(table, record, a_lines, k, k_end, v.tile_k, a_chain, 1).to(operands)
        b = _operand(table, record, b_lines, k, k_end, v.tile_k, b_chain, 0).to(operands)
        sums = tl.dot(a, b, sums, input_precision="ieee", out_dtype=sums.dtype)
        if v.watched:
            a_least, b_least = tl.minimum(a_least, _size(a)), tl.minimum(b_least, _size(b))

    if v.watched and tl.minimum(tl.min(a_least), tl.min(b_least)) < _TINY:
        sums = tl.zeros_like(sums)
        for step in tl.range(steps * (v.tile_k // _SHORT_STEP), num_stages=1):
            short = k_first + step * _SHORT_STEP
            left = _operand(table, record, a_lines, short, k_end, _SHORT_STEP, a_chain, 1)
            right = _operand(table, record, b_lines, short, k_end, _SHORT_STEP, b_chain, 0)
            sums = tl.dot(left.to(tl.float32), right.to(tl.float32), sums, input_precision="ieee")

    if v.split:
        places, inside = _partial(partial, record, batch, m, m_end, n, n_end, v)
        tl.store(places + tl.program_id(1) * _whole_vectors(split_sums), sums, inside)
    else:
        _finish(table, record, batch, m, m_end, n_first, n_end, zero, sums, v)


@triton.jit
def add_splits(
    table, schedule, partial, split_sums, first_tile, splits, v: tl.constexpr, locate: tl.constexpr
):
    """Adds the splits in order, so that the bits never vary, and applies the epilogue once."""
    table = table.to(tl.pointer_type(tl.int64))
    record, batch, m_span, n_span, _, zero = _tile(table, schedule, first_tile, v, locate)
    m_first, m_end = m_span
    n_first, n_end = n_span
    m_first += tl.program_id(1) * STRIP
    if m_first >= m_end:
        return
    m, n = m_first + tl.arange(0, STRIP), n_first + tl.arange(0, v.tile_n)
    places, inside = _partial(partial, record, batch, m, m_end, n, n_end, v)
    sums = tl.full([STRIP, v.tile_n], 0, dtype(v.finished))
    for split in range(splits):
        sums += tl.load(places + split * _whole_vectors(split_sums), inside, 0).to(sums.dtype)
    _finish(table, record, batch, m, m_end, n_first, n_end, zero, sums, v)


@triton.jit
def write_words(address, words):
    """Unlike a copy from the host, a kernel's arguments are kept by a graph that captures it."""
    table = address.to(tl.pointer_type(tl.int64))
    for i in tl.static_range(len(words)):
        tl.store(table + i, words[i])


@triton.jit
def _tile(table, schedule, first_tile, v: tl.constexpr, locate: tl.constexpr):
    index = (first_tile + tl.program_id(0)).to(dtype(v.index))
    words = schedule.to(tl.pointer_type(tl.int64))
    group, batch, m_span, k_span, index, zero = locate(words, index, v.tile_m)
    m_begin, m_end = m_span
    record = table + v.first_record + group.to(tl.int64) * v.record_words
    n_end = tl.load(record + 1).to(index.dtype)

    down, across = tl.cdiv(m_end - m_begin, v.tile_m), tl.cdiv(n_end, v.tile_n)
    band = index // (_BAND * across) * _BAND
    height = tl.maximum(tl.minimum(down - band, _BAND), 1)
    index -= band * across
    m_first = m_begin + (band + index % height) * v.tile_m
    return record, batch, (m_first, m_end), (index // height * v.tile_n, n_end), k_span, zero


@triton.jit
def _lines(record, batch, index, end, chain: tl.constexpr, dimension: tl.constexpr):
    """For each member of an operand, where its rows or columns start, and which are inside."""
    if chain.format is not None:
        lines = quantized_lines(record, batch, index, end, chain)
    else:
        lines = ()
        for member in tl.static_range(1 + chain.steps()):
            offsets, inside = along(record, index, end, chain.tensor(member), dimension)
            lines += ((start(record, batch, chain.tensor(member)) + offsets, inside),)
    return lines


@triton.jit
def _operand(
    table, record, lines, k, k_end,
    depth: tl.constexpr, chain: tl.constexpr, dimension: tl.constexpr,
):  # fmt: skip
    """The step of A or B that starts at `k`, with K as its `dimension`."""
    if chain.format is None:
        x = _combined(table, record, lines, k + tl.arange(0, depth), k_end, chain, dimension)
    else:
        x = dequantized(record, lines, k, k_end, depth, chain)
        if dimension == 0:
            x = tl.trans(x)
    return x


@triton.jit
def _combined(table, record, lines, k, k_end, chain: tl.constexpr, dimension: tl.constexpr):
    """Members are combined in float32 or wider."""
    offsets, inside = along(record, k, k_end, chain.tensor(0), dimension)
    x = tl.load(lines[0][0] + offsets, lines[0][1] & inside, 0)
    for step in tl.static_range(chain.steps()):
        x = x.to(tl.float64 if x.dtype == tl.float64 else tl.float32)
        offsets, before_end = along(record, k, k_end, chain.tensor(step + 1), dimension)
        member = tl.load(lines[step + 1][0] + offsets, lines[step + 1][1] & before_end, 0)
        # A member that is constant along K goes on past its end.
        x = tl.where(inside, apply(table, x, member.to(x.dtype), chain, step), 0)
    return x


@triton.jit
def _size(x):
    """Orders bfloat16 values by magnitude, with zero as the largest."""
    bits = x.to(tl.uint16, bitcast=True)
    return bits + bits - 1


@triton.jit
def _partial(partial, record, batch, m, m_end, n, n_end, v: tl.constexpr):
    """A tile's places in the first split's sums."""
    first = tl.multiple_of(partial.to(tl.pointer_type(dtype(v.accumulator))), 16)
    pitch = _whole_vectors(n_end + _PARTIAL_VECTOR - 1)
    rows = m.to(tl.int64) if v.ragged else batch * tl.load(record) + m
    places = first + _whole_vectors(tl.load(record + 2)) + rows[:, None] * pitch + n[None, :]
    return places, (m < m_end)[:, None] & (n < pitch)[None, :]


@triton.jit
def _whole_vectors(count):
    return count // _PARTIAL_VECTOR * _PARTIAL_VECTOR


@triton.jit
def _places(record, batch, m, m_end, n, n_end, tensor: tl.constexpr):
    rows, row_inside = along(record, m, m_end, tensor, 0)
    columns, column_inside = along(record, n, n_end, tensor, 1)
    return start(record, batch, tensor) + rows + columns, row_inside & column_inside


@triton.jit
def _finish(table, record, batch, m, m_end, n_first, n_end, blank, x, v: tl.constexpr):
    chain: tl.constexpr = v.e
    x, zero = x.to(dtype(v.finished)), blank != 0
    n = n_first + tl.arange(0, v.tile_n)
    for step in tl.static_range(chain.steps()):
        d = x
        if chain.reads(step):
            places, inside = _places(record, batch, m, m_end, n, n_end, chain.tensor(step + 1))
            d = tl.load(places, inside & ~zero, 0).to(x.dtype)
        if v.gate_run > 0 and step == chain.steps() - 1:
            gate, up = _gate_and_up(x, v.gate_run)
            x = apply(table, gate, gate, chain, step) * up
            n, n_end = n_first // 2 + tl.arange(0, v.tile_n // 2), n_end // 2
        else:
            x = apply(table, x, d, chain, step)
    places, inside = _places(record, batch, m, m_end, n, n_end, chain.tensor(0))
    spoilt: tl.constexpr = -(2**31) if v.finished == "int32" else float("nan")
    filler = tl.where(blank.to(tl.int32) == _SPOILT, tl.full([], spoilt, x.dtype), 0)
    tl.store(places, rounded(tl.where(zero, filler, x), dtype(chain.first.dtype)), inside)


@triton.jit
def _gate_and_up(x, run: tl.constexpr):
    rows: tl.constexpr = x.shape[0]
    half: tl.constexpr = x.shape[1] // 2
    pairs = x.reshape(rows, half // run, 2, run).permute(0, 1, 3, 2)
    return pairs.reshape(rows, half, 2).split()
