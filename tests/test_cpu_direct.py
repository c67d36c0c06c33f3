"""What only the CPU's direct core can get wrong: its plans, its moves and its long sums."""

import ctypes
import dataclasses
import math
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_equal, bfloat16, whole, wide
from test_cpu import fenced

import ckreg
from ckreg.cores.cpu._direct import Direct

pytestmark = pytest.mark.small

FLOATS = [np.float32, np.float64, bfloat16, np.float16]
each_float = pytest.mark.parametrize("dtype", FLOATS, ids=lambda dtype: np.dtype(dtype).name)


@pytest.fixture(scope="module")
def instances():
    factory = ckreg.Factory(ckreg.Registry(only="wmma_contraction", strict=True))
    found = [
        each
        for each in factory.instances()
        if isinstance(each.implementation.params, Direct) and each.runs_here()
    ]
    assert found
    return found


def shapes(spec, sizes):
    return [[sizes[index] for index in term] for term in spec.replace("->", ",").split(",")]


def assert_exact(instances, argument, out, expected):
    for instance in instances:
        out[...] = np.nan
        instance.launch(argument)
        assert_equal(out, wide(np.asarray(expected).astype(out.dtype)))


KINDS = [
    ("i,i->", {"i": 70_001}),
    ("ij,ji->", {"i": 150, "j": 333}),
    ("ij,j->i", {"i": 203, "j": 519}),
    ("k,kn->n", {"k": 1203, "n": 301}),
    ("kb,kb->b", {"k": 9001, "b": 3}),
    ("bij,bj->bi", {"b": 301, "i": 7, "j": 21}),
    ("ik,jk->ij", {"i": 7, "j": 9, "k": 5003}),
    ("ij,i->ij", {"i": 97, "j": 1001}),
    ("ij,ji->ij", {"i": 301, "j": 275}),
    *(("ij,i->ji", {"i": i, "j": 4001}) for i in (2, 3, 5)),
    *(("ij,j->ji", {"i": 4001, "j": j}) for j in (2, 3, 5)),
    ("ij,kl->ikjl", {"i": 13, "j": 29, "k": 11, "l": 7}),
    ("bij,bkj->bik", {"b": 2003, "i": 4, "j": 3, "k": 5}),
    ("aib,ji->ajb", {"a": 701, "i": 2, "j": 3, "b": 19}),
    ("iij,j->ji", {"i": 70, "j": 45}),
    ("abcdefgh,xcyf->hxadgbye", dict.fromkeys("abcdefghxy", 3)),
]


@each_float
@pytest.mark.parametrize(("spec", "sizes"), KINDS, ids=str)
def test_each_kind_reads_and_writes_nothing_past_its_arrays(instances, spec, sizes, dtype):
    a, b, out = (fenced(whole(s, dtype, seed)) for seed, s in enumerate(shapes(spec, sizes)))
    argument = ckreg.Contraction(spec, a, b, out=out)
    assert_exact(instances, argument, out, np.einsum(spec, wide(a), wide(b)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("spec", ["ik,kj->ij", "ik,jk->ij", "kij,kij->ij"])
def test_every_register_block_and_edge(instances, spec, dtype):
    for i, j in zip([*range(1, 8)] * 10, range(1, 71), strict=True):
        sizes = {"i": i, "j": j, "k": 70 + j if spec == "ik,jk->ij" else 3}
        a, b, out = (whole(s, dtype, seed) for seed, s in enumerate(shapes(spec, sizes)))
        assert_exact(instances, ckreg.Contraction(spec, a, b, out=out), out, np.einsum(spec, a, b))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "spec",
    ["ik,kn->in", "kn,kn->n", "ikn,ik->in", "in,kn->ik", "kn,kn->k", "kn,k->kn", "kn,kn->kn"],
)
def test_long_runs_with_every_count_of_rows_and_terms_and_every_edge(instances, spec, dtype):
    for case in range(20):
        sizes = {"i": 1 + case % 3, "k": 45 + case, "n": 2048 + 7 * case}
        a, b, out = (fenced(whole(s, dtype, seed)) for seed, s in enumerate(shapes(spec, sizes)))
        assert_exact(instances, ckreg.Contraction(spec, a, b, out=out), out, np.einsum(spec, a, b))


@pytest.mark.parametrize("dtype", [bfloat16, np.float16])
@pytest.mark.parametrize("spec", ["ij,i->ij", "ij,ij->ij", "ij,j->ij"])
def test_unsummed_16_bit_runs_of_every_length_round_once(instances, spec, dtype):
    generator = np.random.default_rng(0)
    for j in range(1, 100):
        a, b, out = (
            fenced(generator.standard_normal(s).astype(dtype))
            for s in shapes(spec, {"i": 9, "j": j})
        )
        a[1, -1], a[2, 0] = np.inf, np.nan
        for instance in instances:
            instance.launch(ckreg.Contraction(spec, a, b, out=out))
            expected = np.einsum(spec, a.astype(np.float32), b.astype(np.float32)).astype(dtype)
            np.testing.assert_array_equal(wide(out), wide(expected))
            out[...] = 0


def viewed(source, shape, dtype):
    """Of any order in memory, and perhaps with a margin, a step or a reversed axis."""
    order = source.sample(range(len(shape)), len(shape))
    margin, step = source.choice([(0, 1), (0, 1), (0, 1), (3, 1), (0, 2), (1, 3)])
    stored = [shape[axis] for axis in order]
    stored[-1] = stored[-1] * step + margin
    array = whole(stored, dtype, source.getrandbits(16))[..., margin::step]
    array = array.transpose(np.argsort(order))
    return np.flip(array, source.randrange(len(shape))) if source.random() < 0.15 else array


@pytest.mark.parametrize("seed", range(60))
def test_any_order_of_indices_with_an_epilogue_in_place(instances, seed):
    source = random.Random(seed)
    owners = {"i": "abe"} | {i: source.choice(["abe", "ae", "be", "ab", "a"]) for i in "jklm"}
    sizes = {i: source.choice([1, 2, 3, 5, 8, 17, 33, 100, 257]) for i in owners}
    while math.prod(sizes.values()) > 150_000:
        index = source.choice("ijklm")
        sizes[index] = -(-sizes[index] // 2)
    spec = "{},{}->{}".format(*("".join(i for i in owners if t in owners[i]) for t in "abe"))
    dtype, result = source.choice(FLOATS), source.choice(FLOATS)
    a_shape, b_shape, shape = shapes(spec, sizes)
    a, b = viewed(source, a_shape, dtype), viewed(source, b_shape, dtype)
    out = viewed(source, shape, result)
    product = np.einsum(spec, wide(a), wide(b))
    assert_exact(instances, ckreg.Contraction(spec, a, b, out=out), out, product)

    scale = viewed(source, [source.choice([1, n]) for n in shape], source.choice(FLOATS))
    old = whole(shape, result)
    steps = ["multiply", "add", "relu"]
    argument = ckreg.Contraction(spec, a, b, ds=[scale, out], epilogue=steps, out=out)
    expected = np.maximum(product * wide(scale) + wide(old), 0).astype(result)
    for instance in instances:
        out[...] = old
        instance.launch(argument)
        assert_equal(out, wide(expected))


def run_lowered(instance, gemm, **changes):
    """As staging does, with a problem that no caller can write."""
    family = instance.implementation
    gemm = dataclasses.replace(gemm, **changes)
    assert family.params.refusal(gemm) is None
    kernel, order = family._native(gemm)
    kernel.bind_and_launch([gemm.tensors[slot].address for slot in order], 0, 0)


@each_float
@pytest.mark.parametrize("spec", ["ijk,->ki", "ijk,->kij", "ijk,->j", "ijk,->"])
def test_an_absent_b_counts_as_one(instances, spec, dtype):
    a, unread = whole((37, 50, 23), dtype), np.full((), np.nan, dtype)
    expected = np.asarray(np.einsum(spec, wide(a), 1))
    for result in dtype, np.float32:
        for instance in instances:
            out = np.full(expected.shape, np.nan, result)
            argument = ckreg.Contraction(spec, a, unread, out=out)
            gemm = instance.implementation.gemm(argument)
            gemm = gemm if gemm.slots[0, 0] == 0 else gemm.transposed()
            run_lowered(instance, gemm, b_is_one=True)
            assert_equal(out, wide(expected.astype(result)))


@pytest.mark.parametrize("half", [bfloat16, np.float16])
@pytest.mark.parametrize("wider", [0, 1])
def test_a_float32_operand_beside_a_16_bit_one_is_not_rounded(instances, half, wider):
    operands = [whole((41, 67), half), whole((67, 41), half)]
    exact = [*operands]
    exact[wider] = whole(operands[wider].shape, np.float32, seed=1) + np.float32(2**-12)
    out = np.empty(41, np.float32)
    argument = ckreg.Contraction("ij,ji->i", *operands, out=out)
    tensors = [argument.a, argument.b, argument.e]
    tensors[wider] = ckreg.Contraction("ij,ij->", exact[wider], exact[wider]).a
    for instance in instances:
        out[...] = np.nan
        run_lowered(instance, instance.implementation.gemm(argument), tensors=tuple(tensors))
        assert_equal(out, np.einsum("ij,ji->i", *map(wide, exact)))


def test_bfloat16_results_round_to_even_and_keep_nan_and_infinity(instances):
    bits = np.random.default_rng(0).integers(0, 2**32, 4096, np.uint32)
    bits[:2048] = bits[:2048] & 0xFFFF0000 | 0x8000  # ties
    bits[:4] = 0x7FFFFFFF, 0xFF800001, 0x7F800000, 0x7F7FFFFF
    a = bits.view(np.float32)
    for instance in instances:
        out = np.zeros(a.shape, bfloat16)
        instance.launch(ckreg.Contraction("i,->i", a, np.ones((), np.float32), out=out))
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(wide(out), wide(a.astype(bfloat16)))


@pytest.mark.parametrize(
    ("spec", "shape"), [("k,k->", [2**25]), ("kn,k->n", [2**17, 256]), ("nk,k->n", [5, 2**23])]
)
def test_the_error_of_a_long_sum_does_not_grow_with_its_length(instances, spec, shape):
    """Added one by one, these equal terms are wrong by 1e-3 or more."""
    k = max(shape)
    a, b = np.broadcast_to(np.float32(0.1), shape), np.broadcast_to(np.float32(1), [k])
    for instance in instances:
        result = instance.launch(ckreg.Contraction(spec, a, b))
        np.testing.assert_allclose(result, k * float(a.flat[0]), rtol=1e-5)


def test_nor_does_that_of_long_rows_that_are_added_in_memory(instances):
    k, row = 2**16, np.full(2**16 + 2048, 0.1, np.float32)
    rows = np.lib.stride_tricks.as_strided(row, (k, 2048), (4, 4))
    for instance in instances:
        result = instance.launch(ckreg.Contraction("kn,k->n", rows, np.ones(k, np.float32)))
        np.testing.assert_allclose(result, k * float(row[0]), rtol=1e-5)


@pytest.mark.parametrize(("spec", "sizes"), KINDS[:7], ids=str)
def test_the_number_of_threads_changes_no_bit(instances, spec, sizes):
    sizes = sizes | {index: 8 * sizes[index] for index in [max(sizes, key=sizes.get)]}
    generator = np.random.default_rng(0)
    a, b = (generator.standard_normal(s, np.float32) for s in shapes(spec, sizes)[:2])

    def results(instance):
        openmp = ctypes.CDLL(instance.implementation.kernels.__file__)
        for threads in 1, 2, 5:
            openmp.omp_set_num_threads(threads)
            yield instance.launch(ckreg.Contraction(spec, a, b)).tobytes()

    with ThreadPoolExecutor(1) as pool:  # the setting belongs to the thread that makes it
        for instance in instances:
            assert len(pool.submit(set, results(instance)).result()) == 1, instance.id
