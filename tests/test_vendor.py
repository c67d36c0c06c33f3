"""The plugin `vendor`. tests/test_promise.py holds it to the promise along with every family."""

import contextlib
import ctypes
import functools
import importlib
import itertools
import math
import threading
import tracemalloc

import numpy as np
import pytest
from msgspec.structs import replace
from support import (
    altered,
    assert_equal,
    bfloat16,
    captured,
    factory,
    fail_with,
    on,
    run_alone,
    whole,
    wide,
)

import ckreg
from ckreg.checking._samples import samples
from ckreg.checking._trial import Trial
from ckreg.problems import (
    BUILT_IN,
    ContractionProblem,
    GroupedGemmFixedNKProblem,
    GroupedGemmProblem,
)

each_kind = pytest.mark.parametrize("schema", BUILT_IN, ids=lambda schema: schema.operation.kind)


def vendor(kind="contraction", device="cpu"):
    return factory().instance(f"vendor/{'cpu-generic' if device == 'cpu' else 'sm_80'}/{kind}")


def module(name):
    package = type(vendor().implementation).__module__.rpartition(".")[0]
    return importlib.import_module(f"{package}.{name}")


def forget():
    module("_plan").plan_for.cache_clear()
    for instance in factory().instances():
        if instance.family == "vendor":
            instance.implementation._programs.clear()


@pytest.fixture(autouse=True)
def _afresh():
    yield
    forget()


@pytest.fixture(params=["cpu", "torch", pytest.param("cuda", marks=pytest.mark.gpu)])
def library(request, monkeypatch):
    """The arrays' device. For "torch" it is the CPU, on which the plans of an AMD card then run."""
    if request.param != "torch":
        return request.param
    pytest.importorskip("torch")
    amd = module("_libraries").library_of(ckreg.Target.named("gfx942"), "cuda")
    backend = module("_torch").Torch("cpu")
    monkeypatch.setattr(module("_family"), "library_of", lambda *_: amd)
    monkeypatch.setattr(module("_family"), "_backend", lambda _: backend)
    forget()
    return "cpu"


def assert_every_layout_right(monkeypatch, problem, device, **options):
    trial, instance = Trial(problem, device, **options), vendor(problem.operation.kind, device)
    layouts, counts = module("_layout").layouts, [1]

    def only(index, *arguments):
        counts.append(len(found := list(layouts(*arguments))))
        return [found[index % len(found)]]

    for index in itertools.takewhile(lambda index: index < max(counts), itertools.count()):
        monkeypatch.setattr(module("_plan"), "layouts", functools.partial(only, index))
        forget()
        if fault := trial.fault(instance, repeat=False):
            fail_with({f"layout {index}": fault.message}, problem.to_yaml())


@each_kind
@pytest.mark.parametrize("most", [None, 700], ids=["whole", "in_blocks"])
def test_every_layout_is_right_and_not_only_the_fastest(monkeypatch, library, schema, most):
    if most:
        for name in "_MOST_ELEMENTS", "_MOST_WEIGHTS":
            monkeypatch.setattr(module("_layout"), name, {False: most, True: most})
        monkeypatch.setattr(module("_layout"), "_MOST_MODES", 4)
    small = (p for p in samples(schema, 7 + bool(most)) if p.describe().flops < 2**20)
    for problem in itertools.islice(small, 12):
        assert_every_layout_right(monkeypatch, problem, library)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "int8"])
@pytest.mark.parametrize(
    ("spec", "sizes"),
    [
        ("ij,jk->i", (40, 30, 50)),
        ("ij,kl->", (40, 30, 20, 50)),
        ("ji,ji->i", (70, 30)),
        ("ij,ji->ij", (40, 30)),
        ("ij,kl->ikjl", (6, 7, 8, 9)),
        ("ijk,lj->ilk", (50, 2, 16, 2)),
        ("ijk,jil->kl", (7, 9, 20, 30)),
        ("ijk,ilk->ijl", (3, 48, 2064, 32)),
        ("ij,kj->ki", (32, 64, 48)),
    ],
)
def test_kinds_of_contraction(monkeypatch, library, spec, sizes, dtype):
    problem = ContractionProblem(
        dtype=dtype, spec=spec, sizes=dict(zip("ijkl", sizes, strict=False))
    )
    assert_every_layout_right(monkeypatch, problem, library)


def test_a_sum_of_int8_alone_wraps_only_in_an_integer(library):
    a = on(library, np.full(3000, -128, np.int8))
    for dtype in np.int32, np.float64:
        e = vendor(device=library).launch(ckreg.Contraction("i,j->", a, a, out_dtype=dtype))
        assert_equal(e, np.array((128 * 3000) ** 2).astype(dtype))


@pytest.mark.parametrize(("dtype", "bits"), [("float16", 11), ("bfloat16", 8)])
def test_float64_is_rounded_once(library, dtype, bits):
    a = np.array([1 + 2.0**-bits + 2.0**-45, 1 + 2.0**-bits, -1 - 3 * 2.0**-bits + 2.0**-45])
    argument = ckreg.Contraction("i,->i", on(library, a), on(library, np.ones(())), out_dtype=dtype)
    above = 1 + 2.0 ** (1 - bits)
    assert_equal(vendor(device=library).launch(argument), [above, 1, -above])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_gelu_without_erf(dtype):
    x = np.linspace(-45, 45, 20_011).astype(dtype)
    e = vendor().launch(ckreg.Contraction("i,->i", x, np.ones((), dtype), epilogue=["gelu"]))
    exact = [each * math.erfc(-each / math.sqrt(2)) / 2 for each in x.tolist()]
    assert (abs(e - exact) <= 2 * np.finfo(dtype).eps * abs(x)).all()


def test_the_sign_of_a_zero_scale_is_not_lost_in_a_shared_plan():
    ones = np.ones((2, 2), np.float32)
    for scale in 0.0, -0.0:
        e = vendor().launch(ckreg.Contraction("ij,jk", ones, ones, epilogue=[("scale", scale)]))
        assert np.signbit(e[0, 0]) == np.signbit(scale)


def test_numpys_errstate_is_neither_obeyed_nor_changed():
    a = np.full((40, 40), 1e30, np.float32)
    with np.errstate(all="raise"):
        e = vendor().launch(ckreg.Contraction("ij,jk", a, a, epilogue=["gelu"], out_dtype="f16"))
        assert set(np.geterr().values()) == {"raise"}
    assert np.isposinf(e).all()


@contextlib.contextmanager
def careless(torch, device):
    matmul, mkldnn = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    flags = [
        (matmul, "fp32_precision", "tf32"),
        (matmul, "allow_fp16_accumulation", True),
        (matmul, "allow_fp16_reduced_precision_reduction", True),
        (matmul, "allow_bf16_reduced_precision_reduction", True),
        (mkldnn, "fp32_precision", "bf16"),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, value in flags:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        torch.set_default_dtype(torch.float16)
        stack.callback(torch.set_default_dtype, torch.float32)
        for context in torch.autocast(device), torch.inference_mode(), torch.device("meta"):
            stack.enter_context(context)
        yield
        assert all(getattr(owner, name) == value for owner, name, value in flags)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float32])
def test_torchs_flags_are_neither_obeyed_nor_changed(torch, library, dtype):
    """The first half of each sum cancels the second, but for a few ones that 16 bits would lose."""
    k = 2**14
    a, b = np.ones((64, k)), np.ones((k, 64))
    a[:, 0], b[k // 2 :] = 2 + (dtype is np.float32) * 2.0**-9, -1
    argument = ckreg.Contraction("mk,kn", *(on(library, x.astype(dtype)) for x in (a, b)))
    with careless(torch, library):
        e = vendor(device=library).launch(argument)
    assert_equal(e, a @ b)


def test_no_mode_or_compiler_sees_the_calls(torch, library):
    from torch.utils.flop_counter import FlopCounterMode

    a = torch.as_tensor(whole((64, 64), np.float32), device=library)
    launch = vendor(device=library).plan(ckreg.Contraction("ij,jk", a, a, epilogue=["relu"]))
    graphs = []
    with FlopCounterMode(display=False) as counter:
        launch()
    e = torch.compile(lambda: launch(), backend=lambda graph, _: graphs.append(graph) or graph)()
    assert_equal(e, np.maximum(wide(a) @ wide(a), 0))
    assert not counter.get_total_flops()
    assert not any("mm" in graph.code or "matmul" in graph.code for graph in graphs)


def test_a_plain_product_needs_no_workspace_and_a_copy_is_declared():
    a, b = whole((300, 200), np.float32), whole((20, 15, 200), np.float32)
    plain, crossed = (ckreg.Contraction("ik,jlk->" + e, a, b) for e in ("ijl", "lij"))
    shown = functools.partial(factory().explain, instance=vendor().id)
    assert shown(plain)[0][1].workspace_bytes == 0
    assert (
        shown(ckreg.Contraction("ik,jlk->ijl", a, b, ds=[a[0, :15]], epilogue=["add"]))[0][
            1
        ].workspace_bytes
        == 0
    )
    for argument in crossed, ckreg.Contraction("ik,jk", a[:, ::2], a[::-1, ::2]):
        launch = functools.partial(vendor().launch, argument.allocated())
        launch()
        tracemalloc.start()
        launch()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < shown(argument)[0][1].workspace_bytes + module("_numpy")._BLAS_TABLES + 2**15


@pytest.mark.parametrize("target", ["cpu-generic", "sm_80", "gfx942"])
def test_int8_weights_are_never_expanded_whole(target):
    problem = GroupedGemmFixedNKProblem(
        dtype=ckreg.problems.Dtypes("bfloat16", "int8"),
        m=[4, 4],
        n=2**15,
        k=2**14,
        b_extra=["gn"],
        b_op="multiply",
        offsets_on="host",
    )
    choices = {each.family: choice for each, choice in factory().explain(problem, target) if choice}
    assert 0 < choices["vendor"].workspace_bytes < 2**29 // 4


def test_a_gate_with_no_columns_is_cut_into_blocks():
    """Its pair of columns is then the outermost mode, which no block may part."""
    x, w, offsets = (
        ckreg.Tensor.contiguous("", *each, "cuda")
        for each in [("float32", (2**28, 13)), ("float32", (1, 13, 0)), ("int32", (1,))]
    )
    argument = ckreg.GroupedGemmFixedNK(x, w, offsets, epilogue=[("gated", "silu", "halves")])
    assert vendor(argument.kind, "cuda").implementation.workspace_bytes(argument) < 2**32


@each_kind
def test_every_target_has_an_estimate_and_a_workspace(schema):
    instances = factory().instances(operation=schema.operation.kind)
    for problem in itertools.islice(samples(schema, 9), 30):
        if hasattr(problem, "offsets_on"):
            problem.offsets_on = "host"
        arguments = {device: problem.describe(device) for device in ("cpu", "cuda")}
        for family in (each.implementation for each in instances if each.family == "vendor"):
            argument = arguments[family.target.device]
            if argument.kind == "expert_layer" and argument.device != "cpu":
                assert family.estimate(argument) == math.inf  # it waits for the ids
            else:
                assert 0 < family.estimate(argument) < 10
            assert family.workspace_bytes(argument) < 2**28


def test_a_loop_over_groups_on_a_gpu_is_charged_the_hosts_time():
    sizes = {"dtype": "bfloat16", "m": [64] * 100, "n": 64, "k": 64}
    for problem in (
        GroupedGemmProblem(**sizes),
        GroupedGemmFixedNKProblem(**sizes, offsets_on="host"),
    ):
        argument = problem.describe("cuda")
        assert vendor(argument.kind, "cuda").implementation.estimate(argument) >= 100 * 4e-5


def test_offsets_on_the_device_make_it_the_last_resort():
    for place in "device", "host":
        problem = GroupedGemmFixedNKProblem(
            dtype="float64", m=[4096] * 2, n=4096, k=4096, offsets_on=place
        )
        verdicts = [pair for pair in factory().explain(problem, "sm_80") if pair[1]]
        last_resorts = [each.family for each, choice in verdicts if choice.seconds == math.inf]
        assert last_resorts == ["vendor"] * (place == "device")
        assert place == "host" or verdicts[-1][0].family == "vendor"


@pytest.mark.parametrize(
    "library", ["torch", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.parametrize("capturing", [False, True])
def test_offsets_on_the_device(monkeypatch, library, capturing):
    monkeypatch.setattr(module("_torch").Torch, "is_capturing", lambda _: capturing)
    family = vendor("grouped_gemm_fixed_nk", library).implementation
    if library == "cpu":  # it takes them for a card's

        def elsewhere(method, argument):
            offsets = replace(argument.offsets, device="cuda")
            return method(argument.with_tensors([*argument.inputs[:-1], offsets], argument.outputs))

        for name in "launch", "workspace_bytes":
            monkeypatch.setattr(family, name, functools.partial(elsewhere, getattr(family, name)))
    instance = vendor("grouped_gemm_fixed_nk", library)
    small = (p for p in samples(GroupedGemmFixedNKProblem, 3) if p.describe().flops < 2**20)
    for problem in itertools.islice(small, 20):
        if fault := Trial(problem, library).fault(instance, repeat=False):
            fail_with({instance.id: fault.message}, problem.to_yaml())

    a, offsets = on(library, whole((8, 16))), on(library, np.array([2, 8]))
    for b in whole((2, 16, 8)), whole((16, 8)):
        argument = ckreg.GroupedGemmFixedNK(a, on(library, b), offsets)
        for ends in [-1, 4], [5, 4], [2, 17]:
            offsets[0], offsets[1] = ends
            assert np.isnan(wide(instance.launch(argument))).all()
        offsets[0], offsets[1] = 2, 8


def test_a_card_that_no_target_covers_gets_it(monkeypatch):
    from ckreg.contracts import _targets
    from ckreg.memory._cards import Card

    other = factory().registry.targets["gpu-other"]
    cards = {
        Card(40, 65_536, (7, 5)): True,
        Card(120, 65_536, architecture="gfx908"): True,
        Card(36, 65_536, architecture="gfx1030"): True,
        Card(132, 232_448, (9, 0)): False,
        Card(304, 65_536, architecture="gfx942:sramecc+"): False,
        None: False,
    }
    monkeypatch.setattr(_targets, "host_targets", _targets.host_targets.__wrapped__)
    for card, present in cards.items():
        monkeypatch.setattr(_targets, "installed_card", lambda _, card=card: card)
        assert other.runs_on("cuda:0") is present


@pytest.mark.parametrize(
    ("version", "reason"), [(None, "not installed"), ("cuda = hip = None", "is for the CPU")]
)
def test_it_says_why_it_is_absent_from_a_gpu(monkeypatch, write, version, reason):
    libraries = module("_libraries")
    monkeypatch.setattr(
        libraries, "torch_folder", lambda: version and write(version, "version.py").parent
    )
    monkeypatch.setattr(module("_family"), "why_no_torch", libraries.why_no_torch.__wrapped__)
    assert reason in vendor(device="cuda").runs_here().reason
    assert vendor().runs_here()


def test_a_fork_waits_for_the_blas(monkeypatch):
    from ckreg import _forks

    seen, matmul, a = [], np.matmul, whole((64, 64), np.float32)
    monkeypatch.setattr(
        np, "matmul", lambda *x: seen.append(threading.get_ident() in _forks._working) or matmul(*x)
    )
    vendor().plan(ckreg.Contraction("ij,jk", a, a))()
    for _ in range(2):
        ckreg.contract("ij,jk", a, a, instance=vendor().id)
    assert len(seen) >= 3 and all(seen)


def test_on_the_cpu_it_needs_no_torch_and_yields_when_the_blas_has_no_room():
    run_alone("""
import resource, sys
a = np.ones((300, 300))
call = lambda: ckreg.contract("ij,jk", a, a, instance="vendor/cpu-generic/contraction")
ckreg.default_factory().explain(ckreg.Contraction("ij,jk", a, a))
limits = resource.getrlimit(resource.RLIMIT_AS)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**24, limits[1]))
with pytest.raises(ckreg.OutOfMemoryError, match="BLAS"):
    call()
resource.setrlimit(resource.RLIMIT_AS, limits)
assert (call() == 300).all() and "torch" not in sys.modules
""")


def test_a_negative_stride_as_cupy_exports_it():
    a = whole((6, 8))

    class Unsigned:
        __dlpack_device__ = a.__dlpack_device__
        strides = (ctypes.c_int64 * 2)((2**64 - 16) // 2, 1)

        def __dlpack__(self, **options):
            return altered(a[::-1], strides=self.strides)

    assert_equal(vendor().launch(ckreg.Contraction("ik,jk", Unsigned(), a)), a[::-1] @ a.T)


@pytest.mark.gpu
def test_a_threads_first_launch_can_be_captured():
    run_alone("""
import torch
a = on("cuda", whole((512, 512)))
options = {"epilogue": ["relu"], "instance": "vendor/sm_80/contraction"}
graph, e = captured(torch, lambda: ckreg.contract("ij,jk", a, a, **options))
graph.replay()
assert_equal(e, np.maximum(wide(a) @ wide(a), 0))
""")


@pytest.mark.gpu
def test_a_graph_follows_offsets_that_cut_k(torch):
    a, b, offsets = (on("cuda", x) for x in (whole((8, 16)), whole((16, 8)), np.array([4, 16])))
    plan = vendor("grouped_gemm_fixed_nk", "cuda").plan(ckreg.GroupedGemmFixedNK(a, b, offsets))
    graph, e = captured(torch, plan)
    offsets.copy_(torch.tensor([0, 9]))
    graph.replay()
    assert_equal(e, [np.zeros((8, 8)), wide(a)[:, :9] @ wide(b)[:9]])


@pytest.mark.gpu
def test_cupy_arrays_on_cupys_stream():
    cupy = pytest.importorskip("cupy")
    a, b = whole((24, 64)), whole((64, 32))
    with cupy.cuda.Stream(non_blocking=True):
        x, y, out = cupy.asarray(a), cupy.asarray(b), cupy.empty((24, 32), np.float16)
        for _ in range(2):
            for _ in range(200):  # so that work on another stream would come too early
                cupy.negative(x, out=x)
            ckreg.contract("mk,kn", x[::-1], y, out=out[:, ::-1], instance=vendor(device="cuda").id)
            assert_equal(out.get()[:, ::-1], wide(a[::-1]) @ wide(b))


@pytest.mark.gpu
def test_jax_arrays(jax):
    a, b = whole((24, 64)), whole((64, 32))
    options = {"epilogue": ["relu"], "instance": vendor(device="cuda").id}
    e = ckreg.contract("mk,kn", jax.numpy.asarray(a), jax.numpy.asarray(b), **options)
    assert_equal(np.asarray(e), np.maximum(wide(a) @ wide(b), 0))
