"""Trains a layer whose experts are sharded over the ranks, on NCCL if each has a GPU, else gloo.

torchrun --standalone --nproc-per-node 2 examples/torch/expert_parallel.py
"""

import os

import torch
from torch import distributed, nn

import ckreg.torch

EXPERTS, TOP_K, HIDDEN, INTERMEDIATE, TOKENS = 8, 2, 64, 128, 256


class Experts(nn.Module):
    """Stored as transformers stores them, so a model's `mlp.experts` would do as well."""

    def __init__(self) -> None:
        super().__init__()
        self.gate_up_proj = nn.Parameter(torch.randn(EXPERTS, 2 * INTERMEDIATE, HIDDEN) / 8)
        self.down_proj = nn.Parameter(torch.randn(EXPERTS, HIDDEN, INTERMEDIATE) / 16)
        self.act_fn = nn.SiLU()


def main() -> None:
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device, backend = torch.device("cuda", int(os.environ["LOCAL_RANK"])), "nccl"
        torch.cuda.set_device(device)
    else:
        device, backend = torch.device("cpu"), "gloo"
    distributed.init_process_group(backend)
    rank, ranks = distributed.get_rank(), distributed.get_world_size()

    torch.manual_seed(0)  # every rank starts from the same layer
    router = nn.Linear(HIDDEN, EXPERTS, bias=False).to(device)
    experts = ckreg.torch.ExpertParallel(Experts()).to(device)
    optimizer = torch.optim.Adam([*router.parameters(), *experts.parameters()], lr=3e-3)

    torch.manual_seed(1 + rank)  # and has tokens of its own
    for step in range(41):
        x = torch.randn(TOKENS, HIDDEN, device=device)
        logits, ids = router(x).topk(TOP_K)
        loss = nn.functional.mse_loss(experts(x, ids, logits.softmax(1)), x.abs()) / ranks
        optimizer.zero_grad()
        loss.backward()
        # An expert's gradient already counts every rank's tokens. The router's does not.
        distributed.all_reduce(router.weight.grad)
        optimizer.step()
        if step % 10 == 0:
            distributed.all_reduce(total := loss.detach())
            if rank == 0:
                print(f"step {step} on {ranks} {backend} rank(s): loss {total:.3f}")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
