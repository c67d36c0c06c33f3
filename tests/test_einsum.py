"""ckreg.einsum, tensordot and transpose, beside NumPy's."""

import gc
import importlib.util
import os
import random
import re
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import opt_einsum.testing
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import ROOT, assert_equal, bfloat16, on, run_alone, whole, wide

import ckreg
from ckreg._einsum import _pairs, _small, _steps

A, B, C = (whole(shape, np.float64) for shape in [(3, 4), (4, 5), (5, 2)])


def assert_same(result, expected):
    assert (type(result), result.dtype) == (type(expected), expected.dtype)
    assert_equal(np.asarray(result), wide(np.asarray(expected)))


def test_numpys_own_tests(tmp_path):
    file = Path(np.__file__).parent / "_core/tests/test_einsum.py"
    if not file.exists():
        pytest.skip("this NumPy was installed without its tests")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "numpy_calls", "-p", "no:cacheprovider"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), *sys.path])}
    done = subprocess.run(
        [*command, "--noconftest", "--tb=short", file],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-6000:]
    assert int(re.search(r"compared: (\d+)", done.stdout)[1]) > 3000


DTYPES = ["float32", "float64", "complex64", "complex128", "int8", "int64", "uint16", "bool"]


@st.composite
def einsums(draw):
    sizes = {label: draw(st.integers(1, 3)) for label in "abcdeF"}
    dotted = draw(st.lists(st.integers(1, 3), max_size=2))
    terms, arrays = [], []
    for _ in range(draw(st.integers(1, 4))):
        labels = draw(st.lists(st.sampled_from("abcdeF"), max_size=4))
        ones = {label for label in labels if not draw(st.integers(0, 7))}
        shape = [1 if label in ones else sizes[label] for label in labels]
        if dotted and draw(st.booleans()):
            at = draw(st.integers(0, len(labels)))
            labels.insert(at, "...")
            shape[at:at] = dotted[draw(st.integers(0, len(dotted))) :]
        x = np.asarray(whole(shape, draw(st.sampled_from(DTYPES[:4] * 3 + DTYPES)), len(terms)))
        layouts = [x, x.copy("F"), np.flip(x), np.stack([x, x], -1)[..., 0], x.tolist()]
        terms.append(labels)
        arrays.append(draw(st.sampled_from(layouts)))
    used = dict.fromkeys(label for term in terms for label in term)
    kept = [label for label in used if label == "..." or draw(st.booleans())]
    output = "->" + "".join(draw(st.permutations(kept))) if draw(st.integers(0, 3)) else ""
    return ",".join(map("".join, terms)) + output, *arrays


@settings(max_examples=300, derandomize=True, deadline=None, suppress_health_check=HealthCheck)
@given(case=einsums(), small=st.booleans())
def test_random_calls_match_numpy(case, small):
    with pytest.MonkeyPatch.context() as patch:
        if not small:
            patch.setattr(_small.SmallPairs, "contract", lambda *_: None)
        assert_same(ckreg.einsum(*case), np.einsum(*case))


@settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=HealthCheck)
@given(case=einsums())
def test_random_calls_on_torch_tensors(device, case):
    torch = pytest.importorskip("torch", reason="needs torch")
    spec, *operands = case
    expected = np.einsum(*case)
    first, *others = operands
    tensors = [torch.tensor(np.array(first), device=device)]
    tensors += [x if type(x) is list else on(device, np.array(x, order="C")) for x in others]
    try:
        result = ckreg.einsum(spec, *tensors)
    except ckreg.ArgumentTypeError:
        assert device != "cpu" and expected.dtype.kind not in "fc"
    else:
        assert result.device.type == device
        assert_same(result.numpy(force=True), np.asarray(expected))


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("spec", ["ijab,kb,ac->ijkc", "iab,jbc,kca,ij->k", "ab,cd,bi,id->ac"])
def test_sizes_on_each_side_of_small(device, dtype, spec):
    for size in 6, 26:
        arrays = [whole((size,) * len(term), dtype) for term in spec.split("-")[0].split(",")]
        expected = np.einsum(spec, *map(wide, arrays), optimize=True)
        assert_equal(ckreg.einsum(spec, *(on(device, x) for x in arrays)), expected)


def test_the_sublist_form_and_scalars():
    assert_same(ckreg.einsum(A, [0, 51], B, [51, np.int8(3)]), A @ B)
    assert_same(ckreg.einsum(A, [..., 1], B, [1, 2], [2, ...]), (A @ B).T)
    assert_same(ckreg.einsum(",ij", 2, A.astype(np.float32)), 2 * A)
    assert_same(ckreg.einsum("i,i", [1, 2], [3j, 4]), np.complex128(8 + 3j))


def test_integers_are_exact():
    x = np.array([2**53 + 1, 3])
    assert ckreg.einsum("i,i,i", x, [1, 1], [1, 1]) == 2**53 + 4
    assert_same(ckreg.einsum("i,i", *[np.full(3, 100, np.int8)] * 2), np.int8(30_000 % 256))


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_16_bit_intermediate_results_neither_round_nor_overflow(dtype):
    large, small = np.full((1, 1), 384, dtype), np.full((1, 1), 2**-10, dtype)
    result = ckreg.einsum("ij,jk,kl", large, large, small, optimize=["einsum_path", (0, 1), (0, 1)])
    assert_same(result, np.full((1, 1), 144, dtype))


def test_one_operand_gives_a_view(torch):
    x = A[:, :3].copy()
    ckreg.einsum("ii->i", x)[...] = 7
    ckreg.einsum("ij->ji", torch.from_numpy(x))[0, 1] = 8
    assert (x.diagonal() == 7).all() and x[1, 0] == 8


def test_out_may_be_an_operand_or_of_another_dtype(device):
    values = whole((40, 40), np.float32)
    x = on(device, values.copy())
    assert ckreg.einsum("ij,jk->ik", x, x, out=x) is x
    assert_equal(x, values @ values)
    out = on(device, np.zeros((40, 40)))
    ckreg.einsum("ij,jk,kl->li", *[on(device, values)] * 3, out=out)
    assert_equal(out, (values @ values @ values).T)


@pytest.mark.parametrize("order", "CFAK")
def test_the_order_of_the_result(order):
    for a, b in (A, B), (A.copy("F"), B.copy("F")):
        result, expected = (f("ij,jk", a, b, order=order) for f in (ckreg.einsum, np.einsum))
        assert_same(result, expected)
        assert result.strides == expected.strides


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_large_result_is_left_unpermuted_unless_an_order_is_asked_for(library):
    x, y = whole((700, 1, 600), np.float32), whole((700,), np.float32, seed=1)
    a, b = map(pytest.importorskip(library).asarray, (x, y))
    for spec, operands in ("iuj,i->jui", (a, b)), ("i,iuj,i->jui", (b, a, b)):
        expected = np.einsum(spec, *map(np.asarray, operands))
        free, asked = (np.asarray(ckreg.einsum(spec, *operands, order=order)) for order in "KC")
        assert_equal(free, expected)
        assert_equal(asked, expected)
        assert asked.flags.c_contiguous and free.T.flags.c_contiguous
    assert np.asarray(ckreg.einsum("ij,j->ji", a[:, 0], b[:600])).T.flags.c_contiguous
    assert np.asarray(ckreg.einsum("iuj,i->jui", a[:50], b[:50])).flags.c_contiguous
    assert np.asarray(ckreg.einsum("ij,ik->jk", a[:, 0], a[:, 0])).flags.c_contiguous


@pytest.mark.parametrize("seed", range(20))
def test_any_order_in_memory_has_the_same_values(device, seed):
    source = random.Random(seed)
    sizes = dict(zip("bmnopk", [*source.sample([1, 7, 24, 40, 50], 5), 3], strict=True))
    terms = ["".join(source.sample(term, len(term))) for term in ("bmok", "bnpk", "bmnop")]
    spec = "{},{}->{}".format(*terms)
    a, b = (whole([sizes[i] for i in term], np.float32, seed) for term in terms[:2])
    assert_equal(ckreg.einsum(spec, on(device, a), on(device, b)), np.einsum(spec, a, b))


@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_tensor_without_strides_is_refused_by_name():
    sparse = pytest.importorskip("torch").eye(3).to_sparse_csr()
    with pytest.raises(ckreg.ArgumentTypeError, match="sparse"):
        ckreg.einsum("ij,jk", sparse, sparse)


@pytest.mark.parametrize(
    "optimize",
    [
        True,
        None,
        "greedy",
        "optimal",
        "dp",
        ("greedy", 1),
        ["einsum_path", (0, 2), (0, 1)],
        [(0, 1, 2)],
    ],
    ids=str,
)
def test_each_spelling_of_optimize(optimize):
    assert_same(ckreg.einsum("ij,jk,kl", A, B, C, optimize=optimize), A @ B @ C)


def test_the_order_is_opt_einsums_and_intermediate_results_suit_the_next_step(monkeypatch):
    specs, pair = [], _small.SmallPairs.contract
    monkeypatch.setattr(_small.SmallPairs, "contract", lambda *x: specs.append(x[1]) or pair(*x))
    big, thin = whole((30, 30), float), whole((30, 2), float)
    assert_equal(ckreg.einsum("ij,jk,kl->li", big, big, thin), (big @ big @ thin).T)
    assert specs == ["ab,bc->ca", "ab,cb->ca"]


def test_each_pair_goes_through_the_factory(monkeypatch, write):
    monkeypatch.setenv("CKREG_CATALOG", str(write("instances: [xdl_grouped]")))
    run_alone("""
import pytest
with pytest.raises(ckreg.UnsupportedError):
    ckreg.einsum("i,i", [1.0], [2.0])
""")


def test_it_may_replace_numpys():
    run_alone("""
np.einsum = ckreg.einsum
x = whole((70, 70), np.float32)
assert_equal(np.einsum("ij->ji", x), x.T)
assert np.einsum("i,i", [1, 2], [3, 4]) == 11
dots = ckreg.contract("ij,ij->i", x, x, instance="vendor/cpu-generic/contraction")
assert_equal(dots, (x * x).sum(1))
""")


def test_what_is_remembered_of_shapes_is_bounded(monkeypatch):
    monkeypatch.setattr(_small, "_REMEMBERED_SHAPES", 16)
    monkeypatch.setattr(_pairs, "_small", None)
    monkeypatch.setattr(_steps._steps, "_capacity", 48)
    x = np.ones(2000)

    def held_after(sizes):
        for size in sizes:
            ckreg.einsum("i,i,i", x[:size], x[:size], x[:size])
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    held_after([1])
    tracemalloc.start()
    try:
        before = held_after(range(2, 200))
        assert held_after(range(200, 1200)) - before < 50_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((), {}, "takes a spec and operands"),
        (("ij,jk", A), {}, "has 2 operand.*but 1 came"),
        (("ij,jk,kl", A, B, A), {}, "'k' has size 5 in operand 1 and 3 in operand 2"),
        (("ij,jk", A, C), {}, "'j' has size 4 in operand 0 and 5 in operand 1"),
        (("ii->i", A), {}, "'i' has sizes 3 and 4"),
        ((A, [0, 52]), {}, "index 52"),
        ((A, [0, "j"]), {}, "expected a list of integers"),
        (("i", [[1], [2, 3]]), {}, "not an array"),
        (("i->", ["x"]), {}, "which einsum does not take"),
        (("i->", np.ma.ones(2)), {}, "masked"),
        (("ij,jk", A, B), {"out": np.zeros((5, 3))}, r"out has shape \[5, 3\]"),
        (("ij,jk", A, B), {"out": [0]}, "out is a list"),
        (("ij,jk", A, B), {"out": np.broadcast_to(0.0, (3, 5))}, "read-only"),
        (("ij,jk", A, B), {"out": np.zeros((3, 5), np.float32)}, "cast float64 to float32"),
        (("ij,jk", A, B), {"dtype": "int64"}, "cast float64 to int64"),
        (("ij,jk", A, B), {"dtype": "float63"}, "unknown dtype"),
        (("ij,jk", A, B), {"casting": "any"}, "casting must be"),
        (("ij,jk", A, B), {"order": "X"}, "order is 'X'"),
        (("ij,jk", A, B), {"optimize": 3}, "optimize is 3"),
        (("ij,jk,kl", A, B, C), {"optimize": "best"}, "no method"),
        (("ij,jk,kl", A, B, C), {"optimize": [(0, 1)]}, "leaves 2 operands"),
        (("ij,jk,kl", A, B, C), {"optimize": [(0, 1), (0, 2)]}, "when 2 operand"),
    ],
)
def test_mistakes(arguments, options, message):
    for _ in range(2):
        with pytest.raises(ckreg.ArgumentError, match=message):
            ckreg.einsum(*arguments, **options)


def test_no_gradient_is_lost(torch):
    x = torch.ones(2, 2, requires_grad=True)
    for arguments in ("ij,jk", x, x), ("ij->", x), ("ij,jk", x, torch.ones(2, 2).double()):
        with pytest.raises(ckreg.ArgumentError, match="requires a gradient"):
            ckreg.einsum(*arguments)


class Exported:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_other_libraries_on_the_host():
    assert_same(ckreg.einsum("ij,jk,kl", Exported(A), B, Exported(C)), A @ B @ C)
    jnp = pytest.importorskip("jax.numpy")
    a, b = (jnp.asarray(x, jnp.float32) for x in (A, B))
    for result in ckreg.einsum("ij,jk", a, b), ckreg.tensordot(a, b, 1):
        assert type(result) is type(a)
        assert_equal(np.asarray(result), A @ B)


@pytest.mark.gpu
def test_cupy():
    cupy = pytest.importorskip("cupy")
    a, b = cupy.asarray(A, "float32"), cupy.asarray(B * 1j)
    assert_same(ckreg.einsum("ij,jk,kl", a, b, C.tolist()).get(), A @ B @ C * 1j)
    assert_same(ckreg.einsum("ij->j", a).get(), A.sum(0, np.float32))
    assert_same(ckreg.transpose(ckreg.tensordot(a, b, 1)).get(), (A @ B).T * 1j)


@pytest.mark.parametrize(
    "axes", [0, 1, 2, ([0, 2], [1, 0]), (-1, 0), [[], []], np.int64(1)], ids=str
)
def test_tensordot(device, axes):
    a, b = whole((3, 3, 3), np.complex64), whole((3, 3, 2), np.float32)
    assert_equal(ckreg.tensordot(on(device, a), on(device, b), axes), np.tensordot(a, b, axes))


def test_tensordot_and_transpose_as_numpy_has_them():
    assert_same(ckreg.tensordot(A, A), np.tensordot(A, A))
    assert_same(ckreg.transpose([[1, 2]]), np.array([[1], [2]]))
    assert ckreg.transpose(A, [-1, 0]).base is A
    for call, message in [
        (lambda: ckreg.tensordot(A, B[:1], 1), "axis -1 of a has size 4"),
        (lambda: ckreg.tensordot(A, B, 3), "distinct ones"),
        (lambda: ckreg.tensordot(A, B, -1), "negative"),
        (lambda: ckreg.tensordot(A, B, ([0, 1], [0])), "pairs 2 of a's with 1"),
        (lambda: ckreg.tensordot(A, B, None), "expected a count"),
        (lambda: ckreg.transpose(A, [0]), "has 1 entries"),
    ]:
        with pytest.raises(ckreg.ArgumentError, match=message):
            call()


@pytest.mark.parametrize("library", ["opt_einsum", "cotengra"])
def test_as_a_backend(monkeypatch, device, library):
    contract = (
        opt_einsum.contract if library == "opt_einsum" else pytest.importorskip(library).einsum
    )
    spec, shapes = opt_einsum.testing.rand_equation(8, 3, n_out=2, d_max=3, seed=1, global_dim=True)
    arrays = [whole(shape, np.complex128, seed) for seed, shape in enumerate(shapes)]
    pairs = []
    monkeypatch.setattr(_small.SmallPairs, "contract", lambda *_: None)
    monkeypatch.setattr(_pairs, "contract", lambda *x: pairs.append(1) or ckreg.contract(*x))
    result = contract(spec, *(on(device, x) for x in arrays), backend="ckreg")
    assert_equal(result, opt_einsum.contract(spec, *arrays))
    assert len(pairs) >= 7


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("spec", ["ij,jk,kl->li", "ii,ij,...j", "ij,kj->k", "ij->"])
def test_derivatives(torch, device, dtype, spec):
    import ckreg.torch as ck

    def einsum(*tensors):
        return ck.einsum(spec, *tensors)

    count = spec.count(",") + 1
    inputs = [torch.from_numpy(whole((2, 2), dtype, i)).to(device) for i in range(count)]
    assert_equal(einsum(*inputs), wide(torch.einsum(spec, *inputs)))
    inputs = [x.requires_grad_() for x in inputs]
    assert torch.autograd.gradcheck(einsum, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(einsum, inputs, fast_mode=True)


def test_torchs_forms_and_tools(torch):
    import ckreg.torch as ck

    a, b, c = map(torch.from_numpy, (A, B, C))

    def chain(a, b, c):
        return ck.einsum("ij,jk,kl", a, b, c)

    assert_equal(ck.einsum("ij,jk", [a.float(), b]), A @ B)
    assert_equal(ck.einsum(a.long(), [0, 1], b.long(), [1, 2]), A @ B)
    assert_equal(torch.vmap(chain, (0, None, None))(a[None], b, c)[0], A @ B @ C)
    compiled = torch.compile(chain, backend="aot_eager", fullgraph=True)
    for rows in 3, 2:
        assert_equal(compiled(a[:rows], b, c), A[:rows] @ B @ C)


@pytest.mark.parametrize(
    ("program", "needs", "tolerance"),
    [(["circuit.py"], "opt_einsum", 1e-8), (["coupled_cluster.py", "6-31g"], "pyscf", 1e-10)],
    ids=["circuit", "coupled_cluster"],
)
def test_the_examples(program, needs, tolerance):
    if not importlib.util.find_spec(needs):
        pytest.skip(f"needs {needs}")
    output = subprocess.check_output([sys.executable, *program], cwd=ROOT / "examples/science")
    ours, theirs = (complex(line.split()[1]) for line in output.decode().splitlines())
    assert abs(ours - theirs) < tolerance < abs(theirs) / 100
