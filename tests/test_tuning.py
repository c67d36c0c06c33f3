"""Ranking, where a choice comes from, and tuning."""

import time

import numpy as np
import pytest
from sample_plugins import Matmul, factory_of, plugin_of
from support import assert_equal, factory, on, whole, wide

import ckreg
from ckreg.contracts import _sampling
from ckreg.contracts._estimate import estimate_seconds
from ckreg.contracts._targets import TARGETS, card_for
from ckreg.tuning._bench import Bench
from ckreg.tuning._scratch import scratch
from ckreg.tuning._store import user_store

pytestmark = [pytest.mark.usefixtures("store"), pytest.mark.filterwarnings("error::RuntimeWarning")]


def family(name, estimate=None, sleep=0.0, **members):
    def launch(self, argument):
        self.launches.append(argument)
        time.sleep(sleep)
        Matmul.launch(self, argument)

    own = {"name": name, "launch": launch, "launches": [], "estimate": lambda *_: estimate}
    return type(name, (Matmul,), own | members)


def product(m=24, n=16, k=8, device="cpu", **options):
    a, b = (on(device, whole(shape, np.float32)) for shape in ((m, k), (k, n)))
    return ckreg.GroupedGemm([a], [b], **options)


def chosen(factory, argument, **options):
    instance, choice = factory.explain(argument, **options)[0]
    return instance.family, choice.source


def test_an_instance_is_not_timed_beside_the_threads_of_the_last(monkeypatch):
    bench, started = Bench(lambda: scratch(product(128, 128, 128))), []
    spinning_ends = time.monotonic() + 0.06
    monkeypatch.setattr(time, "process_time", lambda: min(time.monotonic(), spinning_ends))
    bench.seconds(lambda: started.append(time.monotonic()), 0, 1)
    assert started[0] >= spinning_ends


def test_the_generic_model_counts_waste_waves_and_bytes():
    def seconds(m, tile, n=4096, k=4096, **options):
        a, b = np.broadcast_to(np.float16(0), (m, k)), np.broadcast_to(np.float16(0), (k, n))
        argument = ckreg.GroupedGemm([a], [b], **options)
        return estimate_seconds(argument, ckreg.Target.named("sm_90a"), tile, 0.8)

    small, large = (16, 64, 64), (128, 256, 64)
    assert seconds(16, small) < seconds(16, large)
    assert seconds(8192, large) < seconds(8192, small)
    wave = 128 * card_for(ckreg.Target.named("sm_90a"), "cpu").multiprocessors
    assert seconds(wave + 128, large, n=256) > 1.3 * seconds(wave, large, n=256)
    assert seconds(128, large, n=256, k_batch=8) < seconds(128, large, n=256)
    assert seconds(1, (1, 1, 1), n=2**18) > 2**18 * 4096 * 2 / 3.5e12


@pytest.mark.parametrize("target", TARGETS.values(), ids=str)
def test_the_generic_model_knows_every_target(target):
    assert 0 < estimate_seconds(product(), target) < estimate_seconds(product(k=512), target)


def test_families_without_an_estimate_are_ranked_by_their_tiles():
    class Tiled(Matmul):
        class Params(ckreg.Params, frozen=True):
            tile_m: int
            tile_n: int

    registry = ckreg.Registry(only=[])
    rows = {"name": "{tile_m}", "params": {"tile_m": [4, 256], "tile_n": 64}}
    registry.register(plugin_of(Tiled, **rows), "tiled")
    for m, best in (4, 4), (1024, 256):
        assert ckreg.Factory(registry).select(product(m, 512, 512)).params.tile_m == best


@pytest.mark.parametrize("estimate", [float("nan"), -1.0, "soon"])
def test_a_broken_estimate_gets_the_generic_one(estimate):
    ranking = factory_of(family("broken", estimate), family("quick", 1e-9), family("slow", 9.0))
    assert [each.family for each in ranking.resolve(product())] == ["quick", "broken", "slow"]


def test_explain_says_where_the_choice_came_from(write):
    both = factory_of(family("boastful", 1e-9, sleep=0.02), family("modest", 1e-3))
    argument = product()
    assert chosen(both, argument) == ("boastful", "estimated")
    assert both.tune(argument).family == "modest"
    assert chosen(both, argument) == ("modest", "tuned")
    assert chosen(both, argument, instance="boastful/cpu-generic/only") == ("boastful", "pinned")
    ordered = ckreg.Factory(both.registry, catalog=write("instances: [boastful, modest]"))
    assert chosen(ordered, argument) == ("boastful", "pinned")


def test_explain_says_when_only_a_catch_all_is_left():
    def aligned(self, argument):
        return ckreg.Support(argument.a[0].strides[0] % 4 == 0, "rows must be aligned")

    both = factory_of(family("any", 1e-9), family("choosy", 1.0, is_supported_argument=aligned))
    assert not both.explain(product(k=8))[0][1].fell_to_catch_all
    assert both.explain(product(k=7))[0][1].fell_to_catch_all


@pytest.mark.parametrize(
    ("m", "target", "fell"),
    [
        (64, "sm_90a", False),
        (63, "sm_90a", True),
        (63, None, False),  # the instances that refuse differ only in their dtype
    ],
)
def test_falling_to_a_first_party_catch_all(m, target, fell):
    argument = ckreg.GroupedGemm([whole((64, m)).T], [whole((64, 64))])
    assert factory().explain(argument, target)[0][1].fell_to_catch_all == fell


def half_the_rows(self, a, b, e, k_batch):
    e[: len(e) // 2] = a[: len(e) // 2] @ b


def one_element_unwritten(self, a, b, e, k_batch):
    kept = e[1, 1]
    e[...] = a @ b
    e[1, 1] = kept


def one_tile_wrong(self, a, b, e, k_batch):
    e[...] = a @ b
    e[64:96, 32:64] = 0


def spoils_its_input(self, a, b, e, k_batch):
    e[...] = a @ b
    a[3, 3] = np.nan


def writes_past_its_result(self, a, b, e, k_batch):
    e[...] = a @ b
    np.lib.stride_tricks.as_strided(e, [e.size + 1], [e.itemsize])[-1] = 0


def reads_past_an_input(self, a, b, e, k_batch):
    e[...] = a @ b + 0 * np.lib.stride_tricks.as_strided(a, [a.size + 1], [a.itemsize])[-1]


def raises(self, a, b, e, k_batch):
    raise ZeroDivisionError


@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize(
    "members",
    [
        *({"multiply": f} for f in (half_the_rows, one_element_unwritten, one_tile_wrong)),
        *({"multiply": f} for f in (spoils_its_input, raises)),
        *({"multiply": f} for f in (writes_past_its_result, reads_past_an_input)),
        {"prepare": lambda *_: lambda: None},
    ],
    ids=lambda members: next(iter(members.values())).__name__,
)
def test_a_faster_wrong_instance_is_disqualified(monkeypatch, members, sampled):
    if sampled:
        monkeypatch.setattr(_sampling, "_MOST_FLOPS", 0)
    both = factory_of(family("wrong", 1e-9, **members), family("right", 1e-3, sleep=0.002))
    a = np.zeros((200, 8), np.float32)  # on which most of them would look right
    argument = ckreg.GroupedGemm([a], [np.zeros((8, 150), np.float32)])
    with pytest.warns(RuntimeWarning, match="disqualified wrong/cpu-generic/only"):
        assert both.tune(argument, budget=0).family == "right"
    assert chosen(both, argument) == ("right", "tuned")
    assert not a.any()


def test_nothing_is_stored_when_nothing_is_right(store):
    with pytest.raises(ckreg.UnsupportedError, match=r"wrong/cpu-generic/only: out\[0\]\[12, 0\]"):
        factory_of(family("wrong", multiply=half_the_rows)).tune(product())
    assert not store.exists()


def test_tuning_in_place_leaves_the_arrays_alone(device):
    shapes = (48, 64), (3, 64, 32), (48, 32)
    x, w, d = (on(device, whole(shape)) for shape in shapes)
    options = {"ds": [d], "epilogue": ["add"], "out": d}
    for argument in (
        ckreg.GroupedGemmFixedNK(x, w, on(device, np.array([8, 8, 40])), **options),
        ckreg.GroupedGemmFixedNK(x, w, [8, 8, 40], **options),
        ckreg.Contraction("mk,kn", x, w[1], **options),
        ckreg.GroupedGemm(
            [x, x[:0]], list(w[:2]), ds=[[d, d[:0]]], epilogue=["add"], out=[d, d[:0]]
        ),
    ):
        assert factory().tune(argument, 0.3) is factory().select(argument)
        assert factory().explain(argument)[0][1].source == "tuned"
    for array, shape in zip((x, w, d), shapes, strict=True):
        assert_equal(array, whole(shape))


@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize("kind", ["grouped_gemm", "grouped_gemm_fixed_nk", "contraction"])
def test_right_instances_pass_on_stand_ins_for_odd_problems(monkeypatch, device, kind, sampled):
    from ckreg.checking._samples import samples

    if sampled:
        monkeypatch.setattr(_sampling, "_MOST_FLOPS", -1)
    for problem, _ in zip(samples(factory().registry.operations[kind], 6), range(20), strict=False):
        argument = problem.bind(device)
        bench = Bench(lambda argument=argument: scratch(argument))
        assert bench.verify(factory().select(argument)).fault is None, problem.to_yaml()
        pairs = zip(
            argument.inputs + argument.outputs,
            bench.argument.inputs + bench.argument.outputs,
            strict=True,
        )
        for own, copy in (pair for pair in pairs if pair[0].size):
            assert (own.strides, own.address % 256) == (copy.strides, copy.address % 256)
            assert own.address != copy.address


def test_the_budget_goes_to_the_untuned_choice_and_the_last_winner():
    families = [family("first", 1e-6, sleep=0.02), family("second", 2e-6), family("hopeless", 1e3)]
    ranking, argument = factory_of(*families), product()
    assert ranking.tune(argument, budget=0).family == "first"
    assert not families[1].launches
    assert ranking.tune(argument, budget=60).family == "second"
    assert ranking.tune(argument, budget=0).family == "second"
    assert not families[2].launches


@pytest.mark.parametrize("budget", [-1, float("nan"), "10s", None])
def test_a_budget_is_seconds(budget):
    with pytest.raises(ckreg.ArgumentError, match="budget is"):
        factory().tune(product(), budget)


def test_nothing_tunes_unasked(store):
    ckreg.grouped_gemm([whole((4, 4))], [whole((4, 4))])
    factory().plan(product())()
    assert not store.parent.exists()


def test_a_one_call_function_follows_tuning_and_clearing():
    boastful = family("boastful", 0.0, sleep=0.02)
    registry, argument = ckreg.default_factory().registry, product()
    a, b = argument.a[0].array, argument.b[0].array

    def boasts():
        boastful.launches.clear()
        assert_equal(ckreg.grouped_gemm([a], [b])[0], wide(a) @ wide(b))
        return bool(boastful.launches)

    registry.register(plugin_of(boastful), "boastful")
    try:
        assert boasts()
        ckreg.Factory(registry).tune(argument)
        assert not boasts()
        user_store().clear()
        assert boasts()
    finally:
        registry.unregister("boastful")


def test_a_stale_or_unsupported_entry_is_a_miss():
    def even(self, argument):
        return ckreg.Support(argument.a[0].shape[0] % 2 == 0, "M must be even")

    both = factory_of(family("usual", 1e-9, sleep=0.02))
    plugin = plugin_of(family("even", 1e-3, is_supported_argument=even))
    both.registry.register(plugin, "even")
    both.tune(product(m=24))
    assert chosen(both, product(m=30)) == ("even", "tuned")
    for other in product(m=25), product(m=34), product(n=32), product(k_batch=2):
        assert chosen(both, other) == ("usual", "estimated")
    both.registry.unregister("even")
    assert chosen(both, product()) == ("usual", "estimated")
    plugin.__version__ = "2.0"
    both.registry.register(plugin, "even")
    assert chosen(both, product()) == ("usual", "estimated")


def test_a_plugins_own_operation_is_tuned_on_its_own_values():
    class Take(ckreg.Argument):
        kind = "take"

        def __init__(self, x, index):
            x, index = ckreg.view("x", x), ckreg.view("index", index)
            super().__init__(
                [x, index], [ckreg.Tensor.contiguous("y", x.dtype, index.shape, "cpu")]
            )

        def reference(self):
            return [wide(self.inputs[0].numpy())[self.inputs[1].numpy()]]

    def taker(name, estimate, shift):
        def launch(self, argument):
            argument.outputs[0].numpy()[...] = argument.reference()[0] + shift

        accept = {"is_supported_argument": lambda *_: ckreg.Support()}
        return family(name, estimate, operation=Take, launch=launch, **accept)

    both = factory_of(taker("wrong", 1e-9, 1), taker("right", None, 0))
    with pytest.warns(RuntimeWarning, match="disqualified wrong"):
        both.tune(Take(whole((9,)), np.array([8, 0, 3])))
    assert chosen(both, Take(whole((9,)), np.array([1, 1, 1]))) == ("right", "tuned")
    assert chosen(both, Take(whole((9,)), np.array([1, 1]))) == ("wrong", "estimated")


@pytest.mark.gpu
def test_a_large_layer_is_tuned_and_then_captured(torch):
    x = torch.randn(2048, 1024, dtype=torch.bfloat16, device="cuda")
    w = torch.randn(8, 2048, 1024, dtype=torch.bfloat16, device="cuda").mT
    offsets = torch.arange(1, 9, dtype=torch.int32, device="cuda") * 256
    argument = ckreg.GroupedGemmFixedNK(x, w, offsets)
    expected = factory().tune(argument, 3).launch(argument)
    assert [entry.device for entry in user_store().entries()] == [torch.cuda.get_device_name()]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        with pytest.raises(ckreg.ArgumentError, match="being captured"):
            factory().tune(argument)
        result = ckreg.grouped_gemm_fixed_nk(x, w, offsets)
    graph.replay()
    assert torch.equal(result, expected)
