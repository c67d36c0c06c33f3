"""A plugin that adds a dtype, a target and an activation, and a family that uses all three."""

import sys
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import ckreg

CKREG_API_VERSION = 1


@ckreg.hookimpl
def ckreg_dtypes() -> list[ckreg.DType]:
    return [ckreg.DType("float8_e5m2", bits=8, numpy=ml_dtypes.float8_e5m2)]


@ckreg.hookimpl
def ckreg_targets() -> list[ckreg.Target]:
    return [ckreg.Target("cpu-le", "cpu", present=lambda device: sys.byteorder == "little")]


@ckreg.hookimpl
def ckreg_activations() -> list[ckreg.Activation]:
    return [ckreg.Activation("softsign", reference=lambda x: x / (1 + abs(x)))]


class E5m2(ckreg.Family):
    name = "e5m2"
    operation = ckreg.GroupedGemm
    features = ("float8_e5m2", "softsign")

    def is_supported_argument(self, argument: ckreg.GroupedGemm) -> ckreg.Support:
        for tensor in argument.inputs:
            if tensor.dtype != "float8_e5m2":
                return ckreg.Support.refuse(f"{tensor.name} is {tensor.dtype}, not float8_e5m2")
        for step in argument.epilogue:
            if step.op != "softsign":
                return ckreg.Support.refuse(f"has no epilogue step {step.op}")
        if argument.k_batch != 1:
            return ckreg.Support.refuse(f"has no split-K, and k_batch is {argument.k_batch}")
        return ckreg.Support()

    def workspace_bytes(self, argument: ckreg.GroupedGemm) -> int:
        return 2 * max((tensor.size for tensor in argument.inputs), default=0)

    def launch(self, argument: ckreg.GroupedGemm) -> None:
        for a, b, e in zip(argument.a, argument.b, argument.e, strict=True):
            x = _widened(a, argument.workspace) @ _widened(b, argument.workspace)
            for _ in argument.epilogue:
                x /= 1 + abs(x)
            e.numpy()[...] = x


def _widened(tensor: ckreg.Tensor, workspace: ckreg.Tensor | None) -> NDArray[Any]:
    """An e5m2 value is the high byte of a float16, which comes second on this target."""
    if workspace is None:
        return np.zeros(tensor.shape, np.float32)
    pairs = workspace.numpy()[: 2 * tensor.size].reshape(*tensor.shape, 2)
    pairs[..., 0], pairs[..., 1] = 0, tensor.numpy().view(np.int8)
    return pairs.view(np.float16)[..., 0].astype(np.float32)


@ckreg.hookimpl
def ckreg_families() -> list[type[ckreg.Family]]:
    return [E5m2]


@ckreg.hookimpl
def ckreg_catalog() -> list[dict[str, Any]]:
    return [{"family": "e5m2", "target": "cpu-le", "name": "numpy"}]
