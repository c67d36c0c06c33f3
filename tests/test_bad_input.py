"""A mistake in a call gives one error that names the cause, before anything is written."""

import numpy as np
import pytest
from sample_plugins import Matmul, factory_of
from support import factory, poisoned, whole

import ckreg

A, B, W = whole((8, 16)), whole((16, 4)), whole((3, 16, 4))
ENDS = [2, 4, 8]


def grouped(out, a=(A,), b=(B,), **options):
    return ckreg.grouped_gemm(a, b, out=[out], **options)


def experts(out, a=A, b=W, offsets=ENDS, **options):
    return ckreg.grouped_gemm_fixed_nk(a, b, offsets, out=out, **options)


def contract(out, spec="mk,kn->mn", a=A, b=B, **options):
    return ckreg.contract(spec, a, b, out=out, **options)


each_call = pytest.mark.parametrize("call", [grouped, experts, contract])


def assert_refused(call, message, error=ValueError, **options):
    out = poisoned((8, 4))
    with pytest.raises(ckreg.Error) as caught:
        call(out, **options)
    assert message in str(caught.value)
    assert isinstance(caught.value, error)
    assert np.isnan(out).all()


@pytest.mark.parametrize(
    ("call", "options", "message"),
    [
        (grouped, {"b": [B[:9]]}, "K is 16 in one and 9 in the other"),
        (grouped, {"b": [B, B]}, "b has 2 arrays, but a has 1"),
        (grouped, {"b": [W]}, "b[0] has shape [3, 16, 4]; expected [K,N]"),
        (grouped, {"a": [A[:7]]}, "out[0] has shape [8, 4], but the result has shape [7, 4]"),
        (
            grouped,
            {"ds": [[A]], "epilogue": ["add"]},
            "[8, 16], which does not broadcast to [8, 4]",
        ),
        (experts, {"b": W.swapaxes(1, 2)}, "Pass weights stored as [G,N,K] transposed"),
        (experts, {"b": (W, W)}, "b has 2 tensor(s) and b_op is None"),
        (experts, {"a_op": "add"}, "a has 1 tensor(s) and a_op is 'add'"),
        (experts, {"a": (A, A), "a_op": ("add_scale", 1)}, "add_scale takes 2 finite number(s)"),
        (
            experts,
            {"b": (W, whole((3, 4))), "b_op": "multiply"},
            "b[1] has shape [3, 4], which does not broadcast to [3, 16, 4]",
        ),
        (
            experts,
            {"ds": [whole((3, 4))], "epilogue": ["add"]},
            "ds[0] has shape [3, 4], which does not broadcast to [8, 4]",
        ),
        (
            experts,
            {"ds": [whole((2, 1, 4))], "epilogue": ["add"]},
            "ds[0] has shape [2, 1, 4], which does not broadcast to [3, 1, 4]",
        ),
        (contract, {"spec": "mk,kn,nj->mj"}, "has 3 operand(s), and two are supported"),
        (contract, {"spec": "mk->m"}, "has 1 operand(s)"),
        (contract, {"spec": "m1,1n->mn"}, "a stray '1'"),
        (contract, {"spec": "m..k,kn->mn"}, "a stray '.'"),
        (contract, {"spec": "gmk,kn->mn"}, "the indices 'gmk', but a has shape [8, 16]"),
        (contract, {"spec": "mk,nk->mn"}, "index 'k' has size 16 in a and 4 in b"),
        (contract, {"spec": "kk,kn->n"}, "index 'k' has sizes 8 and 16 in a"),
        (contract, {"spec": "mk,kn->mz"}, "'z' is in neither operand; they have m=8, k=16, n=4"),
        (contract, {"spec": "mk,kn->mm"}, "index 'm' appears twice"),
        (contract, {"spec": "...k,kn->n"}, "its output needs '...' too"),
    ],
)
def test_mismatched_shapes(call, options, message):
    assert_refused(call, message, **options)


@pytest.mark.parametrize(
    ("call", "options", "message"),
    [
        (grouped, {"a": A}, "expected a list of arrays, one for each group"),
        (grouped, {"a": [A.tolist()]}, "a[0] is a list; expected a NumPy array"),
        (grouped, {"b": [B.astype(np.float32)]}, "a is float16 and b is float32"),
        (grouped, {"b": [B.astype(np.uint16)]}, "b[0] has dtype uint16"),
        (grouped, {"a": [np.ma.masked_less(A, 0)]}, "a[0] is a masked array"),
        (experts, {"offsets": [2.0, 4, 8]}, "offsets[0] is 2.0; expected an integer"),
        (experts, {"offsets": np.array([2.0, 4, 8])}, "offsets is float64; allowed here: int32"),
        (contract, {"out_dtype": "float32"}, "out is float16, but out_dtype is float32"),
        (contract, {"out_dtype": "fp8"}, "unknown dtype 'fp8'"),
        (contract, {"epilogue": "relu"}, "expected a list of steps"),
    ],
)
def test_wrong_types(call, options, message):
    assert_refused(call, message, TypeError, **options)


def test_groups_of_different_dtypes():
    with pytest.raises(ckreg.ArgumentTypeError, match=r"a\[1\] is float32, but a\[0\] is float16"):
        ckreg.grouped_gemm([A, A.astype(np.float32)], [B, B])


@each_call
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epilogue": ["gleu"]}, "epilogue[0] is 'gleu'; allowed: add, multiply"),
        ({"epilogue": ["scale", 2]}, "as in the step ['scale', 0.5]"),
        ({"epilogue": [("scale", 10**400)]}, "finite number"),
        ({"epilogue": ["add"]}, "the epilogue consumes 1 D tensor(s), but ds has 0"),
        ({"k_batch": 0}, "k_batch is 0; allowed: 1 to 65536"),
        ({"instance": "xdl_grouped/cpu-generic/absent"}, "unknown instance"),
    ],
)
def test_bad_options(call, options, message):
    call(poisoned((8, 4)))  # a remembered good call must not let a bad one through
    assert_refused(call, message, **options)


@pytest.mark.parametrize("kind", [list, np.int32, np.int64])
@pytest.mark.parametrize(
    ("ends", "message"),
    [
        ([5, 3, 8], "offsets[1] is 3"),
        ([-1, 4, 8], "offsets[0] is -1"),
        ([2, 4, 9], "offsets[2] is 9"),
        ([0, 2, 4, 8], "offsets has 4 entries, but b has 3 groups"),
        ([4, 8], "offsets has 2 entries, but b has 3 groups"),
    ],
)
def test_bad_offsets_on_the_host(kind, ends, message):
    experts(poisoned((8, 4)), offsets=kind(ENDS))
    assert_refused(experts, message, offsets=kind(ends))


@each_call
def test_an_out_that_cannot_be_written(call):
    out = poisoned((8, 4))
    call(out)
    out.flags.writeable = False
    with pytest.raises(ckreg.ArgumentError, match="is read-only"):
        call(out)
    with pytest.raises(ckreg.ArgumentError, match="overlaps itself"):
        call(np.lib.stride_tricks.as_strided(poisoned((32,)), (8, 4), (4, 2)))


def test_out_may_interleave_with_an_input_but_not_overlap_it():
    matrix = whole((8, 20))
    a, before = matrix[:, :16], matrix.copy()
    contract(matrix.copy()[:, 16:], a=a)
    with pytest.raises(ckreg.ArgumentError, match="out overlaps a"):
        contract(matrix[:, 15:19], a=a)
    np.testing.assert_array_equal(matrix, before)
    np.testing.assert_array_equal(contract(matrix[:, 16:], a=a), before[:, :16] @ B)


def test_out_may_be_a_d_but_not_a_shifted_one():
    rows = whole((9, 4))
    expected = A @ B + rows[:8]
    np.testing.assert_array_equal(contract(rows[:8], ds=[rows[:8]], epilogue=["add"]), expected)
    with pytest.raises(ckreg.ArgumentError, match=r"out overlaps ds\[0\]"):
        contract(rows[:8], ds=[rows[1:]], epilogue=["add"])


@pytest.mark.parametrize("groups", [2, 200])
def test_the_outs_of_two_groups_may_not_overlap(groups):
    out = np.hsplit(poisoned((8, 4 * groups)), groups)
    ckreg.grouped_gemm([A] * groups, [B] * groups, out=out)
    with pytest.raises(ckreg.ArgumentError, match=r"out\[\d+\] overlaps out\[\d+\]"):
        ckreg.grouped_gemm([A] * groups, [B] * groups, out=[*out[:-1], out[0]])


def test_a_result_too_large_for_memory():
    column = np.broadcast_to(np.float32(1), (2**22, 1))
    with pytest.raises(ckreg.OutOfMemoryError, match=r"65,536\.0 GiB"):
        ckreg.grouped_gemm([column], [column.T])


def test_an_instance_refuses_what_it_does_not_support():
    other = factory().resolve(ckreg.Contraction("mk,kn", A, B))[0]
    assert_refused(grouped, "computes contraction, not grouped_gemm", instance=other.id)


def test_when_nothing_supports_a_problem_the_error_gives_the_refusals():
    with pytest.raises(ckreg.UnsupportedError, match="matmul/cpu-generic/only: needs float32"):
        factory_of(Matmul).plan(ckreg.GroupedGemm([A], [B]))


def test_a_description_resolves_but_does_not_launch():
    problem = ckreg.problems.GroupedGemmProblem(dtype="float32", m=1, n=2, k=3)
    instance = factory().resolve(problem)[0]
    assert instance.IsSupportedArgument(problem)
    for unbound in problem, problem.describe():
        with pytest.raises(ckreg.ArgumentError, match=r"problem\.bind\(\)"):
            instance.launch(unbound)
