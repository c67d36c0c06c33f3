"""What only the CPU cores can get wrong: their blocks' edges, their threads and their addresses."""

import ctypes
import math
import mmap
import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import (
    assert_equal,
    bfloat16,
    factory,
    for_each_instance,
    own_factory,
    poisoned,
    run_alone,
    whole,
    wide,
)

import ckreg
from ckreg.cores.cpu import _cost

PAIRS = [("float32",) * 2, (bfloat16,) * 2, (bfloat16, "int8"), ("float64",) * 2, ("int8",) * 2]
each_pair = pytest.mark.parametrize(
    ("a_type", "b_type"), PAIRS, ids=lambda dtype: np.dtype(dtype).name
)
_MAP_NORESERVE = 0x4000


def fenced(values, order="C"):
    """A copy that ends where an unreadable page starts. Sanitizers do not see masked loads."""
    size = math.ceil(values.nbytes / mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    fence = ctypes.c_void_p(memory.ctypes.data + size)
    assert ctypes.CDLL(None).mprotect(fence, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    copy = np.ndarray(values.shape, values.dtype, memory, size - values.nbytes, order=order)
    copy[...] = values
    return copy


def sum_type(dtype):
    return {"float64": np.float64, "int8": np.int32}.get(np.dtype(dtype).name, np.float32)


def assert_exact(argument, outs, expected):
    @for_each_instance(argument)
    def _(instance):
        for out in outs:
            out[...] = 12345
        instance.launch(argument)
        for out, values in zip(outs, expected, strict=True):
            assert_equal(out, values)


# One axis at a time passes the edges of strips, bands, vectors, panels, K tiles and streamed rows.
EDGES = [
    *((m, 35, 70) for m in (*range(1, 18), 47, 48, 49, 97)),
    *((m, 7, 530) for m in (*range(1, 14), 32, 33, 64, 65)),
    *((13, n, 9) for n in (*range(1, 18), 23, 24, 25, 47, 48, 49, 63, 64, 65, 80, 97, 129)),
    *((m, n, 5) for m in (2, 9) for n in (2047, 2049, 4096, 4097)),
    *((m, 17, k) for m in (1, 5, 34) for k in (1, 2, 3, 15, 31, 32, 33, 62, 63, 64, 65, 127)),
    *((m, 19, k) for m in (2, 35) for k in (511, 512, 513, 1024, 1025, 1538, 2049, 4099)),
    *((7, 300, 129), (70, 300, 257), (2100, 130, 514), (64, 5, 4200)),
]


@pytest.mark.small
@each_pair
@pytest.mark.parametrize("orders", ["CFC", "CCC", "FCC", "FFF"])
def test_edges_of_every_block(a_type, b_type, orders):
    a = [fenced(whole((m, k), a_type), orders[0]) for m, _, k in EDGES]
    b = [fenced(whole((k, n), b_type, 1), orders[1]) for _, n, k in EDGES]
    bias = [fenced(whole((n,), a_type, 2)) for _, n, _ in EDGES]
    outs = [fenced(np.zeros((m, n), sum_type(a_type)), orders[2]) for m, n, _ in EDGES]
    expected = [wide(x) @ wide(w) + wide(d) for x, w, d in zip(a, b, bias, strict=True)]
    assert_exact(ckreg.GroupedGemm(a, b, ds=[bias], epilogue=["add"], out=outs), outs, expected)


@pytest.mark.small
@pytest.mark.parametrize("dtype", ["float32", bfloat16, "float64"], ids=["f32", "bf16", "f64"])
@pytest.mark.parametrize(
    ("spec", "sizes", "k_batch"),
    [
        ("dbea,ec->abcd", {"a": 37, "b": 2, "c": 7, "d": 48, "e": 21}, 1),
        ("dbea,ec->abcd", {"a": 20, "b": 2, "c": 9, "d": 67, "e": 5}, 1),
        ("dbea,ec->abcd", {"a": 33, "b": 1, "c": 3, "d": 130, "e": 600}, 1),
        ("aebf,dfce->abcd", {"a": 5, "b": 7, "c": 3, "d": 11, "e": 35, "f": 36}, 1),
        ("aebf,dfce->abcd", {"a": 5, "b": 7, "c": 3, "d": 11, "e": 19, "f": 67}, 3),
        ("bsk,hdk->bhsd", {"b": 2, "s": 21, "h": 5, "d": 48, "k": 1100}, 1),
        ("bsk,hdk->bhsd", {"b": 2, "s": 21, "h": 5, "d": 24, "k": 1101}, 2),
        ("bsm,bsn->mn", {"b": 9, "s": 1001, "m": 53, "n": 41}, 1),
        # E is contiguous along the batches, along the rows, and in short runs.
        ("bmk,bkn->mnb", {"b": 37, "m": 70, "n": 150, "k": 9}, 1),
        ("cbmk,bckn->mcnb", {"b": 5, "c": 3, "m": 11, "n": 19, "k": 700}, 1),
        ("bmk,bk->mb", {"b": 2, "m": 50, "k": 7}, 1),
        ("mk,nk->mn", {"m": 32, "n": 301, "k": 200}, 1),
        ("bged,cafg->fedcba", {"a": 12, "b": 12, "c": 3, "d": 5, "e": 4, "f": 3, "g": 24}, 1),
        # Tiles of many batches, with B read in place, and operands that are gathered.
        ("bij,bjk->bik", {"b": 300, "i": 23, "j": 16, "k": 41}, 1),
        ("mk,kn->mn", {"m": 13, "n": 130, "k": 1100}, 1),
        ("mkb,knb->bmn", {"b": 3, "m": 50, "n": 110, "k": 35}, 1),
        ("km,kn->mn", {"m": 410, "n": 301, "k": 603}, 1),
    ],
)
def test_blocks_that_cut_through_modes(dtype, spec, sizes, k_batch):
    terms = spec.replace("->", ",").split(",")
    shapes = [tuple(sizes[index] for index in term) for term in terms]
    a, b = (fenced(whole(shape, dtype, seed)) for seed, shape in enumerate(shapes[:2]))
    bias, out = fenced(whole(shapes[2][-1:], dtype)), fenced(np.zeros(shapes[2], sum_type(dtype)))
    argument = ckreg.Contraction(spec, a, b, ds=[bias], epilogue=["add"], out=out, k_batch=k_batch)
    assert_exact(argument, [out], [np.einsum(spec, wide(a), wide(b), optimize=True) + wide(bias)])


@pytest.mark.small
@pytest.mark.parametrize("dtype", ["float32", bfloat16, "float64"], ids=["f32", "bf16", "f64"])
@pytest.mark.parametrize("gate", ["halves", "interleaved"])
@pytest.mark.parametrize(
    ("m", "n", "k", "order"), [(130, 4102, 9, "C"), (1700, 260, 20, "F"), (37, 70, 1030, "F")]
)
def test_gates_in_tiles_that_fill_the_buffers(dtype, gate, m, n, k, order):
    a, b = fenced(whole((m, k), dtype)), fenced(whole((k, n), dtype, 1), order)
    out = fenced(np.zeros((m, n // 2), sum_type(dtype)))
    x = wide(a) @ wide(b)
    gates, ups = np.split(x, 2, axis=1) if gate == "halves" else (x[:, ::2], x[:, 1::2])
    argument = ckreg.GroupedGemmFixedNK(
        a, b[None], [m], epilogue=[("gated", "relu", gate)], out=out
    )
    assert_exact(argument, [out], [gates.clip(0) * ups])


@pytest.mark.small
@pytest.mark.parametrize("values", [(-128, 127), (-128, -128), (127, 127)])
@pytest.mark.parametrize(
    ("spec", "sizes", "k_batch"),
    [
        ("mk,nk->mn", {"m": 13, "n": 70, "k": 4301}, 1),
        ("km,kn->mn", {"m": 53, "n": 70, "k": 1030}, 3),
        ("amc,cna->mn", {"m": 50, "n": 21, "a": 33, "c": 19}, 1),
        ("mkb,knb->mnb", {"b": 3, "m": 9, "n": 17, "k": 35}, 1),
    ],
)
def test_int8_products_never_saturate(values, spec, sizes, k_batch):
    random = np.random.default_rng(0)
    shapes = [[sizes[index] for index in term] for term in spec.replace("->", ",").split(",")]
    a, b = (fenced(random.integers(*values, shape, np.int8, True)) for shape in shapes[:2])
    out = fenced(np.zeros(shapes[2], np.int32))
    argument = ckreg.Contraction(spec, a, b, out=out, k_batch=k_batch)
    assert_exact(argument, [out], [np.einsum(spec, wide(a), wide(b), optimize=True)])


@pytest.mark.small
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("rows", [1, 7, 256])
def test_every_int8_weight_is_converted_exactly(rows, order):
    weights = np.add.outer(np.arange(256), np.arange(256)).astype(np.int8)
    out = poisoned((rows, 256), np.float32)
    a, b = np.eye(rows, 256, dtype=bfloat16), np.asarray(weights, order=order)
    assert_exact(ckreg.GroupedGemm([a], [b], out=[out]), [out], [weights[:rows]])


@pytest.mark.small
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["float32", bfloat16], ids=["f32", "bf16"])
def test_padding_never_holds_a_neighbour_or_an_earlier_launch(dtype, order):
    def inside_nan(rows, columns):
        outer = np.full((rows + 2, columns + 2), np.nan, dtype, order=order)
        outer[1:-1, 1:-1] = whole((rows, columns))
        return outer[1:-1, 1:-1]

    sizes = [(m, 21, k) for m in (2, 40) for k in (1, 33, 97)]
    a, b = [inside_nan(m, k) for m, _, k in sizes], [inside_nan(k, n) for _, n, k in sizes]
    argument = ckreg.GroupedGemm(a, b, out_dtype="float32")
    spoiler = ckreg.GroupedGemm([poisoned((64, 160), dtype)], [poisoned((160, 64), dtype)])

    @for_each_instance(argument)
    def _(instance):
        instance.launch(spoiler)
        for out, x, w in zip(instance.launch(argument), a, b, strict=True):
            assert_equal(out, wide(x) @ wide(w))


@pytest.mark.parametrize("model", ["AMD EPYC (26/2)", "Intel(R) Xeon(R) (6/106)"])
def test_full_rate_avx512_is_chosen_even_where_avx2_pads_less(monkeypatch, model):
    monkeypatch.setattr(_cost, "device_model", lambda device: model)
    argument = ckreg.GroupedGemm([whole((200, 1280), "float32")], [whole((1280, 24), "float32")])
    narrow, broad = (
        min(each.implementation.estimate(argument) for each in factory().resolve(argument, target))
        for target in ("cpu-avx2", "cpu-avx512")
    )
    assert broad < narrow


@pytest.mark.parametrize("dtype", ["float32", bfloat16], ids=["f32", "bf16"])
@pytest.mark.parametrize("far", "gmnk")
def test_offsets_past_32_bits(dtype, far):
    sizes = {"g": 3, "m": 40, "n": 70, "k": 66, far: 2}

    def spread(term, dtype):
        """Only the pages that are touched take memory."""
        values = whole(tuple(sizes[index] for index in term), dtype)
        jump = (2**32 + 24) * values.itemsize
        strides = [jump if i == far else step for i, step in zip(term, values.strides, strict=True)]
        flags = mmap.MAP_PRIVATE | _MAP_NORESERVE
        memory = mmap.mmap(-1, jump + values.nbytes, flags)
        array = np.ndarray(values.shape, dtype, memory, strides=strides)
        array[...] = values
        return array

    a, b, d = (spread(term, dtype) for term in ("gmk", "gnk", "gmn"))
    out = spread("gmn", np.float32)
    argument = ckreg.Contraction("gmk,gnk->gmn", a, b, ds=[d], epilogue=["add"], out=out)
    assert_exact(argument, [out], [wide(a) @ wide(b).mT + wide(d)])


def threaded_problems(dtype):
    """Each is large enough for several threads, and sums decimals, whose order shows."""
    random = np.random.default_rng(0)

    def draw(*shape):
        return random.standard_normal(shape).astype(dtype)

    sizes = [(300, 700, 600), (3, 900, 700), (500, 6, 800), *[(30, 40, 50)] * 40]
    a, b = [draw(m, k) for m, _, k in sizes], [draw(n, k).T for _, n, k in sizes]
    options = {"out_dtype": "float32"}
    return [
        ckreg.GroupedGemm(a, b, **options),
        ckreg.GroupedGemm(a[:2], b[:2], k_batch=3, **options),
        ckreg.GroupedGemmFixedNK(draw(150, 600), draw(4, 600, 700), [2, 2, 21, 140], **options),
        ckreg.Contraction("km,kn->mn", draw(9000, 200), draw(9000, 50), **options),
        ckreg.Contraction("ekm,enk->mn", draw(3, 200, 300), draw(3, 400, 200), **options),
    ]


def bits(result):
    return b"".join(part.tobytes() for part in (result if isinstance(result, list) else [result]))


@pytest.mark.parametrize("dtype", ["float32", bfloat16], ids=["f32", "bf16"])
def test_the_number_of_threads_changes_no_bit(dtype):
    def results(instance, argument):
        openmp = ctypes.CDLL(instance.implementation.kernels.__file__)
        for threads in 1, 2, 5, 16:
            openmp.omp_set_num_threads(threads)
            yield bits(instance.launch(argument))

    with ThreadPoolExecutor(1) as pool:  # the setting belongs to the thread that makes it
        for argument in threaded_problems(dtype):
            for instance in own_factory().resolve(argument):
                assert len(pool.submit(set, results(instance, argument)).result()) == 1, instance.id


needs_two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
LAUNCHES = """
import ctypes, os, signal, time
a = whole((300, 300), np.float32)
argument = ckreg.Contraction("mk,kn", a, a)
own = next(each for each in own_factory().resolve(argument) if "/v" in each.id)
before = set(os.listdir("/proc/self/task"))
for _ in range(3):
    expected = own.launch(argument)
    time.sleep(0.1)  # OpenMP's threads stop spinning
started = set(os.listdir("/proc/self/task")) - before
"""


@needs_two_cores
def test_no_more_threads_start_than_there_are_cores(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "64")
    pinning = "import os\nos.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])"
    run_alone(pinning + LAUNCHES + "assert len(started) == 1, started")


@needs_two_cores
def test_a_launch_does_not_wait_for_threads_that_never_come(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    run_alone(
        LAUNCHES
        + """
assert started
libc = ctypes.CDLL(None)
libc.signal(signal.SIGUSR1, libc.pause)  # the thread that gets it sleeps for good
for thread in started:
    assert libc.tgkill(os.getpid(), int(thread), signal.SIGUSR1) == 0
time.sleep(0.2)
signal.alarm(30)
os._exit(not np.array_equal(own.launch(argument), expected))
"""
    )


def test_many_threads_launch_at_once():
    def launches(_):
        return [bits(own_factory().plan(each)()) for each in threaded_problems("float32") * 3]

    alone = launches(None)
    with ThreadPoolExecutor(6) as pool:
        assert all(result == alone for result in pool.map(launches, range(6)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_and_its_parent_both_go_on():
    plans = [own_factory().plan(each) for each in threaded_problems("float32")]
    before = [bits(plan()) for plan in plans]

    def run_again():
        assert [bits(plan()) for plan in plans] == before

    child = multiprocessing.get_context("fork").Process(target=run_again)
    child.start()
    run_again()
    child.join(120)
    status = child.exitcode
    child.kill()
    assert status == 0
