"""What a plugin's family gets of ckreg's own: streams, workspaces, quick launches and a rank."""

import msgspec
import numpy as np
import pytest
from sample_plugins import Matmul, factory_of, plugin_of
from support import on, whole

import ckreg


@pytest.fixture
def register():
    registry, names = ckreg.default_factory().registry, []

    def add(family, **row):
        names.append(registry.register(plugin_of(family, **row), family.name).name)
        return registry.plugins[[p.name for p in registry.plugins].index(family.name)].instances[0]

    yield add
    for name in names:
        registry.unregister(name)


def test_a_family_gets_its_workspace_and_the_stream(register, device):
    seen = []

    class Scratch(Matmul):
        def workspace_bytes(self, argument):
            return 3 * argument.e[0].size

        def launch(self, argument):
            seen.append((argument.workspace, argument.stream))

    instance = register(
        Scratch, target="cpu-generic" if device == "cpu" else "sm_80", run_on_hardware=True
    )
    a, b = [on(device, whole((5, 4), np.float32))], [on(device, whole((4, 2), np.float32))]
    streams = [0] * 4
    for _ in range(2):
        ckreg.grouped_gemm(a, b, instance=instance.id)
    plan = instance.plan(ckreg.GroupedGemm(a, b))
    plan()
    if device == "cpu":
        plan()
    else:
        import torch

        with torch.cuda.stream(side := torch.cuda.Stream()):
            plan()
        streams[-1] = side.cuda_stream
    assert [stream for _, stream in seen] == streams
    assert {(w.dtype, w.shape, w.device[:3]) for w, _ in seen} == {("int8", (30,), device[:3])}
    assert seen[2][0].address == seen[3][0].address


def with_rule(register, rule):
    """A family on one of our cores, with a rule of its own that counts how often it is asked."""
    ours = ckreg.default_factory().instances(operation="grouped_gemm", target="cpu-generic")
    ours = next(each for each in ours if each.family == "xdl_grouped")

    class Ruled(type(ours.implementation)):
        name, asked = "ruled", 0

        def is_supported_argument(self, argument):
            Ruled.asked += 1
            if not rule(argument):
                return ckreg.Support.refuse("breaks the added rule")
            return super().is_supported_argument(argument)

        def kernel(self, argument):
            Ruled.asked += 1
            return super().kernel(argument)

    return Ruled, register(Ruled, params=msgspec.to_builtins(ours.params)).id


def test_a_rule_about_sizes_is_asked_once(register):
    family, id = with_rule(register, lambda argument: argument.a[0].shape[0] % 2 == 0)
    b, pool = whole((4, 3), np.float32), whole((400,), np.float32)
    ckreg.grouped_gemm([pool[:24].reshape(6, 4)], [b], instance=id)
    asked = family.asked
    for start in range(0, 320, 4):
        a = pool[start:][:24].reshape(6, 4)
        assert (ckreg.grouped_gemm([a], [b], instance=id)[0] == a @ b).all()
    assert family.asked == asked
    with pytest.raises(ckreg.UnsupportedError, match="added rule"):
        ckreg.grouped_gemm([a[:5]], [b], instance=id)


def test_a_rule_about_addresses_is_asked_of_each_new_one(register):
    family, id = with_rule(register, lambda it: it.a[0].address == it.b[0].address)
    pool = whole((8192,), np.float32)
    a, twin = (pool[start:][:16].reshape(4, 4) for start in (0, 4096))
    ckreg.grouped_gemm([a], [a], instance=id)
    asked = family.asked
    assert (ckreg.grouped_gemm([a], [a], instance=id)[0] == a @ a).all()
    assert family.asked == asked
    for _ in range(2):
        with pytest.raises(ckreg.UnsupportedError, match="added rule"):
            ckreg.grouped_gemm([a], [twin], instance=id)


@pytest.mark.parametrize(
    ("times", "order"),
    [
        ((2, 3), ["first", "unknown", "second"]),
        ((0.1, 0.2), ["first", "unknown", "second"]),
        ((20, 30), ["unknown", "first", "second"]),
    ],
)
def test_a_family_without_an_estimate_follows_the_best(times, order):
    argument = ckreg.GroupedGemm([whole((64, 64), np.float32)], [whole((64, 64), np.float32)])
    guess = ckreg.estimate_seconds(argument, ckreg.Target.named("cpu-generic"))
    families = [
        type(name, (Matmul,), {"name": name, "estimate": lambda *_, x=x: x and x * guess})
        for name, x in zip(["first", "second", "unknown"], [*times, None], strict=True)
    ]
    assert [each.family for each in factory_of(*families).resolve(argument)] == order
