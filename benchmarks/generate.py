"""A whole model's speed, memory and error, after `convert` and in transformers' bfloat16."""

import copy
import itertools
import re
import statistics
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

from benchmarks import timing
from ckreg.torch import convert, quantize_experts

PEERS = ["grouped_mm", "eager"]
OURS: dict[str, Callable[[Any], Any]] = {
    "bfloat16": convert,
    "int8": lambda m: convert(m, "int8"),
    "int8, int8 tokens": lambda m: convert(m, "int8", "int8"),
    "fp8": lambda m: convert(m, "fp8"),
    "mxfp4": lambda m: convert(m, "mxfp4"),
    "int4": lambda m: convert(m, "int4"),
    "int4, int8 tokens": lambda m: convert(m, "int4", "int8"),
    "int4 in 32s with zeros": lambda m: convert(m, "int4", block=(1, 32), zeros=True),
    "int4 experts, int8 others": lambda m: convert(quantize_experts(m, "int4"), "int8"),
}
PREFILL, PROMPT, DECODE, ROUNDS = 512, 16, 32, 3


@torch.no_grad()
def main(device: str, name: str, only: str, compiles: bool) -> None:
    transformers.logging.set_verbosity_error()
    floats = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(
        device
    )
    prose = " ".join(topics["objects"].split() + topics["naming"].split())  # Python's reference
    text = transformers.AutoTokenizer.from_pretrained(name)(prose, return_tensors="pt").input_ids
    text = text[:, :PREFILL].to(device)

    models = {f"transformers, {peer}": _sharing(floats, peer) for peer in PEERS}
    for label, change in OURS.items():
        if re.search(only, label):
            models[label] = change(_sharing(floats, "eager"))
    exact = floats(text).logits[0].float()
    # One forward is compiled for each model, and dynamo counts them together.
    with torch._dynamo.config.patch(recompile_limit=8 * len(models)):
        runs = {
            label: _runner(model, text, compiles and "eager" not in label)
            for label, model in models.items()
        }
        turns = [{label: run() for label, run in runs.items()} for _ in range(1 + ROUNDS)][1:]
    speeds = {
        label: [statistics.median(each) for each in zip(*(t[label] for t in turns), strict=True)]
        for label in models
    }
    best = [max(s[i] for label, s in speeds.items() if label not in OURS) for i in (0, 1)]

    print(f"\n{name} on {device}{', with decoding compiled' * compiles}\n")
    speed, quality = "Prefill | Speed-up | Decode | Speed-up", "Logit error | Same next token"
    print(f"| Weights | GB | {speed} | {quality} | Perplexity |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|--:|")
    for label, model in models.items():
        logits, (prefill, decode) = model(text).logits[0].float(), speeds[label]
        size = sum(x.nbytes for x in itertools.chain(model.parameters(), model.buffers()))
        error = ((logits - exact).norm(dim=1) / exact.norm(dim=1)).median()
        same = (logits.argmax(1) == exact.argmax(1)).float().mean()
        perplexity = torch.nn.functional.cross_entropy(logits[:-1], text[0, 1:]).exp()
        speed = f"{prefill:,.0f} | {prefill / best[0]:.2f} | {decode:.1f} | {decode / best[1]:.2f}"
        quality = f"{error:.1%} | {same:.0%} | {perplexity:.1f}"
        print(f"| {label} | {size / 1e9:.2f} | {speed} | {quality} |", flush=True)


def _sharing(model: Any, implementation: str) -> Any:
    """A copy with the same tensors, which `convert` replaces and does not change."""
    other = copy.deepcopy(model, {id(x): x for x in model.parameters()})
    other.set_experts_implementation(implementation)
    return other


def _runner(model: Any, text: torch.Tensor, compiles: bool) -> Callable[[], tuple[float, float]]:
    """Gives the tokens a second of a prefill and of decoding, both within `generate`."""
    options: dict[str, Any] = {}
    if compiles:
        config = transformers.CompileConfig(fullgraph=True)
        config._compile_all_devices = True  # transformers compiles only on accelerators
        options = {"cache_implementation": "static", "compile_config": config}

    def gaps(prompt: torch.Tensor, count: int, **options: Any) -> list[float]:
        timing.wait_until_idle()
        clock = _Clock()
        model.generate(
            prompt,
            max_new_tokens=count,
            min_new_tokens=count,
            do_sample=False,
            streamer=clock,
            **options,
        )
        return [later - earlier for earlier, later in itertools.pairwise(clock.times)]

    def run() -> tuple[float, float]:
        (prefill,), (_, *steps) = gaps(text, 1), gaps(text[:, :PROMPT], 1 + DECODE, **options)
        return text.shape[1] / prefill, 1 / statistics.median(steps)

    return run


class _Clock:
    """A streamer, which gets the prompt and then each token, on the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass
