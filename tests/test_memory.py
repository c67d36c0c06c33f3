"""Memory that is not there is refused, and a plan never uses an address that has gone stale."""

import sys

import numpy as np
import pytest
from support import assert_equal, factory, whole, wide

import ckreg
from ckreg.memory import _allocation

A, B = whole((8, 8), np.float32), whole((8, 8), np.float32, seed=1)
CALLS = {
    "contraction": lambda a, b, out: ckreg.contract("mk,kn", a, b, out=out),
    "grouped": lambda a, b, out: ckreg.grouped_gemm([a], [b], out=[out]),
    "fixed_nk": lambda a, b, out: ckreg.grouped_gemm_fixed_nk(a, b[None], [8], out=out),
}


@pytest.mark.parametrize("left", [0, 4 * 127])
@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize("kind", CALLS)
def test_a_view_of_a_storage_that_has_shrunk(torch, device, kind, place, left):
    flats = [torch.ones(128, device=device) for _ in range(3)]
    a, b, out = (flat[64:].view(8, 8) for flat in flats)
    weights = b[None]
    call = CALLS[kind]
    if kind == "fixed_nk":  # torch itself would refuse to index b

        def call(a, b, out):
            return ckreg.grouped_gemm_fixed_nk(a, weights, [8], out=out)

    call(a, b, out)
    flats[place].untyped_storage().resize_(left)
    with pytest.raises(ckreg.ArgumentError, match=f"byte 512 of its storage, .* resized to {left}"):
        call(a, b, out)


def test_rows_that_were_never_seen_need_their_memory_too(torch):
    x, w = torch.ones(256, 8), torch.ones(1, 8, 8)
    fewer = x[:250]
    x.untyped_storage().resize_(250 * 8 * 4)
    ckreg.grouped_gemm_fixed_nk(fewer, w, [1])
    with pytest.raises(ckreg.ArgumentError, match="resized"):
        ckreg.grouped_gemm_fixed_nk(x, w, [1])


def test_offsets_without_memory(torch):
    offsets = torch.tensor([0, 8])[1:]
    offsets.untyped_storage().resize_(0)
    with pytest.raises(ckreg.ArgumentError, match="offsets reaches byte"):
        ckreg.grouped_gemm_fixed_nk(A, B[None], offsets)


@pytest.mark.filterwarnings("ignore")
def test_tensors_that_never_had_memory(torch):
    from torch._subclasses import FakeTensorMode
    from torch.testing._internal.two_tensor import TwoTensor

    a, flat = torch.tensor(A), torch.ones(128)
    ckreg.contract("mk,kn", a, a)
    with FakeTensorMode():
        fake = torch.ones(128)[64:].view(8, 8)
    zeros = torch._efficientzerotensor(128)[64:].view(8, 8)
    wrapped = TwoTensor(flat, flat)[64:].view(8, 8)
    for b in fake, zeros, wrapped, torch._to_functional_tensor(flat[64:].view(8, 8)):
        with pytest.raises(ckreg.ArgumentError, match=r"^b .*(no memory|of its storage)"):
            ckreg.contract("mk,kn", a, b)


CHANGES = {
    "shared": lambda t: t.share_memory_(),
    "data": lambda t: setattr(t, "data", t.clone()),
    "dtype": lambda t: setattr(t, "data", t.view(8, 8).half()),
    "transposed_data": lambda t: setattr(t, "data", t.data.T),
    "transposed": lambda t: t.t_(),
    "set": lambda t: t.set_(t.clone()),
    "grown": lambda t: t.resize_(1000, 8),
    "cut": lambda t: t.resize_(4, 8),
    "freed": lambda t: t.untyped_storage().resize_(0),
    "shrunk": lambda t: t.untyped_storage().resize_(0).resize_(252),
    "retyped": lambda t: setattr(t, "data", t.view(t.int().dtype)),
    "negated": lambda t: setattr(t, "data", t._neg_view()),
    "swapped": lambda t: sys.modules["torch"].utils.swap_tensors(t, t.clone()),
}


@pytest.mark.parametrize("name", ["a", "b", "out"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_plan_refuses_a_tensor_that_has_moved(torch, change, name):
    a, b = torch.tensor(A), torch.tensor(B)
    plan = factory().plan(ckreg.Contraction("mk,kn", a, b))
    tensors = {"a": a, "b": b, "out": plan()}
    CHANGES[change](tensors[name])
    for _ in range(2):
        with pytest.raises(ckreg.ArgumentError, match=f"^{name} has moved"):
            plan()


@pytest.mark.parametrize("axes", [2, 7])
def test_one_among_many_tensors_of_any_rank(torch, axes):
    ds = [torch.ones([2] * axes) for _ in range(30)]
    a, spec = torch.ones([2] * axes), "abcdefg"[:axes]
    argument = ckreg.Contraction(
        f"{spec},->{spec}", a, torch.ones(()), ds=ds, epilogue=["add"] * 30
    )
    plan = factory().plan(argument)
    assert (plan() == 31).all()
    ds[17].transpose_(-1, -2)
    with pytest.raises(ckreg.ArgumentError, match=r"ds\[17\] has moved"):
        plan()


def test_an_unchanged_tensor_is_not_asked_again(torch, monkeypatch):
    a = torch.tensor(A)
    plan = factory().plan(ckreg.Contraction("mk,kn", a, B))
    monkeypatch.delattr(ckreg.Tensor, "check_unmoved")
    a += 1
    assert_equal(plan(), wide(a) @ B)


@pytest.mark.parametrize("use", ["launch", "plan", "tune", "reference"])
def test_so_does_an_argument_that_was_made_earlier(torch, store, use):
    a = torch.tensor(A)
    argument = ckreg.Contraction("mk,kn", a, B)
    instance = factory().select(argument)
    a.share_memory_()
    uses = {"tune": factory().tune, "reference": type(argument).reference}
    with pytest.raises(ckreg.ArgumentError, match="a has moved"):
        (uses.get(use) or getattr(instance, use))(argument)


def test_a_plan_runs_on_in_other_modes(torch):
    a, b = torch.tensor(A), torch.nn.Parameter(torch.tensor(B), requires_grad=False)
    plan = factory().plan(ckreg.GroupedGemm([a, a], [b, b]))
    for mode in torch.inference_mode, torch.no_grad, torch.enable_grad:
        a += 1
        with mode():
            assert_equal(plan()[1], wide(a) @ B)


def test_numpy_cannot_take_a_plans_memory_away():
    a, base = A.copy(), B.copy()
    argument = ckreg.Contraction("mk,kn", a, base[:])
    plan = factory().plan(argument)
    for array in a, base, plan():
        with pytest.raises(ValueError, match="cannot resize"):
            array.resize(100_000, refcheck=False)
    assert_equal(plan(), A @ B)
    del plan
    a.resize(100_000, refcheck=False)
    with pytest.raises(ckreg.ArgumentError, match="a has moved"):
        factory().plan(argument)


def test_a_plan_refuses_an_export_that_has_moved():
    class Holder:
        array = A.copy()

        def __dlpack__(self, **options):
            return self.array.__dlpack__(**options)

        def __dlpack_device__(self):
            return self.array.__dlpack_device__()

    a = Holder()
    plan = factory().plan(ckreg.Contraction("mk,kn", a, B))
    assert_equal(plan(), A @ B)
    a.array = 2 * A
    with pytest.raises(ckreg.ArgumentError, match="a has moved"):
        plan()


def test_a_container_would_kill_a_process_that_passed_its_limit(write, monkeypatch):
    assert _allocation.host_memory(write("max\n")) > 2**28
    monkeypatch.setattr(_allocation, "HOST_MEMORY", _allocation.host_memory(write("1048576\n")))
    column = np.ones((1024, 1), np.float32)
    with pytest.raises(ckreg.OutOfMemoryError, match="the result needs"):
        ckreg.contract("mk,nk", column, column)
