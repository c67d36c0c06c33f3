"""torch.func, forward mode and batched gradients give what they give with torch's operators."""

import pytest

import ckreg

torch = pytest.importorskip("torch", reason="needs torch")

from torch import func  # noqa: E402
from torch.autograd import forward_ad, functional  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch_cases import CASES, ENDS, by_rows  # noqa: E402

from ckreg import torch as ck  # noqa: E402

each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def every(xs):
    return tuple(range(len(xs)))


def loss(f):
    return lambda *xs: f(*xs).sin().sum()


def directions(xs):
    return tuple(x.cos() for x in xs)


def stacked(xs, axis=0):
    return tuple(torch.stack([x, x.cos(), -x], axis) for x in xs)


def alone(f, xs, place):
    """`f` as a function of one of its inputs."""
    return lambda x: f(*xs[:place], x, *xs[place + 1 :])


def along(f, xs):
    return lambda *ys: func.jvp(f, ys, directions(xs))[1]


def pulled_back(f, xs):
    y, pull = func.vjp(f, *xs)
    return pull(y.cos())


def jvp_without_gradients(f, xs):
    with torch.no_grad():
        return func.jvp(along(f, xs), xs, directions(xs))


def backward_of(transformed, xs):
    xs = [x.clone().requires_grad_() for x in xs]
    return torch.autograd.grad(transformed(*xs).sin().sum(), xs, materialize_grads=True)


def dual(f, xs):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(f(*map(forward_ad.make_dual, xs, directions(xs)))))


def dual_through_backward(f, xs):
    xs = [x.clone().requires_grad_() for x in xs]
    with forward_ad.dual_level():
        y = loss(f)(*map(forward_ad.make_dual, xs, directions(xs)))
        grads = torch.autograd.grad(y, xs, create_graph=True)
        return [forward_ad.unpack_dual(grad).tangent for grad in grads]


def changed_in_place(f):
    return lambda x, *xs: f(x.clone().mul_(2), *xs).add_(1)


USES = {
    "grad": lambda f, xs: func.grad_and_value(loss(f), every(xs))(*xs),
    "grad of each": lambda f, xs: [func.grad(loss(f), place)(*xs) for place in every(xs)],
    "vjp": pulled_back,
    "jvp": lambda f, xs: func.jvp(f, xs, directions(xs)),
    "vmap": lambda f, xs: func.vmap(f, -1, 1)(*stacked(xs, -1)),
    "vmap of each": lambda f, xs: [func.vmap(alone(f, xs, i))(stacked(xs)[i]) for i in every(xs)],
    "vmap of vmap": lambda f, xs: func.vmap(
        lambda x: func.vmap(lambda y: f(x, *xs[1:-1], y))(stacked(xs)[-1])
    )(stacked(xs)[0]),
    "vmap of grad": lambda f, xs: func.vmap(func.grad(loss(f), every(xs)))(*stacked(xs)),
    "grad of vmap": lambda f, xs: func.grad(loss(func.vmap(f)), every(xs))(*stacked(xs)),
    "jacrev": lambda f, xs: func.jacrev(f, every(xs))(*xs),
    "jacfwd of each": lambda f, xs: [func.jacfwd(f, place)(*xs) for place in every(xs)],
    "hessian": lambda f, xs: func.hessian(loss(f))(*xs),
    "jacfwd of jacfwd": lambda f, xs: func.jacfwd(func.jacfwd(f), len(xs) - 1)(*xs),
    "jacrev of jacrev": lambda f, xs: func.jacrev(func.jacrev(loss(f)), len(xs) - 1)(*xs),
    "jvp of jvp": lambda f, xs: func.jvp(along(f, xs), xs, directions(xs)),
    "jvp of grad": lambda f, xs: along(func.grad(loss(f), every(xs)), xs)(*xs),
    "grad of jvp": lambda f, xs: func.grad(loss(along(f, xs)), every(xs))(*xs),
    "backward of jvp": lambda f, xs: backward_of(along(f, xs), xs),
    "backward of vmap": lambda f, xs: backward_of(func.vmap(f), stacked(xs)),
    "backward of grad": lambda f, xs: backward_of(func.grad(loss(f)), xs),
    "functionalize": lambda f, xs: func.functionalize(changed_in_place(f))(*xs),
    "functionalize of grad": lambda f, xs: func.functionalize(func.grad(loss(f), every(xs)))(*xs),
    "linearize": lambda f, xs: func.linearize(f, *xs)[1](*directions(xs)),
    "dual": dual,
    "dual through backward": dual_through_backward,
    "vectorized jacobian": lambda f, xs: functional.jacobian(f, xs, vectorize=True),
    "vectorized forward jacobian": lambda f, xs: functional.jacobian(
        f, xs, vectorize=True, strategy="forward-mode"
    ),
    "vectorized hessian": lambda f, xs: functional.hessian(
        loss(alone(f, xs, 0)), xs[0], vectorize=True
    ),
}


@each_case
@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr")  # linearize, on any function
def test_agrees_with_torchs_operators(device, case, use):
    xs = case.inputs(device)
    assert_close(use(case.ours, xs), use(case.theirs, xs))


@each_case
def test_second_tangents_need_no_grad_mode(case):
    xs = case.inputs()
    expected = func.jvp(along(case.theirs, xs), xs, directions(xs))
    assert_close(jvp_without_gradients(case.ours, xs), expected)


@each_case
def test_gradcheck_of_every_mode(case):
    xs = [x.requires_grad_() for x in case.inputs()]
    modes = {"check_batched_grad": True, "check_undefined_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(
        case.ours, xs, check_forward_ad=True, check_batched_forward_grad=True, **modes
    )
    assert torch.autograd.gradgradcheck(case.ours, xs, check_fwd_over_rev=True, **modes)


@each_case
def test_a_batch_of_no_samples(case):
    xs = case.inputs()
    ours = func.vmap(case.ours)(*(x[:0] for x in stacked(xs)))
    assert ours.shape == (0, *case.theirs(*xs).shape)


@pytest.mark.parametrize("name", ["contract", "rows"])
def test_a_parameter_that_a_transform_closes_over(device, name):
    case = CASES[name]
    x, w = case.inputs(device)
    w = torch.nn.Parameter(w)

    def results(f):
        _, tangent = func.jvp(lambda x: f(x, w), (x,), (x.cos(),))
        gradient = func.grad(lambda x: f(x, w).sin().sum())(x)
        batch = func.vmap(lambda x: f(x, w))(*stacked([x]))
        return [(y, torch.autograd.grad(y.sin().sum(), w)) for y in (tangent, gradient, batch)]

    assert_close(results(case.ours), results(case.theirs))


@pytest.mark.filterwarnings("ignore:torch.searchsorted")  # of the copy that its vmap makes
def test_each_sample_may_have_its_own_offsets(device):
    x, w, _, bias, _ = CASES["gated"].inputs(device)
    ends = torch.tensor([ENDS, [0, 6, 6], [1, 2, 3]], device=device)

    def gradients(ends):
        def f(x, w, bias):
            return ck.grouped_gemm_fixed_nk(x, w.mT, ends, ds=[bias], epilogue=["add", "gelu"])

        return func.grad_and_value(loss(f), (0, 1, 2))(x, w, bias)

    (batched, value), each = func.vmap(gradients)(ends), map(gradients, ends)
    for index, expected in enumerate(each):
        assert_close((tuple(grad[index] for grad in batched), value[index]), expected)


def test_tangents_beside_int8_weights(device):
    x, w, scale, _, _ = CASES["gated"].inputs(device, dtype=torch.bfloat16)
    x, codes, scale = x.round(), w.mT.round().to(torch.int8), scale.round()  # so sums are exact

    def ours(x, scale):
        return ck.grouped_gemm_fixed_nk(x, (codes, scale), ENDS, b_op="multiply")

    _, tangent = func.jvp(ours, (x, scale), (x, scale))
    assert tangent.dtype == torch.bfloat16
    assert torch.equal(tangent.float(), 2 * by_rows(x.float(), codes * scale.float()))


def test_a_result_does_not_share_the_tangent_of_a_d():
    a, b, d, change = torch.ones(4, 2, 2)
    with forward_ad.dual_level():
        d = forward_ad.make_dual(d.clone(), change.clone())
        ck.contract("ik,kj", a, b, ds=[d], epilogue=["add"]).mul_(5)
        assert_close(forward_ad.unpack_dual(d).tangent, change)


def test_a_batch_hides_no_mistake():
    a, d = torch.ones(3, 2, 2), torch.ones(3, 2, 2)
    with pytest.raises(ckreg.ArgumentError, match="does not broadcast"):
        func.vmap(lambda a: ck.contract("ik,kj", a, a, ds=[d], epilogue=["add"]))(a)
    with pytest.raises(ckreg.ArgumentError, match="b has 2 arrays"):
        func.vmap(lambda a: ck.grouped_gemm([a], [a, a]))(a)
    with pytest.raises(ckreg.ArgumentError, match="past the"):
        func.vmap(lambda x: ck.grouped_gemm_fixed_nk(x, a, [1, 2, 3]))(a)
