"""Streams, graphs and other libraries' arrays."""

import numpy as np
import pytest
from support import assert_equal, captured, for_each_instance, on, only, whole, wide

import ckreg

pytestmark = pytest.mark.gpu

KINDS = ["grouped_gemm", "grouped_gemm_fixed_nk", "contraction"]


def gpu(array):
    return on("cuda", array)


def product(kind, a, b, **options):
    """a @ b as each kind of operation."""
    if kind == "grouped_gemm":
        return ckreg.GroupedGemm([a], [b], **options)
    if kind == "contraction":
        return ckreg.Contraction("mk,kn->mn", a, b, **options)
    return ckreg.GroupedGemmFixedNK(a, b[None], [len(a)], **options)


@pytest.mark.parametrize("k_batch", [1, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_a_plan_can_be_captured(torch, kind, k_batch):
    a, b = gpu(whole((16, 128))), gpu(whole((128, 64)))
    argument = product(kind, a, b, k_batch=k_batch)

    @for_each_instance(argument)
    def _(instance):
        graph, e = captured(torch, instance.plan(argument))
        for seed in 1, 2:
            a.copy_(gpu(whole((16, 128), seed=seed)))
            e.fill_(np.nan)
            graph.replay()
            assert_equal(e, wide(a) @ wide(b))


@pytest.mark.parametrize("planned", [True, False])
def test_a_captured_graph_follows_new_offsets(torch, planned):
    a, b = gpu(whole((16, 64))), gpu(whole((4, 64, 64)))
    offsets = gpu(np.array([4, 8, 12, 16], np.int32))
    argument = ckreg.GroupedGemmFixedNK(a, b, offsets)
    expected = np.concatenate([wide(a)[:15] @ wide(b)[2], wide(a)[15:] @ wide(b)[3]])

    @for_each_instance(argument)
    def _(instance):
        def one_call():  # a capture fails on any synchronisation, and so on reading the offsets
            return ckreg.grouped_gemm_fixed_nk(a, b, offsets, instance=instance.id)

        offsets.copy_(torch.tensor([4, 8, 12, 16]))
        launch = instance.plan(argument) if planned else one_call
        launch()
        graph, e = captured(torch, launch)
        offsets.copy_(torch.tensor([0, 0, 15, 16]))
        e.fill_(np.nan)
        graph.replay()
        assert_equal(e, expected)


def test_selection_does_not_read_device_offsets(torch):
    a, b = gpu(whole((16, 64))), gpu(whole((2, 64, 64)))
    offsets = gpu(np.array([9, 9], np.int64))
    ckreg.grouped_gemm_fixed_nk(a, b, offsets)
    graph, e = captured(torch, lambda: ckreg.grouped_gemm_fixed_nk(a[:9], b, offsets))
    graph.replay()
    assert_equal(e, wide(a)[:9] @ wide(b)[0])


@pytest.mark.parametrize("kind", KINDS)
def test_work_is_ordered_on_the_current_stream(torch, kind):
    values, b = gpu(whole((16, 64))), gpu(whole((64, 64)))
    a, stream = torch.empty_like(values), torch.cuda.Stream()
    argument = product(kind, a, b)

    @for_each_instance(argument)
    def _(instance):
        plan = instance.plan(argument)
        for launch in plan, lambda: instance.launch(argument):
            a.fill_(np.nan)
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                torch.cuda._sleep(20_000_000)
                a.copy_(values)
                e = only(launch())
            stream.synchronize()
            assert_equal(e, wide(values) @ wide(b))


@pytest.mark.parametrize("kind", KINDS)
def test_mixed_devices_are_an_error_that_names_the_argument(kind):
    with pytest.raises(ckreg.ArgumentError, match=r"b(\[0\])? is on cpu, but a(\[0\])? is on cuda"):
        product(kind, gpu(whole((4, 8))), whole((8, 8)))


def test_a_result_too_large_for_the_device(torch):
    column = torch.ones(1, 1, device="cuda").expand(2**21, 1)
    with pytest.raises(ckreg.OutOfMemoryError, match="GiB"):
        ckreg.grouped_gemm([column], [column.T])


@pytest.mark.parametrize("kind", KINDS)
def test_offsets_past_32_bits(torch, kind):
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB of free GPU memory")
    a = torch.empty(2**31 + 64, dtype=torch.float16, device="cuda").as_strided((3, 64), (2**30, 1))
    a.copy_(gpu(whole((3, 64))))
    b = gpu(whole((64, 64)))
    argument = product(kind, a, b)

    @for_each_instance(argument)
    def _(instance):
        assert_equal(only(instance.launch(argument)), wide(a) @ wide(b))


def test_cupy_arrays_with_negative_strides_on_cupys_stream():
    cupy = pytest.importorskip("cupy")
    a, b = whole((24, 64)), whole((64, 32))
    with cupy.cuda.Stream(non_blocking=True):
        x, y = cupy.asarray(a), cupy.asarray(b)
        for rows in np.s_[:], np.s_[::-1]:
            e = ckreg.contract("mk,kn->mn", x[rows], y)
            assert isinstance(e, cupy.ndarray)
            assert_equal(e.get(), wide(a[rows]) @ wide(b))


def test_jax_arrays(jax):
    a, b = whole((24, 64)), whole((64, 32))
    e = ckreg.contract("mk,kn->mn", jax.numpy.asarray(a), jax.numpy.asarray(b))
    assert isinstance(e, jax.Array)
    assert_equal(np.asarray(e), wide(a) @ wide(b))
