import string

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import (
    assert_equal,
    assert_right,
    factory,
    for_each_instance,
    on,
    own_factory,
    whole,
    wide,
)

import ckreg
from ckreg.problems import ContractionProblem

M2N3, M3N2, G2 = "gabk,gcdek->gcadbe", "gabck,gdek->gcadbe", "ghabk,ghcdk->ghacbd"


def known(spec, *sizes, marks=()):
    """`sizes` follow batch, M, N, K: A's indices but the last, then B's own."""
    a, b = spec.partition("->")[0].split(",")
    sizes = dict(zip(dict.fromkeys(a[:-1] + b), sizes, strict=True))
    problem = ContractionProblem(dtype="float16", spec=spec, sizes=sizes, epilogue=["add"])
    return pytest.param(problem, id="x".join(map(str, sizes.values())), marks=marks)


# Sizes that Composable Kernel tests, and the two that it disables (N = 66 and K = 258).
KNOWN = [
    known("gabk,gcdek->gcadeb", 1, 64, 256, 3, 12, 64, 768, marks=pytest.mark.large),
    known(M2N3, 1, 4, 128, 4, 16, 32, 256),
    known(M2N3, 4, 4, 128, 4, 16, 32, 256),
    known(M2N3, 1, 1, 16, 1, 1, 16, 16, marks=pytest.mark.small),
    known(M2N3, 2, 4, 8, 2, 2, 8, 32, marks=pytest.mark.small),
    known(M3N2, 1, 4, 8, 256, 32, 128, 1024, marks=pytest.mark.large),
    known(M2N3, 1, 1, 130, 2, 4, 32, 256),
    known(M2N3, 1, 1, 128, 1, 1, 66, 256, marks=pytest.mark.small),
    known(M2N3, 1, 1, 128, 1, 1, 64, 258, marks=pytest.mark.small),
    known(M2N3, 1, 4, 256, 4, 16, 32, 256),
    known(G2, 1, 2, 4, 128, 16, 256, 2048, marks=pytest.mark.large),
    known(G2, 1, 2, 4, 256, 16, 128, 64),
]


@pytest.mark.parametrize("problem", KNOWN)
def test_known_sizes(request, device, problem):
    large = request.node.get_closest_marker("large")
    assert_right(problem, device, init="integer" if large else "decimal", repeat=False)


@pytest.mark.small
@pytest.mark.parametrize("spec", ["mk,nk->mn", "km,kn->nm"])
def test_every_tail_of_the_pipelines(device, spec):
    for k in 0, 1, 7, 32, 64, 96, 128, 133, 192, 200, 256, 258, 320, 384, 448, 520:
        sizes = {"m": 128, "n": 128, "k": k}
        assert_right(ContractionProblem(dtype="float16", spec=spec, sizes=sizes), device)


@pytest.mark.parametrize("k", [256, 512, 768, 1024, 1300, 2600])
def test_sums_of_several_cache_blocks(device, k):
    sizes = {"m": 70, "n": 66, "k": k}
    assert_right(ContractionProblem(dtype="float32", spec="mk,kn->mn", sizes=sizes), device)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize(
    ("spec", "sizes"),
    [
        ("gabk,gcdek->gacbde", {"g": 2, "a": 2, "b": 64, "c": 2, "d": 2, "e": 64, "k": 72}),
        ("gabk,gcdek->gcadeb", {"g": 2, "a": 2, "b": 64, "c": 3, "d": 2, "e": 64, "k": 72}),
        ("bhst,bthd->bshd", {"b": 2, "h": 3, "s": 128, "t": 136, "d": 64}),
        ("aebf,dfce->abcd", {"a": 9, "b": 12, "c": 10, "d": 24, "e": 8, "f": 18}),
        ("dbea,ec->abcd", {"a": 24, "b": 5, "c": 12, "d": 20, "e": 24}),
    ],
    ids=["bias_permute", "m_innermost", "attention", "coupled_cluster", "tensor_times_matrix"],
)
def test_usual_contractions(device, spec, sizes, dtype):
    output = spec.partition("->")[2]
    options = {"epilogue": ["add", ["scale", 0.5], ["bilinear", 2, -1]], "ds": [output[-1], output]}
    assert_right(ContractionProblem(dtype=dtype, spec=spec, sizes=sizes, **options), device)
    assert_right(ContractionProblem(dtype=dtype, spec=spec, sizes=sizes, epilogue=["add"]), device)


def assert_like_einsum(device, spec, a, b):
    expected = np.einsum(spec, wide(a), wide(b))
    argument = ckreg.Contraction(spec, on(device, a), on(device, b), out_dtype="float32")
    assert_equal(argument._by_matmul(wide(a), wide(b)), expected)  # the large problems' reference

    @for_each_instance(argument)
    def _(instance):
        assert_equal(instance.launch(argument), expected)


@pytest.mark.small
@pytest.mark.parametrize(
    ("spec", "a", "b"),
    [
        (" i k , k j -> j i ", (3, 4), (4, 5)),
        ("aA,Ab", (3, 4), (4, 5)),
        ("bk,kA", (3, 4), (4, 5)),  # an implicit output puts capitals first
        ("...ik,...kj->...ij", (2, 1, 3, 4), (6, 4, 5)),
        ("i...k,kj", (3, 2, 4), (4, 5)),
        ("ik,kj->ij", (3, 1), (4, 5)),
        ("i,i", (7,), (7,)),
        ("i,j", (7,), (3,)),
        (",ij->ji", (), (3, 2)),
        ("ij,ij->ij", (3, 2), (3, 2)),
        ("iik,kj->ij", (3, 3, 4), (4, 5)),
        ("ixk,kjy->ij", (3, 2, 4), (4, 5, 3)),
        ("abcdefgk,khij->jaibhcgdfe", (2,) * 8, (2,) * 4),
    ],
)
def test_specs_are_read_as_numpy_reads_them(device, spec, a, b):
    assert_like_einsum(device, spec, np.asarray(whole(a)), whole(b))


@st.composite
def einsums(draw):
    labels = st.sampled_from(string.ascii_letters[23:30])
    sizes = {label: draw(st.integers(1, 5)) for label in string.ascii_letters[23:30]}
    terms = [draw(st.lists(labels, max_size=5)) for _ in "ab"]
    kept = [label for label in dict.fromkeys(terms[0] + terms[1]) if draw(st.booleans())]
    output = "->" + "".join(draw(st.permutations(kept))) if draw(st.integers(0, 3)) else ""
    arrays = []
    for term in terms:
        order = draw(st.permutations(range(len(term))))
        steps = [draw(st.sampled_from([1, 1, 2, -1])) for _ in term]
        stored = np.asarray(whole([sizes[term[axis]] * abs(steps[axis]) for axis in order]))
        arrays.append(stored.transpose(np.argsort(order))[*(np.s_[::s] for s in steps), ...])
    return ",".join(map("".join, terms)) + output, *arrays


@settings(max_examples=120, derandomize=True, deadline=None, suppress_health_check=HealthCheck)
@given(case=einsums())
def test_random_specs_and_strides_match_einsum(device, case):
    spec, a, b = case
    if device != "cpu":  # torch has no negative strides; test_promise.py covers them on a GPU
        a, b = a.copy("K"), b.copy("K")
    assert_like_einsum(device, spec, a, b)


def test_the_one_call_form_with_a_bias(device):
    a, b, bias = whole((2, 3, 4, 8)), whole((2, 2, 3, 5, 8)), whole((2, 1, 2, 1, 3, 5))
    spec = "gabk,gcdek->gacbde"
    e = ckreg.contract(spec, on(device, a), on(device, b), ds=[on(device, bias)], epilogue=["add"])
    assert_equal(e, np.einsum(spec, wide(a), wide(b)) + bias)


@pytest.mark.parametrize("target", ["cpu-avx2", "cpu-avx512", "sm_90a"])
def test_each_tuned_target_has_both_pipelines(target):
    sizes = {"m": 512, "n": 512, "k": 512}
    problem = ContractionProblem(dtype="float16", spec="mk,nk->mn", sizes=sizes)
    names = [instance.id.rpartition("/")[2] for instance in factory().resolve(problem, target)]
    assert {name[:2] for name in names} >= {"v1", "v3"}


@pytest.mark.parametrize(("spec", "merged"), [("abkl,nkl->abn", True), ("abkl,nlk->ban", False)])
def test_adjacent_indices_merge_before_an_instance_is_asked(spec, merged):
    sizes = {"a": 2, "b": 128, "n": 128, "k": 4, "l": 64}
    argument = ContractionProblem(dtype="float16", spec=spec, sizes=sizes).describe("cuda")
    _, m, _, k = own_factory().resolve(argument, "sm_80")[0].implementation.gemm(argument).ranks
    assert (m == 1, k == 1) == (merged, merged)
