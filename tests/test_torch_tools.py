"""ckreg.torch under PyTorch's tracers, compiler, modes, subclasses and autograd engine."""

import functools
import io
import weakref
from fractions import Fraction

import pytest

import ckreg

torch = pytest.importorskip("torch", reason="needs torch")

from torch import func  # noqa: E402
from torch._subclasses import FakeTensorMode  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.overrides import TorchFunctionMode  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch.utils import checkpoint  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils._pytree import tree_map, tree_map_only  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402
from torch_cases import CASES, ENDS, Module, by_rows  # noqa: E402

from ckreg import torch as ck  # noqa: E402

OPS = {"fused": "contract", "gated": "grouped_gemm_fixed_nk", "grouped": "grouped_gemm"}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
each_op = pytest.mark.parametrize("case", [CASES[name] for name in OPS], ids=OPS)
each_plain = pytest.mark.parametrize("name", ["contract", "rows", "groups"])


@pytest.fixture
def compile_whole():
    torch.compiler.reset()
    return functools.partial(torch.compile, fullgraph=True, backend="aot_eager")


def with_gradients(f, xs):
    xs = [x.detach().requires_grad_() for x in xs]
    y = f(*xs)
    return y, torch.autograd.grad(y.sin().sum(), xs)


def exported(f, xs, strict=False):
    saved = io.BytesIO()
    torch.export.save(torch.export.export(Module(f), xs, strict=strict), saved)
    return torch.export.load(saved).module()


def jit_traced(f, xs):
    saved = io.BytesIO()
    torch.jit.save(torch.jit.trace(Module(f), xs), saved)
    return torch.jit.load(io.BytesIO(saved.getvalue()))


TRACERS = {
    "make_fx": lambda f, xs: make_fx(f)(*xs),
    "make_fx, symbolic": lambda f, xs: make_fx(f, tracing_mode="symbolic")(*xs),
    "make_fx, pre_dispatch": lambda f, xs: make_fx(f, pre_dispatch=True)(*xs),
    "jit.trace": jit_traced,
    "export": exported,
    "export, strict": functools.partial(exported, strict=True),
    "export, decomposed": lambda f, xs: (
        torch.export.export(Module(f), xs).run_decompositions().module()
    ),
}


@each_op
@pytest.mark.parametrize("trace", TRACERS.values(), ids=TRACERS)
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit")
def test_a_traced_graph_serves_other_values_and_has_derivatives(case, trace):
    graph, xs = trace(case.ours, case.inputs()), case.inputs(seed=1)
    assert_close(with_gradients(graph, xs), with_gradients(case.theirs, xs))
    assert_close(func.jvp(graph, xs, xs), func.jvp(case.theirs, xs, xs))


def test_symbolic_trace():
    def layer(x, w, ends):
        y = ck.grouped_mm(x, w, ends)
        return ck.contract("mn,ml->nl", y, ck.grouped_gemm([x], [w[0]])[0], epilogue=["relu"])

    xs = *CASES["rows"].inputs(), torch.tensor(ENDS)
    assert_close(torch.fx.symbolic_trace(layer)(*xs), layer(*xs))
    contract = ck.contract
    with pytest.raises(ckreg.ArgumentTypeError, match=r"torch\.fx\.wrap"):
        torch.fx.symbolic_trace(lambda x: contract("i,i", x, x))


def test_a_traced_graph_follows_a_later_autocast():
    for name in "contract", "rows", "groups":
        case = CASES[name]
        xs = case.inputs(dtype=torch.float32)
        graph = make_fx(case.ours)(*xs)
        with torch.autocast("cpu", torch.bfloat16):
            assert_close(graph(*xs), case.ours(*xs))
            assert graph(*xs).dtype == torch.bfloat16


@each_op
def test_autocast_around_a_compiled_backward_pass_keeps_its_precision(case, compile_whole):
    def exact(*xs):
        with torch.autocast("cpu", enabled=False):
            return case.ours(*xs)

    xs = case.inputs(dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        ours = with_gradients(compile_whole(exact), xs)
    assert_close(ours, with_gradients(case.ours, xs))


def test_a_steps_number_may_be_a_symbol_or_any_real():
    def mean(x):
        return ck.contract("i,i", x, x, epilogue=[("scale", 1 / x.shape[0])])

    x = torch.ones(4)
    assert make_fx(mean, tracing_mode="symbolic")(x)(2 * x) == 4
    assert ck.contract("i,i", x, x, epilogue=[("scale", Fraction(1, 2))]) == 2


@each_op
def test_compiled_transforms(case, compile_whole):
    def transformed(f):
        def run(*xs):
            batch = [torch.stack([x, x.cos()]) for x in xs]
            per_sample = func.vmap(func.grad(lambda *xs: f(*xs).sin().sum()))(*batch)
            return per_sample, func.jvp(f, xs, tuple(x.cos() for x in xs))

        return run

    xs = case.inputs()
    assert_close(compile_whole(transformed(case.ours))(*xs), transformed(case.theirs)(*xs))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compiled_dual_tensors(compile_whole, backend):
    case, forward_ad = CASES["fused"], torch.autograd.forward_ad

    def tangent(f, x, *xs):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()), *xs)).tangent

    xs = case.inputs()
    assert_close(compile_whole(tangent, backend=backend)(case.ours, *xs), tangent(case.theirs, *xs))


def selected(x, w, bias, keep):
    """Each operation, with an M and then a K that depend on data."""
    rows = x[keep]
    ends = torch.stack([keep[:2].sum(), keep[:2].sum(), keep[:5].sum()])
    gate = ["add", "multiply", ("gated", "silu", "halves")]
    y = ck.grouped_gemm_fixed_nk(rows, w, ends, ds=[bias, rows[:, :1]], epilogue=gate)
    (y,) = ck.grouped_gemm([y], [w[0, :2]], ds=[[bias[0, 0]]], epilogue=["add", "gelu"])
    y = ck.contract("mn,kn->mk", y, w[1], ds=[rows], epilogue=["multiply"])
    (square,) = ck.grouped_gemm([y.T], [rows])
    return ck.contract("mk,ml->kl", y, rows) + square + ck.grouped_mm(y.T, rows, ends)


def test_sizes_that_depend_on_data(device, compile_whole):
    x, w, _, bias, _ = CASES["gated"].inputs(device)
    xs, compiled = (x, w.mT, bias), compile_whole(selected)
    masks = torch.tensor([[1, 0, 1, 1, 0, 1], [0, 0, 0, 1, 0, 0], [0] * 6], device=device).bool()
    program = torch.export.export(Module(selected), (*xs, masks[0])).module()
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for keep in masks:
            expected = with_gradients(functools.partial(selected, keep=keep), xs)
            assert_close(with_gradients(functools.partial(compiled, keep=keep), xs), expected)
            assert_close(program(*xs, keep), expected[0])


def test_groups_split_by_counts_that_depend_on_data(compile_whole):
    def layer(x, w, counts):
        return torch.cat(ck.grouped_gemm(x.split(counts.tolist()), w.unbind()))

    (x, w), counts = CASES["rows"].inputs(), torch.tensor([2, 0, 3])
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        compiled = compile_whole(layer)
        ours = with_gradients(lambda x, w: compiled(x[:5], w, counts), (x, w))
    assert_close(ours, with_gradients(lambda x, w: by_rows(x, w)[:5], (x, w)))


@each_op
@pytest.mark.filterwarnings("ignore:Dynamo detected a call to a `functools.lru_cache`")
def test_compiled_autograd(case, compile_whole):
    xs = [x.requires_grad_() for x in case.inputs()]
    loss = case.ours(*xs).sin().sum()
    with torch._dynamo.compiled_autograd._enable(compile_whole):
        loss.backward()
    assert_close(tuple(x.grad for x in xs), with_gradients(case.theirs, xs)[1])


@pytest.mark.parametrize("name", OPS)
def test_modes_and_the_profiler_see_the_op(name):
    case, seen = CASES[name], []

    def note(self, op, types, args=(), kwargs=None):
        seen.append(str(op))
        return op(*args, **kwargs or {})

    xs, op = case.inputs(), f"ckreg.{OPS[name]}.default"
    for base, method in (TorchDispatchMode, "dispatch"), (TorchFunctionMode, "function"):
        seen.clear()
        with type("Mode", (base,), {f"__torch_{method}__": note})():
            result = case.ours(*xs)
        assert seen.count(op) == 1
        assert_close(result, case.theirs(*xs))
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True
    ) as profile:
        case.ours(*xs)
    (event,) = (event for event in profile.events() if event.name == f"ckreg::{OPS[name]}")
    assert event.input_shapes[0] == list(xs[0].shape)


@pytest.mark.parametrize("name", ["contract", "groups", "rows"])
def test_flops_are_counted_as_torch_counts_them(name):
    def flops(f):
        with FlopCounterMode(display=False) as counter:
            with_gradients(f, CASES[name].inputs())
        return counter.get_total_flops()

    theirs = (lambda x, w: x @ w[0]) if name == "rows" else CASES[name].theirs
    assert flops(CASES[name].ours) == flops(theirs) > 0


class Wrapper(torch.Tensor):
    """Has no memory, and passes each operator on to the tensor inside."""

    def __new__(cls, inner):
        self = cls._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), dtype=inner.dtype, device=inner.device
        )
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda x: x.inner, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, op(*args, **kwargs))


class Marked(torch.Tensor):
    pass


@each_op
def test_subclasses(case):
    xs = case.inputs()
    expected = with_gradients(case.theirs, xs)
    wrapped = with_gradients(case.ours, map(Wrapper, xs))
    assert_close(tree_map(lambda y: y.inner, wrapped), expected)
    marked = case.ours(*xs[:-1], xs[-1].as_subclass(Marked))
    assert type(marked) is Marked
    assert_close(marked, expected[0])


def test_offsets_may_be_the_only_subclass():
    x, w = CASES["rows"].inputs()
    assert_close(ck.grouped_mm(x, w, Wrapper(torch.tensor(ENDS))).inner, by_rows(x, w))


@pytest.mark.filterwarnings("ignore:.*(prototype|beta|Sparse|MaskedTensor)")
def test_tensors_that_cannot_be_multiplied_are_refused_by_name():
    x = torch.ones(2, 2)
    for other, name in [
        (torch.nested.nested_tensor([x, x[:1]], layout=torch.jagged), "NestedTensor"),
        (torch.nested.nested_tensor([x, x[:1]]), "nested"),
        (torch.masked.masked_tensor(x, x > 0), "MaskedTensor"),
        (x.to_sparse(), "sparse"),
        (x.to_sparse_csr().requires_grad_(), "sparse"),
        (x.cdouble().conj(), "complex128"),
    ]:
        with pytest.raises(ckreg.ArgumentTypeError, match=name):
            ck.contract("...k,kn", other, x)


@each_case
def test_fake_and_meta_tensors(case):
    expected = case.theirs(*case.inputs())
    meta, _ = with_gradients(case.ours, case.inputs("meta"))
    xs = case.inputs()
    with FakeTensorMode() as mode:
        fake, _ = with_gradients(case.ours, map(mode.from_tensor, xs))
    assert meta.shape == fake.shape == expected.shape
    assert (meta.device.type, fake.device.type) == ("meta", "cpu")


def test_meta_tensors_hide_no_mistake():
    x, w = CASES["rows"].inputs()
    meta_x, meta_w = CASES["rows"].inputs("meta")
    for call, message in [
        (lambda: ck.contract("mk,gkn", x, meta_w), "b is on meta"),
        (lambda: ck.grouped_gemm([x], [meta_w[0]]), "is on meta"),
        (lambda: ck.grouped_mm(x, w, torch.tensor(ENDS, device="meta")), "offsets is on meta"),
        (lambda: ck.grouped_gemm_fixed_nk(meta_x, meta_w.mT, ENDS), "K is 3 in one and 2"),
        (lambda: ck.grouped_gemm_fixed_nk(meta_x, meta_w, [1]), "offsets has 1"),
        (lambda: ck.contract("mk,gkn", meta_x, meta_w.float()), "b is float32"),
        (lambda: ck.contract("mk,gkn", meta_x, meta_w, epilogue=["add"]), "ds has 0"),
    ]:
        with pytest.raises(ckreg.ArgumentError, match=message):
            call()


def keep_products(_, op, *args, **kwargs):
    return op.namespace == "ckreg"


@each_op
@pytest.mark.parametrize("kind", ["reentrant", "plain", "selective", "on the host"])
def test_checkpoints_and_saved_tensor_hooks(case, kind):
    xs = [x.requires_grad_() for x in case.inputs()]
    if kind == "on the host":
        with torch.autograd.graph.save_on_cpu():
            y = case.ours(*xs)
    elif kind == "selective":
        contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, keep_products)
        y = checkpoint.checkpoint(case.ours, *xs, use_reentrant=False, context_fn=contexts)
    else:
        y = checkpoint.checkpoint(case.ours, *xs, use_reentrant=kind == "reentrant")
    y.sin().sum().backward()
    assert_close((y, tuple(x.grad for x in xs)), with_gradients(case.theirs, xs))


@each_op
def test_inference_mode(case):
    xs = case.inputs()
    expected, parameters = case.theirs(*xs), list(map(torch.nn.Parameter, xs))
    with torch.inference_mode():
        made_here = [x.clone() for x in xs]
        results = [case.ours(*parameters), case.ours(*made_here)]
        with torch.enable_grad():
            results.append(case.ours(*parameters))
        with FlopCounterMode(display=False):
            results.append(case.ours(*parameters))
    assert all(y.is_inference() and not y.requires_grad for y in results)
    assert_close([*results, case.ours(*made_here)], [expected] * 5)


@each_plain
def test_beside_frozen_weights_an_input_is_not_kept(name):
    case = CASES[name]
    leaf, *rest = case.inputs()
    leaf.requires_grad_()
    x = leaf * 1
    y, alive = case.ours(x, *rest), weakref.ref(x)
    x.zero_()
    del x
    assert alive() is None
    assert_close(*(torch.autograd.grad(e.sum(), leaf) for e in (y, case.theirs(leaf, *rest))))


def test_a_residual_may_change_after_it_was_added():
    a, b, _, _ = (x.requires_grad_() for x in CASES["groups"].inputs())
    d = a @ b
    y = ck.contract("ik,kj", a, b, ds=[d], epilogue=["add"])
    d.zero_()
    assert_close(*(torch.autograd.grad(e.sum(), a) for e in (y, 2 * a @ b)))


UPSTREAMS = {
    "expanded": lambda y: y.new_full((), 2).expand(y.shape),
    "zero": lambda y: torch._efficientzerotensor(y.shape, dtype=y.dtype, device=y.device),
    "negated": lambda y: torch._neg_view(y.cos()),
    "imaginary": lambda y: torch.complex(y, y.cos()).conj().imag,
    "sparse": lambda y: y.cos().to_sparse(),
}


@each_case
@pytest.mark.parametrize("upstream", UPSTREAMS.values(), ids=UPSTREAMS)
def test_whatever_gradient_arrives(device, case, upstream):
    xs = [x.requires_grad_() for x in case.inputs(device)]
    ours, theirs = case.ours(*xs), case.theirs(*xs)
    grad = upstream(theirs.detach())
    if grad.is_sparse and ours.grad_fn.name() == "CatBackward0":
        grad = grad.to_dense()  # for torch.cat's sake
    plain = torch.ones_like(theirs) * grad.to_dense()
    assert_close(torch.autograd.grad(ours, xs, grad), torch.autograd.grad(theirs, xs, plain))


@each_case
def test_negated_operands(case):
    xs = case.inputs()
    ours = with_gradients(lambda *xs: case.ours(*map(torch._neg_view, xs)), xs)
    assert_close(ours, with_gradients(lambda *xs: case.theirs(*map(torch.neg, xs)), xs))


def test_a_group_whose_result_is_unused_adds_nothing_to_shared_weights():
    x, w = (x.requires_grad_() for x in CASES["rows"].inputs())
    unused = torch.full_like(x, torch.nan).requires_grad_()
    y, _ = ck.grouped_gemm([x, unused], [w[0], w[0]], epilogue=["gelu"])
    theirs = torch.nn.functional.gelu(x @ w[0])
    ours, zeros = torch.autograd.grad(y.sum(), [w, unused])
    assert_close((ours, zeros), (*torch.autograd.grad(theirs.sum(), w), torch.zeros_like(x)))
