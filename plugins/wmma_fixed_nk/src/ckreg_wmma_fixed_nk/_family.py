"""One batched GEMM whose batches, the experts, share the rows of M, or else K."""

import importlib

import numpy as np

import ckreg
from ckreg.cores import FORMAT_FEATURES, Gemm, NativeFamily


class WmmaFixedNK(NativeFamily):
    name = "wmma_fixed_nk"
    operation = ckreg.GroupedGemmFixedNK
    features = "gate", "ragged_k", *FORMAT_FEATURES
    kernels = importlib.import_module("._kernels", __package__)

    @classmethod
    def lower(cls, argument: ckreg.GroupedGemmFixedNK) -> Gemm:
        x, w, e, offsets = argument.a[0], argument.b[0], argument.e, argument.offsets
        # Each member of a quantized operand has a shape of its own.
        a = (m.broadcast_strides((m if argument.a_format else x).shape, x.name) for m in argument.a)
        # Whichever of B and E is one matrix for all the experts has no stride among them.
        shape = (1, *w.shape)[-3:]
        b = (
            m.broadcast_strides(m.shape if argument.b_format else shape, w.name) for m in argument.b
        )
        strides = [
            *((0, row, 0, k) for row, k in a),
            *((expert, 0, n, k) for expert, k, n in b),
            *((*argument.d_strides(d), 0) for d in argument.ds),
            (*e.broadcast_strides((1, *e.shape)[-3:], e.name), 0),
        ]
        offsets_slot = len(argument.inputs) - 1
        return Gemm(
            tensors=(*argument.inputs, e),
            slots=np.array([[*range(offsets_slot), offsets_slot + 1]]),
            ranks=(1, 1, 1, 1),
            extents=np.array([[argument.groups, argument.rows, argument.n, argument.k]], np.int64),
            strides=np.array([strides], np.int64),
            epilogue=argument.epilogue,
            k_batch=argument.k_batch,
            a_steps=argument.a_steps,
            b_steps=argument.b_steps,
            ragged=not argument.ragged_k,
            ragged_k=argument.ragged_k,
            gate=argument.gate,
            family_words=(offsets.itemsize, offsets.strides[0], offsets.device == "cpu"),
            family_slots=(offsets_slot,),
        )
