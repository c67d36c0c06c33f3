"""One group of the tile cores for each group of the problem."""

import importlib

import numpy as np

import ckreg
from ckreg.cores import Gemm, NativeFamily

_M, _N, _K = 1, 2, 3  # the modes of a group, after its single batch


class XdlGrouped(NativeFamily):
    name = "xdl_grouped"
    operation = ckreg.GroupedGemm
    features = "complex64", "complex128"
    kernels = importlib.import_module("._kernels", __package__)

    @classmethod
    def lower(cls, argument: ckreg.GroupedGemm) -> Gemm:
        a, b, ds, e = argument.a, argument.b, argument.ds, argument.e
        groups, count = argument.groups, len(ds) + 3
        extents = np.ones((groups, 4), np.int64)
        extents[:, [_M, _K]] = [tensor.shape for tensor in a]
        extents[:, _N] = [tensor.shape[1] for tensor in b]

        strides = np.zeros((groups, count, 4), np.int64)
        strides[:, 0, [_M, _K]] = [tensor.strides for tensor in a]
        strides[:, 1, [_K, _N]] = [tensor.strides for tensor in b]
        for place, role in enumerate(ds, start=2):
            strides[:, place, [_M, _N]] = [
                d.broadcast_strides(out.shape, out.name) for d, out in zip(role, e, strict=True)
            ]
        strides[:, -1, [_M, _N]] = [tensor.strides for tensor in e]
        strides *= extents[:, None] > 1

        slots = np.arange(count * groups).reshape(count, groups).T
        tensors = argument.inputs + e
        gemm = Gemm(
            tensors, slots, (1, 1, 1, 1), extents, strides, argument.epilogue, argument.k_batch
        )
        # The cores store fastest along N, so a column-major result is computed as its transpose.
        along_m, along_n = (
            (extents[:, _M] * extents[:, _N])[strides[:, -1, mode] == 1].sum() for mode in (_M, _N)
        )
        return gemm.transposed() if along_m > along_n and a[0].dtype == b[0].dtype else gemm
