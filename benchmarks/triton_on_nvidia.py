"""Times the AMD instances' source and tiles on an NVIDIA card, beside the native instances.

    python -m benchmarks.triton_on_nvidia

It prints a Markdown table for each family, in microseconds. It says nothing of AMD's cards.
"""

import itertools

import torch

import ckreg
from benchmarks import cases, timing, workloads
from ckreg.cores import TritonParams

_WORKLOADS = (
    *("staircase", "many_small", "few_large"),
    *("qwen3_up_prefill", "qwen3_up_prefill fused", "qwen3_up_decode", "qwen3_up_decode fused"),
    *("bias_permute_m2n3k1", "attention_values", "tensor_times_matrix"),
)


def configurations(factory: ckreg.Factory, kind: str) -> dict[str, ckreg.Instance]:
    """Each distinct row of the AMD targets, moved to this card."""
    moved = {}
    for instance in factory.instances():
        family = instance.implementation
        if isinstance(instance.params, TritonParams) and family.operation.kind == kind:
            here = type(family)(ckreg.Target.named("sm_80"), instance.params)
            moved[instance.id.rpartition("/")[2]] = ckreg.Instance(instance.id, here)
    return moved


def row(case: cases.Case, instances: dict[str, ckreg.Instance]) -> list[str]:
    launches = {}
    for name, instance in instances.items():
        if instance.is_supported_argument(case.argument):
            launches[name] = timing.replayable(instance.plan(case.argument), "cuda")
            case.check(instance.id, launches[name])
    seconds = timing.medians(launches, "cuda")
    return [f"{seconds[name] * 1e6:.0f}" if name in seconds else "refuses" for name in instances]


def main() -> None:
    factory = ckreg.Factory()
    print(torch.cuda.get_device_name())
    chosen = (each for each in workloads.standard("cuda") if each.name in _WORKLOADS)
    for _, alike in itertools.groupby(chosen, type):
        for index, workload in enumerate(alike):
            case = cases.make_case(workload, "cuda")
            instances = {"native": factory.select(case.argument)}
            instances |= configurations(factory, case.argument.kind)
            if not index:
                print(f"\n| {case.argument.kind} | {' | '.join(instances)} |")
                print(f"|---{'|--:' * len(instances)}|")
            print(f"| {workload.name} | {' | '.join(row(case, instances))} |", flush=True)


if __name__ == "__main__":
    main()
