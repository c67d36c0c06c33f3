"""Hopper's ways around the copy engine's rules: the skinny core, and unaligned results."""

import re

import pytest
from support import assert_right, factory
from test_nvidia_cores import FOLDED, assert_takes_and_is_right, grouped, product, verdict

from ckreg import Storage
from ckreg.problems import Dtypes
from ckreg.problems import GroupedGemmFixedNKProblem as FixedNK

gpu = pytest.mark.gpu
each_float = pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])


@gpu
@pytest.mark.small
@each_float
@pytest.mark.parametrize("layout", ["RCR", "RRR", "RCC"])
def test_skinny_takes_every_shift_and_every_edge(dtype, layout):
    m = [1, 8, 9, 0, 17, 32, 33, 70, 2, 5, 3]
    n = [1, 63, 64, 9, 65, 130, 16, 7, 200, 129, 8]
    k = [700, 1, 127, 5, 128, 129, 257, 33, 1031, 64, 0]
    for offset in 0, 1, 3, 6:
        storage = {"a": Storage(offset=7 - offset, pad=offset), "b": Storage(offset=offset)}
        problem = grouped(dtype, layout, m, n, k, storage=storage)
        assert_takes_and_is_right("skinny", problem, init="integer", guard=256 * (offset > 0))


@gpu
@each_float
@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("RCR", {}),
        ("RRR", {"epilogue": ["add", "gelu"]}),
        ("RCR", {"epilogue": ["add", ["gated", "silu", "halves"]]}),
        ("RCR", {"epilogue": [["gated", "relu", "interleaved"]], "k_batch": 3}),
    ],
)
@pytest.mark.parametrize(("n", "k"), [(70, 9001), (7002, 301)], ids=["split", "several_rounds"])
def test_skinny_takes_experts(dtype, layout, options, n, k):
    problem = FixedNK(dtype=dtype, layout=layout, m=[3, 0, 40, 1], n=n, k=k, **options)
    assert_takes_and_is_right("skinny", problem)


@pytest.mark.parametrize(
    ("problem", "reason"),
    [
        (grouped(layout="CCR"), "must be contiguous along K"),
        (grouped(storage={"b": Storage(step=2)}), "must be contiguous along K or N"),
        (
            FixedNK(
                dtype="float32",
                layout="RRR",
                m=[3],
                n=32,
                k=8,
                epilogue=[["gated", "relu", "halves"]],
            ),
            "along K for a gate",
        ),
        (FixedNK(dtype=Dtypes("float16", "int8"), layout="RCR", m=[3], n=32, k=8), "be float16"),
    ],
)
def test_skinny_says_why_it_refuses(problem, reason):
    assert reason in verdict("skinny", problem).reason


@gpu
@pytest.mark.parametrize("epilogue", FOLDED, ids=str)
@pytest.mark.parametrize(
    "make",
    [
        # Groups that TMA stores take turns with those that it cannot.
        lambda **o: grouped(m=[300, 1, 33, 0, 257] * 30, n=[131, 264, 7] * 50, k=72, **o),
        lambda **o: FixedNK(dtype="bfloat16", layout="RCR", m=[500, 0, 31], n=389, k=136, **o),
        lambda **o: FixedNK(dtype=Dtypes("float16", "int8"), m=[300, 9], n=201, k=144, **o),
        lambda **o: product("float16", "gmk,gnk->mgn", 3, 210, 72, 87, **o),
    ],
    ids=["groups", "experts", "int8", "batches"],
)
def test_a_result_that_the_copy_engine_cannot_store(make, epilogue):
    assert_right(make(epilogue=epilogue), "cuda")


@pytest.mark.parametrize(
    ("dtype", "m", "n", "k", "core"),
    [
        ("bfloat16", [2, 0, 1] * 4, 5000, 3333, "skinny"),
        ("float32", [3, 1] * 4, 4000, 4001, "skinny"),
        ("bfloat16", [2, 0, 1] * 4, 5000, 3328, "decode|share"),
        ("bfloat16", [300] * 20, 2801, 3008, "share|alternate"),
    ],
)
def test_unaligned_experts_are_not_copied(dtype, m, n, k, core):
    problem = FixedNK(dtype=dtype, layout="RCR", m=m, n=n, k=k)
    chosen, _ = factory().explain(problem.describe("cuda"), "sm_90a")[0]
    assert re.search(core, chosen.id)
