"""The edges of Hopper's special cores, which random samples seldom reach."""

import numpy as np
import pytest
from support import assert_right, factory, for_each_instance, on, whole

import ckreg
from ckreg import Storage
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
