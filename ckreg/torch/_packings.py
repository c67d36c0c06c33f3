"""Other libraries' packed int4 tensors as `ckreg.Quantized`. Each word holds eight values."""

import torch
from torch import Tensor

import ckreg
from ckreg._errors import ArgumentError, ArgumentTypeError

_AWQ_PLACES = 0, 4, 1, 5, 2, 6, 3, 7  # in a word, of each of its eight columns


def from_gptq(
    qweight: Tensor,
    scales: Tensor,
    qzeros: Tensor,
    g_idx: Tensor | None = None,
    *,
    group_size: int,
    v2: bool = False,
) -> ckreg.Quantized:
    """The [...,N,K] weight of GPTQ's 4-bit qweight[...,K/8,N]. A `group_size` of -1 is all of K.
    `v2` is for the checkpoint format gptq_v2, which does not store its zeros less one."""
    _check_words(qweight=qweight, qzeros=qzeros)
    k = 8 * qweight.shape[-2]
    group = k if group_size == -1 else group_size
    _check_groups(scales, qzeros, (*qweight.shape[:-2], qweight.shape[-1], k), group)
    if g_idx is not None and (
        g_idx.shape[-1:] != (k,) or (g_idx != torch.arange(k, device=g_idx.device) // group).any()
    ):
        raise ArgumentError(
            f"g_idx does not put each {group} of K in one group, as after desc_act; "
            "ckreg's groups are consecutive"
        )
    zeros = (nibbles(qzeros) + (0 if v2 else 1)) & 15
    return int4(_bytes(qweight.mT), scales.mT, zeros.mT, group)


def from_awq(
    qweight: Tensor, scales: Tensor, qzeros: Tensor, *, group_size: int
) -> ckreg.Quantized:
    """The [...,N,K] weight of AWQ's qweight[...,K,N/8], in its version "gemm"."""
    _check_words(qweight=qweight, qzeros=qzeros)
    *lead, k, words = qweight.shape
    group = k if group_size == -1 else group_size
    _check_groups(scales, qzeros, (*lead, 8 * words, k), group)
    if k % 2:
        raise ArgumentError(f"K is {k}; expected an even number, for two values in each byte")
    codes, zeros = (
        nibbles(x).unflatten(-1, (-1, 8))[..., _AWQ_PLACES].flatten(-2).mT
        for x in (qweight, qzeros)
    )
    return int4((codes[..., ::2] | codes[..., 1::2] << 4).contiguous(), scales.mT, zeros, group)


def int4(values: Tensor, scales: Tensor, zeros: Tensor | None, group: int) -> ckreg.Quantized:
    """A group that is larger than a kernel's becomes several with the same scale."""
    k = 2 * values.shape[-1]
    size = 128 if group >= k else next((s for s in (128, 64, 32) if group % s == 0), 0)
    if not size:
        raise ArgumentError(f"the group size is {group}; expected a multiple of 32, or all of K")
    groups = torch.arange(0, k, size, device=scales.device) // group
    scales, zeros = (x if x is None else x.index_select(-1, groups) for x in (scales, zeros))
    return ckreg.Quantized("int4", values, scales, zeros=zeros, block=(1, size))


def nibbles(words: Tensor) -> Tensor:
    """Along the last axis, from the lowest bits up."""
    pairs = _bytes(words)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def _bytes(words: Tensor) -> Tensor:
    return words.flatten().view(torch.uint8).view(*words.shape[:-1], 4 * words.shape[-1])


def _check_words(**tensors: Tensor) -> None:
    for name, x in tensors.items():
        if not isinstance(x, Tensor) or x.dtype != torch.int32 or x.ndim < 2:
            raise ArgumentTypeError(
                f"{name} must be a torch tensor of int32, with two axes or more"
            )


def _check_groups(scales: Tensor, qzeros: Tensor, shape: tuple[int, ...], group: int) -> None:
    if group < 1:
        raise ArgumentError(f"group_size is {group}; expected a positive number, or -1")
    *lead, n, k = shape
    for name, x, width in ("scales", scales, n), ("qzeros", qzeros, n // 8):
        if list(x.shape) != (expected := [*lead, -(-k // group), width]):
            raise ArgumentError(
                f"{name} has shape {list(x.shape)}; expected {expected}, for 4 bits "
                f"in groups of {group} with N = {n} and K = {k}"
            )
