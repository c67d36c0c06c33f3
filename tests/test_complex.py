"""complex64 and complex128, and torch's lazily conjugated and negated views."""

import itertools

import msgspec
import numpy as np
import pytest
from sample_plugins import source_of
from support import (
    assert_equal,
    assert_right,
    captured,
    factory,
    for_each_instance,
    on,
    supporting,
    whole,
    wide,
)

import ckreg
from ckreg.checking._samples import samples
from ckreg.checking._trial import Trial
from ckreg.checking._verify import Expected
from ckreg.memory._dtypes import COMPLEX
from ckreg.problems import ContractionProblem, GroupedGemmProblem

PAIRS = [
    ("complex64", "complex64"),
    ("complex128", "complex128"),
    ("float32", "complex64"),
    ("complex128", "float64"),
]
each_pair = pytest.mark.parametrize(("a", "b"), PAIRS)


def contraction(spec, a, b, **fields):
    sizes = {name: fields.pop(name) for name in set(spec) if name.isalpha()}
    given = {"dtype": {"a": a, "b": b}, "spec": spec, "sizes": sizes, **fields}
    return msgspec.convert(given, ContractionProblem)


@pytest.mark.small
@pytest.mark.parametrize("schema", [ContractionProblem, GroupedGemmProblem])
@pytest.mark.parametrize("seed", [1, 2])
def test_seeded_problems(device, schema, seed):
    drawn = (each for each in samples(schema, seed, COMPLEX) if each.types().e in COMPLEX)
    for problem in itertools.islice(drawn, 20):
        assert_right(problem, device, guard=1024 * (seed - 1))


@each_pair
@pytest.mark.parametrize(
    ("spec", "sizes"),
    [
        ("mk,kn->mn", {"m": 203, "n": 301, "k": 270}),
        ("km,nk->nm", {"m": 700, "n": 5, "k": 131}),
        ("mk,kn->mn", {"m": 9, "n": 33, "k": 0}),
        ("gmk,gnk->gmn", {"g": 700, "m": 4, "n": 3, "k": 5}),
        ("kg,kg->g", {"g": 600, "k": 300}),
        ("ij,ji->ij", {"i": 130, "j": 290}),
        ("ij,ij->", {"i": 130, "j": 290}),
        ("gij,ji->g", {"g": 3, "i": 130, "j": 290}),
        ("mk,k->m", {"m": 700, "k": 900}),
        ("mxk,kn->mn", {"m": 40, "x": 7, "k": 20, "n": 50}),
        ("xmk,kny->mn", {"m": 40, "x": 7, "k": 20, "n": 50, "y": 19}),
        ("mk,nk->mn", {"m": 20, "n": 9, "k": 5000}),
        ("ij,i->ij", {"i": 30, "j": 77}),
    ],
)
def test_sizes_of_several_blocks(device, a, b, spec, sizes):
    assert_right(contraction(spec, a, b, **sizes), device)
    steps = ["multiply", ["bilinear", 2, -1], ["scale", 0.5]]
    assert_right(contraction(spec, a, b, **sizes, epilogue=steps), device, repeat=False)


@pytest.mark.parametrize("rank", [14, 34])
def test_a_gate_on_a_state_of_many_indices(device, rank):
    """At the larger rank the problem is too long to be a kernel's parameter."""
    labels = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKL"
    state, gate = labels[:rank], labels[1:rank:5] + labels[rank : rank + 3]
    kept = [label for label in state + gate if (label in state) != (label in gate)]
    spec = f"{state},{gate}->{''.join(kept[::2] + kept[1::2])}"
    sizes = {label: 2 if place % 7 < 3 or rank < 20 else 1 for place, label in enumerate(labels)}
    used = {label: sizes[label] for label in state + gate}
    assert_right(ContractionProblem(dtype="complex64", spec=spec, sizes=used), device)


def test_many_groups_and_a_graph(device):
    problem = GroupedGemmProblem(dtype="complex64", m=[*range(0, 400, 10)], n=70, k=19)
    assert_right(problem, device)
    if device != "cpu":
        import torch

        a, b = (on(device, whole((70, 70), np.complex64, seed)) for seed in (1, 2))
        for instance in supporting(ckreg.GroupedGemm([a] * 12, [b] * 12)):
            graph, e = captured(
                torch, lambda id=instance.id: ckreg.grouped_gemm([a] * 12, [b] * 12, instance=id)
            )
            graph.replay()
            assert_equal(e, wide(a) @ wide(b))


@each_pair
def test_vendor_takes_what_the_cores_refuse(device, a, b):
    for fields in {"k_batch": 3}, {"epilogue": ["add"] * 5}:
        trial = Trial(contraction("mk,kn->mn", a, b, m=20, n=30, k=40, **fields), device)
        (instance,) = factory().resolve(trial.argument)
        assert (instance.plugin, trial.fault(instance)) == ("vendor", None)


def test_a_real_operand_halves_the_work():
    """An infinity times the zero of a widened operand would be NaN."""
    a, b = np.ones((40, 40), np.float32), np.full((40, 40), complex(np.inf, 1), np.complex64)
    for argument in ckreg.Contraction("mk,kn", a, b), ckreg.Contraction("mk,kn", b, a):

        @for_each_instance(argument)
        def _(instance, argument=argument):
            assert (instance.launch(argument).imag == 40).all()


def test_the_check_sees_a_wrong_imaginary_part():
    a = whole((4, 4), np.complex64)
    expected = Expected(ckreg.Contraction("mk,kn", a, a))
    assert expected.mistake([a @ a]) is None
    assert "16 of 16" in expected.mistake([a @ a + 0.01j])


def test_elements_that_lie_on_half_of_their_size():
    a = np.zeros(33, np.float64)[1:].view(np.complex128).reshape(4, 4)
    records = np.zeros((4, 4), [("value", np.complex128), ("more", np.float64)])
    a[...] = records["value"] = whole((4, 4), np.complex128)
    for multiply in ckreg.contract, ckreg.einsum:
        assert_equal(multiply("mk,kn", a, records["value"]), a @ a)
        assert_equal(multiply("mk,kn", a, a), a @ a)


def test_a_family_gets_complex_numbers_only_if_it_lists_them(install):
    install("plain", source_of("plain", "def multiply(self, a, b, e, k_batch): e[...] = a @ b"))
    a = whole((4, 4), np.complex64)
    verdicts = ckreg.Factory().explain(ckreg.GroupedGemm([a], [a]))
    reasons = {support.reason for each, support in verdicts if each.plugin == "plain"}
    assert reasons == {"its family's features do not include complex64"}


C64 = whole((4, 4), np.complex64)


@pytest.mark.parametrize(
    ("a", "options", "message"),
    [
        (C64.real.astype(np.float64), {}, "complex64 goes with complex64 or float32"),
        (C64, {"out_dtype": "float32"}, "out is float32; allowed here: complex64"),
        (C64, {"epilogue": ["relu"]}, "complex numbers have no activation"),
        (C64, {"epilogue": ["add"], "ds": [C64.astype(complex)]}, r"ds\[0\] is complex128"),
    ],
)
def test_mistakes(a, options, message):
    with pytest.raises(ckreg.ArgumentError, match=message):
        ckreg.contract("mk,kn", a, C64, **options)


def test_where_complex_numbers_have_no_meaning():
    with pytest.raises(ckreg.ArgumentTypeError, match="only grouped_gemm and contract"):
        ckreg.grouped_gemm_fixed_nk(C64, C64[None], [4])
    with pytest.raises(ckreg.ArgumentTypeError, match=r"ds\[0\] is complex64"):
        ckreg.contract("mk,kn", C64.real, C64.real, ds=[C64], epilogue=["add"])


LAZY = {
    "conjugated": lambda x: x.conj(),
    "negated": lambda x: x._neg_view(),
    "both": lambda x: x.conj()._neg_view().mT,
}


@pytest.mark.parametrize("lazy", LAZY.values(), ids=LAZY)
def test_lazy_views_mean_what_they_say(torch, device, lazy):
    x, y, d = (torch.from_numpy(whole((6, 6), np.complex64, i)).to(device) for i in range(3))
    for a, b in [(x, y), (lazy(x), y), (x, lazy(y)), (lazy(x), lazy(y).imag)] * 2:
        expected = wide(a) @ wide(b)
        assert_equal(ckreg.contract("mk,kn", a, b), expected)
        assert_equal(ckreg.einsum("mk,kn", a, b), expected)
        es = ckreg.grouped_gemm([x, a], [b, b], ds=[[d, lazy(d)]], epilogue=["add"])
        assert_equal(es[1], expected + wide(lazy(d)))
        out = lazy(torch.zeros_like(x))
        assert ckreg.contract("mk,kn", a, b, out=out) is out
        assert_equal(out, expected)


@pytest.mark.parametrize("lazy", LAZY.values(), ids=LAZY)
def test_a_plan_follows_a_lazy_view(torch, device, lazy):
    x, y = (torch.from_numpy(whole((6, 6), np.complex64, i)).to(device) for i in range(2))
    a, out = lazy(x), lazy(y.clone())
    plan = factory().plan(ckreg.Contraction("mk,kn", a, y, ds=[out], epilogue=["add"], out=out))
    x *= 2
    expected = wide(a) @ wide(y) + wide(out)
    assert plan() is out
    assert_equal(out, expected)
    a.t_()
    with pytest.raises(ckreg.ArgumentError, match="a has moved"):
        plan()


@pytest.mark.parametrize("real", [None, 0, 1, 2])
def test_derivatives(torch, device, real):
    import ckreg.torch as ck

    def contract(a, b, d):
        return ck.contract("mk,nk->mn", a, b, ds=[d, d], epilogue=["multiply", "add"])

    def grouped(a, b, d):
        return ck.grouped_gemm([a], [b], ds=[[d]], epilogue=["multiply"])[0]

    torch.manual_seed(0)
    dtypes = [torch.float64 if place == real else torch.complex128 for place in range(3)]
    inputs = [torch.randn(2, 2, dtype=each, device=device, requires_grad=True) for each in dtypes]
    for function in contract, grouped:
        assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
        assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)
        assert function(*(x.to("meta") for x in inputs)).dtype == torch.complex128


def test_autocast_leaves_a_real_partner_alone(torch):
    import ckreg.torch as ck

    a, b = torch.from_numpy(C64.real.copy()), torch.from_numpy(C64)
    with torch.autocast("cpu", torch.bfloat16):
        assert_equal(ck.contract("mk,kn", a, b), C64.real @ C64)
        assert_equal(ck.grouped_gemm([a], [b])[0], C64.real @ C64)
        assert_equal(torch.ops.ckreg.contract("mk,kn", a, b, [], "", None, 1, None), C64.real @ C64)
