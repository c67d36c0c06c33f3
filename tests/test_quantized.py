"""Quantized operands, on every instance that takes them."""

import itertools

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn as fp8
from support import (
    ROOT,
    assert_equal,
    assert_right,
    bfloat16,
    factory,
    for_each_instance,
    on,
    whole,
    wide,
)

import ckreg
from ckreg import _api
from ckreg.checking._samples import samples
from ckreg.cores import FORMAT_FEATURES
from ckreg.problems import ExpertLayerProblem, GroupedGemmFixedNKProblem, GroupedGemmProblem
from ckreg.tuning._scratch import scratch

TOKENS = {"bfloat16": bfloat16, "float16": np.float16, "float32": np.float32}
FORMATS = {
    "int8": {"name": "int8"},
    "fp8": {"name": "fp8"},
    "fp8-rows": {"name": "fp8", "block": (1, 128)},
    "mxfp4": {"name": "mxfp4"},
    "int4": {"name": "int4"},
    "int4-64": {"name": "int4", "block": (1, 64)},
    "int4-32-zeros": {"name": "int4", "block": (1, 32), "zeros": True},
}
each_format = pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
each_dtype = pytest.mark.parametrize("dtype", TOKENS)
BYTES = np.arange(256, dtype=np.uint8)


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape, np.float32).astype(dtype)


def quantized(w, format):
    return ckreg.quantize(w, format["name"], format.get("block"), zeros="zeros" in format)


def moved(device, q):
    values = q.values if q.format == "int8" else q.values.view(np.uint8)
    members = (None if each is None else on(device, each) for each in (values, q.scales, q.zeros))
    return ckreg.Quantized(q.format, *members, q.block)


def assert_decodes_exactly(device, dtype, q):
    """An identity picks out each weight, in tiles of many rows and of few."""
    expected = q.dequantize()[0].T
    x, b = np.eye(len(expected), dtype=TOKENS[dtype]), moved(device, q).mT
    for rows, out_dtype in (
        (slice(None), "float32"),
        (slice(None), dtype),
        (slice(3, None, 67), dtype),
    ):
        a = on(device, x[rows].copy())
        argument = ckreg.GroupedGemmFixedNK(a, b, [len(a)], out_dtype=out_dtype)

        @for_each_instance(argument)
        def _(instance, argument=argument, rows=rows):
            assert_equal(instance.launch(argument), expected[rows])


def everywhere(codes, n, k):
    """Each of the codes at each place along K."""
    return codes[(np.arange(n)[:, None] + np.arange(k)) % len(codes)][None]


@each_dtype
def test_every_fp8_code(device, dtype):
    values = everywhere(BYTES[BYTES % 128 != 127], 256, 256)
    scales = np.float32([[[1, 0.5], [4, 2]]])
    assert_decodes_exactly(device, dtype, ckreg.Quantized("fp8", values, scales))


@each_dtype
def test_every_mxfp4_code_and_scale(device, dtype):
    # Those whose values the dtype can hold. The greatest two overflow with a large code.
    exponents = BYTES[104:141] if dtype == "float16" else BYTES[:255]
    values, scales = everywhere(BYTES, 256, 128), everywhere(exponents, 256, 8)
    values[scales.repeat(16, axis=2) > 252] &= 0xBB
    assert_decodes_exactly(device, dtype, ckreg.Quantized("mxfp4", values, scales))


@each_dtype
def test_every_int4_code_and_zero(device, dtype):
    values, zeros = everywhere(BYTES, 256, 128), everywhere(BYTES, 256, 4)
    scales = everywhere(np.array([1, -0.5, 4], TOKENS[dtype]), 256, 4)
    for given in None, zeros:
        assert_decodes_exactly(device, dtype, ckreg.Quantized("int4", values, scales, given))


@each_dtype
@pytest.mark.parametrize("rows", [1, 70])
def test_what_is_not_finite_spoils_its_own_column(device, dtype, rows):
    values, x = (
        np.full((1, 64, 256), 0x38, np.uint8),
        on(device, np.ones((rows, 256), TOKENS[dtype])),
    )
    values[0, 5, 200], values[0, 40, 1] = 0x7F, 0xFF
    scales = np.full((1, 64, 8), 127, np.uint8)
    scales[0, 5, 7] = scales[0, 40, 0] = 255
    for q, spoilt in (
        (ckreg.Quantized("fp8", values, np.ones((1, 1, 2), np.float32)), np.nan),
        (ckreg.Quantized("mxfp4", np.full((1, 64, 128), 0x22, np.uint8), scales), np.inf),
    ):
        expected = np.full((rows, 64), 256.0)
        expected[:, [5, 40]] = spoilt
        argument = ckreg.GroupedGemmFixedNK(x, moved(device, q).mT, [rows])

        @for_each_instance(argument)
        def _(instance, argument=argument, expected=expected):
            np.testing.assert_array_equal(wide(instance.launch(argument)), expected)


# Contiguous, as the fastest instances need. 320 and 2880 end in half a block of 128.
SIZES = [
    {"m": [1, 0, 3], "n": 8, "k": 2880},
    {"m": [5, 17], "n": 600, "k": 320, "epilogue": ["add", ["gated", "silu", "interleaved"]]},
    {"m": [140, 33], "n": 272, "k": 256, "epilogue": [["gated", "gelu", "halves"]]},
    {"m": [2, 40], "n": 136, "k": 640, "k_batch": 3, "epilogue": ["add", "relu"]},
]


@each_format
def test_weights(device, format):
    turn = list(FORMATS.values()).index(format)
    dtypes = itertools.islice(itertools.cycle(["bf16", "f16", "bf16", "f32"]), turn, None)
    for sizes, dtype in zip(SIZES, dtypes, strict=False):
        assert_right(GroupedGemmFixedNKProblem(dtype=dtype, format=format, **sizes), device)
    sizes = {"m": [70, 0, 3], "n": [136, 8, 264], "k": [192, 64, 384]}
    assert_right(GroupedGemmProblem(dtype="bf16", format=format, **sizes), device, repeat=False)


@pytest.mark.parametrize(
    ("a", "b", "dtype"),
    [
        ("fp8-rows", "fp8", "bf16"),
        ("fp8-rows", "fp8", "f32"),
        ("fp8", "fp8-rows", "f16"),
        ("int8", "int8", "f32"),
        ("int8", "int4-32-zeros", "bf16"),
        ("int4-32-zeros", "mxfp4", "f32"),
    ],
)
def test_quantized_tokens(device, a, b, dtype):
    fields = {"dtype": dtype, "a_format": FORMATS[a], "format": FORMATS[b]}
    for sizes in SIZES:
        assert_right(GroupedGemmFixedNKProblem(**fields, **sizes), device, repeat=False)
    assert_right(GroupedGemmProblem(**fields, m=[130, 2], n=72, k=[384, 66]), device, repeat=False)


@each_format
def test_odd_strides_and_partial_blocks(device, format):
    storage = {
        "a": {"offset": 1, "pad": 3},
        "b": {"offset": 1, "step": 2, "flip": [1]},
        "b_scale": {"order": [2, 0, 1], "flip": [2]},
    } | ({"b_zeros": {"step": 3}} if "zeros" in format else {})
    for layout, own in ("RCR", storage), ("CRC", {}):
        fields = {"m": [1, 19], "n": 131, "k": 166, "layout": layout, "storage": own}
        problem = GroupedGemmFixedNKProblem(dtype="f32", format=format, **fields)
        assert_right(problem, device, repeat=False)


@pytest.mark.parametrize("name", ["fp8", "int4"])
def test_one_scale_for_a_whole_row(device, name):
    format = {"name": name, "block": (1, 320)}
    for schema in GroupedGemmProblem, GroupedGemmFixedNKProblem:
        assert_right(schema(dtype="bf16", format=format, m=[3, 40], n=72, k=320), device)


@pytest.mark.small
@pytest.mark.parametrize(
    "schema", [GroupedGemmProblem, GroupedGemmFixedNKProblem, ExpertLayerProblem]
)
def test_samples_in_allocations_of_the_exact_size(device, schema):
    problems = (problem for problem in samples(schema, 7, FORMAT_FEATURES) if problem.format)
    for problem in itertools.islice(problems, 12):
        assert_right(problem, device, guard=0, repeat=False)


@each_format
@pytest.mark.parametrize("rounded", [False, True])
def test_the_error_of_a_layer(device, format, rounded):
    """A token's whole error can be held far closer than the bound holds each of its elements."""
    hidden, inner, experts = 384, 320 if format["name"] == "mxfp4" else 256, 3
    activations = ("fp8" if format["name"] == "fp8" else "int8") if rounded else None
    up, down = (
        moved(device, quantized(normal(experts, n, k, dtype=bfloat16) / k**0.5, format)).mT
        for n, k in ((2 * inner, hidden), (hidden, inner))
    )
    # With every rounding that is permitted, the worst token is off by 0.43%, 2.8% or 6.0%.
    allowed = {None: 0.006, "int8": 0.036, "fp8": 0.078}[activations]
    options = {"activations": activations}
    if format["name"] == "mxfp4":
        options["activation"] = (
            "gated",
            "silu",
            "interleaved",
            "clamp",
            7,
            "alpha",
            1.702,
            "shift",
            1,
        )
        options["up_bias"] = on(device, normal(experts, 2 * inner, dtype=bfloat16))
    for tokens, dtype in (1, bfloat16), (2, np.float32), (90, bfloat16):
        ids = on(device, (np.arange(tokens)[:, None] + [0, 2]) % experts)
        x, weights = on(device, normal(tokens, hidden, dtype=dtype)), on(device, normal(tokens, 2))
        argument = ckreg.ExpertLayer(x, up, down, ids, weights, **options)
        (expected,) = argument.reference()
        most = allowed if rounded or dtype is bfloat16 else 1e-5

        @for_each_instance(argument)
        def _(instance, argument=argument, expected=expected, most=most):
            errors = np.linalg.norm(wide(instance.launch(argument)) - expected, axis=1)
            assert (errors / np.linalg.norm(expected, axis=1)).max() < most


def test_a_layer_with_two_formats(device):
    x, ids, weights = whole((5, 64), np.float32), np.tile([1, 0], (5, 1)), np.ones((5, 2))
    up, down = whole((2, 96, 64), np.float32), whole((2, 64, 96), np.float32)
    expected = sum(np.maximum(x @ up[e].T, 0) @ down[e].T for e in range(2))
    q = moved(device, ckreg.quantize(up, "mxfp4")).mT
    for second in on(device, down).mT, moved(device, ckreg.quantize(down, "mxfp4")).mT:
        operands = on(device, x), q, second, on(device, ids), on(device, weights)
        argument = ckreg.ExpertLayer(*operands, activation="relu")

        @for_each_instance(argument)
        def _(instance, argument=argument):
            assert_equal(instance.launch(argument), expected)


def test_remembered_calls_tell_formats_and_orientations_apart(device, monkeypatch):
    monkeypatch.setattr(_api, "_remembered", None)
    x = whole((40, 128), np.float32)
    values = np.random.default_rng(0).integers(0, 0x40, (1, 128, 128), np.uint8)
    ones = np.ones((1, 128, 1), np.float32)
    half, exponents = values[..., :64], np.full((1, 128, 4), 128, np.uint8)
    qs = [
        ckreg.Quantized("fp8", values, ones),
        ckreg.Quantized("int8", values.view(np.int8), ones),
        ckreg.Quantized("int4", half, ones),
        ckreg.Quantized("int4", half, ones, values[..., :1]),
        ckreg.Quantized("mxfp4", half, exponents),
    ]

    def multiply_all(rows):
        for q in qs:
            a, b = on(device, x[:rows]), moved(device, q)
            y = ckreg.grouped_gemm_fixed_nk(a, b.mT, [rows])
            assert_equal(y, x[:rows] @ q.dequantize()[0].T)
            assert_equal(ckreg.grouped_gemm([on(device, x)] * 2, [b[0].T] * 2)[1][:rows], wide(y))
        return a, b

    a, b = multiply_all(40)
    with pytest.raises(ckreg.ArgumentError, match="run along N"):
        ckreg.grouped_gemm_fixed_nk(a, b, [40])
    monkeypatch.setattr(ckreg.Argument, "__init__", lambda *_: pytest.fail("described again"))
    ones *= 2
    multiply_all(40)
    multiply_all(39)


def test_remembered_calls_follow_the_rows_of_quantized_tokens(device):
    x, w = whole((132, 256), fp8), whole((2, 16, 256), fp8)
    b = moved(device, ckreg.Quantized("fp8", w, np.ones((2, 1, 2), np.float32))).mT
    for block, rows in itertools.product([1, 128], [129, 132, 130]):
        scales = 2 ** whole((-(-rows // block), 2), np.float32)
        a = ckreg.Quantized("fp8", x[:rows], scales)
        y = ckreg.grouped_gemm_fixed_nk(moved(device, a), b, [0, rows])
        assert_equal(y, a.dequantize() @ wide(w[1]).T)


def test_a_checkpoints_own_tensors(torch, device):
    w = torch.from_numpy(whole((2, 16, 128), np.float32)).to(device)
    scales = torch.nn.Parameter(torch.ones(2, 1, 1, device=device), requires_grad=False)
    q, x = ckreg.Quantized("fp8", w.to(torch.float8_e4m3fn), scales), w[0, :3].bfloat16()
    argument = ckreg.GroupedGemmFixedNK(x, q.mT, [0, 3], out_dtype="float32")
    plan, expected = factory().plan(argument), wide(w[0, :3] @ w[1].T)
    assert_equal(argument.reference()[0], expected)
    assert_equal(plan(), expected)
    for factor in 1, 2:
        scales.data = torch.full_like(scales, factor)
        y = ckreg.grouped_gemm_fixed_nk(x, q.mT, [0, 3], out_dtype="float32")
        assert_equal(y, factor * expected)
    with pytest.raises(ckreg.ArgumentError, match="b_scale has moved"):
        plan()
    scales.untyped_storage().resize_(0)
    with pytest.raises(ckreg.ArgumentError, match="b_scale reaches byte"):
        ckreg.grouped_gemm_fixed_nk(x, q.mT, [0, 3], out_dtype="float32")


@pytest.mark.parametrize("name", ["fp8", "mxfp4", "int4"])
def test_tuning_draws_valid_codes(device, store, name):
    """The caller's own are all NaN, or infinite."""
    fields = {"tokens": 4, "hidden": 128, "intermediate": 128, "experts": 2, "top_k": 1}
    argument = ExpertLayerProblem(dtype="f16", format=name, **fields).bind(device)
    for tensor in argument.up.weight, argument.up.scale:
        tensor.array[...] = -1 if tensor.dtype == "int8" else np.nan
    (reference,) = scratch(argument).reference()
    assert 0.01 < abs(reference).max() < 1000
    winner = factory().tune(argument, budget=0)
    chosen, choice = factory().explain(argument)[0]
    assert (chosen, choice.source) == (winner, "tuned")


def test_weights_are_never_expanded_whole():
    values = np.broadcast_to(BYTES.repeat(4), (8, 2048, 1024))
    q = ckreg.Quantized("mxfp4", values, np.full((8, 2048, 64), 120, np.uint8))
    argument = ckreg.GroupedGemmFixedNK(normal(8, 2048, dtype=bfloat16), q.mT, range(1, 9))
    sizes = [choice.workspace_bytes for _, choice in factory().explain(argument) if choice]
    assert sizes and max(sizes) < q.nbytes / 4


def test_the_commands(cli, store):
    file = ROOT / "examples/experts_fp8.yaml"
    for command, word in ("run", "(verified)"), ("profile", "chosen"), ("check", "passed"):
        status, out, err = cli(command, file)
        assert status == 0 and word in out, err
    _, out, _ = cli("resolve", file, "--explain")
    assert "its family's features do not include format:fp8" in out
    _, out, _ = cli("list", "--format", "MXFP4", "--target", "cpu-generic")
    assert "fused_moe" in out and "vendor" not in out and "contraction" not in out
    assert "unknown format 'nf4'" in cli("list", "--format", "nf4")[2]
