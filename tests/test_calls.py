"""A remembered call skips describing, lowering and ranking, and none of the checks."""

import collections
import gc
import itertools
import subprocess
import sys
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_equal, on, poisoned, whole, wide

import ckreg
from ckreg import _api
from ckreg._memo import Memo
from ckreg.cores import NativeFamily, _family
from ckreg.dispatch import _calls
from ckreg.dispatch._launch import Launch

ENDS = [3, 3, 11, 16]


@pytest.fixture(autouse=True)
def steps(monkeypatch):
    """Starts with nothing remembered, and counts the slow steps."""
    counts = collections.Counter()

    def counted(owner, name, step):
        original = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *args, **kw: counts.update([step]) or original(*args, **kw)
        )

    counted(ckreg.Argument, "__init__", "described")
    counted(NativeFamily, "kernel", "lowered")
    counted(ckreg.Factory, "select", "ranked")
    monkeypatch.setattr(_api, "_remembered", None)
    return counts


def experts(x, w, ends):
    x, w = wide(x), wide(w)
    result = np.zeros((len(x), w.shape[2]))
    for g, (start, end) in enumerate(itertools.pairwise([0, *ends])):
        result[start:end] = x[start:end] @ w[g]
    return result


def layer(device="cpu", seed=0, rows=16):
    return on(device, whole((rows, 64), seed=seed)), on(device, whole((4, 64, 64), seed=seed))


def matmul(a, b, **options):
    return ckreg.contract("mk,kn->mn", a, b, **options)


@pytest.mark.parametrize("k_batch", [1, 2])
def test_a_repeated_call_on_other_arrays_takes_no_slow_step(device, steps, k_batch):
    for seed in range(3):
        steps.clear()
        (x, w), ends = layer(device, seed), [seed, 7, 7, 16 - seed]
        bias = on(device, whole((64,), seed=seed))
        fused = {"ds": [bias], "epilogue": ["add"], "k_batch": k_batch}
        for offsets in ends, on(device, np.array(ends, np.int32)):
            result = ckreg.grouped_gemm_fixed_nk(x, w, offsets, k_batch=k_batch)
            assert_equal(result, experts(x, w, ends))
        assert_equal(matmul(x, w[1], **fused), wide(x) @ wide(w[1]) + wide(bias))
        rows = [x[:5], x[:0], x[5:]]
        for g, result in enumerate(ckreg.grouped_gemm(rows, list(w[:3]), k_batch=k_batch)):
            assert type(result) is type(x)
            assert_equal(result, wide(rows[g]) @ wide(w[g]))
        assert bool(steps) == (seed == 0)


def test_a_misaligned_view_right_after_an_aligned_call(device):
    memory, w = on(device, whole((16 * 64 + 8,))), layer(device)[1]
    for start in 0, 0, 1, 1, 0, 4, 8:
        x = memory[start : start + 16 * 64].reshape(16, 64)
        assert_equal(ckreg.grouped_gemm_fixed_nk(x, w, ENDS), experts(x, w, ENDS))
        assert_equal(ckreg.grouped_gemm([x], [w[0]])[0], wide(x) @ wide(w[0]))
        assert_equal(matmul(x, w[0]), wide(x) @ wide(w[0]))


def test_strides_and_options_are_not_confused(device):
    a, b = layer(device)[1][:2]
    for _ in range(2):
        assert_equal(matmul(a, b), wide(a) @ wide(b))
        assert_equal(matmul(a, b.T), wide(a) @ wide(b).T)
        assert_equal(ckreg.contract("km,kn->mn", a, b), wide(a).T @ wide(b))
        assert wide(matmul(a, b, out_dtype="f32", epilogue=[("scale", 4096)])).max() < np.inf
        for scale in 2, 3, 0.5:
            assert_equal(matmul(a, b, epilogue=[("scale", scale)]), scale * wide(a) @ wide(b))
    with pytest.raises(ckreg.ArgumentError, match=r"k_batch is 1\.0"):
        matmul(a, b, k_batch=1.0)


def test_zeros_of_either_sign_are_different_scales():
    ones = np.ones((2, 2), np.float32)
    for scale in 0.0, -0.0, 0.0:
        assert np.signbit(matmul(ones, ones, epilogue=[("scale", scale)])[0, 0]) == np.signbit(
            scale
        )


@pytest.mark.parametrize("kind", [list, np.array])
@pytest.mark.parametrize(
    ("ends", "message"),
    [([5, 3, 8, 9], r"\[1\] is 3, less"), ([-1, 4, 8, 9], "negative"), ([2, 4, 9, 17], "past")],
)
def test_host_offsets_are_checked_at_every_call(device, kind, ends, message):
    x, w = layer(device)
    ckreg.grouped_gemm_fixed_nk(x, w, kind(ENDS))
    with pytest.raises(ckreg.ArgumentError, match=message):
        ckreg.grouped_gemm_fixed_nk(x, w, kind(ends))
    with pytest.raises(ckreg.ArgumentTypeError, match="offsets"):
        ckreg.grouped_gemm_fixed_nk(x, w, kind([3.0, 3.0, 11.0, 16.0]))


def test_overlap_is_checked_at_every_call(device, steps):
    x, w = layer(device)
    for seed in range(3):
        steps.clear()
        memory = on(device, whole((48, 64), seed=seed))
        d, apart, shifted = memory[:16], memory[32:], memory[8:24]
        expected = wide(x) @ wide(w[0]) + wide(d)
        for out in apart, d:
            assert matmul(x, w[0], ds=[d], epilogue=["add"], out=out) is out
            assert_equal(out, expected)
        assert bool(steps) == (seed == 0)
        for out in shifted, x:
            with pytest.raises(ckreg.ArgumentError, match="out overlaps"):
                matmul(x, w[0], ds=[d], epilogue=["add"], out=out)


def test_interleaved_outputs_may_not_slide_into_each_other():
    (x, w), memory = layer(), poisoned((16, 128))
    for _ in range(2):
        ckreg.grouped_gemm([x, x], list(w[:2]), out=[memory[:, :64], memory[:, 64:]])
    with pytest.raises(ckreg.ArgumentError, match="overlaps"):
        ckreg.grouped_gemm([x, x], list(w[:2]), out=[memory[:, :64], memory[:, 56:120]])


def test_numpy_arrays_that_only_look_the_same():
    (x, w), out = layer(), poisoned((16, 64))
    for _ in range(2):
        assert_equal(matmul(x, w[0], out=out), wide(x) @ wide(w[0]))
        assert_equal(matmul(x.astype(">f2"), w[0], out=out), wide(x) @ wide(w[0]))
    with pytest.raises(ckreg.ArgumentTypeError, match="masked"):
        matmul(np.ma.array(x), w[0], out=out)
    out.flags.writeable = False
    with pytest.raises(ckreg.ArgumentError, match="out is read-only"):
        matmul(x, w[0], out=out)


def test_torch_tensors_that_only_look_the_same(device, steps):
    torch = pytest.importorskip("torch")
    x, w = (torch.from_numpy(array).to(device) for array in layer())
    weights = torch.nn.Parameter(w[0])
    with torch.no_grad():
        for _ in range(2):
            steps.clear()
            assert_equal(matmul(x, weights), wide(x) @ wide(w[0]))
    assert not steps
    with pytest.raises(ckreg.ArgumentError, match="b requires a gradient"):
        matmul(x, weights)
    assert_equal(matmul(x._neg_view(), w[0]), -wide(x) @ wide(w[0]))
    with pytest.raises(ckreg.ArgumentTypeError, match="sparse"):
        matmul(x.to_sparse(), w[0])
    with pytest.raises(ckreg.ArgumentError, match="meta"):
        matmul(x.to("meta"), w[0])


def test_dlpack_arrays_are_remembered(steps):
    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    for seed in range(2):
        steps.clear()
        x, w = layer(seed=seed)
        assert_equal(matmul(Foreign(x), Foreign(w[0])), wide(x) @ wide(w[0]))
    assert not steps


def test_new_row_counts_are_seldom_ranked(device, steps):
    x, w = layer(device, rows=256)
    for rows in range(129, 257):
        ends = [1, 50, 100, rows]
        assert_equal(ckreg.grouped_gemm_fixed_nk(x[:rows], w, ends), experts(x[:rows], w, ends))
    assert steps["ranked"] == steps["described"] == 8


@pytest.mark.parametrize("seed", range(3))
def test_a_choice_does_not_depend_on_earlier_calls(device, monkeypatch, seed):
    chosen, run, random = [], Launch.__call__, np.random.default_rng(seed)
    launch = ckreg.Instance.launch
    monkeypatch.setattr(Launch, "__call__", lambda s, c: chosen.append(s.instance) or run(s, c))
    monkeypatch.setattr(ckreg.Instance, "launch", lambda s, a: chosen.append(s) or launch(s, a))
    x, w = on(device, whole((700, 64))), on(device, whole((4, 64, 40 + 8 * seed)))
    for rows in random.permutation(np.arange(2, 700, 3 + seed)).tolist():
        parts = [
            x[start:end]
            for start, end in itertools.pairwise([0, *sorted(random.integers(0, rows, 3)), rows])
        ]
        for call, describe, operands in [
            (ckreg.grouped_gemm_fixed_nk, ckreg.GroupedGemmFixedNK, (x[:rows], w, [0, 1, 1, rows])),
            (ckreg.grouped_gemm, ckreg.GroupedGemm, (parts, list(w))),
            (ckreg.contract, ckreg.Contraction, ("mk,kn", x[:rows], w[0])),
        ]:
            call(*operands)
            with monkeypatch.context() as afresh:
                afresh.setattr(_family, "_estimates", Memo(100))
                assert chosen[-1] is ckreg.default_factory().select(describe(*operands)), rows


@pytest.mark.parametrize("k_batch", [1, 2])
def test_new_row_counts_keep_every_check(device, steps, k_batch):
    (x, w), d = layer(device, rows=256), on(device, whole((256, 64), seed=1))
    memory = on(device, poisoned((512, 64)))

    def call(rows, out, d=d, ends=ENDS):
        fused = {"ds": [d[:rows]], "epilogue": ["add"], "k_batch": k_batch}
        return ckreg.grouped_gemm_fixed_nk(x[:rows], w, ends, out=out, **fused)

    for rows in 250, 241, 256:
        memory[...] = np.nan
        call(rows, memory[:rows], ends=[1, 2, 3, rows])
        assert_equal(memory[:rows], experts(x[:rows], w, [1, 2, 3, rows]) + wide(d[:rows]))
        assert np.isnan(wide(memory[rows:])).all()
    assert steps["described"] == 1
    with pytest.raises(ckreg.ArgumentError, match="out has shape"):
        call(252, memory[:251])
    with pytest.raises(ckreg.ArgumentError, match="does not broadcast"):
        call(252, memory[:252], d=d[:250])
    with pytest.raises(ckreg.ArgumentError, match="past the 245 rows"):
        call(245, memory[:245], ends=[1, 2, 3, 250])
    with pytest.raises(ckreg.ArgumentError, match="out overlaps ds"):
        call(253, memory[:253], d=memory[250:])


def test_sizes_that_only_happen_to_equal_the_rows():
    x, w = layer()[0].repeat(4, axis=0), layer()[1]
    ckreg.grouped_gemm_fixed_nk(x, (w, w[0]), ENDS, b_op="add")
    with pytest.raises(ckreg.ArgumentError, match="does not broadcast"):
        ckreg.grouped_gemm_fixed_nk(x[:63], (w, w[0, :63]), ENDS, b_op="add")

    def columns_of_62(rows):
        return np.ndarray((rows, 64), np.float16, poisoned(4096), strides=(2, 124))

    ckreg.grouped_gemm_fixed_nk(x[:62], w, ENDS, out=columns_of_62(62))
    with pytest.raises(ckreg.ArgumentError, match="overlaps itself"):
        ckreg.grouped_gemm_fixed_nk(x[:63], w, ENDS, out=columns_of_62(63))


def test_no_array_is_kept_alive(device):
    def call():
        (x, w), out = layer(device), on(device, poisoned((16, 64)))
        results = [ckreg.grouped_gemm_fixed_nk(x, w, ENDS, out=each) for each in (out, None)]
        return [weakref.ref(array) for array in (x, w, *results)]

    gc.disable()  # nor by a cycle, which would hold a GPU's memory until the next collection
    try:
        assert not any(reference() is not None for reference in call() + call())
    finally:
        gc.enable()


def test_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(_calls, "_REMEMBERED_TENSORS", 40)
    a, sizes = whole((4, 4)), []
    tracemalloc.start()
    for scales in range(100), range(100, 500):
        for scale in scales:
            matmul(a, a, epilogue=[("scale", scale)])
        gc.collect()
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[1] - sizes[0] < 100_000


def test_many_threads_while_launches_are_forgotten(device, monkeypatch):
    monkeypatch.setattr(_calls, "_REMEMBERED_TENSORS", 20)

    def work(seed):
        x, w = layer(device, seed, rows=24)
        for rows in [16 + (seed + i // 3) % 8 for i in range(60)]:
            assert_equal(ckreg.grouped_gemm_fixed_nk(x[:rows], w, ENDS), experts(x[:rows], w, ENDS))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_a_third_party_is_remembered_and_asked_about_each_address(steps):
    launched = []

    class Wide(ckreg.Family):
        name, operation = "wide", ckreg.Contraction

        def is_supported_argument(self, argument):
            return ckreg.Support(argument.a.address % 64 == 0, "a must be aligned to 64 bytes")

        def estimate(self, argument):
            return 0.0

        def launch(self, argument):
            launched.append(argument.a.address % 64)
            argument.e.numpy()[...] = argument.a.numpy() @ argument.b.numpy()

    class Plugin:
        CKREG_API_VERSION = 1
        ckreg_families = staticmethod(ckreg.hookimpl(lambda: [Wide]))
        ckreg_catalog = staticmethod(
            ckreg.hookimpl(lambda: [{"family": "wide", "target": "cpu-generic", "name": "only"}])
        )

    memory, b = whole((256,)), whole((8, 8))

    def call(past_boundary):
        a = memory[(past_boundary - memory.ctypes.data) % 64 // 2 :][:64].reshape(8, 8)
        assert_equal(matmul(a, b), wide(a) @ wide(b))

    call(0)
    registry = ckreg.default_factory().registry
    registry.register(Plugin, "wide")
    try:
        call(16)
        call(0)
        call(0)
        steps.clear()
        call(0)
        assert not steps
        call(16)
    finally:
        registry.unregister("wide")
    call(0)
    assert launched == [0, 0, 0]


@pytest.mark.gpu
@pytest.mark.parametrize("k_batch", [1, 2])
def test_a_remembered_call_in_a_graph_follows_new_offsets(k_batch):
    import torch

    (x, w), offsets = layer("cuda"), on("cuda", np.array([4, 8, 12, 16], np.int32))
    ckreg.grouped_gemm_fixed_nk(x, w, offsets, k_batch=k_batch)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = ckreg.grouped_gemm_fixed_nk(x, w, offsets, k_batch=k_batch)
    offsets.copy_(torch.tensor([0, 0, 15, 16]))
    graph.replay()
    assert_equal(result, experts(x, w, [0, 0, 15, 16]))


@pytest.mark.gpu
def test_a_remembered_call_follows_the_stream_and_refuses_mixed_devices():
    import torch

    (source, w), x = layer("cuda"), on("cuda", poisoned((16, 64)))
    matmul(x, w[0])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        x.copy_(source)
        result = matmul(x, w[0])
    torch.cuda.synchronize()
    assert_equal(result, wide(source) @ wide(w[0]))
    with pytest.raises(ckreg.ArgumentError, match="b is on cpu"):
        matmul(x, w[0].cpu())


@pytest.mark.gpu
@pytest.mark.parametrize("planned_in_capture", [False, True])
def test_a_graph_outlives_its_plan(planned_in_capture):
    import torch

    x, w = layer("cuda")
    argument = ckreg.GroupedGemm([x] * 4, list(w), k_batch=2)
    plan = ckreg.default_factory().plan(argument)
    plan()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        if planned_in_capture:
            plan = ckreg.default_factory().plan(argument)
        results = plan()
    if planned_in_capture:  # and it runs before the graph ever has
        assert_equal(plan()[3], wide(x) @ wide(w[3]))
    del plan
    litter = [torch.full((2**size,), -1, dtype=torch.int8, device="cuda") for size in range(8, 20)]
    results[3].zero_()
    graph.replay()
    assert_equal(results[3], wide(x) @ wide(w[3]))
    assert all((each == -1).all() for each in litter)


def test_the_first_call_imports_nothing_heavy():
    code = """
import sys, numpy, ckreg
ckreg.grouped_gemm_fixed_nk(numpy.ones((4, 8)), numpy.ones((2, 8, 8)), [1, 4])
print(*{"ml_dtypes", "torch", "triton", "matplotlib", "rich", "typer"} & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []
