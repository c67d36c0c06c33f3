"""The two forms of fixed NK that an expert model adds: a gated epilogue, and offsets that cut K."""

import itertools
import math

import numpy as np
import pytest
from support import (
    assert_equal,
    assert_right,
    bfloat16,
    for_each_instance,
    on,
    poisoned,
    whole,
    wide,
)

import ckreg
from ckreg.problems import Dtypes
from ckreg.problems import GroupedGemmFixedNKProblem as FixedNK
from ckreg.tuning._bench import Bench
from ckreg.tuning._keys import key_of

GATES = ["halves", "interleaved"]
SWIGLU = ["gated", "silu", "halves"]


def spans(ends):
    return [slice(*pair) for pair in itertools.pairwise([0, *ends])]


def gated_relu(a, b, ends, gate):
    x = np.zeros((len(a), b.shape[2]))
    for w, rows in zip(wide(b), spans(ends), strict=True):
        x[rows] = wide(a)[rows] @ w
    gates, ups = np.split(x, 2, axis=1) if gate == "halves" else (x[:, ::2], x[:, 1::2])
    return np.maximum(gates, 0) * ups


def cut_along_k(a, b, ends):
    return np.array([wide(a)[:, own] @ wide(b)[own] for own in spans(ends)])


@pytest.mark.small
class TestGate:
    @pytest.mark.parametrize("gate", GATES)
    def test_exact_values_and_unused_rows(self, device, gate):
        a, b, ends = whole((12, 16)), whole((3, 16, 32)), [3, 3, 7]
        expected = gated_relu(a, b, ends, gate)
        a[7:] = b[1] = np.nan
        out = on(device, poisoned((12, 16)))
        argument = ckreg.GroupedGemmFixedNK(
            on(device, a), on(device, b), ends, epilogue=[("gated", "relu", gate)], out=out
        )
        assert_equal(argument.reference()[0], expected)

        @for_each_instance(argument)
        def _(instance):
            out[...] = np.nan
            assert_equal(instance.launch(argument), expected)

    def test_the_reference_gates_after_the_earlier_steps(self):
        bias = np.array([[1.0, 3.0]])
        argument = ckreg.GroupedGemmFixedNK(
            np.ones((1, 1)), np.ones((1, 1, 2)), [1], ds=[bias], epilogue=["add", SWIGLU]
        )
        assert argument.reference()[0].item() == pytest.approx(2 / (1 + math.exp(-2)) * 4)

    @pytest.mark.parametrize("gate", GATES)
    @pytest.mark.parametrize("activation", ["relu", "silu", "gelu", "fast_gelu"])
    def test_every_activation(self, device, activation, gate):
        epilogue = ["add", ["gated", activation, gate]]
        for dtype, n in ("bfloat16", 96), ("float32", 70), ("float64", 2):
            assert_right(FixedNK(dtype=dtype, m=[5, 0, 19], n=n, k=48, epilogue=epilogue), device)

    @pytest.mark.parametrize("gate", GATES)
    def test_split_k_and_an_empty_sum(self, device, gate):
        options = {"dtype": "float16", "m": [1, 3], "epilogue": ["add", ["gated", "silu", gate]]}
        assert_right(FixedNK(n=32, k=2048, k_batch=4, unused_rows=2, **options), device)
        assert_right(FixedNK(n=32, k=0, **options), device)

    def test_calls_that_differ_in_rows_or_gate(self, device):
        b = whole((2, 16, 32))
        for rows, gate in itertools.product([40, 39, 38], GATES):
            a, ends, step = whole((rows, 16)), [9, rows], ("gated", "relu", gate)
            e = ckreg.grouped_gemm_fixed_nk(on(device, a), on(device, b), ends, epilogue=[step])
            assert_equal(e, gated_relu(a, b, ends, gate))


@pytest.mark.parametrize("m", [[150, 0, 37, 270], [1, 0, 4, 2, 7, 0]], ids=["prefill", "decode"])
@pytest.mark.parametrize("layout", ["RCR", "RRR"])
@pytest.mark.parametrize("gate", GATES)
def test_gated_expert_layers(device, gate, layout, m):
    step, sizes = ["gated", "silu", gate], {"layout": layout, "m": m, "n": 544, "k": 208}
    int8 = {"dtype": Dtypes("bfloat16", "int8"), "b_op": "multiply", "b_extra": ["gn"]}
    assert_right(FixedNK(dtype="bfloat16", epilogue=[step], **sizes), device)
    assert_right(FixedNK(**int8, epilogue=["add", step], **sizes), device)


@pytest.mark.small
class TestRaggedK:
    @pytest.mark.parametrize("offsets_dtype", [None, np.int32, np.int64], ids=str)
    def test_exact_values_empty_groups_and_unused_rows(self, device, offsets_dtype):
        dy, x, ends = whole((90, 24)), whole((90, 16)), [0, 3, 3, 70, 77]
        expected = cut_along_k(dy.T, x, ends)
        dy[77:] = x[77:] = np.nan
        offsets = on(device, np.array(ends, offsets_dtype)) if offsets_dtype else ends
        out = on(device, poisoned((5, 24, 16)))
        argument = ckreg.GroupedGemmFixedNK(on(device, dy).T, on(device, x), offsets, out=out)
        assert_equal(argument.reference()[0], expected)

        @for_each_instance(argument)
        def _(instance):
            out[...] = np.nan
            assert_equal(instance.launch(argument), expected)

    def test_a_nan_stays_in_its_group(self, device):
        dy, x, ends = whole((80, 64), bfloat16), whole((80, 64), bfloat16, 1), [5, 9, 80]
        expected = cut_along_k(dy.T, x, ends)
        dy[5:9] = x[5:9] = np.nan
        argument = ckreg.GroupedGemmFixedNK(on(device, dy).T, on(device, x), ends)

        @for_each_instance(argument)
        def _(instance):
            assert_equal(instance.launch(argument)[::2], expected[::2].astype(bfloat16))

    def test_accumulating_in_place_and_splitting(self, device):
        sizes = {"dtype": "float32", "ragged": "k", "layout": "CRR", "m": 24, "n": 40}
        options = {"epilogue": ["add"], "ds": ["gmn"], "in_place": True}
        assert_right(FixedNK(k=[9, 0, 30], **sizes, **options), device)
        assert_right(FixedNK(k=[700, 0, 2], k_batch=4, epilogue=["add", "gelu"], **sizes), device)

    @pytest.mark.parametrize(("k", "ends"), [(0, [0, 0]), (5, [0, 0]), (5, [])])
    def test_no_group_has_rows(self, device, k, ends):
        a, b = on(device, whole((8, k))), on(device, whole((k, 16)))
        assert_equal(ckreg.grouped_gemm_fixed_nk(a, b, ends), np.zeros((len(ends), 8, 16)))

    @pytest.mark.parametrize("bad", [[5, 3, 8], [-1, 4, 8], [2, 4, 9], [2**31 - 1, -(2**31), 3]])
    def test_offsets_that_go_bad_after_planning_stay_in_bounds(self, device, bad):
        dy, x = whole((8, 16)), whole((8, 24))
        offsets = on(device, np.array([2, 4, 8], np.int32))
        argument = ckreg.GroupedGemmFixedNK(on(device, dy).T, on(device, x), offsets)

        @for_each_instance(argument)
        def _(instance):
            offsets[...] = on(device, np.array([2, 4, 8], np.int32))
            plan = instance.plan(argument)
            offsets[...] = on(device, np.array(bad, np.int32))
            if device == "cpu":
                with pytest.raises(ckreg.ArgumentError, match="offsets"):
                    plan()
            else:
                assert np.isnan(wide(plan())).all()

    def test_calls_that_differ_in_one_size(self, device):
        for m, k in (40, 40), (39, 39), (39, 40), (40, 39):
            a, b, ends = whole((m, k)), whole((k, 16)), [9, k]
            e = ckreg.grouped_gemm_fixed_nk(on(device, a), on(device, b), ends)
            assert_equal(e, cut_along_k(a, b, ends))

    def test_a_repeated_call_checks_its_offsets_against_k(self):
        a, b = whole((16, 8)), whole((8, 16))
        ckreg.grouped_gemm_fixed_nk(a, b, [3, 8])
        with pytest.raises(ckreg.ArgumentError, match=r"offsets\[1\] is 9, past the 8 rows of b"):
            ckreg.grouped_gemm_fixed_nk(a, b, [3, 9])


@pytest.mark.parametrize("layout", ["CRR", "RRR", "RCR"])
@pytest.mark.parametrize("k", [[150, 0, 37, 270], [1, 0, 4, 2, 7, 0]], ids=["long", "short"])
def test_weight_gradients(device, layout, k):
    for dtype in "float16", "bfloat16", "float32":
        sizes = {"m": 272, "n": 208, "k": k, "unused_rows": 7}
        assert_right(FixedNK(dtype=dtype, ragged="k", layout=layout, **sizes), device)


@pytest.mark.parametrize(
    "form",
    [
        *({"m": [130, 250], "k": 1024, "epilogue": ["add", ["gated", "silu", g]]} for g in GATES),
        {"ragged": "k", "m": 380, "k": [600, 0, 424], "epilogue": ["add"]},
    ],
    ids=[*GATES, "ragged_k"],
)
def test_tuning_verifies_a_sample_of_a_large_problem(form):
    bench = Bench(FixedNK(dtype="float32", n=1536, **form).bind)
    assert bench.sampled
    assert bench.verify(ckreg.default_factory().select(bench.argument)).fault is None


def test_each_form_is_tuned_apart():
    epilogues = [["silu"], *([["gated", "silu", gate]] for gate in GATES)]
    problems = [FixedNK(dtype="float16", m=64, n=64, k=64, epilogue=each) for each in epilogues]
    problems.append(FixedNK(dtype="float16", ragged="k", m=64, n=64, k=64, epilogue=["silu"]))
    described = [problem.describe("cpu") for problem in problems]
    assert len(set(map(key_of, described))) == len(problems)
    assert len({each.operation for each in described[:3]}) == 3


def test_a_family_is_offered_only_the_features_that_it_lists():
    class Eager(ckreg.Family):
        name, operation, features = "eager", ckreg.GroupedGemmFixedNK, ("gate",)

        def is_supported_argument(self, argument):
            return ckreg.Support()

    class Older(Eager):
        features = ckreg.Family.features

    eager, older = (
        ckreg.Instance("id", f(ckreg.Target.named("cpu-generic"), None)) for f in (Eager, Older)
    )
    gated = ckreg.GroupedGemmFixedNK(whole((4, 8)), whole((1, 8, 8)), [4], epilogue=[SWIGLU])
    ragged = ckreg.GroupedGemmFixedNK(whole((4, 8)), whole((8, 8)), [4])
    assert eager.is_supported_argument(gated)
    for instance, argument, feature in (older, gated, "gate"), (eager, ragged, "ragged_k"):
        with pytest.raises(ckreg.UnsupportedError, match=f"features do not include {feature}"):
            instance.launch(argument)


@pytest.mark.parametrize(
    ("b", "options", "message"),
    [
        (whole((1, 8, 7)), {"epilogue": [SWIGLU]}, "N is 7, which is odd"),
        (whole((1, 8, 8)), {"epilogue": [SWIGLU, "relu"]}, "only be the last step"),
        (whole((1, 8, 8)), {"epilogue": SWIGLU}, "only be the last step"),
        (whole((1, 8, 8)), {"epilogue": ["gated"]}, "takes an activation"),
        (whole((1, 8, 8)), {"epilogue": [("gated", "add", "halves")]}, "takes an activation"),
        (whole((1, 8, 8)), {"epilogue": [("gated", "silu", "both")]}, "halves or interleaved"),
        (whole((1, 8, 8)), {"epilogue": [SWIGLU], "out": whole((4, 8))}, r"shape \[4, 4\]"),
        (whole((1, 8, 8)), {"epilogue": ["add", SWIGLU], "ds": [whole((4,))]}, "the product"),
        (whole((1, 8, 8), np.int8), {"epilogue": [SWIGLU]}, "floating-point a"),
        (whole((8, 8)), {"epilogue": [SWIGLU]}, r"needs b as \[G,K,N\]"),
        (whole((8, 8)), {"out": whole((4, 8))}, r"shape \[1, 4, 8\]"),
    ],
)
def test_mistakes(b, options, message):
    with pytest.raises(ckreg.ArgumentError, match=message):
        ckreg.grouped_gemm_fixed_nk(whole((4, 8), b.dtype), b, [4], **options)


def test_mistakes_elsewhere():
    with pytest.raises(ckreg.ArgumentError, match="last step of grouped_gemm_fixed_nk"):
        ckreg.grouped_gemm([whole((4, 8))], [whole((8, 8))], epilogue=[SWIGLU])
    with pytest.raises(ckreg.ArgumentError, match="k is a list, which needs `ragged: k`"):
        FixedNK(dtype="float16", m=4, n=8, k=[3, 5]).describe("cpu")
