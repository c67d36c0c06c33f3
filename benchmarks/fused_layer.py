"""Inference through a layer of experts: in one call, in parts, and by transformers."""

import functools
import itertools
import statistics
from collections.abc import Iterator
from typing import Any

import torch
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.granitemoe.modeling_granitemoe import GraniteMoeExperts
from transformers.models.mixtral.modeling_mixtral import MixtralExperts
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import ckreg.torch
from benchmarks import timing
from benchmarks.expert_layer import PEERS, Layer, build, check
from ckreg.torch import _layer

_QWEN = Layer("Qwen3-30B-A3B", Qwen3MoeExperts, 128, 8, 2048, 768, {})
_GPT_OSS = Layer("gpt-oss-20b", GptOssExperts, 32, 4, 2880, 2880, {})
LAYERS = {
    "cpu": [Layer("Granite-1B-A400M", GraniteMoeExperts, 32, 8, 1024, 512, {}), _QWEN, _GPT_OSS],
    "cuda": [_QWEN, _GPT_OSS, Layer("Mixtral-8x7B", MixtralExperts, 8, 2, 4096, 14336, {})],
}
_CPU_CASES = [(1, "even"), (32, "even"), (512, "even"), (512, "skewed")]
CASES = {"cpu": _CPU_CASES, "cuda": [*_CPU_CASES, (4096, "even"), (4096, "skewed")]}
_COLD_BYTES = 2**30  # of weights between two uses of one, so that no cache holds it


@torch.no_grad()
def main(device: str) -> None:
    ckreg.torch.register_transformers()
    torch.manual_seed(0)
    source, copy = torch.ones(2, _COLD_BYTES // 4, device=device)
    moves = {"read": source.sum, "copy": lambda: copy.copy_(source)}
    # On a GPU each is replayed as a graph, which `eager` cannot be, since it reads the routing.
    peers = PEERS if device == "cpu" else ("grouped_mm",)
    names = *peers, "parts", "ckreg"
    print(f"\nA layer of experts on {device} in bfloat16, with no gradient\n")
    headings = " | ".join([*peers, "Parts", "ckreg", "Speed-up", "Over parts"])
    print(f"| Layer | Tokens | Routing | {headings} |")
    print("|---|--:|---|" + "--:|" * (len(names) + 2))
    speed_ups, reading = [], []
    for layer in LAYERS[device]:
        expert_bytes = 6 * layer.hidden * layer.intermediate
        copies = -(-_COLD_BYTES // (expert_bytes * layer.experts))
        modules = [build(layer, device) for _ in range(copies)]
        for tokens, routing in CASES[device]:
            inputs = list(_inputs(layer, modules, tokens, routing, device))
            check({name: functools.partial(_run, name, iter(inputs)) for name in names})
            turns = itertools.cycle(inputs)
            calls = {name: functools.partial(_run, name, turns) for name in names}
            if device != "cpu":
                calls = {name: timing.replayable(call, device) for name, call in calls.items()}
            times = timing.medians(calls | moves if tokens == 1 else calls, device, rounds=7)
            ours, cells = times["ckreg"], " | ".join(f"{times[n] * 1e6:,.0f}" for n in names)
            speed_ups.append(min(times[peer] for peer in peers) / ours)
            ratios = f"{speed_ups[-1]:.2f} | {times['parts'] / ours:.2f}"
            print(f"| {layer.name} | {tokens} | {routing} | {cells} | {ratios} |", flush=True)
            if tokens == 1:
                rate = layer.top_k * expert_bytes / ours
                best = source.nbytes / min(times["read"], times["copy"] / 2)
                reading.append(
                    f"{layer.name} {rate / 1e9:.0f} of {best / 1e9:.0f}, {rate / best:.0%}"
                )
    print(f"\ngeometric mean {statistics.geometric_mean(speed_ups):.2f}")
    print(
        f"One token's weights, in GB/s beside the faster of a sum and a copy: {'; '.join(reading)}"
    )


def _inputs(
    layer: Layer, modules: list[Any], tokens: int, routing: str, device: str
) -> Iterator[Any]:
    """A single token meets each expert of each module in turn."""
    for ids in torch.randperm(layer.experts).view(-1, 1, layer.top_k)[: None if tokens == 1 else 1]:
        for module in modules:
            logits = torch.randn(tokens, layer.experts)
            if routing == "skewed":  # half the tokens choose one expert
                logits[::2, 0] = logits.max() + 0.1
            top = logits.topk(layer.top_k)
            x, weights = torch.randn(tokens, layer.hidden), top.values.softmax(1)
            given = x.bfloat16(), ids if tokens == 1 else top.indices, weights.bfloat16()
            yield module, *(each.to(device) for each in given)


def _run(name: str, turns: Iterator[Any]) -> list[Any]:
    module, *inputs = next(turns)
    module.config._experts_implementation = "ckreg" if name == "parts" else name
    if name != "parts":
        return [module(*inputs)]
    whole, _layer.run = _layer.run, lambda *_: None
    try:
        return [module(*inputs)]
    finally:
        _layer.run = whole
