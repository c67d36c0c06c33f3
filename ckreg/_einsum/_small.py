"""Pairs of NumPy arrays that take less time to contract than instances take to rank.

The factory is asked once for each dtype which core suits them. A new shape is then written straight
in that core's terms.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckreg._einsum._steps import subscripts_of
from ckreg._memo import Memo
from ckreg.cores._complex import changes_sides
from ckreg.cores._family import NativeFamily
from ckreg.cores._gemm import BATCH, K, M, N, encode_product
from ckreg.cores._kernel import translated
from ckreg.cores.cpu._complex import Complex, prefers_sums
from ckreg.cores.cpu._direct import Direct
from ckreg.cores.cpu._threads import follow_torch
from ckreg.dispatch._factory import Factory
from ckreg.memory._dtypes import COMPLEX
from ckreg.memory._tensor import numpy_address
from ckreg.operations.contraction._argument import Contraction
from ckreg.operations.contraction._einsum import index_sizes

_MOST_WORK = 2**24  # multiply-adds, times the bytes of an element
_MOST_BYTES = 2**20  # of the three arrays
_REMEMBERED_SHAPES = 1024
_OWN_PLUGINS = "vendor", "wmma_contraction"
NAMES = {np.dtype(name): name for name in ("float32", "float64", *COMPLEX)}


class _Launch(NamedTuple):
    run: Callable[[list[int], int, int], None]
    kernels: Any
    shape: list[int]
    dtype: np.dtype[Any]
    turned: bool


class SmallPairs:
    """Of one factory, while its plugins stay as they are."""

    def __init__(self, factory: Factory) -> None:
        self.factory, self.plugins = factory, factory.registry.plugins
        self._launches: Memo[_Launch | bool] = Memo(_REMEMBERED_SHAPES)
        self._families: dict[str, NativeFamily | None] = {}

    def contract(self, spec: str, a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any] | None:
        """None if the pair is for the factory to rank. `spec` has been checked."""
        key = spec, a.shape, a.strides, a.dtype, b.shape, b.strides, b.dtype
        if (launch := self._launches.get(key)) is None:
            self._launches.put(key, launch := self._launch(spec, a, b) or False)
        first, second = numpy_address(a), numpy_address(b)
        if not isinstance(launch, _Launch) or first % a.itemsize or second % b.itemsize:
            return None
        if launch.turned:
            first, second = second, first
        e = np.empty(launch.shape, launch.dtype)
        follow_torch(launch.kernels)
        translated(launch.run, [first, second, numpy_address(e)], 0, 0)
        return e

    def _launch(self, spec: str, a: NDArray[Any], b: NDArray[Any]) -> _Launch | None:
        a_name, b_name = NAMES.get(a.dtype), NAMES.get(b.dtype)
        if a_name is None or b_name is None:
            return None
        shapes, dtype = (a.shape, b.shape), b.dtype if b_name in COMPLEX else a.dtype
        terms, output = subscripts_of(spec, shapes)
        sizes = index_sizes(terms, shapes)
        shape = [sizes[label] for label in output]
        if not (
            0 < math.prod(sizes.values()) * dtype.itemsize <= _MOST_WORK
            and a.nbytes + b.nbytes + math.prod(shape) * dtype.itemsize <= _MOST_BYTES
            and (family := self._family(name := NAMES[dtype]))
        ):
            return None

        modes = {label: [size, 0, 0, 0] for label, size in sizes.items()}
        for place, x in (1, a), (2, b):
            itemsize = x.itemsize
            for label, extent, stride in zip(terms[place - 1], x.shape, x.strides, strict=True):
                if extent > 1:
                    if stride % itemsize:
                        return None
                    modes[label][place] += stride // itemsize
        axes: list[list[list[int]]] = [[], [], [], []]
        kept, stride = [], 1
        for label in reversed(output):
            mode = modes.pop(label)
            mode[3], stride = stride, stride * mode[0]
            if mode[0] > 1:
                kept.append(mode)
                axes[M if not mode[2] else BATCH if mode[1] else N].append(mode)
        axes[K] = [mode for mode in reversed(modes.values()) if mode[0] > 1]

        turned = False
        if name in COMPLEX:
            m, n, k = (math.prod([mode[0] for mode in axes[axis]]) for axis in (M, N, K))
            if turned := changes_sides(a_name, b_name, m, n):
                a_name, b_name, axes[M], axes[N] = b_name, a_name, axes[N], axes[M]
                for mode in kept + axes[K]:
                    mode[1:3] = mode[2], mode[1]
            if prefers_sums(m, n, k):
                axes[:K] = kept, [], []
        kernel = translated(family._make, encode_product((a_name, b_name, name), axes), 3)
        return _Launch(kernel.launch, family.kernels, shape, dtype, turned)

    def _family(self, dtype: str) -> NativeFamily | None:
        """None where a catalog or another plugin has a say."""
        if dtype not in self._families:
            factory, square = self.factory, np.zeros((32, 32), dtype)
            rivals = factory.instances(operation=Contraction.kind)
            found = None
            if factory._catalog is None and all(each.plugin in _OWN_PLUGINS for each in rivals):
                ranked = factory.resolve(Contraction("mk,kn", square, square))
                found = next((i for i in ranked if isinstance(i.params, Direct | Complex)), None)
            family = found and found.implementation
            self._families[dtype] = family if isinstance(family, NativeFamily) else None
        return self._families[dtype]
