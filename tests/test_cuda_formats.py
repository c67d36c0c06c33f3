"""Quantized operands on Hopper's TMA core, at sizes that it takes and that span several tiles."""

import ml_dtypes
import numpy as np
import pytest
from support import (
    assert_equal,
    assert_right,
    bfloat16,
    factory,
    for_each_instance,
    on,
    only,
    run_alone,
    whole,
    wide,
)
from test_expert_layer import GPT_OSS

import ckreg
from ckreg.problems import ExpertLayerProblem, GroupedGemmFixedNKProblem, GroupedGemmProblem

gpu = pytest.mark.gpu
FORMATS = [
    "fp8",
    "mxfp4",
    "int4",
    {"name": "int4", "block": [1, 32], "zeros": True},
    {"name": "int4", "block": [1, 64], "zeros": True, "scales": "float32"},
]
FP8_TOKENS = {"format": "fp8", "a_format": {"name": "fp8", "block": [1, 128]}}
OPERANDS = [*({"format": format} for format in FORMATS), FP8_TOKENS]
LAYER = {"hidden": 352, "intermediate": 288, "experts": 5, "top_k": 3}


def refusals(problem):
    """Why each instance of the TMA core refuses it, or None."""
    answers = factory().explain(problem.describe("cuda"), "sm_90a")
    return [a.reason for each, a in answers if hasattr(each.params, "consumers")]


def assert_right_on_tma(problem):
    assert not all(refusals(problem))
    assert_right(problem, "cuda")


@gpu
@pytest.mark.parametrize("operands", OPERANDS, ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "bfloat16", "m": [300, 0, 17, 129], "unused_rows": 3},
        {"dtype": "float16", "m": [1, 33, 80], "epilogue": ["add", "silu"]},
        {"dtype": "bfloat16", "m": [140, 9], "epilogue": ["add", ["gated", "silu", "halves"]]},
        {"dtype": "float16", "m": [5], "epilogue": [["gated", "gelu", "interleaved"]]},
        {"dtype": {"a": "bfloat16", "e": "float32"}, "m": [50, 100], "k_batch": 5},
    ],
    ids=str,
)
def test_fixed_nk(operands, options):
    assert_right_on_tma(GroupedGemmFixedNKProblem(n=592, k=416, **operands, **options))


@gpu
@pytest.mark.parametrize("operands", OPERANDS, ids=str)
def test_unlike_groups(operands):
    sizes = {"m": [200, 0, 3, 77], "n": [264, 64, 8, 520], "k": [1184, 32, 32, 256]}
    assert_right_on_tma(GroupedGemmProblem(dtype="bfloat16", **sizes, **operands))


@gpu
@pytest.mark.parametrize("tokens", [1, 300])
@pytest.mark.parametrize(
    "operands", [*OPERANDS[:-1], {"format": "fp8", "activations": "fp8"}], ids=str
)
@pytest.mark.parametrize(
    ("dtype", "activation"),
    [("bfloat16", None), ("bfloat16", GPT_OSS), ("float16", ("relu", "square")), ("float16", None)],
    ids=str,
)
def test_layer(tokens, operands, dtype, activation):
    options = {"activation": activation, "biases": ["up", "down"], "routing": "stray"}
    problem = ExpertLayerProblem(dtype=dtype, tokens=tokens, **LAYER, **operands, **options)
    assert_right_on_tma(problem)


@gpu
@pytest.mark.parametrize("tokens", [2, 300])
@pytest.mark.parametrize("activation", [("gated", "silu", "halves"), "relu"], ids=str)
def test_rounded_tokens_meet_their_own_scales(torch, tokens, activation):
    """The bound is for the worst case, which such tokens make too wide to catch a wrong scale."""
    generator = torch.Generator("cuda").manual_seed(0)

    def uneven(*shape):
        """Each 128 of a row have a size of their own."""
        values = torch.randn(shape, generator=generator, device="cuda")
        return (
            values
            * values[..., ::128].exp().clamp(0.2, 3).repeat_interleave(128, -1)[..., : shape[-1]]
        )

    hidden, intermediate = LAYER["hidden"], LAYER["intermediate"]
    columns = intermediate * (1 if activation == "relu" else 2)
    shapes = (5, columns, hidden), (5, hidden, intermediate)
    up, down = (ckreg.quantize(uneven(*shape) / 20, "fp8").mT for shape in shapes)
    ids = torch.randint(5, (tokens, 3), generator=generator, device="cuda")
    given = uneven(tokens, hidden).bfloat16(), up, down, ids, torch.ones(tokens, 3, device="cuda")
    argument = ckreg.ExpertLayer(*given, activation=activation, activations="fp8")
    (expected,) = argument.reference()

    @for_each_instance(argument)
    def _(instance):
        errors = np.linalg.norm(wide(instance.launch(argument)) - expected, axis=1)
        assert (errors / np.linalg.norm(expected, axis=1)).max() < 0.1


def exact(format, shape, block, seed):
    """Small whole numbers, with a scale of 1, 2, 4 or 8 for each block."""
    random = np.random.default_rng(seed)
    blocks = *shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1])
    powers, zeros = random.integers(0, 4, blocks), None
    scales = np.exp2(powers).astype(np.float32 if format == "fp8" else bfloat16)
    values = random.integers(0, 256, (*shape[:-1], shape[-1] // 2), np.uint8)
    if format == "fp8":
        values = whole(shape, ml_dtypes.float8_e4m3fn, seed).view(np.uint8)
    elif format == "mxfp4":
        scales = (127 + powers).astype(np.uint8)
    else:
        zeros = on("cuda", random.integers(0, 17, blocks, np.uint8))
    return ckreg.Quantized(format, on("cuda", values), on("cuda", scales), zeros, block)


@gpu
@pytest.mark.parametrize(
    ("format", "block", "rounded"),
    [
        ("fp8", (128, 128), True),
        ("fp8", (1, 128), True),
        ("fp8", (1, 2080), True),
        ("fp8", (128, 128), False),
        ("mxfp4", (1, 32), False),
        ("int4", (1, 32), False),
        ("int4", (1, 128), False),
        ("int4", (1, 2080), False),
    ],
)
def test_each_block_meets_its_own_scale_when_a_multiprocessor_has_many_tiles(
    format, block, rounded
):
    ends, n, k = np.cumsum([1, 0, 700, *range(8, 200, 9)]), 2312, 2080
    b = exact(format, (len(ends), n, k), block, 0)
    a = exact("fp8", (ends[-1], k), (1, 128), 1)
    x, w = a.dequantize().double(), b.dequantize().double()
    parts = (
        rows @ each.T for rows, each in zip(x.tensor_split(ends[:-1].tolist()), w, strict=True)
    )
    expected = np.concatenate(list(map(wide, parts)))
    tokens = a if rounded else x.bfloat16()
    argument = ckreg.GroupedGemmFixedNK(tokens, b.mT, on("cuda", ends), out_dtype="float32")
    for_each_instance(argument)(
        lambda instance: assert_equal(only(instance.launch(argument)), expected)
    )


@gpu
def test_a_row_has_the_same_bits_in_a_tall_tile_and_in_a_short_one(torch):
    """They multiply fp8 in different ways, and a layer's rows change tiles between launches."""
    generator = torch.Generator("cuda").manual_seed(0)
    x, w = (torch.randn(rows, 384, generator=generator, device="cuda") for rows in (128, 512))
    a, b = ckreg.quantize(x, "fp8", block=(1, 128)), ckreg.quantize(w.expand(3, -1, -1), "fp8").mT
    tall, short = (ckreg.GroupedGemmFixedNK(a, b, ends) for ends in ([128] * 3, [8, 100, 128]))
    for_each_instance(tall)(
        lambda each: assert_equal(only(each.launch(tall)), wide(only(each.launch(short))))
    )


@gpu
def test_a_consumer_with_no_columns_keeps_in_turn_with_the_other():
    """H is a tile and a half, and each multiprocessor has several tall tiles."""
    sizes = {"hidden": 384, "intermediate": 128, "experts": 8, "top_k": 4, "tokens": 8192}
    assert_right_on_tma(
        ExpertLayerProblem(dtype="bfloat16", format="fp8", activations="fp8", **sizes)
    )


@gpu
def test_half_a_step_of_tokens_that_start_a_mapping():
    """Nothing is mapped before a new process's first tensor."""
    run_alone("""
import torch
x = torch.ones(3, 64, dtype=torch.bfloat16, device="cuda")
w = ckreg.quantize(torch.full((1, 8, 64), 448.0, device="cuda"), "fp8")
for argument in ckreg.GroupedGemmFixedNK(x, w.mT, [3]), ckreg.GroupedGemm([x], [w.mT[0]]):
    for instance in supporting(argument):
        assert_equal(only(instance.launch(argument)), np.full((3, 8), 64 * 448))
""")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"k": 400, "format": "int4"}, "rows of whole 16 bytes"),
        ({"layout": "RRR"}, "must be contiguous along K"),
        ({"dtype": "float32"}, "must be float16 or bfloat16"),
        ({"a_format": "int4"}, "the format of a must be fp8"),
        ({**FP8_TOKENS, "format": {"name": "fp8", "scales": "bfloat16"}}, "must be float32"),
    ],
)
def test_what_the_tma_core_refuses(change, reason):
    fields = {"dtype": "bfloat16", "m": [9, 9], "n": 64, "k": 256, "format": "fp8"}
    assert not all(refusals(GroupedGemmFixedNKProblem(**fields)))
    reasons = refusals(GroupedGemmFixedNKProblem(**fields | change))
    assert all(reasons) and any(reason in each for each in reasons)
