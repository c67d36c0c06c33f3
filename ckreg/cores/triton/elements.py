"""Triton functions of single elements, which a family's own kernels may call too."""

# Triton reads annotations as its own types, so only constants carry one.
# mypy: ignore-errors

import triton
import triton.language as tl


@triton.constexpr_function
def dtype(name):
    return getattr(tl, name)


@triton.jit
def activate(x, op: tl.constexpr):
    if op == "relu":
        x = tl.where(x < 0, 0, x)  # keeps a NaN
    elif op == "silu":
        x /= 1 + tl.exp(-x)
    elif op == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif op == "fast_gelu":
        x /= 1 + tl.exp(x * -1.5957691216057307 * (1 + 0.044715 * x * x))
    else:
        tl.static_assert(False, "the Triton core has no such step")
    return x


@triton.jit
def rounded(x, to: tl.constexpr):
    """Once, to nearest even. Triton goes to 16 bits through float32, which would round twice
    unless that step rounds to odd."""
    if to.primitive_bitwidth == 16 and x.dtype != tl.float32:
        exact, near = x.to(tl.float64), x.to(tl.float32)
        back = near.to(tl.float64)
        truncated = near.to(tl.int32, bitcast=True) - (tl.abs(back) > tl.abs(exact)).to(tl.int32)
        x = (truncated | (back != exact).to(tl.int32)).to(tl.float32, bitcast=True)
    return x.to(to)
