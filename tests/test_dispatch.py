"""What a Python family may declare, and what happens when its workspace does not fit."""

import collections
import json
import math

import numpy as np
import pytest
from sample_plugins import Matmul, factory_of, plugin_of, source_of
from support import assert_equal, whole

import ckreg
from ckreg import _api

A, B = whole((5, 8), np.float32), whole((8, 6), np.float32)
TOO_MUCH = 2**60


def family(name, seconds, workspace=0, **members):
    rules = {"estimate": lambda *_: seconds, "workspace_bytes": lambda *_: workspace}
    return type(name, (Matmul,), {"name": name, **rules, **members})


def noting(ran):
    def launch(self, argument):
        ran.append(self.name)
        Matmul.launch(self, argument)

    return launch


@pytest.fixture
def default(monkeypatch):
    """Makes a factory that of the one-call functions."""
    monkeypatch.setattr(_api, "_remembered", None)
    return lambda factory: monkeypatch.setattr(_api, "default_factory", lambda: factory)


@pytest.mark.parametrize("by_shape", [False, True])
def test_rules_by_shape_are_asked_once_for_near_rows(default, by_shape):
    asked = collections.Counter()

    class Experts(ckreg.Family):
        name, operation, rules_by_shape = "experts", ckreg.GroupedGemmFixedNK, by_shape

        def is_supported_argument(self, argument):
            return ckreg.Support()

        def estimate(self, argument):
            asked["estimate"] += 1
            return 1.0

        def workspace_bytes(self, argument):
            return 4 * argument.e.size

        def launch(self, argument):
            sums = argument.workspace.numpy().view(np.float32).reshape(argument.e.shape)
            np.matmul(argument.a[0].numpy(), argument.b[0].numpy()[0], out=sums)
            argument.e.numpy()[...] = sums

    default(factory_of(Experts))
    x = whole((256, 8), np.float32)
    for rows in [*range(241, 257)] * 2:
        assert_equal(ckreg.grouped_gemm_fixed_nk(x[:rows], B[None], [rows]), x[:rows] @ B)
    assert asked["estimate"] == (1 if by_shape else 32)


def test_each_row_may_have_its_own_operation():
    class Either(ckreg.Family):
        name = "either"
        is_supported_argument, launch = Matmul.is_supported_argument, Matmul.launch

        class Params(ckreg.Params, frozen=True):
            known: bool

        def __init__(self, target, params):
            super().__init__(target, params)
            self.operation = ckreg.GroupedGemm if params.known else "gemm"

    registry = ckreg.Registry(only=[])
    with pytest.raises(ckreg.PluginError, match=r"Either\.operation must be a subclass"):
        registry.register(plugin_of(Either, params={"known": False}), "either")
    registry.register(plugin_of(Either, params={"known": True}), "either")
    assert ckreg.Factory(registry).select(ckreg.GroupedGemm([A], [B])).family == "either"


def test_tuning_does_not_promote_a_last_resort(store):
    seconds = {"fickle": 1e-9}
    fickle = family("fickle", 0, estimate=lambda *_: seconds["fickle"])
    argument = ckreg.GroupedGemm([A], [B])
    assert factory_of(fickle).tune(argument, 0).family == "fickle"
    both = factory_of(fickle, family("steady", 1.0))
    assert both.explain(argument)[0][1].source == "tuned"
    seconds["fickle"] = math.inf
    assert [each.family for each in both.resolve(argument)] == ["steady", "fickle"]
    ran = []
    both.instances()[0].implementation.launch = ran.append
    assert both.tune(argument, 1).family == "steady"
    assert not ran


def test_explain_shows_the_workspace(cli, install, write):
    silent = family("silent", 3, workspace_bytes=lambda _, argument: argument.a[0].numpy().size)
    factory = factory_of(family("lean", 1), family("roomy", 2, 4096), silent)
    problem = ckreg.problems.GroupedGemmProblem(dtype="float32", m=5, n=8, k=12)
    assert [choice.workspace_bytes for _, choice in factory.explain(problem)] == [0, 4096, None]

    install("roomy", source_of("roomy", "def workspace_bytes(self, argument): return 2_500_000"))
    file = write(problem.to_yaml())
    rows = json.loads(cli("resolve", file, "--json")[1])
    sizes = {row["family"]: row["workspace_bytes"] for row in rows if row["target"][:3] == "cpu"}
    assert sizes["roomy"] == 2_500_000 and sizes["xdl_grouped"] is not None
    lines = cli("resolve", file, "--explain")[1].splitlines()
    assert next(line for line in lines if " roomy/" in line).endswith("2.5 MB")


@pytest.mark.parametrize("by_shape", [False, True])
def test_the_next_best_that_needs_less_runs(default, by_shape):
    ran = []
    sizes = {"first": TOO_MUCH, "greedier": 2 * TOO_MUCH, "second": TOO_MUCH // 2, "third": 64}
    members = {"launch": noting(ran), "rules_by_shape": by_shape}
    families = [family(name, i, size, **members) for i, (name, size) in enumerate(sizes.items())]
    default(factory := factory_of(*families, family("last", 9, **members)))
    for _ in range(2):
        assert_equal(ckreg.grouped_gemm([A], [B])[0], A @ B)
    assert_equal(factory.plan(ckreg.GroupedGemm([A], [B]))()[0], A @ B)
    assert ran == ["third"] * 3


def test_a_remembered_launch_yields_only_while_memory_is_short(default):
    ran, sizes = [], iter([64, TOO_MUCH, TOO_MUCH, 64])
    best = family("best", 1, launch=noting(ran), workspace_bytes=lambda *_: next(sizes))
    default(factory_of(best, family("lean", 2, launch=noting(ran))))
    for _ in range(3):
        assert_equal(ckreg.grouped_gemm([A], [B])[0], A @ B)
    assert ran == ["best", "lean", "best"]


def test_a_pinned_instance_does_not_yield(default, write):
    factory = factory_of(family("greedy", 1, TOO_MUCH), family("lean", 2))
    pinned = {"instance": "greedy/cpu-generic/only"}
    ordered = ckreg.Factory(factory.registry, catalog=write("instances: [greedy, lean]"))
    for each, options in (factory, pinned), (ordered, {}):
        default(each)
        with pytest.raises(ckreg.OutOfMemoryError, match="the workspace"):
            ckreg.grouped_gemm([A], [B], **options)
        with pytest.raises(ckreg.OutOfMemoryError, match="the workspace"):
            each.plan(ckreg.GroupedGemm([A], [B]), **options)
