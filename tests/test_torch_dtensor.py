"""DTensors give the whole tensors' result and gradients. Each of two ranks runs this file."""

import datetime
import itertools
import os
import random
import subprocess
import sys
import time

import pytest

import ckreg

torch = pytest.importorskip("torch", reason="needs torch")

from torch import distributed  # noqa: E402
from torch.distributed.tensor import (  # noqa: E402
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)
from torch.distributed.tensor.debug import CommDebugMode  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch_cases import CASES, ENDS, Module  # noqa: E402

from ckreg import torch as ck  # noqa: E402


def shared(x, mesh, placements):
    sums = [mesh.size(axis) for axis, each in enumerate(placements) if each.is_partial()]
    whole = [Replicate() if each.is_partial() else each for each in placements]
    local = distribute_tensor(x, mesh, whole, src_data_rank=None).to_local()
    local = local / torch.tensor(sums).prod()
    return DTensor.from_local(local, mesh, placements, shape=x.shape, stride=x.stride())


def compare(case, function, mesh, placements):
    xs = case.inputs()
    parts = [shared(*each).requires_grad_() for each in zip(xs, itertools.repeat(mesh), placements)]
    ours, theirs = function(*parts).full_tensor(), case.theirs(*(x.requires_grad_() for x in xs))
    grads = [grad.full_tensor() for grad in torch.autograd.grad(ours.sin().sum(), parts)]
    assert_close((ours, grads), (theirs, torch.autograd.grad(theirs.sin().sum(), xs)))


def any_placements_give_the_whole_result(mesh):
    choose = random.Random(0).choice
    for case, _ in itertools.product(CASES.values(), range(5)):
        options = [[Replicate(), Partial(), *map(Shard, range(len(s)))] for s in case.shapes]
        compare(case, case.ours, mesh, [[choose(own) for _ in mesh.shape] for own in options])


def a_split_by_columns_and_then_by_rows_needs_no_communication(mesh):
    x, w = CASES["rows"].inputs()
    x, up, down = (
        shared(tensor, mesh, [placement])
        for tensor, placement in [(x, Replicate()), (w, Shard(2)), (w.mT.contiguous(), Shard(1))]
    )
    with CommDebugMode() as communication:
        y = ck.grouped_gemm_fixed_nk(x, up, ENDS, epilogue=["relu"])
        z = ck.grouped_gemm_fixed_nk(y, down, ENDS)
    assert (y.placements, z.placements) == ((Shard(1),), (Partial(),))
    assert communication.get_total_counts() == 0


def second_derivatives_are_right(mesh):
    def second(f, xs):
        xs = [x.detach().requires_grad_() for x in xs]
        firsts = torch.autograd.grad(f(*xs).sin().sum(), xs, create_graph=True)
        return torch.autograd.grad(firsts[0].sin().sum(), xs)

    case = CASES["contract"]
    xs = case.inputs()
    for placements in (Shard(1), Replicate()), (Shard(2), Shard(0)), (Partial(), Shard(1)):
        parts = [shared(x, mesh, [each]) for x, each in zip(xs, placements, strict=True)]
        assert_close(
            [grad.full_tensor() for grad in second(case.ours, parts)], second(case.theirs, xs)
        )


def graphs_and_transforms_take_them(mesh):
    case = CASES["contract"]
    graph = torch.export.export(Module(case.ours), xs := case.inputs()).module()
    compare(case, graph, mesh, [[Shard(2)], [Replicate()]])
    parts = [shared(x, mesh, [Shard(0)]) for x in xs]
    ours, theirs = (torch.func.grad(lambda *xs, f=f: f(*xs).sin().sum()) for f in case[:2])
    assert_close(ours(*parts).full_tensor(), theirs(*xs))


def they_compile_and_infer(mesh):
    for name, placements in [("contract", [Shard(2), Shard(0)]), ("rows", [Replicate(), Shard(2)])]:
        compiled = torch.compile(CASES[name].ours, fullgraph=True, backend="aot_eager")
        compare(CASES[name], compiled, mesh, [[each] for each in placements])
        xs = CASES[name].inputs()
        parts = [shared(x, mesh, [each]) for x, each in zip(xs, placements, strict=True)]
        with torch.inference_mode():
            results = [f(*parts) for f in (compiled, CASES[name].ours)]
        assert_close([y.full_tensor() for y in results], [CASES[name].theirs(*xs)] * 2)


def mistakes_are_refused_on_every_rank(mesh):
    x = torch.ones(4, 4)
    part = shared(x, mesh, [Shard(0)])
    with pytest.raises(ckreg.ArgumentTypeError, match="plain tensor of shape"):
        ck.contract("ik,kj", part, x)
    with pytest.raises(ckreg.ArgumentError, match="does not broadcast"):
        d = shared(x[:3], mesh, [Shard(0)])
        ck.contract("ik,kj", part, part, ds=[d], epilogue=["add"])


def test_two_ranks(tmp_path):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    if sys.platform == "linux":
        environment["GLOO_SOCKET_IFNAME"] = "lo"
    ranks = [
        subprocess.Popen([sys.executable, __file__, str(rank), tmp_path / "store"], env=environment)
        for rank in range(2)
    ]
    try:
        assert [rank.wait() for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    distributed.init_process_group(
        "gloo",
        f"file://{sys.argv[2]}",
        datetime.timedelta(seconds=120),
        world_size=2,
        rank=int(sys.argv[1]),
    )
    line = init_device_mesh("cpu", (2,))
    any_placements_give_the_whole_result(line)
    a_split_by_columns_and_then_by_rows_needs_no_communication(line)
    graphs_and_transforms_take_them(line)
    second_derivatives_are_right(line)
    they_compile_and_infer(line)
    mistakes_are_refused_on_every_rank(line)
    distributed.barrier()
    distributed.destroy_process_group()
    time.sleep(0.1)  # gloo's threads outlive it, and abort if they free a tensor as Python exits
