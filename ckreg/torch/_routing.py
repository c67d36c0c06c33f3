"""Moves tokens to rows sorted by expert and back. Both directions, and both of their gradients,
are gathers: nothing is added atomically, and nothing is read on the host."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ckreg.torch._operator import cast, needs_gradient


class Routing(NamedTuple):
    """A choice is one of a token's k experts, and each has a row."""

    experts: Tensor  # of each row, in order. Ids that name no expert come last, and are E or more
    ends: Tensor  # of each expert's rows
    choices: Tensor  # of each row, as token * k + slot
    tokens: Tensor  # of each row
    rows: Tensor  # [T,k], of each choice


def route(ids: Tensor, count: int) -> Routing:
    """`ids` is [T,k], and `count` is E."""
    keys = cast(ids, torch.int64).clamp(-1, count).flatten()
    # A radix sort makes a pass for each digit of its keys. In a byte, -1 comes last.
    keys = keys.byte() if count < 255 else keys.remainder(count + 1).int()
    experts, choices = keys.sort(stable=True)
    each = torch.arange(count, dtype=keys.dtype, device=keys.device)
    ends = torch.searchsorted(experts, each, right=True, out_int32=True)
    counting = torch.arange(choices.shape[0], device=keys.device)
    rows = choices.scatter(0, choices, counting)
    return Routing(experts, ends, choices, choices.floor_divide(ids.shape[1]), rows.view(ids.shape))


def spread(x: Tensor, routing: Routing) -> Tensor:
    """The token of each row."""
    if is_transformed():  # copied and then permuted, so that no gradient is added atomically
        copies = x[:, None].expand(-1, routing.rows.shape[1], -1)
        return copies.flatten(0, 1).index_select(0, routing.choices)
    if needs_gradient([x]):
        return _Spread.apply(x, *routing)
    return x.index_select(0, routing.tokens)


def combine(y: Tensor, weights: Tensor | None, routing: Routing, dtype: torch.dtype) -> Tensor:
    """For each token, the weighted sum of its rows, accumulated in at least float32 and given in
    `dtype`. The weights keep their precision, or experts that nearly cancel would give zero."""
    if weights is not None and weights.dtype != y.dtype:
        weights = cast(weights, torch.promote_types(weights.dtype, y.dtype))
    if is_transformed():
        return _plain_sums(y, weights, routing.rows, dtype)
    if needs_gradient([y] if weights is None else [y, weights]):
        return _Combine.apply(y, weights, dtype, *routing)
    return _sums(y, weights, routing.rows, dtype)


def is_transformed() -> bool:
    """torch.func and forward mode follow neither the Functions below nor embedding_bag."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def _sums(y: Tensor, weights: Tensor | None, rows: Tensor, dtype: torch.dtype) -> Tensor:
    if torch.compiler.is_compiling():  # which fuses those, and not embedding_bag
        return _plain_sums(y, weights, rows, dtype)
    if weights is not None and weights.dtype != y.dtype:
        if y.dtype == dtype == torch.bfloat16:
            # A weight in two parts is 256 times as precise as a row, and spares a wide copy of y.
            high = weights.to(dtype)
            weights, rows = torch.cat([high, (weights - high).to(dtype)], 1), rows.repeat(1, 2)
        else:
            y = cast(y, weights.dtype)
    sums = torch.nn.functional.embedding_bag(rows, y, mode="sum", per_sample_weights=weights)
    return cast(sums, dtype)


def _plain_sums(y: Tensor, weights: Tensor | None, rows: Tensor, dtype: torch.dtype) -> Tensor:
    terms = y[rows].to(torch.promote_types(y.dtype, torch.float32))
    # Not `to`: compiled by torch 2.11, a Function that ends in a no-op gets a zero gradient.
    return cast((terms if weights is None else terms * weights[..., None]).sum(1), dtype)


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *routing: Tensor) -> Tensor:
        ctx.save_for_backward(*routing)
        return x.index_select(0, Routing(*routing).tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        routing = Routing(*ctx.saved_tensors)
        return combine(grad, None, routing, grad.dtype), *[None] * len(routing)


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, y: Tensor, weights: Tensor | None, dtype: torch.dtype, *routing: Tensor
    ) -> Tensor:
        ctx.dtype = y.dtype
        ctx.save_for_backward(y if ctx.needs_input_grad[1] else None, weights, *routing)
        weights = None if weights is None else weights.detach()
        return _sums(y.detach(), weights, Routing(*routing).rows, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        y, weights, *saved = ctx.saved_tensors
        routing, weights_grad = Routing(*saved), None
        # Under a loss scale the products overflow float16, so they are as wide as the weights.
        widens = weights is not None and ctx.dtype == torch.float16
        grad = spread(cast(grad, weights.dtype if widens else ctx.dtype), routing)
        if y is not None:
            weights_grad = (grad * y).sum(1, dtype=weights.dtype)[routing.rows]
        if weights is not None:
            factors = weights.reshape(-1, 1).index_select(0, routing.choices)
            # In place, wide weights make no wide copy of the rows.
            grad = grad * factors if torch.is_grad_enabled() else grad.mul_(factors)
        return cast(grad, ctx.dtype), weights_grad, None, *[None] * len(routing)
