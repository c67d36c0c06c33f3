"""The expert layer on NVIDIA, at sizes that the TMA core takes and that span several tiles."""

import numpy as np
import pytest
from support import (
    assert_equal,
    assert_right,
    captured,
    factory,
    for_each_instance,
    on,
    own_factory,
    whole,
)
from test_expert_layer import GPT_OSS

import ckreg
from ckreg.problems import ExpertLayerProblem

gpu = pytest.mark.gpu
INT8 = {"a": "bfloat16", "b": "int8"}
SIZES = {"hidden": 336, "intermediate": 272, "experts": 5, "top_k": 3}


def on_tma(problem):
    """Why each instance of the TMA core refuses it, or None."""
    answers = factory().explain(problem.describe("cuda"), "sm_90a")
    return [a.reason for each, a in answers if each.family == "fused_moe" and is_tma(each)]


def is_tma(instance):
    return hasattr(instance.params, "consumers")


@gpu
@pytest.mark.parametrize("tokens", [1, 10, 11, 400])  # ten make as many choices as skip the sort
@pytest.mark.parametrize("layout", ["RCR", "RRR"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", INT8], ids=str)
@pytest.mark.parametrize(
    "activation",
    [
        None,
        GPT_OSS,
        ("gated", "gelu", "interleaved"),
        ("gated", "silu", "halves", "softcap", 0.75, 1.5, "clamp_after", 0.5),
        ("relu", "square"),
    ],
    ids=str,
)
def test_each_gate_in_each_layout(tokens, layout, dtype, activation):
    options = {"activation": activation, "biases": ["up", "down"], "routing": "stray"}
    problem = ExpertLayerProblem(dtype=dtype, tokens=tokens, layout=layout, **SIZES, **options)
    assert not all(on_tma(problem))
    assert_right(problem, "cuda", repeat=tokens == 400)


@gpu
@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
@pytest.mark.parametrize("layout", ["CCR", "CRC"])
def test_tokens_that_are_contiguous_down_their_columns(dtype, layout):
    assert_right(ExpertLayerProblem(dtype=dtype, tokens=256, layout=layout, **SIZES), "cuda")


def exact_layer(tokens, hidden, intermediate, experts, top_k):
    """Each of an expert's sums is a whole number that float16 holds."""
    random = np.random.default_rng(1)

    def sparse(n, k):
        return (whole((experts, n, k)) * (random.random((experts, n, k)) < 8 / k)).astype("f2")

    arrays = {
        "x": whole((tokens, hidden)),
        "up": sparse(intermediate, hidden),
        "down": sparse(hidden, intermediate),
        "ids": random.integers(-1, experts, (tokens, top_k)),
        "weights": whole((tokens, top_k), np.float32),
        "down_bias": whole((experts, hidden)),
    }
    arrays = {name: on("cuda", array) for name, array in arrays.items()}
    arrays["up"], arrays["down"] = arrays["up"].mT, arrays["down"].mT
    return ckreg.ExpertLayer(**arrays, activation="relu", out_dtype="float32"), arrays


@gpu
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 256, 8200, 3, 2),  # few tiles, so K is split
        (40, 256, 4104, 2, 1),
        (9000, 264, 136, 70, 5),  # many tiles for each block
        (300, 8, 8, 2100, 40),  # more experts than a block of the sort owns
        (1, 64, 64, 300, 32),
    ],
    ids=str,
)
def test_no_term_is_lost_or_repeated_and_a_graph_follows_new_routing(torch, sizes):
    argument, arrays = exact_layer(*sizes)
    graphs = {
        each.id: captured(torch, each.plan(argument)) for each in own_factory().resolve(argument)
    }
    for _ in range(3):
        arrays["ids"].random_(-1, sizes[3])[::2, 0] = 1
        (expected,) = argument.reference()
        for graph, y in graphs.values():
            y.fill_(np.nan), graph.replay()
            assert_equal(y, expected)


@gpu
def test_it_ends_on_fewer_multiprocessors_than_it_has_blocks(torch):
    from test_order import green_context

    argument, _ = exact_layer(2000, 512, 512, 40, 2)
    (expected,), green = argument.reference(), green_context(torch)

    @for_each_instance(argument)
    def _(instance):
        torch.cuda.synchronize()
        green.set_context()
        try:
            assert_equal(instance.launch(argument), expected)
        finally:
            green.pop_context()


@gpu
@pytest.mark.parametrize("tokens", [1, 300])
def test_hopper_takes_three_launches(torch, tokens):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    problem = ExpertLayerProblem(dtype="bfloat16", tokens=tokens, activation=GPT_OSS, **SIZES)
    plan = factory().plan(problem.bind("cuda"))
    plan()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        plan(), torch.cuda.synchronize()
    names = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
    assert len(names) == 3 and any("sort" in name for name in names) == (tokens > 1)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"dtype": "float32"}, "x must be float16 or bfloat16"),
        ({"hidden": 340}, "multiples of 8"),
        ({"top_k": 0}, "not empty"),
        ({"layout": "CRR"}, "x must have contiguous rows"),
        ({"storage": {"x": {"offset": 1}}}, "x must have rows that start on 16-byte"),
        ({"storage": {"down": {"pad": 1}}}, "down must start on a 16-byte boundary"),
        ({"storage": {"up": {"step": 2}}}, "up must be contiguous"),
    ],
)
def test_what_the_tma_core_refuses(change, reason):
    reasons = on_tma(ExpertLayerProblem(**{"dtype": "float16", "tokens": 7, **SIZES, **change}))
    assert all(reasons) and any(reason in each for each in reasons)
