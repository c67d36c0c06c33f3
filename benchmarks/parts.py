"""Times ckreg beside its peers, and prints Markdown tables in microseconds."""

import argparse
import dataclasses
import functools
import json
import re
from pathlib import Path

import torch

from benchmarks import (
    choice,
    cliffs,
    contest,
    everyday,
    formats,
    fusion,
    host_time,
    science,
    threads,
    timing,
    workloads,
)

_PARTS = {
    "standard": "the workloads of each family",
    "everyday": "everyday products in every dtype",
    "complex": "the everyday contractions in complex numbers",
    "einsum": "a first call, a quantum circuit and a coupled-cluster run",
    "cliffs": "the worst of many seeded random problems",
    "random": "a seeded set of other sizes",
    "scaling": "ten times the groups, and ten times the rows",
    "fusion": "a prefill with and without a bias and GELU",
    "choice": "the untuned choice beside the best instance",
    "host": "the host's time for one call",
    "threads": "a product on the CPU beside other threads and processes",
    "layer": "a whole layer of experts beside transformers'",
    "fused": "that layer in one call, beside its parts and the memory's speed",
    "formats": "a layer of experts in each quantized format, beside bfloat16",
    "generate": "a pretrained model's tokens a second in each format; only if it is named",
}


def main(arguments: list[str]) -> None:
    options = _options(arguments)
    here = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    records = []
    for device in [options.device] if options.device else here:
        name = "CPU" if device == "cpu" else torch.cuda.get_device_name()
        sets = {
            "standard": workloads.standard(device),
            "random": workloads.random_set(device, seed=options.seed),
            "scaling": workloads.scaling(device),
        }
        for part in options.parts or [each for each in _PARTS if each != "generate"]:
            if part in sets:
                results = _contests(part, sets[part], device, options)
                records += [
                    {"device": name, "part": part, **dataclasses.asdict(each)} for each in results
                ]
            elif part == "everyday":
                everyday.main(device, everyday.workloads(device), options.only, options.instances)
            elif part == "complex":
                listed = everyday.contractions(device, ["complex64", "complex128"])
                everyday.main(device, listed, options.only, options.instances)
            elif part == "einsum":
                science.main(device, options.only)
            elif part == "cliffs":
                cliffs.main(device, options.seed, options.count, options.only, options.instances)
            elif part == "formats":
                formats.main(device, options.only)
            elif part == "fusion":
                fusion.main(device)
            elif part == "choice":
                choice.main(device, options.seed)
            elif part == "host":
                host_time.main(device)
            elif part == "threads":
                if device == "cpu":
                    threads.main()
            elif part == "fused":
                from benchmarks import fused_layer  # only these last parts need transformers

                fused_layer.main(device)
            elif part == "generate":
                from benchmarks import generate

                generate.main(device, options.model, options.only, options.compile)
            else:
                from benchmarks import expert_layer

                expert_layer.main(device)
            if options.json:
                options.json.write_text(json.dumps(records), "utf-8")


def _options(arguments: list[str]) -> argparse.Namespace:
    others = "`python -m benchmarks measure` and `fit` refit the cost models."
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__, epilog=others)
    listed = "; ".join(f"{name}: {meaning}" for name, meaning in _PARTS.items())
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"by default all. {listed}")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="by default, each that is here")
    parser.add_argument("--only", default="", metavar="REGEX", help="of the workloads' names")
    parser.add_argument(
        "--seed", type=int, default=workloads.HELD_OUT_SEED, help="tune and fit on others"
    )
    parser.add_argument("--count", type=int, default=200, help="of problems, for cliffs")
    parser.add_argument("--instances", action="store_true", help="time each supporting instance")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument(
        "--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="for generate"
    )
    parser.add_argument("--compile", action="store_true", help="generate's decoding")
    parser.add_argument("--json", type=Path, metavar="FILE", help="keep the workloads' times")
    options = parser.parse_args(arguments)
    if unknown := [part for part in options.parts if part not in _PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; choose from {', '.join(_PARTS)}")
    return options


_ceilings = functools.cache(timing.ceilings)


def _contests(
    part: str, chosen: list[workloads.Workload], device: str, options: argparse.Namespace
) -> list[contest.Result]:
    flops, bandwidth = ceilings = _ceilings(device)
    print(f"\n{part} on {device}: {flops / 1e12:.3g} TFLOP/s, {bandwidth / 1e9:.0f} GB/s\n")
    print(contest.HEADING)
    results = []
    for workload in chosen:
        if re.search(options.only, workload.name):
            results.append(
                contest.contest(workload, device, ceilings, not options.no_peers, options.instances)
            )
            print(contest.row(results[-1]), flush=True)
    if results and not options.no_peers:
        print(f"\n{contest.summary(results)}")
    return results
