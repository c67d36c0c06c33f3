"""The expert layer's meaning, on every instance. test_promise.py adds its random problems."""

import math

import numpy as np
import pytest
from msgspec.structs import replace
from support import (
    ROOT,
    assert_equal,
    assert_right,
    bfloat16,
    factory,
    for_each_instance,
    on,
    own_factory,
    run_alone,
    whole,
    wide,
)

import ckreg
from ckreg.checking._verify import Expected
from ckreg.problems import ExpertLayerProblem

GPT_OSS = "gated", "silu", "interleaved", "clamp", 7, "alpha", 1.702, "shift", 1


def layer(tokens=9, top_k=3, experts=5, hidden=24, intermediate=20, dtype=np.float32, gated=True):
    random = np.random.default_rng(0)
    shapes = {
        "x": (tokens, hidden),
        "up": (experts, hidden, intermediate * (1 + gated)),
        "down": (experts, intermediate, hidden),
        "up_bias": (experts, intermediate * (1 + gated)),
        "down_bias": (experts, hidden),
    }
    arrays = {name: random.normal(size=shape).astype(dtype) for name, shape in shapes.items()}
    ids = random.integers(0, experts, (tokens, top_k))
    return arrays | {"ids": ids, "weights": random.random((tokens, top_k), np.float32)}


def described(device="cpu", activation=("gated", "silu", "halves"), **arrays):
    return ckreg.ExpertLayer(**{k: on(device, v) for k, v in arrays.items()}, activation=activation)


def by_the_formula(function, x, up, down, ids, weights, up_bias, down_bias):
    y = np.zeros(x.shape)
    for (t, j), e in np.ndenumerate(ids):
        if 0 <= e < len(up):
            hidden = function(wide(x[t]) @ wide(up[e]) + wide(up_bias[e]))
            y[t] += float(weights[t, j]) * (hidden @ wide(down[e]) + wide(down_bias[e]))
    return y


def swish(x, alpha=1):
    return x / (1 + np.exp(-alpha * x))


def halves(function):
    return lambda row: function(*np.split(row, 2))


ACTIVATIONS = {
    "relu": lambda x: x.clip(0),
    ("relu", "square"): lambda x: x.clip(0) ** 2,
    ("silu", "alpha", 1.702): lambda x: swish(x, 1.702),
    ("gated", "silu", "halves"): halves(lambda g, u: swish(g) * u),
    ("gated", "relu", "interleaved"): lambda x: x[::2].clip(0) * x[1::2],
    GPT_OSS: lambda x: swish(x[::2].clip(None, 7), 1.702) * (x[1::2].clip(-7, 7) + 1),
    ("gated", "silu", "halves", "clamp", 2): halves(
        lambda g, u: swish(g.clip(None, 2)) * u.clip(-2, 2)
    ),
    ("gated", "silu", "halves", "clamp_after", 2): halves(
        lambda g, u: swish(g).clip(None, 2) * u.clip(-2, 2)
    ),
    ("gated", "silu", "halves", "softcap", 4, 25): halves(
        lambda g, u: 4 * np.tanh(g / 4) / (1 + np.exp(-g)) * 25 * np.tanh(u / 25)
    ),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_the_reference_and_every_instance_follow_the_formula(device, activation, dtype):
    arrays = layer(dtype=dtype, gated=activation[0] == "gated")
    expected = by_the_formula(ACTIVATIONS[activation], **arrays)
    argument = described(device, activation, **arrays)
    assert np.allclose(argument.reference()[0], expected, rtol=1e-12, atol=1e-11)

    @for_each_instance(argument)
    def _(instance):
        error = abs(wide(instance.launch(argument)) - expected).max()
        assert error < 16 * np.finfo(dtype).eps * abs(expected).max()


def test_a_softcap_keeps_the_digits_of_small_values(device):
    values = np.float32(1.5) ** np.arange(-40, 12, dtype=np.float32)[:, None]
    arrays = {
        "x": np.hstack([np.ones_like(values), values]),
        "up": np.eye(2, dtype=np.float32)[None],
        "down": np.ones((1, 1, 2), np.float32),
        "ids": np.zeros(values.shape, np.int32),
        "weights": np.ones_like(values),
    }
    argument = described(device, ("gated", "silu", "halves", "softcap", 4, 25), **arrays)

    @for_each_instance(argument)
    def _(instance):
        assert np.allclose(wide(instance.launch(argument)), argument.reference()[0], 1e-6, 0)


@pytest.mark.parametrize("activation", [("gated", "silu", "halves"), GPT_OSS], ids=str)
@pytest.mark.parametrize("dtype", [bfloat16, np.float16, np.float32])
@pytest.mark.parametrize("tokens", [4, 150])
def test_bad_routing_and_nan_cost_no_one_else(device, tokens, dtype, activation):
    clean = layer(tokens, dtype=dtype)
    clean["ids"] %= 4
    clean["ids"][1] = -1, 5, 2**32 + 1
    clean["ids"][2, 0] = -(2**63)
    spoilt = {name: array.copy() for name, array in clean.items()}
    for name in "up", "down", "up_bias", "down_bias":
        spoilt[name][4] = np.nan
    spoilt["x"][:2], spoilt["weights"][1], spoilt["weights"][2, 0] = np.nan, np.nan, np.inf
    arguments = [described(device, activation, **each) for each in (clean, spoilt)]

    @for_each_instance(arguments[0])
    def _(instance):
        expected, y = (wide(instance.launch(each)) for each in arguments)
        assert np.isnan(y[0]).all() and not y[1].any() and expected[2:].any()
        assert_equal(y[1:], expected[1:])


@pytest.mark.parametrize("empty", ["tokens", "hidden", "intermediate", "experts", "top_k"])
@pytest.mark.parametrize("dtype", ["float32", {"a": "bfloat16", "b": "int8"}], ids=str)
@pytest.mark.parametrize("activation", [None, GPT_OSS], ids=["plain", "modified"])
def test_each_size_may_be_zero(device, empty, dtype, activation):
    sizes = {"tokens": 5, "hidden": 8, "intermediate": 8, "experts": 3, "top_k": 2, empty: 0}
    problem = ExpertLayerProblem(dtype=dtype, activation=activation, biases=["down"], **sizes)
    assert_right(problem, device)


@pytest.mark.parametrize("routing", ["even", "skewed", "stray"])
def test_more_rows_than_one_wave_or_one_lot_holds(device, routing):
    """Whole numbers, so that a term that is lost or repeated shows."""
    sizes = {"tokens": 5000, "hidden": 520, "intermediate": 8, "experts": 4, "top_k": 2}
    ids = ExpertLayerProblem(dtype="float32", routing=routing, **sizes).bind().ids.numpy()
    x, up, down = (whole(shape, np.float32) for shape in [(5000, 520), (4, 520, 8), (4, 8, 520)])
    weights = whole(ids.shape, np.float32)
    argument = described(device, "relu", x=x, up=up, down=down, ids=ids, weights=weights)
    (expected,) = argument.reference()

    @for_each_instance(argument)
    def _(instance):
        assert_equal(instance.launch(argument), expected)


def test_routing_weights_keep_their_precision_and_the_sum_is_rounded_once(device):
    arrays = layer(2, 5, dtype=bfloat16)
    arrays["down"][...], arrays["down_bias"][...] = 0, 1
    arrays["weights"][...] = [256, 1, 1, 1, 1], [1 + 2**-20, -1, 0, 0, 0]
    argument = described(device, **arrays)

    @for_each_instance(argument)
    def _(instance):
        assert_equal(instance.launch(argument), np.repeat([[260], [2**-20]], 24, 1))


def test_a_plan_and_a_repeated_call_follow_new_routing():
    arrays = layer()
    argument = described(**arrays)
    plans = [each.plan(argument) for each in factory().resolve(argument)]
    for shift in range(3):
        arrays["ids"] += shift
        expected = by_the_formula(ACTIVATIONS["gated", "silu", "halves"], **arrays)
        for y in [ckreg.expert_layer(**arrays), *(plan() for plan in plans)]:
            assert np.allclose(y, expected, atol=1e-3)


def test_calls_that_differ_only_in_which_bias_they_have():
    arrays = layer(hidden=8, intermediate=4)
    for instance in factory().resolve(described(**arrays)):
        for absent in "up_bias", "down_bias":
            y = ckreg.expert_layer(**arrays | {absent: None}, instance=instance.id)
            zero = arrays | {absent: 0 * arrays[absent]}
            expected = by_the_formula(ACTIVATIONS["gated", "silu", "halves"], **zero)
            assert np.allclose(y, expected, atol=1e-4)


def test_the_bits_do_not_depend_on_the_threads(torch):
    before, results = torch.get_num_threads(), []
    sizes = {"hidden": 512, "intermediate": 256, "experts": 8, "top_k": 4}
    arguments = [ExpertLayerProblem(dtype="float32", tokens=t, **sizes).bind() for t in (1, 900)]
    try:
        for threads in 1, 2, 5:
            torch.set_num_threads(threads)
            results.append([own_factory().plan(each)().tobytes() for each in arguments])
    finally:
        torch.set_num_threads(before)
    assert results[0] == results[1] == results[2]


def test_it_ends_when_its_threads_share_one_core():
    run_alone("""
import os, threading
from ckreg.problems import ExpertLayerProblem
sizes = dict(tokens=40, hidden=256, intermediate=256, experts=8, top_k=4)
plan = own_factory().plan(ExpertLayerProblem(dtype="float32", **sizes).bind())
first, core = plan().copy(), {min(os.sched_getaffinity(0))}
for _ in range(50):
    for thread in map(int, os.listdir("/proc/self/task")):
        if thread != threading.get_native_id():
            os.sched_setaffinity(thread, core)
    assert_equal(plan(), first)
""")


def test_the_workspace_grows_with_the_choices_and_not_with_the_experts():
    def workspaces(tokens, experts):
        sizes = {"hidden": 256, "intermediate": 128, "top_k": 2}
        problem = ExpertLayerProblem(dtype="bfloat16", tokens=tokens, experts=experts, **sizes)
        answers = factory().explain(problem.describe())
        return {each.id: answer.workspace_bytes for each, answer in answers if answer}

    few, many, longer = workspaces(4096, 8), workspaces(4096, 1024), workspaces(40960, 8)
    assert few == many
    assert all(0 < size < longer[id] <= 10 * size for id, size in few.items())


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", {"a": "float16", "b": "int8"}], ids=str)
def test_the_error_bound_notices_small_mistakes(dtype):
    sizes = {"tokens": 16, "hidden": 256, "intermediate": 128, "experts": 4, "top_k": 2}
    problem = ExpertLayerProblem(dtype=dtype, activation=GPT_OSS, biases=["up", "down"], **sizes)
    expected = Expected(problem.bind())
    assert expected.mistake([own_factory().plan(problem.bind())()]) is None
    for change in {"activation": (*GPT_OSS[:-1], 0.5)}, {"biases": ["up"]}, {"routing": "skewed"}:
        assert expected.mistake([own_factory().plan(replace(problem, **change).bind())()])


@pytest.mark.filterwarnings("error")  # as when tuning disqualifies an instance
@pytest.mark.parametrize("dtype", ["float16", {"a": "float16", "b": "int8"}], ids=str)
def test_a_large_layer_is_tuned_on_values_that_do_not_overflow(store, dtype):
    sizes = {"tokens": 130, "hidden": 2048, "intermediate": 1024, "experts": 2, "top_k": 1}
    problem = ExpertLayerProblem(dtype=dtype, biases=["up", "down"], **sizes)
    tuner = ckreg.Factory()
    winner = tuner.tune(problem.bind(), budget=0)
    first, answer = tuner.explain(replace(problem, tokens=200).describe())[0]
    assert first is winner and answer.source == "tuned"
    assert tuner.explain(replace(problem, biases=[]).describe())[0][1].source == "estimated"


def test_the_chosen_instance_is_our_own():
    for tokens in 1, 32, 4096:
        for dtype in "bfloat16", "float16":
            sizes = {"hidden": 2048, "intermediate": 768, "experts": 128, "top_k": 8}
            problem = ExpertLayerProblem(dtype=dtype, tokens=tokens, layout="RCR", **sizes)
            assert factory().resolve(problem.describe())[0].family == "fused_moe"


def test_a_family_must_list_modifiers_and_scales():
    arrays = layer(dtype=np.float16)
    scaled = arrays | {"up": (arrays["up"].astype(np.int8), np.ones((5, 1, 40), np.float32))}
    assert not described(**arrays).features
    assert described(activation=GPT_OSS, **arrays).features == {"modifiers"}
    assert described(**scaled).features == {"scales"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: {"up": a["up"].mT}, r"up \[5, 40, 24\].*transposed"),
        (lambda a: {"activation": "relu"}, r"without a gate .* \[E,H,I\]"),
        (lambda a: {"x": a["x"][None]}, r"x has shape .* expected \[T,H\]"),
        (lambda a: {"x": a["x"].astype(np.int8)}, "x is int8"),
        (lambda a: {"down": a["down"].astype(np.float16)}, "down is float16; with x in float32"),
        (lambda a: {"up": list(a["up"])}, "up is a list of 5"),
        (lambda a: {"up": (a["up"], a["up"])}, "up_scale has shape"),
        (lambda a: {"ids": a["weights"]}, "ids is float32"),
        (lambda a: {"weights": a["ids"]}, "weights is int64"),
        (lambda a: {"ids": a["ids"][:, :2]}, r"both must be \[T,k\]"),
        (lambda a: {"down_bias": a["up_bias"]}, "down_bias has shape"),
        (lambda a: {"out": a["x"]}, "out overlaps x"),
        (lambda a: {"out": a["x"].T.copy()}, "out has shape"),
        (lambda a: {"out_dtype": "int32"}, "out is int32"),
        (lambda a: {"activation": ("gated", "silu")}, "then halves or interleaved"),
        (lambda a: {"activation": "swiglu"}, "'swiglu' is not an activation"),
        (lambda a: {"activation": [("gated", "silu", "halves")]}, "flat list"),
        (lambda a: {"activation": ("silu", "clamp", 7)}, "clamp needs a gate"),
        (lambda a: {"activation": ("relu", "alpha", 2)}, "alpha goes only with silu"),
        (lambda a: {"activation": (*GPT_OSS, "clamp", 1)}, "each once"),
        (lambda a: {"activation": (*GPT_OSS, "softcap", 1)}, "softcap takes 2"),
        (lambda a: {"activation": (*GPT_OSS[:4], -7)}, "clamp takes 1"),
        (lambda a: {"activation": (*GPT_OSS[:4], math.nan)}, "clamp takes 1"),
    ],
)
def test_mistakes(change, message):
    arrays = layer()
    ckreg.expert_layer(**arrays)  # so that a remembered launch has its chance to hide them
    with pytest.raises(ckreg.ArgumentError, match=message):
        ckreg.expert_layer(**arrays | change(arrays))


def test_int8_weights_without_scales_are_a_mistake():
    arrays = layer(dtype=np.float16)
    with pytest.raises(ckreg.ArgumentTypeError, match=r"must be a pair: \(codes, scales"):
        ckreg.expert_layer(**arrays | {"up": arrays["up"].astype(np.int8)})


def test_the_commands_take_it(cli, store):
    file = "examples/expert_layer.yaml"
    for command in ["resolve"], ["run"], ["profile"], ["tune", "--budget", 0], ["check"]:
        status, out, err = cli(command[0], ROOT / file, *command[1:])
        assert status == 0 and "fused_moe/cpu-" in out, err
    assert "fused_moe/cpu-generic" in cli("list", "--family", "fused_moe", "--dtype", "int8")[1]
