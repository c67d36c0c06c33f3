"""The edges of Hopper's special cores, which random samples seldom reach."""

import numpy as np
import pytest
from support import assert_right, factory, for_each_instance, on, whole

import ckreg
from ckreg import Storage
from ckreg.memory._cards import Card
from ckreg.problems import ContractionProblem as Contraction
from ckreg.problems import Dtypes, Operand
from ckreg.problems import GroupedGemmFixedNKProblem as FixedNK
from ckreg.problems import GroupedGemmProblem as Grouped

gpu, small = pytest.mark.gpu, pytest.mark.small
FOLDED = [
    [],
    ["relu"],
    ["add", "silu"],
    ["multiply", ["scale", 0.5], ["bilinear", 2, -1], "fast_gelu"],
]


def verdict(core, problem):
    verdicts = factory().explain(problem.describe("cuda"), "sm_90a")
    return next(support for instance, support in verdicts if f"{core}-" in instance.id)


def assert_takes_and_is_right(core, problem, **options):
    assert verdict(core, problem), verdict(core, problem).reason
    assert_right(problem, "cuda", **options)


def stacked(spec="dbea,ec->abcd", dtype="float16", sizes=(), **options):
    sizes = {"a": 24, "b": 3, "c": 8, "d": 24, "e": 40, **dict(sizes)}
    return Contraction(dtype=dtype, spec=spec, sizes=sizes, **options)


def grouped(dtype="float16", layout="RCR", m=(40, 8), n=48, k=72, **options):
    return Grouped(dtype=dtype, layout=layout, m=list(m), n=n, k=k, **options)


@gpu
@small
@pytest.mark.parametrize("spec", ["dbea,ec->abcd", "dbea,ce->cbad"])
@pytest.mark.parametrize(
    "sizes",
    [
        {"a": 8, "b": 1, "c": 8, "d": 8, "e": 8},
        {"a": 72, "c": 40, "d": 40, "e": 96},
        {"a": 136, "b": 2, "c": 16, "d": 16, "e": 168},
        {"a": 16, "b": 150, "c": 72, "d": 24, "e": 64},
    ],
    ids=["least", "ragged", "deep", "several_rounds"],
)
def test_stacks_of_any_size(spec, sizes):
    assert_takes_and_is_right("stacks", stacked(spec, sizes=sizes), guard=0)
    assert_takes_and_is_right(
        "stacks", stacked(spec, "bfloat16", sizes, epilogue=["add"], ds=["d"])
    )


@gpu
@pytest.mark.parametrize("axes", ["d", "c", "bcd", "abd", "da"])
def test_stacks_fold_ds_of_any_indices_but_a_whole_layers(axes):
    for epilogue in FOLDED:
        ds = [Operand(axes, "float32"), axes][: len(epilogue) // 2]
        problem = stacked(sizes={"c": 40}, epilogue=epilogue, ds=ds or None)
        assert_takes_and_is_right("stacks", problem)


@gpu
@small
@pytest.mark.parametrize("layout", ["RCR", "RRR", "CRR", "CCR"])
def test_small_tiles_of_any_size(layout):
    m = [8, 64, 72, 0, 200, 16] if layout[0] == "C" else [1, 64, 65, 0, 199, 16]
    for epilogue in FOLDED:
        sizes = {"m": m, "n": [8, 128, 136, 8, 264, 16], "k": [8, 64, 200, 8, 328, 0]}
        problem = grouped("bfloat16", layout, epilogue=epilogue, **sizes)
        assert_takes_and_is_right("small", problem, guard=0 if epilogue else 256)


@pytest.mark.parametrize(
    ("core", "problem", "reason"),
    [
        ("stacks", stacked("dbea,ec->dbca"), "different indices of N"),
        ("stacks", stacked(sizes={"d": 12}), "runs of 16 bytes"),
        ("stacks", stacked(storage={"e": Storage(offset=4)}), "runs of 16 bytes"),
        ("stacks", stacked(epilogue=["add"], ds=["ac"]), "must all be constant"),
        ("stacks", stacked(epilogue=["relu", "relu"]), "last step"),
        ("stacks", stacked(dtype=Dtypes("float16", e="float32")), "be float16"),
        ("small", grouped(k=68), "runs of 16 bytes"),
        ("small", grouped(n=44), "runs of 16 bytes"),
        ("small", grouped(n=44, k=0), "runs of 16 bytes"),
        ("small", grouped(layout="RCC", m=[41]), "runs of 16 bytes"),
        ("small", grouped(storage={"b": Storage(offset=4)}), "8 bytes past a boundary"),
        ("small", grouped(epilogue=["add"], ds=["mn"]), "must vary only"),
        ("small", grouped(epilogue=["gelu"]), "must be relu, silu or fast_gelu"),
        ("small", grouped(k_batch=2), "k_batch must be 1"),
    ],
)
def test_a_special_core_says_why_it_refuses(core, problem, reason):
    assert reason in verdict(core, problem).reason


@gpu
@pytest.mark.parametrize(
    ("spec", "sizes"),
    [
        pytest.param("aebf,dfce->abcd", (17, 16, 12, 24, 20, 16), id="crossed", marks=small),
        pytest.param(
            "gaehbf,gdfhce->gabcd", (2, 9, 8, 3, 11, 40, 10, 13), id="crossed_3", marks=small
        ),
        pytest.param("eafb,fced->abcd", (5, 3, 7, 72, 6, 40), id="along_rows", marks=small),
        pytest.param("aebf,dfce->abcd", (19, 7, 11, 9, 13, 17), id="elements", marks=small),
        pytest.param("gaebf,gcedf->gabcd", (3, 50, 5, 13, 16, 30, 23), id="batches"),
        pytest.param("aebf,dfce->abcd", (56, 40, 48, 32, 48, 56), id="many_waves"),
    ],
)
def test_panels_are_packed_from_any_layout_while_others_are_in_use(spec, sizes):
    sizes = dict(zip(dict.fromkeys(spec.partition("-")[0].replace(",", "")), sizes, strict=True))
    problem = Contraction(dtype="float16", spec=spec, sizes=sizes, epilogue=["add"], ds=["d"])
    assert_takes_and_is_right("panels", problem, init="integer", guard=0)


# Long tiles, and several for each multiprocessor, so that they are claimed and not dealt.
ROWS = [int(rows) for rows in np.random.default_rng(0).integers(0, 400, 60)]
CLAIMED = {
    "grouped": Grouped(dtype="float16", layout="RCR", m=ROWS, n=1160, k=[64, 1536] * 30),
    "experts": FixedNK(dtype="bfloat16", layout="RCR", m=ROWS, n=1160, k=776, epilogue=["add"]),
    "int8": FixedNK(dtype=Dtypes("float16", "int8"), layout="RCR", m=ROWS, n=1160, k=784),
    "split": Contraction(
        dtype="float16", spec="mk,nk->mn", sizes={"m": 3000, "n": 2312, "k": 1600}, k_batch=2
    ),
}


@gpu
@pytest.mark.parametrize("name", CLAIMED)
def test_claimed_tiles_are_each_done(name):
    assert_right(CLAIMED[name], "cuda", init="integer")


@gpu
def test_a_graph_claims_its_tiles_afresh_at_each_replay(torch):
    a, b = on("cuda", whole((16384, 768))), on("cuda", whole((3, 1024, 768))).mT
    offsets = on("cuda", np.zeros(3, np.int32))
    argument = ckreg.GroupedGemmFixedNK(a, b, offsets)

    @for_each_instance(argument)
    def _(instance):
        plan, graph = instance.plan(argument), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            e = plan()
        for ends in (5000, 5001, 16384), (0, 0, 0), (0, 9000, 9100):
            offsets.copy_(torch.tensor(ends))
            e.fill_(np.nan)
            graph.replay()
            expected = torch.zeros_like(e)
            for weights, start, end in zip(b, (0, *ends), ends, strict=False):
                expected[start:end] = a[start:end].float() @ weights.float()
            assert torch.equal(e, expected)


WIDE = pytest.mark.parametrize("dtype", ["float32", "float64"])
HOPPER = Card(132, 232_448, (9, 0))


def product(dtype, spec, *sizes, **options):
    labels = dict.fromkeys(spec.partition("-")[0].replace(",", ""))
    sizes = dict(zip(labels, sizes, strict=True))
    return Contraction(dtype=dtype, spec=spec, sizes=sizes, **options)


def dmma_and_gemm(problem):
    argument = problem.describe("cuda")
    verdicts = factory().explain(argument, "sm_90a")
    instance = next(instance for instance, _ in verdicts if "dmma-" in instance.id)
    return instance.params, instance.implementation.gemm(argument)


@gpu
@WIDE
@pytest.mark.parametrize("layout", ["RCR", "RRC", "CRR", "CCC"])
@pytest.mark.parametrize("odd", [0, 1], ids=["vectors", "elements"])
def test_dmma_takes_every_count_of_bands_and_of_warps_across(dtype, layout, odd):
    """With more tiles than a block's ring holds, so that the producers wait for the consumers."""
    m = [rows - odd for rows in range(8, 144, 8)] * 40
    n = [(28, 60, 96, 128, 132)[i % 5] - odd for i in range(len(m))]
    k = [(4, 20, 32, 72, 164, 12, 40)[i % 7] - odd for i in range(len(m))]
    assert_takes_and_is_right("dmma", grouped(dtype, layout, m, n, k), init="integer", repeat=False)


@gpu
@WIDE
@pytest.mark.parametrize(
    ("spec", "sizes", "options"),
    [
        ("mk,nk->mn", (200, 3001, 120), {}),
        ("mk,nk->mn", (130, 77, 140), {"storage": {"a": Storage(pad=3), "b": Storage(pad=3)}}),
        ("km,kn->mn", (250, 1700, 92), {}),
        ("cad,dcb->ab", (12, 150, 20, 70), {"k_batch": 3}),
        ("acd,bdc->ab", (70, 24, 12, 130), {}),
        ("dabfe,fc->edcba", (3, 24, 2, 36, 20, 17), {}),
        ("km,kab->bma", (18, 300, 127, 55), {}),
        ("gaeb,gce->cgba", (3, 11, 50, 13, 150), {"epilogue": ["add", "gelu"], "ds": ["ca"]}),
    ],
    ids=["long", "padded", "turned", "two_k", "crossed", "permuted", "reordered", "steps"],
)
def test_dmma_takes_any_modes(dtype, spec, sizes, options):
    assert_takes_and_is_right("dmma", product(dtype, spec, *sizes, **options))


@gpu
@WIDE
@pytest.mark.parametrize("gate", [None, "halves", "interleaved"])
def test_dmma_takes_experts(dtype, gate):
    epilogue = [["gated", "relu", gate]] if gate else []
    problem = FixedNK(dtype=dtype, layout="RCR", m=ROWS[:9], n=272, k=144, epilogue=epilogue)
    assert_takes_and_is_right("dmma", problem)


@gpu
@pytest.mark.parametrize(
    "problem",
    [
        product("int8", "mk,nk->mn", 3100, 1552, 4100),
        product("int8", "gmk,gnk->gmn", 3, 70, 8208, 130),
        product("int8", "abk,nk->ban", 64, 5, 144, 72),
        grouped("int8", m=[1, 17, 200, 0, 385], n=[8, 130, 257, 8, 64], k=[16, 272, 128, 16, 0]),
        grouped("int8", m=[40, 300], k=160, epilogue=["add", "relu"]),
        FixedNK(dtype="int8", layout="RCR", m=ROWS, n=520, k=1552),
        FixedNK(dtype=Dtypes("int8", e="float32"), layout="RCR", m=ROWS[:9], n=270, k=144),
    ],
    ids=["claimed", "split", "permuted", "groups", "steps", "experts", "to_float"],
)
def test_int8_by_int8(problem):
    assert_takes_and_is_right("s8", problem)


@pytest.mark.parametrize(
    ("core", "problem", "reason"),
    [
        ("s8", grouped("int8", "RRR", k=80), "must be contiguous along K"),
        ("s8", grouped("int8", "CCR", m=[48], k=80), "must be contiguous along K"),
        ("s8", grouped("int8", k=72), "multiples of 16 bytes"),
        ("s8", grouped("float16"), "a must be int8"),
        ("dmma", grouped("float16"), "float32 or float64"),
        ("dmma", product("float32", "abcdefghi,ihgfedcba->", *[2] * 9), "merges into 9"),
    ],
)
def test_the_cores_of_other_dtypes_say_why_they_refuse(core, problem, reason):
    assert reason in verdict(core, problem).reason


def test_dmma_cuts_a_problem_so_that_the_tensor_cores_are_busy():
    def arranged(*sizes, **options):
        params, gemm = dmma_and_gemm(product("float32", "mk,nk->mn", *sizes, **options))
        return params.arranged(gemm, HOPPER)

    assert arranged(128, 100_000, 128).k_batch > 60
    assert arranged(128, 100_000, 128, k_batch=3).k_batch == 3
    assert arranged(12 * 80, 64, 11 * 128).family_words[-1] < 128
    assert arranged(200_000, 512, 72).extents.tolist() == [[1, 72, 200_000, 512]]


def test_dmma_follows_a_large_result_and_not_a_small_operand():
    params, gemm = dmma_and_gemm(product("float32", "km,kab->bma", 18, 3600, 127, 55))
    arranged = params.arranged(gemm, HOPPER)
    assert 1 in [arranged.strides[0, -1, arranged.modes(axis).start] for axis in (1, 2)]


def test_dmma_expects_scattered_elements_to_take_longer():
    def seconds(spec):
        params, gemm = dmma_and_gemm(product("float32", spec, 200, 200, 200, 200))
        return params.estimate(gemm, ckreg.Target.named("sm_90a"))

    assert min(seconds("mkg,nkg->gmn"), seconds("gmk,gnk->mng")) > 1.5 * seconds("gmk,gnk->gmn")


@gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_very_long_sum_does_not_shrink(torch, dtype):
    """The tensor cores truncate, which costs one chain of this length a hundredth."""
    a, b = torch.rand(2, 2048, 2048, device="cuda").div(64).to(getattr(torch, dtype))
    expected = a.double() @ b.double().sum(1)
    argument = ckreg.Contraction("ij,jk->i", a, b, out_dtype=dtype)

    @for_each_instance(argument)
    def _(instance):
        e = ckreg.contract("ij,jk->i", a, b, instance=instance.id)
        assert abs((e.double() / expected).mean().item() - 1) < 4e-3


def test_no_core_sums_millions_of_16_bit_terms_in_one_chain():
    argument = product("float16", "mk,nk->mn", 2048, 2**21, 2048).describe("cuda")
    splits = {}
    for instance, support in factory().explain(argument, "sm_90a"):
        if support and not instance.id.endswith("staged"):
            gemm = instance.implementation.gemm(argument)
            splits[instance.id] = instance.params.arranged(gemm, HOPPER).k_batch
    assert set(splits.values()) == {8}, splits
