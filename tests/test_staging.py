"""Problems that run as several kernels, and the box core, which needs no copy of them."""

import itertools

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from support import assert_right, for_each_instance, on, own_factory, wide

import ckreg
from ckreg.checking._samples import samples
from ckreg.cores import _staging
from ckreg.cores._gemm import K
from ckreg.cores.cuda import _tma
from ckreg.problems import ContractionProblem, GroupedGemmFixedNKProblem, GroupedGemmProblem


def contraction(spec, sizes, dtype="bfloat16", **fields):
    return ContractionProblem(spec=spec, sizes=sizes, dtype=dtype, **fields)


def stages(problem, target):
    argument = problem.describe(ckreg.Target.named(target).device)
    family = own_factory().instance(
        f"{own_factory().resolve(problem, target)[0].family}/{target}/staged"
    )
    assert family.is_supported_argument(argument)
    return family.implementation._rules._best(family.implementation._as_run(argument))


def interpret(recipe, memory):
    """Runs Gemms with NumPy. Each tensor is the middle of a float64 array of `memory`."""
    for gemm, group in ((each, g) for each in recipe for g in range(len(each.extents))):
        shape, depth = gemm.extents[group].tolist(), gemm.modes(K).start
        a, b, e = (
            as_strided(
                memory[slot := gemm.slots[group, place]][len(memory[slot]) // 2 :],
                shape[:depth] if place == -1 else shape,
                8 * gemm.strides[group, place, : depth if place == -1 else None],
            )
            for place in (0, 1, -1)
        )
        modes = list(range(len(shape)))
        e[...] = np.einsum(a, modes, *(() if gemm.b_is_one else (b, modes)), modes[:depth])


@pytest.mark.parametrize("schema", [ContractionProblem, GroupedGemmProblem])
@pytest.mark.parametrize("device", ["cpu", "cuda"], ids=["gathered", "by-tma"])
def test_every_recipe_computes_its_problem(schema, device):
    family = next(
        each.implementation
        for each in own_factory().instances(operation=schema.operation.kind)
        if each.id.endswith("/staged")
    )
    random, tried = np.random.default_rng(0), 0
    for problem in itertools.islice(samples(schema, 3), 150):
        argument = problem.describe(device)
        if not 0 < argument.flops < 2**21:
            continue
        gemm = family._as_run(argument)
        for recipe in _staging._recipes(gemm):
            tensors = next(each.tensors for each in recipe if not each.b_is_one)
            reaches = (np.diff(t.span())[0] // t.itemsize + 1 for t in tensors)
            for each in recipe:
                last = (each.strides * (each.extents[:, None] - 1).clip(0)).sum(axis=2)
                sizes = np.array([t.size for t in tensors])[each.slots]
                assert (last < sizes)[each.slots >= len(gemm.tensors)].all(), problem
            memory = [random.integers(-3, 4, 2 * abs(n)).astype(np.float64) for n in reaches]
            expected = [each.copy() for each in memory]
            interpret([gemm], expected), interpret(recipe, memory)
            assert all(map(np.array_equal, memory[: len(gemm.tensors)], expected)), problem
            tried += 1
    assert tried >= 4


@pytest.mark.parametrize(
    "problem",
    [
        contraction("km,kn->mn", {"m": 2001, "n": 1001, "k": 3003}),
        contraction("cad,dcb->ab", {"a": 500, "b": 400, "c": 130, "d": 210}),
        contraction("mkb,knb->mnb", {"m": 700, "n": 900, "k": 1100, "b": 5}),
        GroupedGemmFixedNKProblem(m=[700, 900], n=1001, k=3003, dtype="bfloat16", layout="CRR"),
        GroupedGemmProblem(m=[1700, 900], n=[1001, 2048], k=[3003, 1024], dtype="float16"),
    ],
    ids=["odd", "crossed", "batch-innermost", "experts", "groups"],
)
def test_a_large_product_reaches_the_fast_core(problem):
    assert own_factory().resolve(problem, "sm_90a")[0].id.endswith("/staged")
    (product,) = (stage for stage in stages(problem, "sm_90a") if stage.core)
    assert _tma.refusal(product.gemm) is None
    assert product.core.params.__struct_config__.tag == "tma"


ODD_COLUMNS = [
    contraction("km,kn->mn", {"m": 4000, "n": 1003, "k": 136}),
    contraction("mk,nk->mn", {"m": 4000, "n": 1003, "k": 136}, "float16", epilogue=["relu"]),
    contraction("bmk,bxyk->bmxy", {"b": 3, "m": 2000, "x": 57, "y": 6, "k": 72}),
    GroupedGemmProblem(m=[3000, 2000], n=[1001, 515], k=136, dtype="float16"),
    GroupedGemmFixedNKProblem(m=[3000, 0, 2000], n=1001, k=136, dtype="bfloat16", unused_rows=3),
]


@pytest.mark.parametrize("problem", ODD_COLUMNS)
def test_a_result_that_is_copied_leaves_by_the_copy_engine(monkeypatch, problem):
    # An unaligned store costs about as much as the copy, so either might be chosen.
    monkeypatch.setattr(_tma, "stores_unaligned", lambda gemm: False)
    *_, product, copy = stages(problem, "sm_90a")
    assert copy.gemm.b_is_one and _tma.stores_hot(product.gemm)


@pytest.mark.gpu
@pytest.mark.parametrize("problem", ODD_COLUMNS)
def test_spare_columns_stay_in_the_temporaries(problem):
    assert_right(problem, "cuda")


@pytest.mark.parametrize("target", ["cpu-generic", "sm_80", "sm_90a"])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_an_index_of_one_operand_is_summed_first(target, dtype):
    problem = contraction("ij,jk->i", dict.fromkeys("ijk", 2000), dtype)
    assert own_factory().resolve(problem, target)[0].id.endswith("/staged")
    family = own_factory().instance(f"wmma_contraction/{target}/staged").implementation
    gemm = family._as_run(problem.describe(family.target.device))
    assert sum(stage.gemm.extents.prod() for stage in family._rules._best(gemm)) <= 3 * 2000**2


def test_a_first_sum_of_halves_does_not_overflow(device):
    a, b = np.full((3, 5), 2.0**-10, np.float16), np.full((5, 64), 2.0**14, np.float16)
    argument = ckreg.Contraction("ij,jk->i", on(device, a), on(device, b))

    @for_each_instance(argument)
    def _(instance):
        assert wide(instance.launch(argument)).tolist() == [5 * 64 * 16] * 3


AWKWARD = [
    ("ij,jk->i", {"i": 70, "j": 90, "k": 130}),
    ("isj,tjk->ki", {"i": 70, "j": 33, "k": 50, "s": 5, "t": 7}),
    ("km,kn->mn", {"m": 301, "n": 151, "k": 1253}),
    ("bged,cafg->fedcba", {"a": 24, "b": 8, "c": 6, "d": 18, "e": 5, "f": 3, "g": 24}),
    ("ae,dcbe->dcba", {"a": 92, "b": 19, "c": 7, "d": 9, "e": 92}),
    ("cad,dcb->ab", {"a": 72, "b": 40, "c": 37, "d": 134}),
    ("mkb,knb->mnb", {"m": 37, "n": 24, "k": 301, "b": 48}),
    ("bij,bjk->bik", {"b": 700, "i": 24, "j": 16, "k": 40}),
]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
@pytest.mark.parametrize(("spec", "sizes"), AWKWARD, ids=[spec for spec, _ in AWKWARD])
def test_awkward_contractions(device, spec, sizes, dtype):
    assert_right(contraction(spec, sizes, dtype), device)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "int8"])
@pytest.mark.parametrize("layout", ["RCR", "CRC"])
def test_odd_groups_and_experts(dtype, layout):
    fields = {"dtype": dtype, "layout": layout, "epilogue": ["add", "relu"]}
    rows = [130, 0, 7, 301]
    assert_right(
        GroupedGemmProblem(m=rows, n=[91, 8, 200, 64], k=[333, 5, 64, 0], **fields), "cuda"
    )
    assert_right(GroupedGemmFixedNKProblem(m=rows, n=139, k=203, unused_rows=3, **fields), "cuda")
    assert_right(GroupedGemmFixedNKProblem(m=77, n=139, k=rows, ragged="k", **fields), "cuda")
