"""One group of the tile cores for each group of the problem."""

import importlib

import numpy as np

import ckreg
from ckreg.cores import FORMAT_FEATURES, Gemm, NativeFamily

_M, _N, _K = 1, 2, 3  # the modes of a group, after its single batch


class XdlGrouped(NativeFamily):
    name = "xdl_grouped"
    operation = ckreg.GroupedGemm
    features = "complex64", "complex128", *FORMAT_FEATURES
    kernels = importlib.import_module("._kernels", __package__)

    @classmethod
    def lower(cls, argument: ckreg.GroupedGemm) -> Gemm:
        a, b, ds, e = argument.a_members, argument.b_members, argument.ds, argument.e
        groups, count = argument.groups, len(a) + len(b) + len(ds) + 1
        extents = np.ones((groups, 4), np.int64)
        extents[:, [_M, _N, _K]] = argument.sizes

        strides = np.zeros((groups, count, 4), np.int64)
        for place, role in enumerate([*a, *b]):
            modes = [_M, _K] if place < len(a) else [_K, _N]
            strides[:, place, modes] = [tensor.strides for tensor in role]
            if argument.b_format:  # a row's only scale serves all of its blocks
                strides[:, place, modes] *= np.array([tensor.shape for tensor in role]) > 1
        for place, role in enumerate(ds, start=len(a) + len(b)):
            strides[:, place, [_M, _N]] = [
                d.broadcast_strides(out.shape, out.name) for d, out in zip(role, e, strict=True)
            ]
        strides[:, -1, [_M, _N]] = [tensor.strides for tensor in e]
        strides *= extents[:, None] > 1

        slots = np.arange(count * groups).reshape(count, groups).T
        for first, members in (0, len(a)), (len(a), len(b)):  # a group's members lie together
            own = first * groups + np.arange(groups * members)
            slots[:, first : first + members] = own.reshape(groups, members)
        options = argument.epilogue, argument.k_batch, argument.a_steps, argument.b_steps
        gemm = Gemm(argument.inputs + e, slots, (1, 1, 1, 1), extents, strides, *options)
        if argument.b_format:
            return gemm
        # The cores store fastest along N, so a column-major result is computed as its transpose.
        along_m, along_n = (
            (extents[:, _M] * extents[:, _N])[strides[:, -1, mode] == 1].sum() for mode in (_M, _N)
        )
        return gemm.transposed() if along_m > along_n and a[0][0].dtype == b[0][0].dtype else gemm
