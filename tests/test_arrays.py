"""NumPy's odd arrays, torch tensors, and other libraries' arrays through DLPack."""

import copy
import importlib.util
import pickle

import numpy as np
import pytest
from support import altered, assert_equal, bfloat16, factory, on, poisoned, run_alone, whole, wide

import ckreg

A, B = whole((5, 8), np.float32), whole((8, 3), np.float32)


class Foreign:
    """An array of which only DLPack is known."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class Legacy(Foreign):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


def split_across_words(array):
    records = np.zeros(array.shape, [("tag", np.int8), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


def matmul(a, b, **options):
    return ckreg.contract("mk,kn->mn", a, b, **options)


each_call = pytest.mark.parametrize(
    "call",
    [
        matmul,
        lambda a, b: ckreg.grouped_gemm([a], [b])[0],
        lambda a, b: ckreg.grouped_gemm_fixed_nk(a, b[None], [len(a)]),
    ],
    ids=["contraction", "grouped", "fixed_nk"],
)


@pytest.mark.parametrize("odd", [lambda x: x.astype(">f4"), split_across_words])
def test_elements_that_are_byte_swapped_or_split_across_words(odd):
    a, out = odd(A), odd(poisoned((5, 3), np.float32))
    matmul(A, B, out=poisoned((5, 3), np.float32))
    assert matmul(a, odd(B), out=out) is out
    assert_equal(out, A @ B)
    plan = factory().plan(ckreg.Contraction("mk,kn", a, B, out=out))
    a[...] = 2
    assert_equal(plan(), wide(a) @ B)


@pytest.mark.parametrize("kind", [Foreign, Legacy])
def test_dlpack(kind):
    assert_equal(matmul(kind(A[::-1]), kind(B.T.copy().T)), A[::-1] @ B)
    out = poisoned((5, 3), np.float32)
    matmul(A, B, out=kind(out))
    assert_equal(out, A @ B)


def test_dlpack_says_when_an_array_is_read_only():
    assert_equal(matmul(Foreign(np.broadcast_to(A, A.shape)), B), A @ B)
    with pytest.raises(ckreg.ArgumentError, match="out is read-only"):
        matmul(A, B, out=Foreign(np.broadcast_to(A @ B, (5, 3))))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"flags": 2}, "exports a copy"),
        ({"lanes": 4}, "4 lanes"),
        ({"major": 2}, "DLPack version 2"),
        ({"data": 0}, "null address"),
        ({"device_type": 2}, "another device"),
    ],
)
def test_a_capsule_that_is_not_the_arrays_own_scalars(change, message):
    class Odd(Foreign):
        def __dlpack__(self, **options):
            return altered(self.array, **change)

    out = poisoned((5, 3), np.float32)
    for a, e in (Odd(A), out), (A, Odd(out)):
        with pytest.raises(ckreg.ArgumentError, match=message):
            matmul(a, B, out=e)
    assert np.isnan(out).all()


def test_a_capsule_that_another_consumer_has_taken():
    class Stale(Foreign):
        def __dlpack__(self, capsule=A.__dlpack__(), **options):  # noqa: B008
            return capsule

    np.from_dlpack(Stale(A))
    with pytest.raises(ckreg.ArgumentTypeError, match="used_dltensor"):
        matmul(Stale(A), B)


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
def test_jax_arrays_are_never_changed():
    """Alone, since JAX starts threads that a later test's fork would copy."""
    run_alone("""
import jax, pytest
from test_arrays import A, B, matmul
a, b = (jax.device_put(x, jax.devices("cpu")[0]) for x in (A, B))
out = a @ b * 0
with pytest.raises(ckreg.ArgumentError, match="out is read-only"):
    matmul(a, b, out=out)
assert not out.any()

weights = B.copy()
plan = factory().plan(ckreg.Contraction("mk,kn", a, weights))
first = plan()
weights *= 2
assert_equal(np.asarray(plan()), 2 * A @ B)
assert_equal(np.asarray(first), A @ B)
a.delete()
with pytest.raises(ckreg.ArgumentError, match="a cannot be exported"):
    matmul(a, b)
""")


def test_half_of_the_protocol_is_not_enough():
    tracer = type("Tracer", (), {"__dlpack__": Foreign.__dlpack__})()
    with pytest.raises(ckreg.ArgumentTypeError, match="a is a Tracer; expected"):
        matmul(tracer, B)


def test_a_library_that_allocates_a_narrower_type_than_asked():
    class Narrowing(Foreign):
        device, float64 = "cpu", np.float32

        def __array_namespace__(self):
            return self

        def empty(self, shape, dtype, device):
            return Foreign(np.empty(shape, dtype))

    with pytest.raises(ckreg.ArgumentTypeError, match="must be float64"):
        matmul(Narrowing(A), B, out_dtype="float64")


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copied_argument_uses_its_own_arrays(clone):
    a = A.copy()
    argument = clone(ckreg.Contraction("mk,kn", a, B))
    a[...] = np.nan
    assert_equal(factory().plan(argument)(), A @ B)


@each_call
def test_torch_tensors_give_torch_tensors(torch, call):
    for dtype in torch.float16, torch.bfloat16, torch.float32, torch.float64:
        e = call(torch.tensor(A, dtype=dtype), torch.tensor(B.T, dtype=dtype).T)
        assert e.dtype == dtype
        assert e.is_contiguous()
        assert_equal(e, A @ B)


def test_libraries_mix(torch):
    e = matmul(A.astype(bfloat16), torch.tensor(B, dtype=torch.bfloat16))
    assert e.dtype == bfloat16
    assert_equal(e, A @ B)


def test_tensors_whose_memory_is_not_their_value(torch):
    a, b = torch.tensor(A), torch.tensor(B)
    matmul(a, b)
    cases = {"sparse": a.to_sparse(), "is on meta": a.to("meta")}
    for message, tensor in cases.items():
        with pytest.raises(ckreg.ArgumentError, match=message):
            matmul(tensor, b)
    with pytest.raises(ckreg.ArgumentError, match="no memory"):
        torch.vmap(lambda x: matmul(x, b))(a[None])


@pytest.mark.filterwarnings("ignore")
def test_a_trace_would_not_record_the_call(torch):
    a, b = torch.tensor(A), torch.tensor(B)
    matmul(a, b)
    with pytest.raises(ckreg.ArgumentError, match=r"torch\.jit\.trace"):
        torch.jit.trace(matmul, (a, b))


@pytest.mark.parametrize(
    "options",
    [{}, {"pre_dispatch": True}, {"tracing_mode": "fake", "_allow_non_fake_inputs": True}],
)
def test_nor_would_make_fx(torch, options):
    from torch.fx.experimental.proxy_tensor import make_fx

    a, b = torch.tensor(A), torch.tensor(B)
    plan = factory().plan(ckreg.Contraction("mk,kn", a, b))
    matmul(a, b)
    for call in (
        lambda x: matmul(x, b),
        lambda x: matmul(a, b) + x.sum(),
        lambda x: plan() + x.sum(),
    ):
        with pytest.raises(ckreg.ArgumentError, match=r"use ckreg\.torch"):
            make_fx(call, **options)(a)


@pytest.mark.filterwarnings("ignore")
def test_other_tools_of_torch_get_the_product_or_a_refusal(torch):
    from torch.utils.flop_counter import FlopCounterMode

    a, b = torch.tensor(A), torch.tensor(B)
    matmul(a, b)
    with FlopCounterMode(display=False):
        assert_equal(matmul(a, b), A @ B)
    compiled = torch.compile(lambda x: matmul(x + 1, b) * 2, backend="aot_eager")
    for x in a, -a, a[:3], a[:4]:
        assert_equal(compiled(x), 2 * (wide(x) + 1) @ B)
    plan = factory().plan(ckreg.Contraction("mk,kn", held := a.clone(), b))
    compiled = torch.compile(lambda x: (held.copy_(x), plan() * 2)[1], backend="aot_eager")
    for x in a, -a:
        assert_equal(compiled(x), 2 * wide(x) @ B)
    for transform in torch.func.grad, torch.func.functionalize:
        assert transform(lambda x: (matmul(a, b) * x).sum())(torch.ones(())) == (A @ B).sum()
        with pytest.raises(ckreg.ArgumentError, match=r"no memory|requires a gradient"):
            transform(lambda x: matmul(x, b).sum())(a)
    with pytest.raises(ckreg.ArgumentTypeError, match="Proxy"):
        torch.fx.symbolic_trace(lambda x: matmul(x, b))


@each_call
def test_a_gradient_is_never_lost_in_silence(torch, device, call):
    a, b = (torch.as_tensor(on(device, x)) for x in (A, B))
    weights = torch.nn.Parameter(b)
    for _ in range(2):  # the second time, the launch is remembered
        call(a, b)
        for mode in torch.no_grad, torch.inference_mode:
            with mode():
                assert_equal(call(a, weights), A @ B)
        with pytest.raises(ckreg.ArgumentError, match=r"b(\[0\])? requires a gradient"):
            call(a, weights)


@each_call
@pytest.mark.filterwarnings("ignore")
def test_nor_is_a_tangent(torch, call):
    a, b, forward = torch.tensor(A), torch.tensor(B), torch.autograd.forward_ad
    with forward.dual_level():
        assert_equal(call(a, b), A @ B)
        with pytest.raises(ckreg.ArgumentError, match="has a tangent"):
            call(forward.make_dual(a, a), b)


def test_a_plan_does_not_lose_a_gradient_either(torch):
    a, b = torch.tensor(A), torch.tensor(B)
    plan = factory().plan(ckreg.Contraction("mk,kn", a, b))
    plan()
    a.copy_(torch.tensor(A, requires_grad=True))
    with pytest.raises(ckreg.ArgumentError, match="a requires a gradient"):
        plan()
    with torch.no_grad():
        assert_equal(plan(), A @ B)


@pytest.mark.parametrize("kind", ["fresh", "view", "frozen"])
def test_nor_one_that_is_switched_on_later(torch, kind):
    base = torch.tensor(A, requires_grad=kind == "frozen").requires_grad_(False)
    plan = factory().plan(ckreg.Contraction("mk,kn", base[:] if kind == "view" else base, B))
    for _ in range(2):
        assert_equal(plan(), A @ B)
        base.requires_grad_()
        with pytest.raises(ckreg.ArgumentError, match="a requires a gradient"):
            plan()
        base.requires_grad_(False)


@pytest.mark.parametrize("planned", [False, True])
def test_a_backward_pass_sees_that_out_was_written(torch, planned):
    a, b, out = torch.tensor(A), torch.tensor(B), torch.zeros(5, 3)
    plan = factory().plan(ckreg.Contraction("mk,kn", a, b, out=out))
    for _ in range(3):
        loss = (torch.ones(5, 3, requires_grad=True) * out).sum()
        assert (plan() if planned else matmul(a, b, out=out)) is out
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
