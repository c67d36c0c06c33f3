"""Ranks that share the experts give one process's result and gradients."""

import re
import subprocess
import sys

import pytest

import ckreg

torch = pytest.importorskip("torch", reason="needs torch")

from ranks import environment, on_ranks, ranks_on  # noqa: E402
from torch import distributed  # noqa: E402
from torch.testing import assert_close  # noqa: E402

import ckreg.torch  # noqa: E402

COUNT = 5  # so that two ranks get unequal shares
# The tokens of each rank, and the ids that they choose among.
CASES = {
    "mixed": ([9, 6], range(COUNT)),
    "the second receives nothing": ([9, 6], [0, 1]),
    "the first neither sends nor receives": ([0, 6], [2, 4]),
    "ids that name no expert": ([9, 6], [-1, 1, 3, COUNT]),
    "no tokens at all": ([0, 0], [0]),
}


class Experts(torch.nn.Module):
    has_bias = has_post_expert_norm = True

    def __init__(self, count=COUNT):
        super().__init__()
        self.act_fn = torch.nn.SiLU()
        for name, n, k in ("gate_up_proj", 12, 8), ("down_proj", 8, 6):
            setattr(self, name, torch.nn.Parameter(torch.randn(count, n, k)))
            setattr(self, f"{name}_bias", torch.nn.Parameter(torch.randn(count, n)))

    def _apply_post_expert_norm(self, rows, ids):
        return rows * (1 + ids[:, None])


def densely(experts, x, ids, weights):
    """Every expert on every token."""
    wide = x @ experts.gate_up_proj.mT + experts.gate_up_proj_bias[:, None]
    gate, up = wide.chunk(2, -1)
    y = (experts.act_fn(gate) * up) @ experts.down_proj.mT + experts.down_proj_bias[:, None]
    each = torch.arange(len(y), device=x.device)[:, None, None]
    return (y * (1 + each) * (weights * (ids == each)).sum(2, keepdim=True)).sum(0)


def compare(tokens, pool, device):
    torch.manual_seed(0)
    rank, tokens = distributed.get_rank(), tokens[: distributed.get_world_size()]
    whole, total = Experts().to(device, torch.float64), sum(tokens)
    x, weights, upstream = (torch.randn(total, n).to(device, torch.float64) for n in (8, 2, 8))
    ids = torch.tensor(pool)[torch.randint(len(pool), (total, 2))].to(device)
    expected = densely(whole, x.requires_grad_(), ids, weights.requires_grad_())
    expected.backward(upstream)

    layer, own = (
        ckreg.torch.ExpertParallel(whole),
        slice(sum(tokens[:rank]), sum(tokens[: rank + 1])),
    )
    # A rank with no tokens may well pass empty tensors that need no gradient.
    own_x, own_weights = (t[own].detach().requires_grad_(tokens[rank] > 0) for t in (x, weights))
    with torch.no_grad():
        assert_close(layer(own_x, ids[own], own_weights), expected[own])
    y = layer(own_x, ids[own], own_weights)
    y.backward(upstream[own])
    assert_close(y, expected[own])
    if tokens[rank]:
        assert_close([own_x.grad, own_weights.grad], [x.grad[own], weights.grad[own]])
    shards = {name: shard.grad for name, shard in layer.local.named_parameters()}
    assert_close(shards, {name: p.grad[layer.share] for name, p in whole.named_parameters()})
    return layer.share


def agree_with_one_process(device, folder):
    for name, case in CASES.items():
        print(name, file=sys.stderr)
        share = compare(*case, device)
    print(f"agreed with experts {share.start}:{share.stop}")


def torchrun(script, ranks, device):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*command, script], env=environment(device), capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def test_ranks_agree_with_one_process(device, tmp_path):
    ranks = ranks_on(device)
    output = on_ranks(ranks, device, tmp_path, agree_with_one_process)
    shares = set(re.findall(r"agreed with experts (\d:\d)", output))
    assert shares == ({"0:3", "3:5"} if ranks == 2 else {"0:5"})


def test_the_example_learns(device, request):
    example = request.config.rootpath / "examples/torch/expert_parallel.py"
    losses = list(
        map(float, re.findall(r"loss (\S+)", torchrun(example, ranks_on(device), device)))
    )
    assert losses[-1] < losses[0] / 2


LATE_THREAD = """
import sys, time, torch, ckreg.torch
from torch import distributed

distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
experts = torch.nn.Module()
experts.gate_up_proj, experts.down_proj = torch.ones(2, 8, 4), torch.ones(2, 4, 4)
experts.act_fn = torch.nn.SiLU()
layer = ckreg.torch.ExpertParallel(experts)
sys.setswitchinterval(10)  # so gloo's thread, the tensor's last owner, waits for the GIL
distributed.all_reduce(torch.ones(1 << 24), async_op=True)
end = time.monotonic() + 0.5
while time.monotonic() < end:
    pass
distributed.destroy_process_group()
"""


def test_a_program_exits_cleanly_while_gloo_frees_its_last_tensor():
    command = [sys.executable, "-c", LATE_THREAD]
    done = subprocess.run(
        command, env=environment("cpu"), capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr[-4000:]


def test_a_module_without_experts_is_refused():
    with pytest.raises(ckreg.ArgumentTypeError, match="Linear has no 3-D weights"):
        ckreg.torch.ExpertParallel(torch.nn.Linear(2, 2))


def test_a_forward_that_would_be_skipped_is_refused():
    class Clamped(Experts):
        def forward(self, *inputs):
            return densely(self, *inputs).clamp(max=100)

    patched = Experts()
    patched.forward = lambda *inputs: densely(patched, *inputs).clamp(max=100)
    for experts in Clamped(), patched:
        with pytest.raises(ckreg.ArgumentTypeError, match="has a forward of its own"):
            ckreg.torch.ExpertParallel(experts)


def test_computed_weights_are_refused():
    experts = torch.nn.utils.parametrizations.weight_norm(Experts(), "down_proj")
    with pytest.raises(ckreg.ArgumentTypeError, match="are computed"):
        ckreg.torch.ExpertParallel(experts)
