"""The direct core's paths, which need larger problems than `check` draws."""

import dataclasses
import math
import random

import pytest
from support import captured, factory

import ckreg
from ckreg import Storage
from ckreg.checking._trial import Trial
from ckreg.cores._kernel import Kernel
from ckreg.problems import ContractionProblem, Dtypes, Operand

gpu, small = pytest.mark.gpu, pytest.mark.small
DIRECT = "wmma_contraction/sm_80/direct"
FLOATS = "float16", "bfloat16", "float32", "float64"

KINDS = {
    "inner_product": ("ij,ij->", "i=1201 j=1003"),
    "crossed_sum": ("ij,ji->", "i=1201 j=1003"),
    "column_dots": ("kb,kb->b", "k=37 b=20011"),
    "long_rows": ("ij,j->i", "i=301 j=5003"),
    "short_rows": ("bij,bj->bi", "b=401 i=45 j=64"),
    "even_rows": ("bij,bkj->bik", "b=41 i=301 j=86 k=3"),
    "vector_matrix": ("k,kn->n", "k=1501 n=999"),
    "scaled_rows": ("ij,i->ij", "i=1001 j=777"),
    "odd_transpose": ("ij,ji->ij", "i=1001 j=1203"),
    "reversal": ("abc,b->cba", "a=131 b=53 c=141"),
    "kronecker": ("ij,kl->ikjl", "i=31 j=29 k=33 l=35"),
    "tiny_matrices": ("bij,bkj->bik", "b=30001 i=3 j=5 k=3"),
    "small_matrices": ("bij,bjk->bik", "b=601 i=23 j=17 k=41"),
    "gate": ("aib,ji->ajb", "a=20001 b=7 i=2 j=2"),
    "thin": ("mk,nk->mn", "m=1003 n=7 k=1501"),
    "diagonal": ("iij,j->ij", "i=211 j=13"),
    "empty_sum": ("ik,jk->ij", "i=301 j=17 k=0"),
}


def instance():
    return next(each for each in factory().instances() if each.id == DIRECT)


def problem(spec, sizes, dtype="float32", **options):
    sizes = {pair[0]: int(pair[2:]) for pair in sizes.split()}
    return ContractionProblem(dtype=dtype, spec=spec, sizes=sizes, **options)


def assert_right(problem, **options):
    trial = Trial(problem, "cuda", **options)
    assert instance().is_supported_argument(trial.argument)
    fault = trial.fault(instance())
    assert fault is None, f"{fault.message}\n{problem.to_yaml()}"


def whole(torch, shape, dtype):
    generator = torch.Generator("cuda").manual_seed(len(shape))
    return torch.empty(shape, dtype=dtype, device="cuda").random_(-2, 3, generator=generator)


@gpu
@small
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_at_odd_sizes(kind, dtype):
    assert_right(problem(*KINDS[kind], dtype), guard=0 if dtype == "float16" else 256)


@gpu
@pytest.mark.parametrize("kind", ["long_rows", "vector_matrix", "reversal", "small_matrices"])
def test_epilogues_of_whole_and_split_sums(kind):
    spec, sizes = KINDS[kind]
    e = spec.partition("->")[2]
    steps = ["add", ["scale", 0.25], "multiply", "gelu"]
    ds = [Operand(e[-1], "float32"), e[::-1]]
    assert_right(problem(spec, sizes, "bfloat16", epilogue=steps, ds=ds))
    assert_right(problem(spec, sizes, "float64", epilogue=["add"], ds=[e], in_place=True))
    assert_right(problem(spec, sizes, Dtypes("float16", e="float32")))
    assert_right(problem(spec, sizes, Dtypes("float32", e="bfloat16")))


@gpu
@pytest.mark.parametrize("dtype", FLOATS[1:])
@pytest.mark.parametrize("kind", ["scaled_rows", "reversal", "kronecker", "small_matrices"])
def test_a_bias_along_any_indices(kind, dtype):
    spec, sizes = KINDS[kind]
    e = spec.partition("->")[2]
    for d in e[-1], Operand(e[0], "float16"), e[::-1]:
        assert_right(problem(spec, sizes, dtype, epilogue=[["bilinear", 2, -1]], ds=[d]))


@gpu
@pytest.mark.parametrize("seed", range(48))
def test_any_order_of_indices_and_any_storage(seed):
    source = random.Random(seed)
    owners = ["ae", *source.choices(["abe", "ae", "be", "ab", "ab"], k=source.randint(1, 5))]
    sizes = dict.fromkeys("ghijkl"[: len(owners)], 2)
    while math.prod(sizes.values()) < 2**19:
        label = source.choice(list(sizes))
        sizes[label] += source.randint(1, sizes[label])
    terms = {t: [x for x, of in zip(sizes, owners, strict=True) if t in of] for t in "abe"}
    a, b, e = ("".join(source.sample(term, len(term))) for term in terms.values())
    ways = Storage(), Storage(offset=1), Storage(pad=3), Storage(step=2), Storage(flip=(0,))
    storage = {name: source.choice(ways) for name, term in [("a", a), ("b", b), ("e", e)] if term}
    spec = f"{a},{b}->{e}"
    assert_right(
        ContractionProblem(dtype=FLOATS[seed % 4], spec=spec, sizes=sizes, storage=storage)
    )


@gpu
def test_more_boxes_than_a_block_describes_at_once_and_offsets_past_32_bits(torch):
    rows = whole(torch, [3, 2**30 + 8], torch.float16)
    scales = torch.tensor([1, -2, 3], dtype=torch.float16, device="cuda")
    sums = ckreg.contract("ij,i->j", rows, scales, instance=DIRECT)
    assert torch.equal(sums, rows[0] - 2 * rows[1] + 3 * rows[2])
    part = rows[:, : 2**27]
    dots = ckreg.contract(
        "ij,j->i", part, rows[0, -(2**27) :], out_dtype="float32", instance=DIRECT
    )
    assert torch.equal(dots, (part * rows[0, -(2**27) :]).sum(1, dtype=torch.float32))


@gpu
def test_a_split_sum_replays_from_a_graph(torch):
    x, y = whole(torch, [2, 2**22], torch.float32)
    ckreg.contract("i,i->", x, y, instance=DIRECT)
    graph, result = captured(torch, lambda: ckreg.contract("i,i->", x, y, instance=DIRECT))
    x.neg_()
    graph.replay()
    assert result.item() == (x * y).sum().item()


def run_lowered(spec, a, b, out, **changes):
    """As staging runs it, with operands that no argument can have."""
    family = instance().implementation
    argument = ckreg.Contraction(spec, a, b.to(a.dtype), out=out)
    gemm = family.gemm(argument)
    gemm = gemm.transposed() if gemm.slots[0, 0] else gemm
    b_view = ckreg.Contraction(spec, a.to(b.dtype), b).b
    gemm = dataclasses.replace(gemm, tensors=(argument.a, b_view, argument.e), **changes)
    assert family.params.refusal(gemm) is None
    native, order = family._native(gemm)
    Kernel(lambda *_: native, b"", order, None, None).run(
        [tensor.address for tensor in gemm.tensors], argument.a
    )
    return out


@gpu
@pytest.mark.parametrize("dtypes", [("float16", "float32"), ("float32", "bfloat16")])
@pytest.mark.parametrize("kind", ["crossed_sum", "long_rows", "reversal", "small_matrices"])
def test_sixteen_bits_times_float32(torch, kind, dtypes):
    argument = problem(*KINDS[kind]).describe("cuda")
    a, b = (
        whole(torch, tensor.shape, getattr(torch, dtype))
        for tensor, dtype in zip(argument.inputs, dtypes, strict=True)
    )
    expected = torch.einsum(argument.spec, a.double(), b.double()).float()
    out = torch.empty(expected.shape, device="cuda")
    assert torch.equal(run_lowered(argument.spec, a, b, out), expected)


@gpu
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("result", ["", "a", "ab", "ca", "cba"])
def test_a_b_of_one_is_never_read(torch, result, dtype):
    a = whole(torch, [131, 53, 142], getattr(torch, dtype))
    expected = torch.einsum(f"abc->{result}", a.double())
    out = torch.empty(expected.shape, dtype=torch.promote_types(a.dtype, torch.float32)).cuda()
    unread = torch.full([], math.nan, dtype=a.dtype, device="cuda")
    run_lowered(f"abc,->{result}", a, unread, out, b_is_one=True)
    assert torch.equal(out.double(), expected)


def refusal(problem):
    return instance().is_supported_argument(problem.describe("cuda")).reason


def test_what_is_past_its_limits_is_refused():
    dot = "ij,j->i", "i=8 j=8"
    assert not refusal(problem(*dot, epilogue=["add", "relu"] * 4))
    assert "at most 8 steps" in refusal(problem(*dot, epilogue=["relu"] * 9))
    assert "at most 4 ds" in refusal(problem(*dot, epilogue=["add"] * 5))
    assert "k_batch must be 1" in refusal(problem(*dot, k_batch=2))
    assert "it is int8" in refusal(problem(*dot, "int8"))
    for rank, reason in (16, None), (17, "at most 16 indices after merging, and there are 17"):
        labels = "abcdefghijklmnopq"[:rank]
        found = refusal(problem(f"{labels},->{labels[::-1]}", " ".join(f"{x}=2" for x in labels)))
        assert reason in found if reason else not found
    broadcast = {"a": Storage(broadcast=(0,)), "b": Storage(broadcast=(0,))}
    assert "2**52" in refusal(problem("i,j->", f"i={2**27} j={2**26}", storage=broadcast))


def first_choice(problem):
    verdicts = factory().explain(problem.describe("cuda"), "sm_80")
    return next(each.id for each, support in verdicts if support and "vendor" not in each.id)


@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_it_is_ranked_first_where_there_is_little_reuse(dtype):
    assert first_choice(problem("ij,ji->ij", "i=2500 j=3500", dtype)) == DIRECT
    assert first_choice(problem("kb,kb->b", "k=300 b=100000", dtype)) == DIRECT


def test_it_yields_to_the_fast_cores_where_there_is_much():
    """The gathers for sm_80 are no quicker than it."""
    large = problem("mk,nk->mn", "m=4096 n=4096 k=4096", "bfloat16").describe("cuda")
    seconds = {
        each.id: support.seconds
        for target in ("sm_80", "sm_90a")
        for each, support in factory().explain(large, target)
        if support
    }
    assert seconds[DIRECT] > 3 * seconds["vendor/sm_80/contraction"]
    assert seconds[DIRECT] > 3 * min(t for id, t in seconds.items() if "sm_90a" in id)
