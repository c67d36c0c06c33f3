"""A DTensor that can be trained beside ordinary tensors. Importing it is slow, so it is put off.

torch refuses a list that mixes the two, and so would every optimizer's default on a GPU, gradient
clipping and the loss scaler. Gradients and optimizer states are of this class too."""

import copy
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.optim.optimizer import _foreach_supported_types, register_optimizer_step_pre_hook
from torch.utils import _foreach_utils

from ckreg._errors import ArgumentError

_FOR_LISTS = "_foreach_", "_fused_", "_amp_foreach_"
_NORMS = "_foreach_norm", "linalg_vector_norm"  # those of clip_grad_norm_
# These have no hook, but read each parameter's shape or device before they change any.
_SHARDERS = {
    "torch.distributed.fsdp": "FSDP cannot shard the weights of ExpertParallel again; "
    "pass them to fully_shard as ignored_params",
    "torch.distributed.optim.zero": "ZeroRedundancyOptimizer cannot shard the weights of "
    "ExpertParallel again; give them an optimizer of their own",
}


class ShardedWeight(DTensor):
    __slots__ = ()

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        caller = sys._getframe(1).f_globals.get("__name__", "")
        for package, refusal in _SHARDERS.items():
            if caller.startswith(package):
                raise ArgumentError(refusal)
        with torch._C.DisableTorchFunctionSubclass():
            if name.startswith(_FOR_LISTS):
                result = _each_kind_apart(func, args, kwargs)
            else:
                result = func(*args, **kwargs)
            finish = _whole_norm if name in _NORMS else adopt
            if type(result) in (list, tuple):
                return type(result)(map(finish, result))
            return finish(result)

    def to_local(self, **options: Any) -> Tensor:
        part = super().to_local(**options)
        return part.as_subclass(_Codes) if part.dtype in (torch.int8, torch.uint8) else part

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copied = self.detach().clone().requires_grad_(self.requires_grad)
        vars(copied).update(copy.deepcopy(vars(self), memo))
        return copied


class _Codes(Tensor):
    """With broadcast_from_rank0, set_model_state_dict writes here before any load hook runs."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def copy_(self, other: Tensor, non_blocking: bool = False) -> Tensor:
        if other.is_floating_point():
            raise ArgumentError(
                f"{other.dtype} weights would be cut to codes; pass them to load_state_dict"
            )
        return super().copy_(other, non_blocking)


def _each_kind_apart(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """A function of parallel lists, once on the ordinary tensors and once on the sharded."""
    lists = [arg for arg in args if isinstance(arg, (list, tuple)) and arg]
    sharded = [any(isinstance(x, DTensor) for x in row) for row in zip(*lists, strict=True)]
    results = {}
    for kind in sorted(set(sharded)):
        parts = [
            [x for x, its in zip(arg, sharded, strict=False) if its == kind]
            if isinstance(arg, (list, tuple))
            else arg
            for arg in args
        ]
        if kind and func.__name__.startswith(
            "_fused_"
        ):  # elementwise, and some lack a DTensor rule
            parts = [list(map(_own, arg)) if isinstance(arg, list) else arg for arg in parts]
        if (result := func(*parts, **kwargs)) is not None:
            results[kind] = iter(result)
    return [next(results[kind]) for kind in sharded] if results else None


def _own(x: Any) -> Any:
    return own_part(x) if isinstance(x, DTensor) else x


def _whole_norm(x: Any) -> Any:
    """An ordinary tensor, which can scale the ordinary gradients too."""
    return x.full_tensor() if isinstance(x, DTensor) and x.ndim == 0 else adopt(x)


def adopt(x: Any) -> Any:
    if type(x) is DTensor:
        x.__class__ = ShardedWeight
    return x


def standard(x: Tensor) -> Tensor:
    """The same memory as a DTensor, which can be read without ckreg."""
    with torch._C.DisableTorchFunctionSubclass():
        return x.detach()


def from_part(part: Tensor, count: int, group: Any) -> Tensor:
    """Given this rank's part of `count` experts. Nothing is copied or sent."""
    mesh = DeviceMesh.from_group(group, "cpu" if part.is_meta else part.device.type)
    whole = torch.empty(count, *part.shape[1:], device="meta")
    return adopt(
        DTensor.from_local(
            part.contiguous(), mesh, [Shard(0)], shape=whole.shape, stride=whole.stride()
        )
    )


def own_part(x: Tensor, divisor: int = 1) -> Tensor:
    """This rank's part. Its gradient reaches `x`, over `divisor`."""
    return _OwnPart.apply(x, divisor) if torch.is_grad_enabled() else x._local_tensor


class _OwnPart(torch.autograd.Function):
    """As to_local, whose backward pass takes longer than a small GEMM to describe the gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, divisor: int) -> Tensor:
        ctx.spec, ctx.divisor = x._spec, divisor
        return x._local_tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        grad = grad / ctx.divisor if ctx.divisor > 1 else grad
        if grad.requires_grad:
            return from_part(grad, ctx.spec.shape[0], ctx.spec.mesh.get_group()), None
        return DTensor(grad.contiguous(), ctx.spec, requires_grad=False), None


class Part(torch.nn.Parameter):
    """This rank's part of a sharded parameter, with the same memory and the same gradient."""

    whole: Tensor

    def __new__(cls, whole: Tensor) -> "Part":
        self = super().__new__(cls, own_part(standard(whole)), whole.requires_grad)
        self.whole = whole
        if whole.requires_grad:
            self.register_post_accumulate_grad_hook(cls._hand_over)
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return torch.nn.Parameter(self.detach().clone(), self.requires_grad)

    def _hand_over(self) -> None:
        arrived = Tensor.grad.__get__(self)
        Tensor.grad.__set__(self, None)
        self.grad = arrived if self.grad is None else self.grad + arrived

    @property
    def grad(self) -> Tensor | None:
        return None if self.whole.grad is None else own_part(self.whole.grad)

    @grad.setter
    def grad(self, part: Tensor | None) -> None:
        group = self.whole.device_mesh.get_group()
        self.whole.grad = None if part is None else from_part(part, len(self.whole), group)

    @property
    def requires_grad(self) -> bool:
        return self.whole.requires_grad

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.requires_grad_(wanted)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        self.whole.requires_grad_(requires_grad)
        return super().requires_grad_(requires_grad)

    @property
    def data(self) -> Tensor:
        return Tensor.data.__get__(self)

    @data.setter
    def data(self, other: Tensor) -> None:
        if other.data_ptr() != self.data_ptr() or other.dtype != self.dtype:
            raise ArgumentError("`local` is a view; move, cast or assign to the ExpertParallel")


def _adopt_states(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Those that set_state_dict has cut from whole tensors are DTensors."""
    for parameter, state in optimizer.state.items():
        if type(parameter) is ShardedWeight:
            for x in state.values():
                adopt(x)


register_optimizer_step_pre_hook(_adopt_states)
# torch looks for the exact class, and would otherwise take its slower loop for every parameter.
_foreach_supported_types.append(ShardedWeight)
_foreach_utils._foreach_supported_types.append(ShardedWeight)
torch.serialization.add_safe_globals([ShardedWeight])
