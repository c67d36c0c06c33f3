"""Reads the tensors of FP8, MXFP4 and compressed-tensors checkpoints as `ckreg.Quantized`."""

import math
import re
from typing import Any

import torch
from torch import Tensor

import ckreg
from ckreg.torch import _packings

# A projection's tensors, by the ends of their names. Each has one tensor for each expert, or one.
Piece = dict[str, list[Tensor]]

_SUFFIX = re.compile(r"(_scale_inv|_scales?|_blocks|_packed|_shape|_zero_point|_global_scale)?\$?$")


def format_of(method: dict[str, Any]) -> str:
    """Of a checkpoint with this quantization_config, if ckreg reads it."""
    if (name := method.get("quant_method")) in ("fp8", "mxfp4"):
        return "fp8" if name == "fp8" else "mxfp4"
    if name != "compressed-tensors" or method.get("quantization_status") != "compressed":
        return ""
    if any(args.get("actorder") in (True, "group", "dynamic") for args in _weight_args(method)):
        return ""
    return "int4" if _group_sizes(method) else ""


def activations(method: dict[str, Any]) -> str | None:
    is_dynamic = method.get("activation_scheme", "dynamic").lower() == "dynamic"
    return "fp8" if format_of(method) == "fp8" and is_dynamic else None


def pieces(tensors: dict[str, Any], order: list[str]) -> list[Piece]:
    """Such as those of gate and of up."""
    found: dict[str, Piece] = {}
    for key in order:
        if key in tensors and "activation_scale" not in key:
            match = _SUFFIX.search(key)
            assert match
            found.setdefault(key[: match.start()], {})[match[1] or ""] = tensors[key]
    return list(found.values())


def has_scales(piece: Piece) -> bool:
    return any("scale" in suffix for suffix in piece)


def is_quantized(piece: Piece) -> bool:
    return list(piece) != [""] or piece[""][0].dtype == torch.float8_e4m3fn


def joined(
    pieces: list[Piece], shape: tuple[int, ...], method: dict[str, Any]
) -> ckreg.Quantized | None:
    """The weight of this shape, [...,N,K], with the pieces one over another. It is None if they
    are in none of ckreg's formats."""
    if any(len({len(x) for x in piece.values()}) != 1 for piece in pieces):
        return None
    is_aligned = len(pieces) == 1 or shape[-2] % (128 * len(pieces)) == 0
    rows = [
        [
            _read(dict(zip(piece, each, strict=True)), shape[-1], is_aligned, method)
            for each in zip(*piece.values(), strict=True)
        ]
        for piece in pieces
    ]
    parts = [q for expert in zip(*rows, strict=True) for q in expert if q is not None]
    kinds = {(q.format, q.block, q.zeros is None) for q in parts}
    if len(parts) != sum(map(len, rows)) or len(kinds) != 1:
        return None
    q = parts[0]
    if q.shape != shape:

        def stacked(member: str) -> Tensor | None:
            if getattr(q, member) is None:
                return None
            whole = torch.cat([getattr(part, member) for part in parts])
            return whole.unflatten(0, (len(rows[0]), -1))

        q = ckreg.Quantized(q.format, *map(stacked, ("values", "scales", "zeros")))
    return q if q.shape == shape else None


def _read(
    x: dict[str, Tensor], k: int, is_aligned: bool, method: dict[str, Any]
) -> ckreg.Quantized | None:
    if x.keys() == {"_blocks", "_scales"}:
        return ckreg.Quantized("mxfp4", x["_blocks"].flatten(-2), x["_scales"])
    if x.keys() == {"", "_scale_inv"} and x[""].dtype == torch.float8_e4m3fn:
        return _fp8(x[""], x["_scale_inv"], is_aligned, method.get("weight_block_size", (128, 128)))
    if x.keys() == {"", "_scale_inv"} and x[""].dtype == torch.int8:  # DeepSeek-V4's experts
        values, scales = x[""], x["_scale_inv"]
        if scales.itemsize == 1 and scales.shape == (*values.shape[:-1], -(-k // 32)):
            return ckreg.Quantized("mxfp4", values.view(torch.uint8), scales.view(torch.uint8))
    if x.keys() - {"_shape", "_zero_point"} == {"_packed", "_scale"}:
        return _int4(x["_packed"], x["_scale"], x.get("_zero_point"), k, _group_sizes(method))
    return None


def _fp8(values: Tensor, scales: Tensor, is_aligned: bool, block: Any) -> ckreg.Quantized | None:
    """If one piece ends within a block, every row gets scales of its own."""
    *lead, n, k = values.shape
    scales = (scales - 127.0).exp2() if scales.dtype == torch.uint8 else scales.float()
    rows, depth = block or (128 * n, 128 * k)
    blocks = *lead, -(-n // rows), -(-k // depth)
    if depth % 128 or (scales.shape != blocks if block else scales.numel() != math.prod(lead)):
        return None
    height = 128 if is_aligned and rows % 128 == 0 else 1
    down = torch.arange(0, n, height, device=scales.device) // rows
    across = torch.arange(0, k, 128, device=scales.device) // depth
    scales = scales.reshape(blocks).index_select(-2, down).index_select(-1, across)
    return ckreg.Quantized("fp8", values, scales)


def _int4(
    words: Tensor, scales: Tensor, zeros: Tensor | None, k: int, sizes: set[int]
) -> ckreg.Quantized | None:
    n, sizes = len(words), {k if size <= 0 else min(size, k) for size in sizes}
    sizes = {size for size in sizes if scales.shape == (n, -(-k // size))}
    if words.dtype != torch.int32 or words.shape != (n, -(-k // 8)) or k % 2 or len(sizes) != 1:
        return None
    if (size := sizes.pop()) % 32 and size < k:
        return None
    if zeros is not None:  # which are packed along N
        zeros = _packings.nibbles(zeros.mT).mT[:n]
    return _packings.int4(words.view(torch.uint8)[:, : k // 2], scales, zeros, size)


def _weight_args(method: dict[str, Any]) -> list[dict[str, Any]]:
    groups = (method.get("config_groups") or {}).values()
    return [group.get("weights") or {} for group in groups if isinstance(group, dict)]


def _group_sizes(method: dict[str, Any]) -> set[int]:
    """Of its int4 weights, with -1 for a whole row."""
    return {
        args.get("group_size") or -1
        for args in _weight_args(method)
        if args.get("num_bits") == 4 and args.get("type", "int") == "int"
    }
