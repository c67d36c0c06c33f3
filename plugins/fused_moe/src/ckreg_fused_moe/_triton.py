"""For the Triton core: the passes around the two products, and where the products' tiles are.
Nothing is read on the host or added atomically."""

# Triton reads annotations as its own types, so only constants carry one.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import triton
import triton.language as tl

import ckreg
from ckreg.cores import Chain, Gemm, Pass
from ckreg.cores.triton.elements import activate, dtype, rounded

_CHOICES = tl.constexpr(1024)  # that a workgroup of `sort_choices` reads at once
_ROWS, _COLUMNS = tl.constexpr(4), tl.constexpr(256)  # of a block of the other passes
_MOST_WORKGROUPS = 2**20  # each takes several blocks if there are more
_NO_LIMIT = tl.constexpr(math.inf)


def steps(layer: ckreg.ExpertLayer, chain: Chain, tile_m: int) -> Iterator[Gemm | Pass]:
    up, down = chain.gemms
    gathered, first, hidden, terms = (g.tensor(0, at) for g in chain.gemms for at in (0, -1))
    (tokens, top_k), f, wide = layer.ids.shape, layer.activation, layer.accumulator
    choices = tokens * top_k
    if not layer.y.size:
        return
    # Of each choice, or -1. And for each row of tiles: its expert, that one's rows, its first tile.
    rows = ckreg.Tensor.contiguous("rows", "int64", (choices,), layer.device)
    shape = _tile_rows(choices, layer.experts, tile_m), 4
    tiles = ckreg.Tensor.contiguous("tiles", "int64", shape, layer.device)

    def scheduled(gemm: Gemm) -> Gemm:
        tensors = *gemm.tensors, tiles
        return dataclasses.replace(gemm, tensors=tensors, family_slots=(len(gemm.tensors),))

    def over(name: str, count: int, columns: int, matrices: Any, *constants: Any) -> Pass:
        blocks = -(-count // _ROWS.value) * -(-columns // _COLUMNS.value)
        words = count, columns, top_k, rows, *(w for m in matrices for w in _strided(m))
        types = (each.dtype for each in matrices)
        return Pass(name, min(blocks, _MOST_WORKGROUPS), words, (*types, *constants))

    words = choices, top_k, layer.experts, shape[0], rows, tiles, *_strided(layer.ids)
    yield Pass("sort_choices", choices and max(layer.experts, 1), words, (layer.ids.dtype, tile_m))
    yield over("gather", choices, layer.hidden, [layer.x, gathered])
    yield scheduled(up)
    if f.is_modified:
        yield over("apply_modified", choices, layer.intermediate, [first, hidden], *f)
    yield scheduled(down)
    yield over("add_terms", tokens, layer.hidden, [terms, layer.weights, layer.y], wide)


def _strided(matrix: ckreg.Tensor) -> list[ckreg.Tensor | int]:
    return [matrix, *matrix.strides]


def _tile_rows(choices: int, experts: int, tile_m: int) -> int:
    """An expert whose rows begin at r has those from r // tile_m + its number, so that no workgroup
    needs to know how many the earlier experts have. Some are left empty."""
    return choices // tile_m + experts if choices and experts else 0


class Schedule:
    reads_host = False

    def __init__(self, gemm: Gemm, tile_m: int, tile_n: int) -> None:
        (self._slot,), self.locate = gemm.family_slots, _locate
        self._sizes = -(-int(gemm.work.n[0]) // tile_n), int(gemm.work.k[0])
        self.tiles = gemm.tensors[self._slot].shape[0] * self._sizes[0]

    def words(self, addresses: list[int]) -> list[int]:
        return [*self._sizes, addresses[self._slot]]


@triton.jit
def _locate(words, index, tile_m: tl.constexpr):
    across, k = tl.load(words).to(index.dtype), tl.load(words + 1).to(index.dtype)
    entry = _pointer(tl.load(words + 2), "int64") + (index // across).to(tl.int64) * 4
    expert, begin = tl.load(entry).to(index.dtype), tl.load(entry + 1).to(index.dtype)
    end, origin = tl.load(entry + 2).to(index.dtype), tl.cast(0, index.dtype)
    index -= tl.load(entry + 3).to(index.dtype) * across
    end = tl.where(index < tl.cdiv(end - begin, tile_m) * across, end, begin)
    return origin, expert, (begin, end), (origin, k), index, origin


@triton.jit
def sort_choices(
    choices, top_k, experts, tile_rows, rows, tiles, ids, id_row, id_column,
    id_type: tl.constexpr, tile_m: tl.constexpr,
):  # fmt: skip
    """A workgroup for each expert counts the choices before its own, and then numbers those."""
    expert = tl.program_id(0).to(tl.int64)
    ids, rows, tiles = _pointer(ids, id_type), _pointer(rows, "int64"), _pointer(tiles, "int64")
    begin = tl.cast(0, tl.int64)
    for first in range(0, choices, _CHOICES):
        choice = first + tl.arange(0, _CHOICES).to(tl.int64)
        chosen = _ids_of(ids, id_row, id_column, choice, choices, top_k, experts)
        begin += tl.sum(((chosen >= 0) & (chosen < expert)).to(tl.int64), 0)
    end = begin
    for first in range(0, choices, _CHOICES):
        choice = first + tl.arange(0, _CHOICES).to(tl.int64)
        chosen = _ids_of(ids, id_row, id_column, choice, choices, top_k, experts)
        own = (chosen == expert).to(tl.int32)
        row = tl.where(own != 0, end + tl.cumsum(own, 0) - 1, -1)
        stray = (chosen < 0) & (choice < choices) & (expert == 0)
        tl.store(rows + choice, row, (own != 0) | stray)
        end += tl.sum(own, 0)

    first_tile = begin // tile_m + expert
    end_tile = tl.where(expert < experts - 1, end // tile_m + expert + 1, tile_rows)
    field = tl.arange(0, 4)
    entry = tl.where(field < 2, tl.where(field == 0, expert, begin), end)
    for tile in range(first_tile, end_tile):
        tl.store(tiles + 4 * tile + field, tl.where(field == 3, first_tile, entry))


@triton.jit
def _ids_of(ids, id_row, id_column, choice, choices, top_k, experts):
    """-1 for one that names no expert."""
    places = ids + choice // top_k * id_row + choice % top_k * id_column
    chosen = tl.load(places, choice < choices, -1).to(tl.int64)
    return tl.where((chosen >= 0) & (chosen < experts), chosen, -1)


@triton.jit
def gather(
    choices, columns, top_k, rows, x, x_row, x_column, to, to_row, to_column,
    x_type: tl.constexpr, to_type: tl.constexpr,
):  # fmt: skip
    for block in range(tl.program_id(0), _blocks(choices, columns), tl.num_programs(0)):
        choice, column = _block(block, columns)
        row = tl.load(_pointer(rows, "int64") + choice, choice < choices, -1)
        inside = (row >= 0) & (column < columns)
        token = tl.load(_pointer(x, x_type) + choice // top_k * x_row + column * x_column, inside)
        tl.store(_pointer(to, to_type) + row * to_row + column, token, inside)


@triton.jit
def apply_modified(
    choices, columns, top_k, rows, x, x_row, x_column, to, to_row, to_column,
    x_type: tl.constexpr, to_type: tl.constexpr,
    op: tl.constexpr, gate: tl.constexpr, alpha: tl.constexpr,
    gate_cap: tl.constexpr, up_cap: tl.constexpr, clamp: tl.constexpr, clamp_after: tl.constexpr,
    shift: tl.constexpr, square: tl.constexpr,
):  # fmt: skip
    for block in range(tl.program_id(0), _blocks(choices, columns), tl.num_programs(0)):
        choice, column = _block(block, columns)
        row = tl.load(_pointer(rows, "int64") + choice, choice < choices, -1)
        inside = (row >= 0) & (column < columns)
        places = _pointer(x, x_type) + row * x_row + column * (2 if gate == "interleaved" else 1)
        y = _at_most(tl.load(places, inside, 0), clamp)
        if op == "silu":
            y = _capped(y, gate_cap) / (1 + tl.exp(y * tl.full([], -alpha, y.dtype)))
        else:
            y = activate(y, op)
        if square:
            y *= y
        if gate is not None:
            up = tl.load(places + (1 if gate == "interleaved" else columns), inside, 0)
            limit: tl.constexpr = clamp if clamp < clamp_after else clamp_after
            up = _capped(-_at_most(-_at_most(up, limit), limit), up_cap)
            y = _at_most(y, clamp_after) * (up + tl.full([], shift, y.dtype))
        tl.store(_pointer(to, to_type) + row * to_row + column, y.to(dtype(to_type)), inside)


@triton.jit
def _at_most(x, limit: tl.constexpr):
    """It keeps a NaN."""
    bound = tl.full([], limit, x.dtype)
    return tl.where(x > bound, bound, x)


@triton.jit
def _capped(x, cap: tl.constexpr):
    """cap * tanh(x / cap). Near zero, a quotient of logarithms restores the digits of e - 1."""
    if cap != _NO_LIMIT:
        power = -2 * tl.abs(x) / tl.full([], cap, x.dtype)
        e = tl.exp(power)
        less_one = tl.where(e == 1, power, tl.where(e < 0.5, e - 1, (e - 1) * power / tl.log(e)))
        size = tl.full([], cap, x.dtype) * -less_one / (e + 1)
        x = tl.where(x < 0, -size, size)
    return x


@triton.jit
def add_terms(
    tokens, columns, top_k, rows, terms, term_row, term_column,
    weights, weight_row, weight_column, y, y_row, y_column,
    term_type: tl.constexpr, weight_type: tl.constexpr, y_type: tl.constexpr, wide: tl.constexpr,
):  # fmt: skip
    for block in range(tl.program_id(0), _blocks(tokens, columns), tl.num_programs(0)):
        token, column = _block(block, columns)
        total = tl.full([_ROWS, _COLUMNS], 0, dtype(wide))
        for place in range(top_k):
            row = tl.load(_pointer(rows, "int64") + token * top_k + place, token < tokens, -1)
            factors = _pointer(weights, weight_type) + token * weight_row + place * weight_column
            places = _pointer(terms, term_type) + row * term_row + column
            term = tl.load(places, (row >= 0) & (column < columns), 0)
            total += tl.load(factors, row >= 0, 0).to(total.dtype) * term
        places = _pointer(y, y_type) + token * y_row + column * y_column
        tl.store(places, rounded(total, dtype(y_type)), (token < tokens) & (column < columns))


@triton.jit
def _pointer(address, name: tl.constexpr):
    return address.to(tl.pointer_type(dtype(name)))


@triton.jit
def _blocks(rows, columns):
    return tl.cdiv(rows, _ROWS) * tl.cdiv(columns, _COLUMNS)


@triton.jit
def _block(block, columns):
    """Its rows as a column, and its columns as a row."""
    across = tl.cdiv(columns, _COLUMNS)
    rows = block // across * _ROWS + tl.arange(0, _ROWS)
    return rows[:, None], (block % across * _COLUMNS + tl.arange(0, _COLUMNS))[None, :]
