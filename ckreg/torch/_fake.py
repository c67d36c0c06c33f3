"""An operation's results, and its mistakes, for tensors that hold no values."""

from collections.abc import Callable
from typing import Any

import torch

import ckreg
from ckreg.torch._rules import Inputs, Rules, flatten, is_known, result_dtype


def check(rules: Rules, inputs: Inputs) -> None:
    """Raises what a launch would. Symbolic sizes are left to the launch, since reading them here
    would tie a graph to their present values."""
    tensors = rules.tensors(inputs)
    if all(type(size) is int for tensor in tensors for size in tensor.shape):
        outlines = [
            ckreg.Tensor.contiguous("", str(t.dtype).removeprefix("torch."), t.shape, str(t.device))
            for t in tensors
        ]
        rules.describe(*rules.with_tensors(inputs, outlines))


def kernel(rules: Rules) -> Callable[..., Any]:
    def fake(*inputs: Any) -> Any:
        check(rules, inputs)
        *_, out_dtype, _, _ = inputs
        a, b = (flatten([each])[0] for each in inputs[rules.operands][:2])
        dtype = result_dtype(a, b, out_dtype)
        results = [a.new_empty(shape, dtype=dtype) for shape in rules.shapes(*inputs)]
        return results if rules.gives_list else results[0]

    return fake


def same_size(what: str, first: int, second: int) -> None:
    """Tells a tracer that two sizes agree, which it cannot see if they depend on data."""
    if is_known(first != second):
        raise ckreg.ArgumentError(f"{what} has the sizes {first} and {second}")
    torch._check(first == second)
