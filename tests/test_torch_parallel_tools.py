"""torch's ways to train, save, load and wrap a model, when ExpertParallel holds its experts."""

import copy
import functools

import pytest

import ckreg

torch = pytest.importorskip("torch", reason="needs torch")

from ranks import on_ranks, ranks_on  # noqa: E402
from test_torch_parallel import Experts, densely  # noqa: E402
from torch import distributed, optim  # noqa: E402
from torch.distributed import checkpoint, fsdp  # noqa: E402
from torch.distributed.checkpoint import state_dict as states  # noqa: E402
from torch.distributed.device_mesh import DeviceMesh  # noqa: E402
from torch.distributed.optim import ZeroRedundancyOptimizer  # noqa: E402
from torch.distributed.tensor import DTensor  # noqa: E402
from torch.nn.parallel import DistributedDataParallel  # noqa: E402
from torch.testing import assert_close  # noqa: E402

from ckreg.torch import ExpertParallel  # noqa: E402

WHOLE = states.StateDictOptions(full_state_dict=True)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.router = torch.nn.Linear(8, count := 4 if distributed.get_world_size() == 3 else 5)
        self.experts = Experts(count)  # of three ranks, the last has none

    def forward(self, x):
        weights, ids = self.router(x).softmax(1).topk(2)
        if isinstance(self.experts, ExpertParallel):
            return self.experts(x, ids, weights).square().mean()
        return densely(self.experts, x, ids, weights).square().mean()


def models(device, seed=0, dtype=torch.float64):
    """One for a single process, and its sharded twin."""
    torch.manual_seed(seed)
    single = Model()
    sharded = copy.deepcopy(single)
    sharded.experts = ExpertParallel(sharded.experts)
    return single.to(device, dtype), sharded.to(device, dtype)


def batch(device, dtype=torch.float64):
    """Every rank's tokens, and this one's."""
    x = torch.randn(distributed.get_world_size(), 6, 8).to(device, dtype)
    return x.flatten(0, 1), x[distributed.get_rank()]


def gathered(tensors):
    return {k: x.full_tensor() if isinstance(x, DTensor) else x for k, x in tensors.items()}


def assert_same(model, other):
    assert_close(gathered(model.state_dict()), gathered(other.state_dict()))


def assert_same_gradients(*both):
    assert_close(*(gathered({k: p.grad for k, p in m.named_parameters()}) for m in both))


def backward(single, sharded, device):
    """With the reduction done by the caller."""
    every, own = batch(device)
    single(every).backward()
    (sharded(own) / distributed.get_world_size()).backward()
    for parameter in sharded.router.parameters():
        distributed.all_reduce(parameter.grad)


def train(single, sharded, optimizers, device):
    for _ in range(2):
        backward(single, sharded, device)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same(sharded, single)


def weights_keep_their_names_and_shapes(device, folder):
    single, sharded = models(device)
    assert list(sharded.state_dict()) == list(single.state_dict())
    assert type(sharded.state_dict()["experts.down_proj"]) is DTensor
    assert sharded.experts.down_proj.device_mesh.device_type == device
    assert_close(
        sharded.experts.down_proj.to_local(), single.experts.down_proj[sharded.experts.share]
    )
    assert_close(states.get_model_state_dict(sharded, options=WHOLE), single.state_dict())
    with pytest.raises(ckreg.ArgumentTypeError, match="sharded already"):
        ExpertParallel(sharded.experts)


def optimizers_take_both_kinds_of_parameter(device, folder):
    for make in [
        optim.Adam,
        functools.partial(optim.AdamW, foreach=True, amsgrad=True),
        functools.partial(optim.AdamW, fused=True),
        functools.partial(optim.SGD, lr=1e-5, momentum=0.9, foreach=True),
        functools.partial(optim.SGD, lr=1e-5, momentum=0.9, fused=True),
        functools.partial(optim.RMSprop, foreach=True),
        functools.partial(optim.Adagrad, foreach=True),
    ]:
        both = models(device)
        train(*both, [make(model.parameters()) for model in both], device)


def clipping_counts_every_expert(device, folder):
    for foreach in None, False:
        both = models(device)
        backward(*both, device)
        norms = [torch.nn.utils.clip_grad_norm_(m.parameters(), 1, foreach=foreach) for m in both]
        assert norms[0] > 1
        assert_close(*norms)
        assert_same_gradients(*both)
        for model in both:
            torch.nn.utils.clip_grad_value_(model.parameters(), 0.01, foreach=foreach)
        assert_same_gradients(*both)


def all_ranks_skip_a_step_that_overflows_on_one(device, folder):
    single, sharded = models(device, dtype=torch.float32)
    optimizer, scaler = optim.SGD(sharded.parameters(), 1), torch.amp.GradScaler(device, 4)
    scaler.scale(sharded(batch(device, torch.float32)[1])).backward()
    if distributed.get_rank() == 0:
        sharded.experts.down_proj.grad.to_local()[0] = torch.inf
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2
    assert_same(sharded, single)


def a_checkpoint_resumes_training_and_loads_unsharded(device, folder):
    single, sharded = both = models(device)
    optimizers = [optim.Adam(model.parameters(), foreach=True) for model in both]
    train(*both, optimizers, device)
    checkpoint.save(
        dict(enumerate(states.get_state_dict(sharded, optimizers[1]))), checkpoint_id=folder
    )

    for resumed in models(device, seed=1):
        optimizer = optim.Adam(resumed.parameters(), foreach=True)
        weights, moments = states.get_state_dict(resumed, optimizer)
        checkpoint.load({0: weights, 1: moments}, checkpoint_id=folder)
        states.set_state_dict(
            resumed, optimizer, model_state_dict=weights, optim_state_dict=moments
        )
        assert_same(resumed, single)
    train(single, resumed, [optimizers[0], optimizer], device)

    weights, moments = states.get_state_dict(resumed, optimizer, options=WHOLE)
    assert_close(moments["state"], states.get_optimizer_state_dict(single, optimizers[0])["state"])
    states.set_state_dict(
        sharded, optimizers[1], model_state_dict=weights, optim_state_dict=moments, options=WHOLE
    )
    train(*both, optimizers, device)


def whole_weights_load(device, folder):
    single, _ = models(device)
    for assign in False, True:
        _, sharded = models(device, seed=1)
        sharded.load_state_dict(copy.deepcopy(single.state_dict()), assign=assign)
        assert_same(sharded, single)
    with torch.device("meta"):
        empty = Model().double()
    empty.experts = ExpertParallel(empty.experts)
    empty.to_empty(device=device).load_state_dict(single.state_dict())
    train(
        single, empty, [optim.Adam(m.parameters(), foreach=True) for m in (single, empty)], device
    )


def a_rank_loads_its_own_file_and_no_other(device, folder):
    single, sharded = both = models(device)
    optimizers = [optim.Adam(model.parameters(), foreach=True) for model in both]
    train(*both, optimizers, device)
    folder.mkdir(exist_ok=True)
    own = folder / str(distributed.get_rank())
    torch.save([sharded.state_dict(), optimizers[1].state_dict()], own)
    distributed.barrier()

    _, resumed = models(device, seed=1)
    if distributed.get_rank():
        with pytest.raises(ckreg.ArgumentError, match="share of another rank"):
            resumed.load_state_dict(torch.load(folder / "0")[0])
    optimizers[1] = optim.Adam(resumed.parameters(), foreach=True)
    for target, state in zip([resumed, optimizers[1]], torch.load(own), strict=True):
        target.load_state_dict(state)
    train(single, resumed, optimizers, device)


def state_dicts_of_the_first_form_load_whole(device, folder):
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    for count in 6, 7:  # which the first form cut as DTensor does, and otherwise
        torch.manual_seed(count)
        whole, layer = Experts(count), ExpertParallel(Experts(count).to(device))
        own = slice(count * rank // ranks, count * (rank + 1) // ranks)
        layer.load_state_dict({f"local.{k}": x[own] for k, x in whole.state_dict().items()})
        assert_same(whole.to(device), layer)


def a_copy_is_averaged(device, folder):
    averages, swa = [], optim.swa_utils
    for first, second in zip(models(device), models(device, seed=1), strict=True):
        averages.append(swa.AveragedModel(first, multi_avg_fn=swa.get_ema_multi_avg_fn(0.75)))
        averages[-1].update_parameters(first)
        averages[-1].update_parameters(second)
    assert_same(*averages)


def local_is_a_view(device, folder):
    single, sharded = models(device)
    layer = sharded.experts
    assert type(layer.local) is Experts
    assert layer.local.num_experts == len(layer.local.down_proj)
    parameters = [*sharded.router.parameters(), *layer.local.parameters()]
    train(single, sharded, [optim.Adam(single.parameters()), optim.Adam(parameters)], device)

    assert_close(copy.deepcopy(layer.local).state_dict(), layer.local.state_dict())
    layer.local.down_proj.sum().backward()
    assert_close(layer.down_proj.grad.full_tensor(), torch.ones_like(single.experts.down_proj))
    layer.local.requires_grad_(False)
    assert not layer.down_proj.requires_grad
    layer.local.load_state_dict({k: 0 * x for k, x in layer.local.state_dict().items()})
    assert not layer.down_proj.full_tensor().any()
    with pytest.raises(ckreg.ArgumentError, match="is a view"):
        layer.local.half()


def hooks_of_the_experts_run(device, folder):
    single, sharded = models(device)
    single.experts.register_forward_hook(lambda module, inputs, y: 3 * y)
    single.experts = ExpertParallel(single.experts)
    _, own = batch(device)
    assert_close(single(own), 9 * sharded(own))


def gradients_have_gradients(device, folder):
    single, sharded = both = models(device)
    shares = 1, distributed.get_world_size()
    for model, x, count in zip(both, batch(device), shares, strict=True):
        (slope,) = torch.autograd.grad(model(x) / count, model.experts.down_proj, create_graph=True)
        (slope.to_local() if model is sharded else slope).square().sum().backward()
    assert_same_gradients(single.experts, sharded.experts)


def a_compiled_model_trains(device, folder):
    single, sharded = models(device)
    sharded.compile(backend="aot_eager")
    backward(single, sharded, device)
    assert_same_gradients(single, sharded)


def ddp_gives_the_gradients_of_one_process(device, folder):
    single, sharded = models(device)
    wrapped = DistributedDataParallel(sharded)
    assert_same(sharded, single)
    for _ in range(2):
        (first, own_first), (second, own_second) = batch(device), batch(device)
        (single(first) + single(second)).backward()
        with wrapped.no_sync():
            wrapped(own_first).backward()
        wrapped(own_second).backward()
        assert_same_gradients(single, sharded)
        single.zero_grad(), sharded.zero_grad()
    assert_close(states.get_model_state_dict(wrapped, options=WHOLE), single.state_dict())


def ddp_averages_the_experts_other_parameters(device, folder):
    single, _ = models(device)
    single.experts.act_fn = torch.nn.PReLU().to(device, torch.float64)
    layer = ExpertParallel(copy.deepcopy(single.experts))
    for x, run in zip(
        batch(device),
        [functools.partial(densely, single.experts), DistributedDataParallel(layer)],
        strict=True,
    ):
        weights, ids = single.router(x).detach().softmax(1).topk(2)
        run(x, ids, weights).mean().backward()
    assert_same_gradients(single.experts, layer)


def zero_redundancy_is_refused(device, folder):
    _, sharded = models(device)
    with pytest.raises(ckreg.ArgumentError, match="an optimizer of their own"):
        ZeroRedundancyOptimizer(sharded.parameters(), optim.Adam)


def ddp_is_refused_where_it_would_be_wrong(device, folder):
    single, sharded = models(device)
    with pytest.raises(ckreg.ArgumentError, match="only sharded experts"):
        DistributedDataParallel(sharded.experts)
    if distributed.get_world_size() > 1:
        alone, _ = distributed.new_subgroups(1)
        with pytest.raises(ckreg.ArgumentError, match="give them the same group"):
            DistributedDataParallel(sharded, process_group=alone)
    assert_same(sharded, single)


def fsdp_is_refused_unless_it_ignores_the_experts(device, folder):
    single, sharded = models(device)
    mesh = DeviceMesh.from_group(distributed.group.WORLD, device)
    first_version = functools.partial(fsdp.FullyShardedDataParallel, device_id=torch.device(device))
    for wrap in functools.partial(fsdp.fully_shard, mesh=mesh), first_version:
        _, refused = models(device)
        with pytest.raises(ckreg.ArgumentError, match="ignored_params"):
            wrap(refused)
        assert_close(refused.router.weight, single.router.weight)
        assert_same(refused, single)

    fsdp.fully_shard(sharded, mesh=mesh, ignored_params=set(sharded.experts.parameters()))
    every, own = batch(device)
    single(every).backward()
    sharded(own).backward()
    for parameter in sharded.experts.parameters():
        parameter.grad /= distributed.get_world_size()
    assert_same_gradients(single, sharded)


CHECKS = [
    weights_keep_their_names_and_shapes,
    optimizers_take_both_kinds_of_parameter,
    clipping_counts_every_expert,
    all_ranks_skip_a_step_that_overflows_on_one,
    a_checkpoint_resumes_training_and_loads_unsharded,
    whole_weights_load,
    a_rank_loads_its_own_file_and_no_other,
    state_dicts_of_the_first_form_load_whole,
    a_copy_is_averaged,
    local_is_a_view,
    hooks_of_the_experts_run,
    ddp_gives_the_gradients_of_one_process,
    ddp_averages_the_experts_other_parameters,
    ddp_is_refused_where_it_would_be_wrong,
    zero_redundancy_is_refused,
    fsdp_is_refused_unless_it_ignores_the_experts,
]


def test_ranks_with_unequal_shares(device, tmp_path):
    others = gradients_have_gradients, a_compiled_model_trains
    on_ranks(ranks_on(device), device, tmp_path, *CHECKS, *others)


def test_a_rank_with_no_experts(tmp_path):
    on_ranks(3, "cpu", tmp_path, *CHECKS)
