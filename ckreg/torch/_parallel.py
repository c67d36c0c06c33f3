"""Experts sharded over the ranks of a process group."""

import atexit
import functools
import itertools
import sys
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn import Module, Parameter
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrize

from ckreg._errors import ArgumentError, ArgumentTypeError
from ckreg._forks import import_late
from ckreg.torch import _adapters, _classes, _experts, _saving
from ckreg.torch._operator import needs_gradient
from ckreg.torch._routing import combine, route, spread
from ckreg.torch._weights import Experts, Holder


class ExpertParallel(Holder):
    """Stands in for a module of experts, whose weights it holds under the same names as DTensors.
    Each rank passes its own tokens, with the ids of any experts, and all call it, and backward,
    together."""

    def __init__(self, experts: Module, group: Any = None) -> None:
        super().__init__()
        _check_experts(experts)
        count = len(experts.down_proj)
        rank, ranks = distributed.get_rank(group), distributed.get_world_size(group)
        if rank < 0:
            raise ArgumentError("this process is not a member of the group")
        if ranks > count:
            raise ArgumentError(f"{ranks} ranks cannot share {count} experts")
        self._inherit(experts)
        self.group, self.num_experts = group, count
        most = -(-count // ranks)  # DTensor cuts as torch.chunk does, so the last may get none
        bounds = [min(most * each, count) for each in range(ranks + 1)]
        self._shares = [slice(*pair) for pair in itertools.pairwise(bounds)]
        self.share = self._shares[rank]
        self._gradient_divisor = 1

        for name in self._sharded_names:
            whole = getattr(experts, name)
            sharded = self._from_part(whole.detach()[self.share].clone())
            if isinstance(whole, Parameter):
                sharded = Parameter(sharded, whole.requires_grad)
            elif name in vars(self):
                delattr(self, name)
                self.register_buffer(name, None, persistent=False)
            setattr(self, name, sharded)

        _pause_at_exit()
        _watch_wrappers()
        _adapters.watch()
        if "transformers" in sys.modules:
            _saving.guard_save_pretrained()

    def _inherit(self, experts: Module) -> None:
        """Takes its attributes, children and hooks, and leaves it as it was."""
        self.__dict__.update(experts.__getstate__())
        for name in "_parameters", "_buffers", "_modules":
            self.__dict__[name] = dict(getattr(experts, name))
        self._non_persistent_buffers_set = set(experts._non_persistent_buffers_set)
        _bind_load_hooks(self)
        self._experts_class = _classes.original(type(experts))

    @property
    def _sharded_names(self) -> list[str]:
        names = itertools.product(_experts.projections(self), ["", "_bias", "_scale", "_zeros"])
        return [n for n in map("".join, names) if getattr(self, n, None) is not None]

    @property
    def local(self) -> Module:
        """A view of this rank's share: a module of the original class, with ordinary tensors."""
        part = _sharded_weight().Part
        view = self._view(lambda x: part(x) if isinstance(x, Parameter) else self._part(x))
        _bind_load_hooks(view)
        return view

    def _view(self, part: Callable[[Tensor], Tensor]) -> Module:
        kind, sharded = self._experts_class, self._sharded_names
        view = object.__new__(_classes.extended(kind, Experts) if self._formats else kind)
        vars(view).update(self.__getstate__(), num_experts=self.share.stop - self.share.start)
        for store in "_parameters", "_buffers":
            vars(view)[store] = {
                name: part(x) if name in sharded else x for name, x in getattr(self, store).items()
            }
        return view

    @torch._disable_dynamo  # type: ignore[untyped-decorator]
    def _part(self, x: Tensor) -> Tensor:
        """This rank's experts, of a tensor that is sharded or whole."""
        if _saving.is_sharded(x):
            return _sharded_weight().own_part(x, self._gradient_divisor)
        return x[self.share]

    def _from_part(self, part: Tensor) -> Tensor:
        group = self.group or distributed.group.WORLD
        return _sharded_weight().from_part(part, self.num_experts, group)

    # It reads sizes on the host, so it could never be one graph. And compiled by torch 2.11, the
    # exchange gets a gradient of zero.
    @torch._disable_dynamo  # type: ignore[untyped-decorator]
    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        _experts.check_choices(hidden_states, top_k_index, top_k_weights)
        module = self._view(self._part)
        up, down = _experts.read(module)
        routing = route(top_k_index, self.num_experts)
        x = spread(_experts.as_input(hidden_states, down), routing)

        # All-to-all needs its sizes on the host, so here is the one synchronisation.
        counts = routing.ends.diff(prepend=routing.ends.new_zeros(1))
        mine = torch.cat([counts, counts.new_full([1], needs_gradient([x]))])
        gathered = [torch.empty_like(mine) for _ in self._shares]
        distributed.all_gather(gathered, mine, self.group)
        table = torch.stack(gathered)
        *host_table, own = torch.cat([table, mine[None]]).tolist()
        sent = [sum(own[share]) for share in self._shares]
        received = [sum(row[self.share]) for row in host_table]
        unsent, x = len(x) - sum(sent), x[: sum(sent)]
        if any(row[-1] for row in host_table) and not x.requires_grad:
            x = x.detach().requires_grad_()  # the others' gradients pass through this rank too

        x = _Exchange.apply(x, sent, received, self.group)
        arrivals = table[:, self.share]
        if count := arrivals.shape[1]:
            # Rows arrive by rank and then by expert, so they are routed once more.
            ids = torch.repeat_interleave(arrivals.flatten(), output_size=len(x)) % count
            local = route(ids[:, None], count)
            y = _experts.run(module, up, down, spread(x, local), local, self.share.start)
            y = combine(y, None, local, x.dtype)
        else:  # no rows, but the ranks must agree on which parameters have gradients
            y = x + sum(p.sum() for p in module.parameters())
        y = _Exchange.apply(y, received, sent, self.group)

        if unsent:
            y = torch.nn.functional.pad(y, (0, 0, 0, unsent))
        return combine(y, top_k_weights, routing, hidden_states.dtype)

    def _apply_to_each(self, fn: Callable[[Tensor], Tensor], recurse: bool) -> Module:
        """A DTensor's mesh names a kind of device, so a move needs a new one."""

        def convert(x: Tensor) -> Tensor:
            return self._from_part(fn(self._part(x))) if _saving.is_sharded(x) else fn(x)

        return super()._apply_to_each(convert, recurse)

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        for name in self._sharded_names:
            if prefix + name in state and not keep_vars:
                state[prefix + name] = _sharded_weight().standard(state[prefix + name])

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """Takes whole weights too, such as those of the model before it was sharded."""
        self._migrate(state, prefix)
        for name in self._sharded_names:
            given, own = state.get(prefix + name), getattr(self, name)
            if not isinstance(given, Tensor) or given.shape[:1] != own.shape[:1]:
                continue  # torch reports it
            if _saving.is_sharded(given) and _cut(given) != _cut(own):
                raise ArgumentError(
                    f"{prefix}{name} holds the share of another rank or group; "
                    "save and load it with torch.distributed.checkpoint"
                )
            device = given.device if own.is_meta else own.device
            state[prefix + name] = self._from_part(self._part(given.detach()).to(device, copy=True))
        super()._load_from_state_dict(state, prefix, *others)

    def _migrate(self, state: dict[str, Any], prefix: str) -> None:
        """A state dict of the first form holds one rank's experts under `local.`, cut as evenly as
        can be. Where that is not torch.chunk's cut, the ranks pool theirs."""
        ranks = len(self._shares)
        cuts = [self.num_experts * rank // ranks for rank in range(ranks)]
        for key in sorted(key for key in state if key.startswith(f"{prefix}local.")):
            name, x = key.removeprefix(f"{prefix}local."), state.pop(key)
            if name in self._sharded_names and cuts != [share.start for share in self._shares]:
                parts: list[Any] = [None] * ranks
                distributed.all_gather_object(parts, x.cpu(), self.group)
                x = torch.cat(parts)
            elif name in self._sharded_names and len(x) == self.share.stop - self.share.start:
                own = getattr(self, name)
                x = self._from_part(x if own.is_meta else x.to(own.device))
            state[prefix + name] = x


def _sharded_weight() -> Any:
    return import_late("ckreg.torch._sharded_weight")


def _bind_load_hooks(module: Module) -> None:
    """Unlike its other hooks, these remember the module that they were copied from."""
    copied, module._load_state_dict_pre_hooks = module._load_state_dict_pre_hooks, OrderedDict()
    for bound in copied.values():
        module._register_load_state_dict_pre_hook(bound.hook, bound.with_module)


def _cut(x: Any) -> tuple[Any, ...]:
    return x.placements, x.device_mesh.shape, x.device_mesh.get_coordinate()


def _check_experts(experts: Module) -> None:
    kind = type(experts).__name__
    if not _experts.holds_experts(experts):
        names = " and ".join(_experts.projections(experts))
        raise ArgumentTypeError(f"{kind} has no 3-D weights named {names}")
    if any(map(_saving.is_sharded, experts.parameters())):
        raise ArgumentTypeError(f"the weights of {kind} are sharded already")
    if parametrize.is_parametrized(experts):
        raise ArgumentTypeError(f"the weights of {kind} are computed, so they cannot be sharded")
    _experts.read(experts)
    # transformers' decorator declares that any implementation of its interface may stand in.
    forward = vars(experts).get("forward") or _classes.original(type(experts)).forward
    forward = getattr(forward, "__func__", forward)
    origin = getattr(forward, "__globals__", {}).get("__name__")
    if forward is not Module.forward and origin != "transformers.integrations.moe":
        raise ArgumentTypeError(
            f"{kind} has a forward of its own, which ExpertParallel would skip; move what it adds "
            "to the weighted sum of the experts into a parent module or a hook, and remove it"
        )


@functools.cache
def _pause_at_exit() -> None:
    """DTensor's caches keep gloo's threads alive past destroy_process_group, and nothing can join
    them. One that still waits for the GIL to free a tensor would abort the exiting process."""
    atexit.register(time.sleep, 0.1)


@functools.cache
def _watch_wrappers() -> None:
    torch.nn.modules.module.register_module_module_registration_hook(_join_ddp)


def _join_ddp(ddp: Module, name: str, model: Module) -> None:
    """DistributedDataParallel would give every rank the experts of the first, and asks only the
    root which weights to leave alone. But it registers the root before it sends anything."""
    if not isinstance(ddp, DistributedDataParallel) or name != "module":
        return
    tensors = itertools.chain(model.named_parameters(), model.named_buffers())
    sharded = {
        key
        for key, x in tensors
        if isinstance(x, _sharded_weight().ShardedWeight) and key not in ddp.parameters_to_ignore
    }
    if not sharded:
        return
    layers = {model.get_submodule(key.rpartition(".")[0]) for key in sharded}
    ranks = set(distributed.get_process_group_ranks(ddp.process_group))
    for layer in layers:
        if not isinstance(layer, ExpertParallel):
            raise ArgumentError("the weights of ExpertParallel cannot be replicated")
        own = set(distributed.get_process_group_ranks(layer.group or distributed.group.WORLD))
        if own != ranks:
            raise ArgumentError(
                f"DistributedDataParallel spans the ranks {sorted(ranks)} and ExpertParallel "
                f"{sorted(own)}; give them the same group, or reduce the gradients yourself"
            )
    if not any(p.requires_grad and key not in sharded for key, p in model.named_parameters()):
        raise ArgumentError(
            "only sharded experts are trained, so leave out DistributedDataParallel"
        )
    # In one place, it spells the root's own weights with a leading dot.
    ddp.parameters_to_ignore |= sharded | {f".{key}" for key in sharded}
    for layer in layers:
        layer._gradient_divisor = len(ranks)  # as it averages the other gradients


class _Exchange(torch.autograd.Function):
    """All-to-all of rows, whose gradient is the exchange in the other direction."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.back = received, sent, group
        arrived = x.new_empty(sum(received), x.shape[1])
        distributed.all_to_all_single(arrived, x.contiguous(), received, sent, group)
        return arrived

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Exchange.apply(grad, *ctx.back), None, None, None
