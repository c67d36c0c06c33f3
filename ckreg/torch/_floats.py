"""What other code sees when it asks a quantized module for a weight."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ckreg._errors import ArgumentError
from ckreg.torch import _weights
from ckreg.torch._operator import LIBRARY
from ckreg.torch._weights import Weight


def weight_of(module: Any, name: str) -> Tensor:
    """A compiler drops the expansion if only its shape or dtype is read."""
    if not torch.compiler.is_compiling():
        return Floats(module, name)
    floats = _EXPAND(*_weights.read(module, name), module._float_dtype)
    return floats.mT if getattr(module, "is_transposed", False) else floats


class Floats(Tensor):
    """It has the shape and dtype of the weight that was quantized, and no memory. Reading it
    expands the weight, and writing to it is refused."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    _is_hf_initialized = True  # or transformers would draw it anew
    _source: tuple[Any, str]
    _expand: Callable[[], Tensor]

    def __new__(cls, module: Any, name: str) -> "Floats":
        weight, dtype = _weights.read(module, name), module._float_dtype
        (*lead, n, k), turned = weight.shape, getattr(module, "is_transposed", False)

        def expand() -> Tensor:
            return weight.floats(dtype).mT.contiguous() if turned else weight.floats(dtype)

        like = torch.empty(*lead, *((k, n) if turned else (n, k)), dtype=dtype, device="meta")
        return cls._like(like, weight.values.device, (module, name), expand)

    @classmethod
    def _like(cls, like: Tensor, device: Any, source: Any, expand: Any) -> "Floats":
        self = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), dtype=like.dtype, device=device
        )
        self._source, self._expand = source, expand
        return self

    def _viewed(self, view: Callable[[Tensor], Any]) -> Any:
        like = view(torch.empty_strided(self.shape, self.stride(), dtype=self.dtype, device="meta"))
        if isinstance(like, Tensor):
            return self._like(like, self.device, self._source, lambda: view(self._expand()))
        return [self._viewed(lambda x, i=i: view(x)[i]) for i in range(len(like))]  # type: ignore[misc]

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.is_view and isinstance(args[0], cls):  # or a write to a part of it would be lost
            return args[0]._viewed(lambda x: op(x, *args[1:], **kwargs or {}))
        given = dict(
            zip([a.name for a in op._schema.arguments], args, strict=False), **kwargs or {}
        )
        for argument in op._schema.arguments:
            if argument.alias_info is not None and argument.alias_info.is_write:
                for x in tree_leaves(given.get(argument.name)):
                    if isinstance(x, cls):
                        refuse(*x._source)
        args, kwargs = tree_map_only(cls, lambda x: x._expand(), (args, kwargs or {}))
        return op(*args, **kwargs)

    def tolist(self) -> Any:
        return self._expand().tolist()

    def numpy(self, **options: Any) -> Any:
        return self._expand().numpy(**options)

    def __repr__(self) -> str:
        return repr(self._expand())

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, _: Tensor) -> None:
        refuse(*self._source)


def refuse(module: Any, name: str) -> None:
    raise ArgumentError(
        f"the {name} of {type(module).__name__} is quantized, so it cannot be changed; "
        "call dequantize_experts first"
    )


LIBRARY.define(
    "expand(Tensor values, Tensor scales, Tensor? zeros, str format, bool turned, ScalarType dtype)"
    " -> Tensor"
)
_EXPAND = torch.ops.ckreg.expand.default
LIBRARY.impl("expand", lambda *x: Weight(*x[:5]).floats(x[5]), "CompositeExplicitAutograd")
torch.library.register_fake(
    _EXPAND, lambda *x: x[0].new_empty(Weight(*x[:5]).shape, dtype=x[5]), lib=LIBRARY
)
