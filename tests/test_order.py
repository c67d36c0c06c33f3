"""A launch on a GPU follows the producers of its operands, and its consumers follow it."""

import functools
from importlib import import_module

import numpy as np
import pytest
from support import assert_equal, captured, factory, for_each_instance, on, whole, wide

import ckreg

pytestmark = pytest.mark.gpu

A, B = whole((64, 64)), whole((64, 64), seed=1)
SLOW = 100_000_000  # cycles


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


def each_way(a, b):
    """A first call, a remembered one and a plan. All has been loaded, which would synchronise."""
    argument = ckreg.Contraction("mk,kn", a, b)
    instance = factory().select(argument)
    ways = [
        lambda: instance.launch(argument),
        lambda: ckreg.contract("mk,kn", a, b),
        instance.plan(argument),
    ]
    for launch in ways:
        launch()
    return ways


def test_jax_neither_reuses_an_operand_nor_reads_a_result_too_soon(jax):
    a = jax.numpy.asarray(whole((4096, 4096), np.float32))
    expected = 2 * jax.numpy.matmul(a, a, precision="highest")
    for _ in range(4):
        e = ckreg.contract("mk,kn", a, a * 2)
        litter = [a * 0 + 7 for _ in range(4)]
        assert bool((e == expected).all())
        assert all(bool((each == 7).all()) for each in litter)


def test_a_jax_operand_of_a_launch_on_torchs_stream(jax, torch):
    a, b = on("cuda", whole((4096, 4096), np.float32)), jax.numpy.ones((4096, 4096))
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        for _ in range(3):
            e = ckreg.contract("mk,kn", a, b @ b / 2048)
            jax.block_until_ready([b * 7 for _ in range(4)])
            assert torch.equal(e, 2 * a.sum(1, keepdim=True).expand_as(e))


@pytest.mark.parametrize("own_stream", [False, True])
def test_cupy_first_and_torch_on_a_side_stream(cupy, torch, own_stream):
    a, source, b = cupy.asarray(A), on("cuda", B), on("cuda", B)
    theirs = cupy.cuda.Stream(non_blocking=True) if own_stream else cupy.cuda.Stream.null
    with theirs, torch.cuda.stream(torch.cuda.Stream()):
        for launch in each_way(a, b):
            b.fill_(np.nan)
            torch.cuda.synchronize()
            torch.cuda._sleep(SLOW)
            b.copy_(source)
            e = launch()
            assert not torch.cuda.current_stream().query()  # the host has not waited
            assert_equal(e.get(), wide(A) @ wide(B))


def test_torch_first_and_cupy_overwrites_its_operand_afterwards(cupy, torch):
    a, b, source = on("cuda", A), cupy.asarray(B), cupy.asarray(B)
    with cupy.cuda.Stream(non_blocking=True), torch.cuda.stream(torch.cuda.Stream()):
        b.fill(0)
        for launch in each_way(a, b):
            b[...] = source
            torch.cuda.synchronize()
            torch.cuda._sleep(SLOW)
            e = launch()
            b.fill(0)
            assert_equal(e, wide(A) @ wide(B))


def test_managed_memory(cupy):
    with cupy.cuda.using_allocator(cupy.cuda.malloc_managed):
        a, b = cupy.asarray(A), cupy.asarray(B)
    assert a.__dlpack_device__()[0] == 13
    argument = ckreg.Contraction("mk,kn", a, b)

    @for_each_instance(argument)
    def _(instance):
        assert_equal(instance.launch(argument).get(), wide(A) @ wide(B))


@functools.cache
def green_context(torch):
    """Never destroyed, since torch's allocator and cuBLAS keep its stream for later tests."""
    return torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)


@pytest.mark.parametrize("k_batch", [1, 2])
def test_a_launch_stays_in_a_green_context(torch, k_batch):
    values, b = on("cuda", A), on("cuda", B)
    a = torch.empty_like(values)
    green = green_context(torch)
    argument = ckreg.GroupedGemm([a], [b], k_batch=k_batch)

    @for_each_instance(argument)
    def _(instance):
        plan = instance.plan(argument)
        for launch in plan, lambda: instance.launch(argument), plan:
            a.fill_(np.nan)
            torch.cuda.synchronize()
            green.set_context()
            try:
                torch.cuda._sleep(SLOW // 5)
                a.copy_(values)
                e = wide(launch()[0])
            finally:
                green.pop_context()
            assert_equal(e, wide(A) @ wide(B))


@pytest.mark.parametrize("kind", ["plain", "gated", "split", "ragged_k", "integers", "int8"])
@pytest.mark.parametrize("ends", [[5, 4, 3], [4, 8, 13], [-1, 4, 12], [*[3] * 70, 2, 12]])
def test_invalid_offsets_spoil_every_element(torch, ends, kind):
    dtype = np.int8 if kind == "integers" else np.float16
    a = on("cuda", whole((12, 64), dtype))
    b = on("cuda", whole((len(ends), 160, 64), np.int8 if kind == "int8" else dtype)).mT
    options = {"gated": {"epilogue": [("gated", "relu", "halves")]}, "split": {"k_batch": 2}}
    operands = (a.T, a) if kind == "ragged_k" else (a, b)
    offsets = on("cuda", np.array(ends, np.int32))
    argument = ckreg.GroupedGemmFixedNK(*operands, offsets, **options.get(kind, {}))
    expected = np.full(argument.e.shape, -(2.0**31) if kind == "integers" else np.nan)
    np.testing.assert_array_equal(argument.reference()[0], expected)

    @for_each_instance(argument)
    def _(instance):
        plan = instance.plan(argument)
        plan().zero_()
        graph, e = captured(torch, plan)  # which would fail if the host waited
        graph.replay()
        np.testing.assert_array_equal(wide(e), expected)


def test_invalid_offsets_where_tiles_are_claimed(torch):
    a, b = on("cuda", whole((16384, 768))), on("cuda", whole((3, 1024, 768))).mT
    argument = ckreg.GroupedGemmFixedNK(a, b, on("cuda", np.array([9000, 5000, 2384])))

    @for_each_instance(argument)
    def _(instance):
        plan = instance.plan(argument)
        plan().zero_()
        assert plan().isnan().all()


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_graph_refuses_offsets_that_it_could_not_follow(torch, library):
    a, b, offsets = on("cuda", A), on("cuda", B)[None], np.array([64])
    offsets = torch.from_numpy(offsets) if library == "torch" else offsets
    plan = factory().plan(ckreg.GroupedGemmFixedNK(a, b, offsets))
    for launch in plan, lambda: ckreg.grouped_gemm_fixed_nk(a, b, offsets):
        launch()
        with pytest.raises(ckreg.ArgumentError, match=r"offsets is on the host.*move it to cuda:0"):
            captured(torch, launch)


@pytest.mark.parametrize("module", ["ckreg", "ckreg.torch"])
def test_but_takes_a_list(torch, module):
    a, b, experts = on("cuda", A), on("cuda", B)[None], import_module(module).grouped_gemm_fixed_nk
    experts(a, b, [64])
    graph, e = captured(torch, lambda: experts(a, b, [64]))
    graph.replay()
    assert_equal(e, wide(A) @ wide(B))
