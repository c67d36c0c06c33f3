import itertools

import numpy as np
import pytest
from support import (
    assert_equal,
    assert_right,
    bfloat16,
    fast_gelu,
    for_each_instance,
    on,
    poisoned,
    whole,
    wide,
)

import ckreg
from ckreg.problems import Dtypes, Operand
from ckreg.problems import GroupedGemmFixedNKProblem as FixedNK

LAYOUTS = ["RCR", "RRR", "CRR"]
EPILOGUES = [[], ["add"], ["fast_gelu"], ["add", "fast_gelu"]]
INT8 = {"dtype": Dtypes("bfloat16", "int8"), "b_op": "multiply"}
ROUTED = [39, 38, 41, 51, 49, 63, 42, 44, 41, 45, 58, 43, 50, 59, 35, 38]
BUSY = [231, 198, 233, 243, 209, 255, 202, 236, 169, 205, 186, 171, 242, 251, 227, 198]

# Sizes that Composable Kernel tests.
SCALED_SIZES = {
    "tiny": ([3, 4], 8, 64),
    "small": ([3, 5, 16, 7, 8], 768, 544),
    "mid": ([167, 183, 177, 153, 139, 204], 768, 544),
    "regular": ([64, 128, 256], 768, 320),
}
KNOWN = {
    "padded": FixedNK(dtype="float16", m=[127, 150, 188, 210], n=512, k=1024),
    "scale_along_k": FixedNK(
        **INT8, layout="RCR", m=ROUTED, n=1024, k=512, b_extra=["gk"], epilogue=EPILOGUES[3]
    ),
    "add_scale": FixedNK(
        dtype="float16",
        layout="RCR",
        m=ROUTED,
        n=64,
        k=64,
        a_extra=[Operand("mk", "float32")],
        a_op=["add_scale", 0.5, 2],
        epilogue=["add"],
    ),
    "mostly_empty": FixedNK(
        dtype="float16", layout="RCR", m=[0, 1, *[0] * 12, 1, 0], n=768, k=4608, epilogue=["add"]
    ),
    "busy": FixedNK(dtype="float16", layout="RCR", m=BUSY, n=1024, k=1024),
    "staircase": FixedNK(dtype="float16", m=[256 * i for i in range(1, 17)], n=256, k=128),
}


def expert_layer(a, b, ends):
    e = np.zeros((len(a), b.shape[2]))
    for w, (start, end) in zip(wide(b), itertools.pairwise([0, *ends]), strict=True):
        e[start:end] = wide(a)[start:end] @ w
    return e


@pytest.mark.large
@pytest.mark.parametrize("k_batch", [32, 64])
def test_many_splits(device, k_batch):
    problem = FixedNK(dtype="float16", layout="RCR", m=[188, 210], n=4096, k=4096, k_batch=k_batch)
    assert_right(problem, device, init="integer", repeat=False)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", SCALED_SIZES)
def test_known_sizes_with_dense_scales(device, name, layout):
    m, n, k = SCALED_SIZES[name]
    # The tiny size takes every epilogue in every layout, and the others share them out.
    turn = (list(SCALED_SIZES).index(name) + LAYOUTS.index(layout)) % len(EPILOGUES)
    scale = "gnk" if layout == "RCR" else "gkn"
    for epilogue in EPILOGUES if name == "tiny" else [EPILOGUES[turn]]:
        options = {"b_extra": [scale], "epilogue": epilogue, "ds": ["mn"] * ("add" in epilogue)}
        assert_right(FixedNK(**INT8, layout=layout, m=m, n=n, k=k, **options), device, repeat=False)


@pytest.mark.parametrize("name", KNOWN)
def test_known_sizes(device, name):
    assert_right(KNOWN[name], device, repeat=False)


@pytest.mark.parametrize("m", [[150, 0, 37, 270], [1, 0, 4, 2, 7, 0]], ids=["prefill", "decode"])
@pytest.mark.parametrize("layout", LAYOUTS)
class TestRouting:
    def test_plain(self, device, layout, m):
        for dtype in "float16", "bfloat16", "float32":
            assert_right(FixedNK(dtype=dtype, layout=layout, m=m, n=272, k=208), device)

    def test_column_scales_under_every_epilogue(self, device, layout, m):
        for epilogue in EPILOGUES:
            options = {"b_extra": ["gn"], "epilogue": epilogue}
            assert_right(FixedNK(**INT8, layout=layout, m=m, n=272, k=208, **options), device)

    def test_other_scales(self, device, layout, m):
        for scale in "gk", "gkn", "n":
            assert_right(FixedNK(**INT8, layout=layout, m=m, n=80, k=80, b_extra=[scale]), device)


@pytest.mark.parametrize("shape", [(2, 1, 16), (2, 16, 1)], ids=["columns", "along_k"])
@pytest.mark.parametrize("stored_nk", [False, True])
def test_the_axis_of_a_scale_comes_from_its_shape_when_n_equals_k(device, shape, stored_nk):
    a, w, scale = whole((9, 16), bfloat16), whole((2, 16, 16), np.int8), whole(shape, bfloat16)
    weights = on(device, w).swapaxes(1, 2) if stored_nk else on(device, w)
    expected = expert_layer(a, wide(weights) * wide(scale), [4, 9])
    argument = ckreg.GroupedGemmFixedNK(
        on(device, a), (weights, on(device, scale)), [4, 9], b_op="multiply"
    )

    @for_each_instance(argument)
    def _(instance):
        assert_equal(instance.launch(argument), expected)


def test_the_one_call_form_of_an_int8_layer(device):
    x, w = whole((9, 32), bfloat16), whole((2, 32, 16), np.int8)
    scale, bias = whole((2, 1, 16), bfloat16, 1) / 8, whole((2, 1, 16), bfloat16, 2)
    e = ckreg.grouped_gemm_fixed_nk(
        on(device, x),
        (on(device, w), on(device, scale.astype(bfloat16))),
        on(device, np.array([4, 9], np.int32)),
        b_op="multiply",
        ds=[on(device, bias)],
        epilogue=["add", "fast_gelu"],
    )
    sums = expert_layer(x, w * wide(scale), [4, 9]) + wide(bias)[[0] * 4 + [1] * 5, 0]
    np.testing.assert_allclose(wide(e), fast_gelu(sums), rtol=2**-8, atol=1e-6)


@pytest.mark.small
def test_an_empty_sum_gives_the_epilogue_of_zero(device):
    bias = whole((2, 1, 8))
    a, b = on(device, whole((6, 0))), on(device, whole((2, 0, 8)))
    argument = ckreg.GroupedGemmFixedNK(a, b, [2, 6], ds=[on(device, bias)], epilogue=["add"])

    @for_each_instance(argument)
    def _(instance):
        assert_equal(instance.launch(argument), bias[[0, 0, 1, 1, 1, 1], 0])


@pytest.mark.small
@pytest.mark.parametrize(("rows", "ends"), [(0, [0, 0]), (5, [0, 0]), (5, [])])
def test_no_group_has_rows(device, rows, ends):
    a, b = on(device, whole((rows, 16))), on(device, whole((len(ends), 16, 8)))
    out = on(device, poisoned((rows, 8)))
    argument = ckreg.GroupedGemmFixedNK(a, b, ends, out=out)

    @for_each_instance(argument)
    def _(instance):
        out[...] = np.nan
        assert_equal(instance.launch(argument), np.zeros((rows, 8)))


@pytest.mark.small
@pytest.mark.parametrize("offsets_dtype", [None, np.int32, np.int64], ids=str)
def test_unused_rows_and_the_weights_of_empty_groups_do_not_leak(device, offsets_dtype):
    a, b, ends = whole((12, 16)), whole((3, 16, 8)), [3, 3, 7]
    expected = expert_layer(a, b, ends)
    a[7:] = b[1] = np.nan
    offsets = on(device, np.array(ends, offsets_dtype)) if offsets_dtype else ends
    out = on(device, poisoned((12, 8)))
    argument = ckreg.GroupedGemmFixedNK(on(device, a), on(device, b), offsets, out=out)

    @for_each_instance(argument)
    def _(instance):
        out[...] = np.nan
        assert_equal(instance.launch(argument), expected)


@pytest.mark.small
@pytest.mark.parametrize(
    ("bad", "entry"),
    [([5, 3, 8], 1), ([-1, 4, 8], 0), ([2, 4, 9], 2), ([2**31 - 1, -(2**31), 3], 0)],
)
def test_offsets_that_go_bad_after_planning_stay_in_bounds(device, bad, entry):
    """The host refuses them. A device cannot, so it makes every element a NaN."""
    a, b = whole((8, 16)), whole((3, 16, 8))
    offsets, frame = on(device, np.array([2, 4, 8], np.int32)), on(device, poisoned((72, 8)))
    argument = ckreg.GroupedGemmFixedNK(on(device, a), on(device, b), offsets, out=frame[32:40])

    @for_each_instance(argument)
    def _(instance):
        offsets[...] = on(device, np.array([2, 4, 8], np.int32))
        plan = instance.plan(argument)
        offsets[...] = on(device, np.array(bad, np.int32))
        frame[...] = np.nan
        if device == "cpu":
            with pytest.raises(ckreg.ArgumentError, match=rf"offsets\[{entry}\] is {bad[entry]}"):
                plan()
            assert np.isnan(frame).all()
        else:
            frame[32:40] = 0
            assert np.isnan(wide(plan())).all()
        assert np.isnan(wide(frame[:32])).all()
        assert np.isnan(wide(frame[40:])).all()


@pytest.mark.small
def test_column_major_a_whose_groups_start_off_the_vector_width(device):
    for m in [3, 5, 7, 1], [61, 67, 128]:
        assert_right(FixedNK(dtype="float16", layout="CRR", m=m, n=64, k=64), device)
        assert_right(FixedNK(**INT8, layout="CRR", m=m, n=64, k=64, b_extra=["gn"]), device)


@pytest.mark.small
def test_split_k_applies_the_epilogue_once(device):
    options = {"k_batch": 4, "epilogue": ["add", "gelu"], "unused_rows": 2}
    assert_right(FixedNK(dtype="float16", m=[1], n=16, k=4096, **options), device)
    assert_right(FixedNK(**INT8, m=[1, 0, 2], n=16, k=4096, b_extra=["gn"], **options), device)


def test_more_experts_than_the_device_has_workers(device):
    m = [(5 * group) % 7 * (group % 3 == 0) for group in range(1100)]
    assert_right(FixedNK(dtype="bfloat16", layout="RCR", m=m, n=16, k=32), device)


def test_one_expert_takes_every_row(device):
    assert_right(FixedNK(dtype="bfloat16", layout="RCR", m=[0] * 63 + [600], n=64, k=64), device)
