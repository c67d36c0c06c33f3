"""A whole layer of experts beside transformers' implementations, in microseconds."""

import functools
import itertools
import math
import statistics
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import transformers
from transformers.models.granitemoe.modeling_granitemoe import GraniteMoeExperts
from transformers.models.mixtral.modeling_mixtral import MixtralExperts
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import ckreg.torch
from benchmarks.timing import Launch

PEERS = "grouped_mm", "eager"
_ROUNDS = 5
_TURN = {"cpu": 0.7, "cuda": 0.1}  # seconds; a call that is longer than this is timed alone


class Layer(NamedTuple):
    name: str
    module: Any
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    tokens: dict[str, int]


_GPU_TOKENS = {"decode": 32, "prefill": 4096}
LAYERS = {
    "cpu": [
        Layer(
            "Granite-1B-A400M", GraniteMoeExperts, 32, 8, 1024, 512, {"decode": 4, "prefill": 512}
        )
    ],
    "cuda": [
        Layer("Qwen3-30B-A3B", Qwen3MoeExperts, 128, 8, 2048, 768, _GPU_TOKENS),
        Layer("Mixtral-8x7B", MixtralExperts, 8, 2, 4096, 14336, _GPU_TOKENS),
    ],
}


def main(device: str) -> None:
    ckreg.torch.register_transformers()
    torch.manual_seed(0)
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    print(f"\nA layer of experts on {device} in bfloat16, with {versions}\n")
    print(f"| Layer | Pass | Tokens | {' | '.join(PEERS)} | ckreg | Speed-up |")
    print("|---|---|--:|--:|--:|--:|--:|")
    speed_ups: dict[str, dict[str, list[float]]] = {"forward": {}, "forward and backward": {}}
    for layer in LAYERS[device]:
        experts = build(layer, device)
        for direction, found in speed_ups.items():
            for phase, tokens in layer.tokens.items():
                calls = contestants(layer, experts, tokens, backward=direction != "forward")
                check(calls)
                times = _medians(calls, device)
                speed_up = min(times[peer] for peer in PEERS) / times["ckreg"]
                found.setdefault(layer.name, []).append(speed_up)
                cells = " | ".join(f"{seconds * 1e6:,.0f}" for seconds in times.values())
                row = f"{layer.name} {phase} | {direction} | {tokens} | {cells} | {speed_up:.2f}"
                print(f"| {row} |", flush=True)
    print()
    for direction, found in speed_ups.items():
        means = {name: statistics.geometric_mean(each) for name, each in found.items()}
        means["all"] = statistics.geometric_mean(means.values())
        print(f"{direction}: geometric mean", ", ".join(f"{n} {x:.2f}" for n, x in means.items()))


def build(layer: Layer, device: str) -> Any:
    config = transformers.PreTrainedConfig(
        num_experts=layer.experts,
        num_local_experts=layer.experts,
        hidden_size=layer.hidden,
        intermediate_size=layer.intermediate,
        moe_intermediate_size=layer.intermediate,
        hidden_act="silu",
        swiglu_alpha=1.702,  # these two are gpt-oss's
        swiglu_limit=7.0,
    )
    with torch.device("meta"):
        experts = layer.module(config).to(torch.bfloat16)
    for weight in experts.to_empty(device=device).parameters():
        torch.nn.init.normal_(weight, std=weight.shape[-1] ** -0.5)
    return experts


def contestants(layer: Layer, experts: Any, tokens: int, backward: bool) -> dict[str, Launch]:
    """Each gives the result, or the gradients of the tokens, routing weights and experts."""
    device, dtype = experts.down_proj.device, experts.down_proj.dtype
    x, upstream = (torch.randn(tokens, layer.hidden, dtype=dtype, device=device) for _ in range(2))
    logits, ids = torch.randn(tokens, layer.experts, device=device).topk(layer.top_k)
    # Mixtral's router leaves its weights in float32.
    weights = logits.softmax(1).to(torch.float32 if layer.module is MixtralExperts else dtype)
    leaves = [x.requires_grad_(), weights.requires_grad_(), *experts.parameters()]

    def run(implementation: str) -> list[Any]:
        experts.config._experts_implementation = implementation
        with torch.set_grad_enabled(backward):
            y = experts(x, ids, weights)
        if not backward:
            return [y]
        # A model hands over to autograd's thread once for all of its layers, so leave that out.
        with torch.autograd.set_multithreading_enabled(False):
            y.backward(upstream)
        gradients = [leaf.grad for leaf in leaves]
        for leaf in leaves:
            leaf.grad = None
        return gradients

    return {name: functools.partial(run, name) for name in (*PEERS, "ckreg")}


def check(calls: Mapping[str, Any]) -> None:
    """It also warms them up."""
    ours = calls["ckreg"]()
    for peer in [name for name in calls if name != "ckreg"]:
        for mine, theirs in zip(ours, calls[peer](), strict=True):
            error = ((mine - theirs).norm() / theirs.norm()).item()
            if not error < 0.02:
                raise AssertionError(f"ckreg differs from {peer} by {error:.1%}")


def _medians(calls: Mapping[str, Launch], device: str) -> dict[str, float]:
    """Called from Python several times in a row, as a model's layers are: `eager` reads the routing
    on the host, so it cannot be replayed as a graph. The weights are larger than any cache."""
    turns: dict[str, list[float]] = {name: [] for name in calls}
    for _, (name, call) in itertools.product(range(_ROUNDS), calls.items()):
        seconds = _seconds(call, 1, device)  # which also warms what the last contestant cooled
        if seconds < _TURN[device]:
            seconds = _seconds(call, math.ceil(_TURN[device] / 2 / seconds), device)
        turns[name].append(seconds)
    return {name: statistics.median(times) for name, times in turns.items()}


def _seconds(call: Launch, repeats: int, device: str) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    wait()
    return (time.perf_counter() - start) / repeats
