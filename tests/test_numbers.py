"""Numbers have the reference's meaning on every instance, at the edges too."""

import ml_dtypes
import numpy as np
import pytest
from support import assert_equal, bfloat16, for_each_instance, on, only, poisoned, whole, wide

import ckreg
from ckreg.problems import Dtypes, GroupedGemmProblem


def each_kind(device, a, b, ds=(), **options):
    """a @ b as each kind of operation."""
    a, b, ds = on(device, a), on(device, b.T.copy()).T, [on(device, d) for d in ds]
    return [
        ckreg.GroupedGemm([a], [b], ds=[[d] for d in ds], **options),
        ckreg.GroupedGemmFixedNK(a, b[None], [len(a)], ds=ds, **options),
        ckreg.Contraction("mk,kn", a, b, ds=ds, **options),
    ]


def assert_all_give(arguments, expected):
    """Exactly, with NaN equal to NaN."""
    for argument in arguments:
        with np.errstate(over="ignore"):
            rounded = argument.reference()[0].astype(expected.dtype)
        np.testing.assert_array_equal(wide(rounded), wide(expected))

        @for_each_instance(argument)
        def _(instance, argument=argument):
            e = instance.launch(argument)
            np.testing.assert_array_equal(wide(only(e)), wide(expected))


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("shape", [(24, 32), (32,)])
def test_a_beta_of_zero_does_not_read_its_d(device, dtype, shape):
    a, b, bias = whole((24, 64), dtype), whole((64, 32), dtype), whole((32,), dtype)
    fused = {"ds": [poisoned(shape, dtype), bias], "epilogue": [("bilinear", 2, 0), "add"]}
    assert_all_give(each_kind(device, a, b, **fused), 2 * a @ b + bias)


def test_nor_when_that_d_is_the_result(device):
    a, b = whole((24, 64)), whole((64, 32))
    for beta in 0, 0, -0.0:
        out = on(device, poisoned((24, 32)))
        fused = {"ds": [out], "epilogue": [("bilinear", 1, beta)], "out": out}
        assert_equal(ckreg.contract("mk,kn", on(device, a), on(device, b), **fused), a @ b)


@pytest.mark.parametrize("dtype", [bfloat16, np.float32, np.float64])
@pytest.mark.parametrize("activation", ["relu", "silu", "gelu", "fast_gelu"])
def test_activations_of_infinities(device, activation, dtype):
    a, b = np.zeros((8, 64), dtype), np.zeros((64, 32), dtype)
    a[:5, 0], b[0] = [np.inf, -np.inf, np.nan, 2.0**100, -(2.0**100)], 1
    column = [np.inf, 0 if activation == "relu" else np.nan, np.nan, 2.0**100, 0, 0, 0, 0]
    expected = np.repeat(np.array(column, dtype)[:, None], 32, axis=1)
    assert_all_give(each_kind(device, a, b, epilogue=[activation]), expected)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int32])
@pytest.mark.parametrize("k", [131_071, 131_072, 300_000])
def test_only_an_integer_result_wraps(device, k, dtype):
    a = np.full((11, k), -128, np.int8)
    expected = np.full((11, 11), k * 2**14).astype(dtype)
    assert_all_give(each_kind(device, a, a.T, out_dtype=dtype), expected)


@pytest.mark.parametrize("dtype", [np.float64, bfloat16, np.int32])
@pytest.mark.parametrize("k_batch", [1, 3])
def test_nor_does_its_epilogue_wrap(device, k_batch, dtype):
    random = np.random.default_rng(0)
    a, b = (random.integers(-128, 128, shape, np.int8) for shape in [(45, 70), (70, 37)])
    ds = [random.integers(-(2**31), 2**31, (45, 37), np.int32), whole((37,), np.int8)]
    epilogue = [("scale", 30_000), "add", "multiply"]
    exact = (30_000 * a.astype(np.int64) @ b + ds[0]) * ds[1]
    expected = exact.astype(np.int32) if dtype is np.int32 else wide(exact).astype(dtype)
    options = {"epilogue": epilogue, "out_dtype": dtype, "k_batch": k_batch}
    assert_all_give(each_kind(device, a, b, ds, **options), expected)


def test_a_sum_too_long_to_keep_from_wrapping_is_refused():
    problem = GroupedGemmProblem(dtype=Dtypes("int8", e="float64"), m=1, n=1, k=2**32 + 1)
    assert "K must be at most 2**32" in str(ckreg.default_factory().unsupported(problem))


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float32])
@pytest.mark.parametrize("rows", [1, 7, 70])
def test_subnormal_operands_count(device, dtype, rows):
    least = float(ml_dtypes.finfo(dtype).smallest_subnormal)
    small, large = wide(whole((rows, 72))) * least, wide(whole((72, rows))) * 1024
    for a, b in (small, large), (large.T, small.T):
        arguments = each_kind(device, a.astype(dtype), b.astype(dtype), out_dtype="float32")
        assert_all_give(arguments, (a @ b).astype(np.float32))


@pytest.mark.parametrize("rows", [1, 70])
def test_so_do_subnormal_sums(device, rows):
    a, b = wide(whole((rows, 72))) * 2.0**-70, wide(whole((72, 40))) * 2.0**-70
    arguments = each_kind(device, a.astype(bfloat16), b.astype(bfloat16), out_dtype="float32")
    assert_all_give(arguments, (a @ b).astype(np.float32))


@pytest.mark.parametrize("source", ["products", "first_products", "bias", "wide_bias"])
@pytest.mark.parametrize("epilogue", [["add"], ["add", "relu"]], ids=["straight", "buffered"])
def test_a_subnormal_bfloat16_result_is_kept(source, epilogue):
    k = 3000 if source == "first_products" else 40
    a, b, bias = np.zeros((70, k)), np.ones((k, 100)), np.zeros(100)
    if source.endswith("products"):
        a[:, 0], b[0] = 2.0**-65, 2.0**-65
    else:
        bias[37] = 2.0**-130 if source == "bias" else 1.5 * 2.0**-134
    d = bias.astype(np.float32 if source == "wide_bias" else bfloat16)
    operands = a.astype(bfloat16), b.astype(bfloat16)
    argument = ckreg.Contraction("mk,kn->mn", *operands, ds=[d], epilogue=epilogue)
    expected = (a @ b + bias).astype(bfloat16)
    assert expected.any()
    assert_all_give([argument], expected)


@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
@pytest.mark.parametrize("rows", [3, 20, 110])
def test_one_subnormal_anywhere_counts(orders, rows):
    random = np.random.default_rng(rows)
    for side in 0, 1, 0, 1, 0, 1:
        n, k = random.integers(1, [150, 1300])
        operands = [np.ones((rows, k)), np.ones((k, n))]
        operands[side][...] = 0
        operands[side][*random.integers(0, operands[side].shape)] = 2.0**-130
        a, b = (x.astype(bfloat16, order) for x, order in zip(operands, orders, strict=True))
        argument = ckreg.GroupedGemm([a], [b], out_dtype="float32")
        assert_all_give([argument], np.matmul(*operands).astype(np.float32))
