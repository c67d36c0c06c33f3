"""One batched GEMM whose axes hold the indices of the einsum."""

import importlib

import numpy as np

import ckreg
from ckreg.cores import Gemm, NativeFamily

from ._modes import Mode, arrange


class WmmaContraction(NativeFamily):
    name = "wmma_contraction"
    operation = ckreg.Contraction
    features = "complex64", "complex128"
    kernels = importlib.import_module("._kernels", __package__)

    @classmethod
    def lower(cls, argument: ckreg.Contraction) -> Gemm:
        tensors = (*argument.inputs, argument.e)
        slots = list(range(len(tensors)))
        kept: list[Mode] = []
        summed: list[Mode] = []
        for label, strides in argument.index_strides().items():
            mode = Mode(argument.einsum.sizes[label], tuple(strides))
            if mode.extent != 1:
                (kept if label in argument.einsum.e else summed).append(mode)

        # The cores store fastest along N, so the result's innermost index should be B's.
        innermost = min(kept, key=lambda mode: abs(mode.strides[-1]), default=None)
        if innermost and not innermost.strides[1] and argument.a.dtype == argument.b.dtype:
            slots[:2] = 1, 0
            kept, summed = ([mode.reordered(slots) for mode in modes] for modes in (kept, summed))

        axes = arrange(kept, summed, len(tensors), on_gpu=argument.device != "cpu")
        modes = [mode for axis in axes for mode in axis]
        return Gemm(
            tensors=tensors,
            slots=np.array([slots]),
            ranks=(len(axes[0]), len(axes[1]), len(axes[2]), len(axes[3])),
            extents=np.array([[mode.extent for mode in modes]], np.int64),
            strides=np.array([mode.strides for mode in modes], np.int64).T[None],
            epilogue=argument.epilogue,
            k_batch=argument.k_batch,
            any_rank=True,
        )
