"""ckreg.torch's operations: values, gradients, autocast, compilation and CUDA graphs."""

import functools
import itertools
import re
import subprocess
import sys
from pathlib import Path

import pytest

import ckreg

torch = pytest.importorskip("torch", reason="needs torch")

from torch.testing import assert_close  # noqa: E402

from ckreg import torch as ck  # noqa: E402

ENDS = [2, 2, 5]  # of six rows: one group is empty, and one row is unused
LONG = ["add", "gelu", "multiply", ("bilinear", -1.5, 0.5), "relu", ("scale", 3), "fast_gelu"]


def leaves(device, *shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(len(shapes))
    values = (torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes)
    return [value.to(device, dtype).requires_grad_() for value in values]


def offsets(device, ends=ENDS):
    return torch.tensor(ends, dtype=torch.int32, device=device)


def spans(ends):
    return [slice(*pair) for pair in itertools.pairwise([0, *ends])]


def looped(a, b, ends):
    if b.ndim == 2:
        return torch.stack([a[:, own] @ b[own] for own in spans(ends)])
    parts = [a[own] @ w for own, w in zip(spans(ends), b, strict=True)]
    return torch.cat([*parts, parts[0].new_zeros(len(a) - ends[-1], b.shape[2])])


def assert_same_with_gradients(ours, theirs, inputs, **tolerances):
    assert_close(ours, theirs, **tolerances)
    upstream = torch.randn_like(ours)
    gradients = (torch.autograd.grad(each, inputs, upstream) for each in (ours, theirs))
    assert_close(*gradients, **tolerances)


def assert_gradients(function, inputs):
    fast = inputs[0].is_cuda  # where each element of a whole Jacobian would be a synchronisation
    assert torch.autograd.gradcheck(function, inputs, fast_mode=fast)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


def test_the_core_does_not_import_torch():
    code = "import sys, ckreg.cli; ckreg.Factory(); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("epilogue", "d_shapes"),
    [
        ([], []),
        (["add", ("bilinear", 2, -3)], [(3, 1, 4), (6, 4)]),
        (LONG, [(3, 1, 1), (1, 1, 4), (4,)]),
        (["multiply", "multiply", "silu"], [(6, 1), ()]),
        (["add", ("gated", "silu", "halves")], [(3, 1, 4)]),
        (["multiply", ("gated", "gelu", "interleaved")], [(3, 1, 4)]),
    ],
    ids=["plain", "affine", "long", "scaled", "halves", "interleaved"],
)
def test_fixed_nk_gradients(device, epilogue, d_shapes):
    def function(a, b, *ds):
        return ck.grouped_gemm_fixed_nk(a, b, offsets(device), ds=ds, epilogue=epilogue)

    assert_gradients(function, leaves(device, (6, 3), (3, 3, 4), *d_shapes))


@pytest.mark.parametrize(
    ("epilogue", "d_shapes"), [([], []), (LONG, [(3, 2, 4), (3, 1, 4), (2, 1)])]
)
def test_ragged_k_gradients(device, epilogue, d_shapes):
    def function(a, b, *ds):
        return ck.grouped_gemm_fixed_nk(a, b, ENDS, ds=ds, epilogue=epilogue)

    assert_gradients(function, leaves(device, (2, 6), (6, 4), *d_shapes))


@pytest.mark.parametrize("op", ["add", "multiply", ("add_scale", 0.5, -2, 3)], ids=str)
@pytest.mark.parametrize("form", ["rows", "stored_nk", "ragged_k"])
def test_gradients_of_members(device, op, form):
    a = [(2, 6), (6,), (2, 1)] if form == "ragged_k" else [(6, 3), (3,), (6, 1)]
    b = {"rows": (3, 3, 2), "stored_nk": (3, 2, 3), "ragged_k": (6, 2)}[form]

    def function(a0, a1, a2, b0, b1, b2):
        b0 = b0.mT if form == "stored_nk" else b0
        return ck.grouped_gemm_fixed_nk((a0, a1, a2), (b0, b1, b2), ENDS, a_op=op, b_op=op)

    assert_gradients(function, leaves(device, *a, b, (2,), ()))


def test_gradients_beside_int8_weights(device):
    x, scale = leaves(device, (6, 16), (3, 1, 8), dtype=torch.bfloat16)
    w = torch.randint(-3, 4, (3, 16, 8), dtype=torch.int8, device=device)
    ours = ck.grouped_gemm_fixed_nk(x, (w, scale), ENDS, b_op="multiply", out_dtype="float32")
    theirs = looped(x.float(), w * scale.float(), ENDS)
    assert_same_with_gradients(ours, theirs, [x, scale], rtol=0.02, atol=0.15)


def test_an_empty_expert_gets_zeros_in_the_layout_of_its_weights(device):
    x, w, bias = leaves(device, (6, 16), (3, 8, 16), (3, 1, 8), dtype=torch.bfloat16)
    with torch.no_grad():
        x[5] = w[1] = torch.nan
    y = ck.grouped_gemm_fixed_nk(x, w.mT, offsets(device), ds=[bias], epilogue=["add", "silu"])
    upstream = torch.ones_like(y)
    upstream[5] = torch.nan
    dx, dw, dbias = torch.autograd.grad(y, [x, w, bias], upstream)
    assert dw.is_contiguous()
    for gradient, unused in (dx, 5), (dw, 1), (dbias, 1):
        assert gradient.isfinite().all()
        assert gradient[0].any()
        assert not gradient[unused].any()


@pytest.mark.parametrize(("rows", "ends"), [(0, [0, 0]), (3, [])])
def test_gradients_when_no_group_has_rows(device, rows, ends):
    x, w, bias = inputs = leaves(device, (rows, 4), (len(ends), 4, 2), (len(ends), 1, 2))
    y = ck.grouped_gemm_fixed_nk(x, w, ends, ds=[bias], epilogue=["add", "silu"])
    assert_close(torch.autograd.grad(y.sum(), inputs), list(map(torch.zeros_like, inputs)))


@pytest.mark.parametrize(("epilogue", "d_count"), [([], 0), (LONG, 3)], ids=["plain", "long"])
def test_grouped_gradients(device, epilogue, d_count):
    d_shapes = [(2, 4), (1,), (3, 1), (4,), (0, 1), (), (2, 1), (1, 1), (3, 2)][: 3 * d_count]
    inputs = leaves(device, (2, 3), (0, 2), (3, 1), (3, 4), (2, 1), (1, 2), *d_shapes)
    inputs[2].requires_grad_(False)

    def function(*tensors):
        a, b, *ds = (tensors[start : start + 3] for start in range(0, len(tensors), 3))
        return torch.cat([e.flatten() for e in ck.grouped_gemm(a, b, ds=ds, epilogue=epilogue)])

    assert_gradients(function, inputs)


@pytest.mark.parametrize(
    ("spec", "a", "b"),
    [
        ("gabk,gck->gcab", (2, 2, 3, 2), (2, 3, 2)),
        ("ij,jk", (2, 3), (3, 2)),
        ("...ij,...jk->...ki", (2, 1, 2, 3), (3, 3, 2)),
        ("iji,jkk->ki", (2, 3, 2), (3, 2, 2)),
        ("iii,i->", (2, 2, 2), (2,)),
        ("ixj,jy->i", (2, 3, 2), (2, 3)),
        ("ij,ij->i", (2, 1), (1, 3)),
        (",Z->Z", (), (3,)),
    ],
)
def test_contraction_gradients(device, spec, a, b):
    inputs = leaves(device, a, b)
    assert_same_with_gradients(ck.contract(spec, *inputs), torch.einsum(spec, *inputs), inputs)
    assert_gradients(lambda a, b: ck.contract(spec, a, b), inputs)


def test_contraction_gradients_through_an_epilogue(device):
    def function(a, b, *ds):
        return ck.contract("gik,gjk->igj", a, b, ds=ds, epilogue=LONG)

    assert_gradients(function, leaves(device, (2, 3, 2), (2, 2, 2), (2, 2), (3, 1, 1), (3, 2, 2)))


@pytest.mark.parametrize("d_shape", [(3, 1, 4), (6, 4)])
@pytest.mark.parametrize("last", ["gelu", "multiply", ("gated", "silu", "halves")], ids=str)
def test_a_beta_of_zero_keeps_d_out_of_every_derivative(device, d_shape, last):
    x, w, scale = inputs = leaves(device, (6, 3), (3, 3, 4), (4,))
    d = torch.full(d_shape, torch.nan, dtype=x.dtype, device=device, requires_grad=True)

    def layer(first, x, w, *ds):
        ds = [*ds, scale] if last == "multiply" else ds
        return ck.grouped_gemm_fixed_nk(x, w, ENDS, ds=ds, epilogue=[first, last])

    ours = functools.partial(layer, ("bilinear", 2, 0))
    theirs = functools.partial(layer, ("scale", 2))
    assert_same_with_gradients(ours(x, w, d), theirs(x, w), inputs[: 2 + (last == "multiply")])
    assert_close(torch.autograd.grad(ours(x, w, d).sum(), d), [torch.zeros_like(d)])
    assert_close(torch.func.jvp(ours, (x, w, d), (x, w, d)), torch.func.jvp(theirs, (x, w), (x, w)))


def test_opcheck(device):
    x, w, bias, scale, tall = leaves(
        device, (6, 8), (3, 8, 4), (3, 1, 4), (4,), (6, 4), dtype=torch.float32
    )
    ops, ends, rest = torch.ops.ckreg, offsets(device), (None, 1, None)
    gated = "add,gated silu halves"
    for op, arguments in [
        (ops.grouped_gemm_fixed_nk, ([x], [w, scale], ends, [bias], "", "multiply", gated)),
        (
            ops.grouped_gemm_fixed_nk,
            ([x.detach().T.requires_grad_()], [tall], ends, [], "", "", ""),
        ),
        (ops.grouped_gemm, ([x], [w[0].detach()], [scale], "add,relu")),
        (ops.contract, ("mk,gkn->mgn", x, w, [scale], "multiply,scale 0.5")),
    ]:
        torch.library.opcheck(op.default, (*arguments, *rest))


def all_three(x, w, bias, ends):
    gated = ["add", ("scale", 0.5), ("gated", "silu", "halves")]
    y = ck.grouped_gemm_fixed_nk(x, w.mT, ends, ds=[bias], epilogue=gated)
    z, v = ck.grouped_gemm([y, x], [w[0, :8], w[1].T], epilogue=["gelu"])
    return ck.contract("mk,gkn->mgn", z + v, ck.grouped_mm(z.T, x, ends))


def test_one_compiled_graph_serves_every_count_of_rows(device):
    torch.compiler.reset()
    compiled = torch.compile(all_three, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows, stance in (6, "default"), (9, "fail_on_recompile"), (21, "fail_on_recompile"):
        inputs = leaves(device, (rows, 16), (3, 16, 16), (3, 1, 16))
        ends = offsets(device, [2, 2, rows - 1])
        with torch.compiler.set_stance(stance):
            ours = compiled(*inputs, ends)
        assert_same_with_gradients(ours, all_three(*inputs, ends), inputs)


def test_compiling_a_step_whose_number_changes():
    def scaled(a, factor):
        return ck.contract("i,i->", a, a, epilogue=[("scale", factor)], out_dtype="float64")

    torch.compiler.reset()
    compiled = torch.compile(scaled, fullgraph=True, dynamic=True, backend="aot_eager")
    assert [compiled(torch.ones(4), factor).item() for factor in (0.5, 2.5, 3)] == [2, 10, 12]


def test_autocast_casts_as_it_does_for_mm(device):
    x, w, bias = inputs = leaves(device, (6, 16), (3, 16, 16), (3, 1, 16), dtype=torch.float32)
    for dtype in torch.bfloat16, torch.float16:
        with torch.autocast(device, dtype):
            ours = all_three(x / 4, w / 4, bias, offsets(device))
            assert ck.contract("ij,ij", x.double(), x.double()).dtype == torch.float64
        theirs = all_three((x / 4).to(dtype), (w / 4).to(dtype), bias, offsets(device))
        assert ours.dtype == dtype
        assert_same_with_gradients(ours, theirs, inputs, rtol=0.05, atol=0.05)


def test_meta_tensors_give_shapes():
    x, w, bias = (t.detach() for t in leaves("meta", (6, 16), (3, 16, 16), (3, 1, 16)))
    assert all_three(x, w, bias, offsets("meta")).shape == (6, 3, 16)


@pytest.mark.gpu
def test_a_cuda_graph_of_forward_and_backward_follows_its_offsets():
    inputs = leaves("cuda", (64, 16), (3, 16, 16), (3, 1, 16), dtype=torch.bfloat16)
    ends, graph, stream = offsets("cuda", [9, 9, 60]), torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def step():
        y = all_three(*inputs, ends)
        return y.detach(), *torch.autograd.grad(y.sum(), inputs)

    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    ends.copy_(offsets("cuda", [0, 40, 64]))
    graph.replay()
    assert_close(captured, step(), rtol=0, atol=0)


@pytest.mark.parametrize("b_shape", [(3, 32, 16), (32, 16)], ids=["2d_3d", "2d_2d"])
def test_grouped_mm_agrees_with_torchs(device, b_shape):
    inputs = leaves(device, (32, 32), b_shape, dtype=torch.bfloat16)
    ends = offsets(device, [8, 16, 32])
    ours, theirs = (f(*inputs, offs=ends) for f in (ck.grouped_mm, torch._grouped_mm))
    assert_same_with_gradients(ours, theirs, inputs)


@pytest.mark.parametrize("b_shape", [(3, 32, 16), (32, 32)], ids=["3d_3d", "3d_2d"])
def test_grouped_mm_of_a_batch_agrees_with_torchs(device, b_shape):
    inputs = leaves(device, (3, 16, 32), b_shape, dtype=torch.bfloat16)
    ends = offsets(device, [8, 16, 32]) if len(b_shape) == 2 else None
    ours, theirs = (f(*inputs, offs=ends) for f in (ck.grouped_mm, torch._grouped_mm))
    assert_same_with_gradients(ours, theirs, inputs)


def test_grouped_mm_has_no_limits_of_alignment(device):
    x, w, tall, bias = inputs = leaves(
        device, (6, 8), (3, 7, 5), (6, 5), (3, 5), dtype=torch.float32
    )
    a, ends = x[:, 1:], offsets(device)
    assert_same_with_gradients(ck.grouped_mm(a, w, ends), looped(a, w, ENDS), inputs[:2])
    a = x[:, 1:].T
    theirs = looped(a, tall, ENDS) + bias[:, None]
    assert_same_with_gradients(ck.grouped_mm(a, tall, ends, bias), theirs, [x, tall, bias])


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs them")
def test_a_large_result_asks_for_huge_pages():
    a, b = torch.ones(4096, 1), torch.ones(1, 4096)
    for e in [
        ck.grouped_mm(a, b, offsets("cpu", [1])) for _ in range(2)
    ]:  # the second is remembered
        maps = re.findall(
            r"(?ms)^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text()
        )
        middle = e[0, 2048].data_ptr()
        (flags,) = (own for low, high, own in maps if int(low, 16) <= middle < int(high, 16))
        assert "hg" in flags.split()


def test_no_gradient_is_lost_silently():
    x, w = leaves("cpu", (6, 3), (3, 3, 4))
    with pytest.raises(ckreg.ArgumentError, match=r"requires a gradient.*ckreg\.torch"):
        ckreg.grouped_gemm_fixed_nk(x, w, ENDS)
    with pytest.raises(ckreg.ArgumentTypeError, match="not a tensor"):
        ck.grouped_gemm_fixed_nk(x, w, ENDS, epilogue=[("scale", x[0, 0])])
    y = ck.grouped_gemm_fixed_nk(x, w, ends := offsets("cpu"))
    ends += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("requires_grad", [False, True])
def test_mistakes(requires_grad):
    x, w = (t.requires_grad_(requires_grad) for t in leaves("cpu", (6, 3), (3, 3, 4)))
    for call, message in [
        (lambda: ck.grouped_gemm_fixed_nk(x, w.mT, ENDS), "K is 3 in one and 4"),
        (lambda: ck.grouped_gemm_fixed_nk(x, w, [2, 1, 6]), r"offsets\[1\] is 1"),
        (lambda: ck.grouped_gemm_fixed_nk(x, w, [2.5, 3, 6]), "offsets is float32"),
        (lambda: ck.grouped_gemm_fixed_nk(x, w, ENDS, epilogue="relu"), "list of steps"),
        (lambda: ck.grouped_gemm_fixed_nk(x, w, ENDS, epilogue=["tanh"]), "allowed: add"),
        (lambda: ck.grouped_gemm_fixed_nk(x, w, ENDS, epilogue=[None]), "allowed: add"),
        (lambda: ck.grouped_gemm_fixed_nk(x.detach().numpy(), w, ENDS), "a is a ndarray"),
        (lambda: ck.grouped_gemm([x], [w[0]], ds=[[]], epilogue=["add"]), r"ds\[0\] has 0"),
        (lambda: ck.grouped_gemm([x], [w[0], w[1]]), "b has 2 arrays"),
        (lambda: ck.grouped_mm(w, w, offsets("cpu")), r"expected \[rows,K\]"),
        (lambda: ck.grouped_mm(w[:1], w.mT), r"expected \[G,M,K\]"),
        (lambda: ck.grouped_mm(w, x[:4], offsets("cpu"), x), "offs that do not cut N"),
        (lambda: ck.grouped_mm(x, w, None), "offsets is a NoneType"),
        (lambda: ck.grouped_mm(x, w, offsets("cpu"), w[0, 0]), r"expected \[G,N\]"),
        (lambda: ck.contract("ij,jk->ix", x, w[0]), "'x' is in neither"),
    ]:
        with pytest.raises(ckreg.ArgumentError, match=message):
            call()
