"""A layer of experts in each quantized format, beside our own bfloat16."""

import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

import ckreg
from benchmarks import timing


class Layer(NamedTuple):
    name: str
    experts: int
    top_k: int
    hidden: int
    intermediate: int


class Variant(NamedTuple):
    format: str
    block: tuple[int, int] | None = None
    zeros: bool = False
    activations: str | None = None

    def __str__(self) -> str:
        groups = f", groups of {self.block[1]}" if self.block else ""
        tokens = f", {self.activations} tokens" if self.activations else ""
        return f"{self.format}{groups}{', zeros' * self.zeros}{tokens}"


LAYERS = {
    "cpu": Layer("Granite-1B-A400M", 32, 8, 1024, 512),
    "cuda": Layer("Qwen3-30B-A3B", 128, 8, 2048, 768),
}
TOKENS = 1, 32, 512
_UNROUNDED = [
    Variant("int8"),
    Variant("fp8"),
    Variant("mxfp4"),
    Variant("int4", (1, 128)),
    Variant("int4", (1, 128), zeros=True),
    Variant("int4", (1, 32)),
]
VARIANTS = {
    "cpu": _UNROUNDED + [v._replace(activations="int8") for v in _UNROUNDED if v.format != "fp8"],
    "cuda": [*_UNROUNDED, Variant("fp8", activations="fp8")],
}
_COLD_BYTES = 2**28  # of weights between two uses of one on a CPU. A GPU's cache is flushed


@torch.no_grad()
def main(device: str, only: str) -> None:
    torch.manual_seed(0)
    layer = LAYERS[device]
    sizes = (2 * layer.intermediate, layer.hidden), (layer.hidden, layer.intermediate)
    weights = [
        (torch.randn(layer.experts, n, k, device=device) / k**0.5).bfloat16() for n, k in sizes
    ]
    batches = {tokens: _batches(layer, tokens, device) for tokens in TOKENS}
    print(f"\nOne layer of {layer.name} on {device}, with random weights and bfloat16 tokens.")
    print("Times are in µs, with the speed-up over bfloat16 in the same turns.\n")
    counts = " | ".join(f"{tokens} token{'s' * (tokens > 1)}" for tokens in TOKENS)
    print(f"| Weights | MB | Error | {counts} |")
    print("|---|--:|--:|" + "--:|" * len(TOKENS))

    plain = _copies(weights, device)
    times = [
        timing.medians({"": _launch(plain, b, None, device)}, device) for b in batches.values()
    ]
    cells = " | ".join(f"{each[''] * 1e6:,.0f}" for each in times)
    print(f"| bfloat16 | {_bytes(weights) / 1e6:,.0f} | | {cells} |", flush=True)
    sample = batches[TOKENS[-1]][0]
    expected = _run(plain[0], sample, None).float()

    for variant in VARIANTS[device]:
        if not re.search(only, str(variant)):
            continue
        format, block, zeros, activations = variant
        copies = _copies([ckreg.quantize(w, format, block, zeros=zeros) for w in weights], device)
        error = (_run(copies[0], sample, activations) - expected).norm() / expected.norm()
        row = [str(variant), f"{_bytes(copies[0]) / 1e6:,.0f}", f"{error:.1%}"]
        for inputs in batches.values():
            launches = {
                "bfloat16": _launch(plain, inputs, None, device),
                "quantized": _launch(copies, inputs, activations, device),
            }
            before, after = timing.medians(launches, device).values()
            row.append(f"{after * 1e6:,.0f} ({before / after:.2f})")
        print(f"| {' | '.join(row)} |", flush=True)


def _bytes(weights: list[Any]) -> int:
    return sum(weight.nbytes for weight in weights)


def _copies(weights: list[Any], device: str) -> list[list[Any]]:
    """Each as [E,K,N]."""

    def copy(weight: Any) -> Any:
        if not isinstance(weight, ckreg.Quantized):
            return weight.clone()
        zeros = None if weight.zeros is None else weight.zeros.clone()
        members = weight.values.clone(), weight.scales.clone(), zeros
        return ckreg.Quantized(weight.format, *members, weight.block)

    more = _COLD_BYTES // _bytes(weights) if device == "cpu" else 0
    copies = [weights, *([*map(copy, weights)] for _ in range(more))]
    return [[weight.mT for weight in each] for each in copies]


def _batches(layer: Layer, tokens: int, device: str) -> list[tuple[Any, ...]]:
    """Single tokens meet each expert in turn."""
    logits, ids = torch.randn(tokens, layer.experts, device=device).topk(layer.top_k)
    x = torch.randn(tokens, layer.hidden, device=device).bfloat16()
    turns = torch.randperm(layer.experts, device=device).view(-1, 1, layer.top_k)
    return [(x, each, logits.softmax(1)) for each in (turns if tokens == 1 else [ids])]


def _run(weights: list[Any], batch: tuple[Any, ...], activations: str | None) -> Any:
    (up, down), (x, ids, routing) = weights, batch
    return ckreg.expert_layer(x, up, down, ids, routing, activations=activations)


def _launch(
    copies: list[list[Any]], batches: list[tuple[Any, ...]], activations: str | None, device: str
) -> timing.Launch:
    turns: Iterator[Any] = itertools.cycle(
        functools.partial(_run, weights, batch, activations)
        for batch in batches
        for weights in copies
    )
    return timing.replayable(lambda: next(turns)(), device)
