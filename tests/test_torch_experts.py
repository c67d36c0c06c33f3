"""The experts implementation for transformers, against its `eager` one."""

import copy
import os
from unittest import mock

import pytest

import ckreg

torch = pytest.importorskip("torch", reason="needs torch")
transformers = pytest.importorskip("transformers", reason="needs transformers")

from torch.testing import assert_close  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from transformers.activations import ACT2FN  # noqa: E402
from transformers.integrations.moe import use_experts_implementation  # noqa: E402

import ckreg.torch  # noqa: E402

ckreg.torch.register_transformers()

SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_experts_per_tok": 2,
    "eos_token_id": None,
}
MODELS = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 16, "moe_intermediate_size": 24},
    "gpt_oss": {"num_local_experts": 4},
}
each_model = pytest.mark.parametrize("name", MODELS)


def small_model(name, device):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SIZES, **MODELS[name])
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for key, parameter in model.named_parameters():
        if ".mlp." in key:  # large enough to decide the logits, and with biases that are not zero
            torch.nn.init.normal_(parameter, std=0.2)
    return model.to(device).eval(), torch.randint(64, (2, 9)).to(device)


def experts_module(device, count=5, activation="silu", dtype=torch.float64, norm=False, **flags):
    """Any combination of the interface's flags, with the plain loop that they stand for."""

    @use_experts_implementation(**flags)
    class Experts(torch.nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn = count, ACT2FN[activation]
            first = ("gate_up_proj", 48) if flags.get("has_gate", True) else ("up_proj", 24)
            self.names = first[0], "down_proj"
            for name, n, k in (*first, 16), ("down_proj", 16, 24):
                shape = (k, n) if flags.get("is_transposed") else (n, k)
                setattr(self, name, torch.nn.Parameter(torch.randn(count, *shape) / 4))
                if flags.get("has_bias"):
                    setattr(self, f"{name}_bias", torch.nn.Parameter(torch.randn(count, n)))

        def _apply_post_expert_norm(self, rows, ids):
            return rows.tanh() + ids[:, None]

        def linear(self, name, x, expert):
            w = getattr(self, name)[expert]
            bias = getattr(self, f"{name}_bias")[expert] if self.has_bias else 0
            return x @ (w if self.is_transposed else w.T) + bias

        def forward(self, x, ids, weights):
            total = torch.zeros_like(x)
            for expert in {0, *ids.flatten().tolist()} & set(range(count)):
                y = self.linear(self.names[0], x, expert)
                y = self._apply_gate(y) if self.has_gate else self.act_fn(y)
                y = self.linear("down_proj", y, expert)
                y = y.tanh() + expert if norm else y
                total = total + y * (weights * (ids == expert)).sum(1, keepdim=True)
            return total

    torch.manual_seed(0)
    module = Experts(transformers.PreTrainedConfig())
    module.has_post_expert_norm = norm
    module.config._experts_implementation = "ckreg"
    return module.to(device, dtype)


def choices(device, tokens=11, ids=range(5), dtype=torch.float64):
    x, weights = torch.randn(tokens, 16).to(device, dtype), torch.rand(tokens, 3).to(device, dtype)
    chosen = torch.tensor(ids)[torch.randint(len(ids), (tokens, 3))].to(device)
    return x.requires_grad_(), chosen, weights.requires_grad_()


def eagerly(module, *inputs):
    return type(module).forward.__wrapped__(module, *inputs)


def assert_like_eager(module, x, ids, weights, ours=None):
    ours, theirs = module if ours is None else ours, eagerly(module, x, ids, weights)
    with torch.no_grad():
        assert_close(ours(x, ids, weights), theirs)
    y, upstream = ours(x, ids, weights), torch.randn_like(theirs)
    assert_close(y, theirs)
    leaves = [x, weights, *module.parameters()]
    assert_close(*(torch.autograd.grad(each, leaves, upstream) for each in (y, theirs)))


def relative_error(ours, theirs):
    return ((ours.double() - theirs.double()).norm() / theirs.double().norm()).item()


class Launches(TorchDispatchMode):
    """Notes the epilogue of each of our GEMMs, and the name of every other op."""

    def __init__(self):
        super().__init__()
        self.epilogues, self.others = [], set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "ckreg":
            self.epilogues.append(args[6])
        else:
            self.others.add(op.overloadpacket.__name__)
        return op(*args, **kwargs or {})


@each_model
def test_models_give_the_logits_gradients_and_tokens_of_eager(device, name):
    model, tokens = small_model(name, device)
    results = {}
    for implementation in "eager", "ckreg":
        model.set_experts_implementation(implementation)
        with Launches() as seen:
            output = model(tokens, labels=tokens)
        assert len(seen.epilogues) == (4 if implementation == "ckreg" else 0)
        gradients = torch.autograd.grad(output.loss, list(model.parameters()))
        with torch.no_grad():
            fused = model(tokens).logits
        text = model.generate(tokens, max_new_tokens=12, do_sample=False)
        results[implementation] = output.logits, fused, gradients, text
    assert_close(results["ckreg"], results["eager"], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("has_gate", [False, True])
def test_every_layout(device, is_transposed, has_bias, has_gate):
    flags = {"is_transposed": is_transposed, "has_bias": has_bias, "has_gate": has_gate}
    assert_like_eager(experts_module(device, **flags), *choices(device, ids=[0, 1, 3, 4]))


@pytest.mark.parametrize(
    ("activation", "step"),
    [
        *[(name, "silu") for name in ("silu", "swish")],
        *[(name, "fast_gelu") for name in ("gelu_new", "gelu_pytorch_tanh")],
        *[(name, name) for name in ("relu", "gelu")],
        *[(name, None) for name in ("relu2", "quick_gelu")],
    ],
)
def test_only_known_activations_are_fused(activation, step):
    module, inputs = experts_module("cpu", activation=activation), choices("cpu")
    assert_like_eager(module, *inputs)
    with torch.no_grad(), Launches() as seen:
        module(*inputs)
    assert seen.epilogues == [f"gated {step} halves" if step else "", ""]


def test_a_gate_of_the_models_own_is_called():
    for owner in type, lambda module: module:
        module = experts_module("cpu")
        owner(module)._apply_gate = lambda *arguments: arguments[-1][:, 1::2].sin()
        assert_like_eager(module, *choices("cpu"))


@pytest.mark.parametrize("has_gate", [False, True])
@pytest.mark.parametrize("way", ["hook", "pre-hook", "global hook", "global pre-hook", "forward"])
def test_what_is_attached_to_the_activation_runs(way, has_gate):
    module, inputs = experts_module("cpu", has_gate=has_gate), choices("cpu")
    act_fn, plain, everywhere = module.act_fn, module(*inputs), torch.nn.modules.module

    def double(called, args, result=None):
        if called is act_fn:
            return 2 * (args[0] if result is None else result)

    with {
        "hook": lambda: act_fn.register_forward_hook(double),
        "pre-hook": lambda: act_fn.register_forward_pre_hook(double),
        "global hook": lambda: everywhere.register_module_forward_hook(double),
        "global pre-hook": lambda: everywhere.register_module_forward_pre_hook(double),
        "forward": lambda: mock.patch.object(act_fn, "forward", torch.tanh),
    }[way]():
        assert relative_error(module(*inputs), plain) > 0.1
        assert_like_eager(module, *inputs)
    with torch.no_grad(), Launches() as seen:
        module(*inputs)
    assert "silu" in seen.epilogues[0]


def test_a_norm_that_is_a_plain_submodule():
    """As in transformers 5.25 and before."""
    module = experts_module("cpu", 1, norm=True)
    del type(module)._apply_post_expert_norm
    module.post_expert_norm = torch.nn.Tanh()
    assert_like_eager(module, *choices("cpu", ids=[0, 1]))


@pytest.mark.parametrize("name", ["muse_spark.MuseSparkExperts", "ergo.ErgoExperts"])
def test_transformers_own_experts_with_a_norm(name):
    folder, kind = name.split(".")
    source = pytest.importorskip(f"transformers.models.{folder}.modeling_{folder}")
    sizes = dict.fromkeys(["hidden_size", "moe_hidden_size"], 16) | {"moe_intermediate_size": 24}
    sizes |= dict.fromkeys(["num_experts", "num_local_experts"], 5)
    config = transformers.PreTrainedConfig(
        **sizes, hidden_act="silu", rms_norm_eps=1e-6, post_norm_eps=1e-6
    )
    torch.manual_seed(0)
    module, inputs = getattr(source, kind)(config), choices("cpu", dtype=torch.float32)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    results = []
    for config._experts_implementation in "ckreg", "eager":
        y = module(*inputs)
        results.append((y, torch.autograd.grad(y.square().sum(), list(module.parameters()))))
    assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("count", [5, 254, 255, 300])
def test_ids_that_name_no_expert_contribute_nothing(device, count):
    module = experts_module(device, count, has_bias=True, norm=True)
    ids = [0, count - 1, count, count + 1, 256 + count, 2**32 + 1, -1, -256]
    assert_like_eager(module, *choices(device, ids=ids))
    assert not module(*choices(device, ids=ids[2:])).any()


@pytest.mark.parametrize("tokens", [0, 1])
def test_few_tokens(device, tokens):
    assert_like_eager(experts_module(device, has_bias=True), *choices(device, tokens))


def test_second_derivatives():
    module, (x, ids, weights) = experts_module("cpu"), choices("cpu", 3)
    assert torch.autograd.gradgradcheck(
        lambda x, w: module(x, ids, w), (x, weights), fast_mode=True
    )


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16], ids=str)
def test_autocast(device, stored):
    module = experts_module(device, dtype=stored, has_bias=True)
    x, ids, weights = choices(device, 40, dtype=torch.float32)
    exact = copy.deepcopy(module).float()
    theirs = eagerly(exact, x, ids, weights)
    with torch.autocast(device, torch.bfloat16):
        ours = module(x, ids, weights)
    assert ours.dtype == torch.float32
    assert 1e-4 < relative_error(ours, theirs) < 0.01
    gradients = (
        torch.autograd.grad(y.square().sum(), [x, weights, *each.parameters()])
        for y, each in ((ours, module), (theirs, exact))
    )
    assert max(map(relative_error, *gradients)) < 0.02


def test_the_sum_over_a_tokens_experts_is_rounded_once(device):
    module = experts_module(device, 1, dtype=torch.bfloat16, has_bias=True).requires_grad_(False)
    module.down_proj.zero_(), module.down_proj_bias.fill_(1)
    weights = torch.tensor([[256.0, 1, 1, 1, 1]], device=device)
    x = torch.ones(1, 16, dtype=torch.bfloat16, device=device)
    assert module(x, torch.zeros_like(weights, dtype=torch.int32), weights).unique().item() == 260


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("gap", [0.0018, 0.0001])
def test_routing_weights_keep_their_precision(device, dtype, trains, gap):
    module = experts_module(device, 2, dtype=dtype).requires_grad_(False)
    module.gate_up_proj[1], module.down_proj[1] = module.gate_up_proj[0], -module.down_proj[0]
    x = torch.randn(8, 16).to(device, dtype).requires_grad_(trains)
    ids = torch.tensor([[0, 1]] * 8, device=device)
    one, both = (
        module(x, ids, torch.tensor([weights] * 8, device=device))
        for weights in ([1.0, 0], [0.5 + gap / 2, 0.5 - gap / 2])
    )
    assert both.dtype == dtype
    assert relative_error(both, gap * one.double()) < 0.01


@pytest.mark.parametrize("autocast", [False, True])
def test_router_gradients_survive_a_loss_scale(device, autocast):
    module = experts_module(device, dtype=torch.float16).requires_grad_(False)
    module.down_proj.mul_(16)
    x, ids, weights = choices(device, 64, dtype=torch.float32)
    x, upstream = x.detach().half(), 4096 * torch.randn_like(x).half()
    exact = eagerly(copy.deepcopy(module).float(), x.float(), ids, weights)
    (theirs,) = torch.autograd.grad(exact, weights, upstream.float())
    assert theirs.abs().max() > torch.finfo(torch.float16).max
    with torch.autocast(device, torch.float16, enabled=autocast):
        y = module(x.float() if autocast else x, ids, weights)
    (ours,) = torch.autograd.grad(y, weights, upstream.to(y.dtype))
    assert relative_error(ours, theirs) < 0.002


def test_small_routing_weights_pass_scaled_gradients_on(device):
    module = experts_module(device, dtype=torch.float16)
    x, ids, weights = choices(device, dtype=torch.float32)
    weights, upstream = weights.detach() * 1e-8, torch.randn_like(x) * 1e7
    exact = eagerly(copy.deepcopy(module).float(), x, ids, weights)
    gradients = (torch.autograd.grad(y, x, upstream)[0] for y in (module(x, ids, weights), exact))
    assert relative_error(*gradients) < 0.005


@pytest.mark.parametrize(
    "transform",
    [
        lambda f, x, w: torch.func.jvp(f, (x, w), (x.cos(), w.cos())),
        lambda f, x, w: torch.func.grad(lambda *a: f(*a).square().sum(), (0, 1))(x, w),
        lambda f, x, w: torch.func.vmap(f)(torch.stack([x, x.cos()]), torch.stack([w, w.cos()])),
        lambda f, x, w: torch.func.hessian(lambda x: f(x, w).square().sum())(x),
        lambda f, x, w: torch.autograd.functional.jacobian(f, (x, w), vectorize=True),
        lambda f, x, w: torch.func.functionalize(f)(x, w),
    ],
    ids=["jvp", "grad", "vmap", "hessian", "batched gradients", "functionalize"],
)
def test_transforms(transform):
    module, (x, ids, weights) = experts_module("cpu", has_bias=True), choices("cpu", 3)
    assert_close(
        transform(lambda x, w: module(x, ids, w), x, weights),
        transform(lambda x, w: eagerly(module, x, ids, w), x, weights),
    )


def test_torchaos_weights_are_refused():
    torchao = pytest.importorskip("torchao.quantization", reason="needs torchao")
    module = experts_module("cpu", dtype=torch.bfloat16)
    rounded = torchao.Float8Tensor.from_hp(module.down_proj.detach())
    module.down_proj = torch.nn.Parameter(rounded, requires_grad=False)
    for call in (
        lambda: module(*choices("cpu", dtype=torch.bfloat16)),
        lambda: ckreg.torch.quantize_experts(module),
        lambda: ckreg.torch.ExpertParallel(module),
    ):
        with pytest.raises(ckreg.ArgumentTypeError, match="down_proj of Experts is a Float8Tensor"):
            call()
    assert module.gate_up_proj.dtype == torch.bfloat16


def test_compiled_for_any_count_of_tokens(device):
    torch.compiler.reset()
    module = experts_module(device, has_bias=True)
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in (11, "default"), (30, "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            assert_like_eager(module, *choices(device, tokens), ours=compiled)


def test_int8_experts_with_float32_routing_compile(device):
    torch.compiler.reset()
    module = ckreg.torch.quantize_experts(experts_module(device, dtype=torch.float32))
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    x, ids, weights = choices(device, dtype=torch.float32)
    with torch.no_grad():
        assert_close(compiled(x, ids, weights), module(x, ids, weights))
    results = compiled(x, ids, weights), module(x, ids, weights)
    assert_close(*(torch.autograd.grad(y.sum(), weights) for y in results))


def test_compiled_by_inductor(device):
    torch.compiler.reset()
    module = experts_module(device, dtype=torch.float32)
    compiled = torch.compile(module, fullgraph=True, dynamic=True)
    assert_like_eager(module, *choices(device, dtype=torch.float32), ours=compiled)


def test_no_value_is_read_on_the_host():
    """A meta tensor has none to read."""
    module, (x, ids, weights) = experts_module("meta", has_bias=True), choices("meta")
    module(x, ids, weights).sum().backward()
    assert module.down_proj_bias.grad.shape == module.down_proj_bias.shape


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [8, 3000])
def test_a_training_step_and_inference_in_a_cuda_graph(tokens):
    module = experts_module("cuda", dtype=torch.bfloat16, has_bias=True)
    x, ids, weights = choices("cuda", tokens, dtype=torch.bfloat16)

    def step():
        with torch.no_grad():
            fused = module(x, ids, weights)
        leaves = [x, weights, *module.parameters()]
        return fused, *torch.autograd.grad(module(x, ids, weights).square().sum(), leaves)

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):  # which fails at any synchronisation
        captured = step()
    ids.copy_(torch.randint_like(ids, 3))
    graph.replay()
    assert_close(captured, step(), rtol=0, atol=0)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_int8_weights(device, dtype, is_transposed):
    module = experts_module(device, dtype=dtype, is_transposed=is_transposed, has_bias=True)
    as_kn = (lambda w: w) if is_transposed else (lambda w: w.mT)
    with torch.no_grad():
        as_kn(module.down_proj)[:, :, 0] = 0
        as_kn(module.down_proj)[:, :, 1] /= 1000
    exact, (x, ids, weights) = copy.deepcopy(module).float(), choices(device, 40, dtype=dtype)
    assert ckreg.torch.quantize_experts(ckreg.torch.quantize_experts(module)) is module

    for name in "gate_up_proj", "down_proj":
        values, scales = as_kn(getattr(module, name)), getattr(module, f"{name}_scale")
        original = as_kn(getattr(exact, name))
        assert values.dtype == torch.int8
        assert_close(scales * 127, original.abs().amax(1, keepdim=True))
        assert ((values * scales - original).abs() <= 0.5001 * scales).all()
    theirs = eagerly(exact, x.float(), ids, weights.float())
    with torch.no_grad():
        assert relative_error(module(x, ids, weights), theirs) < 0.02
    gradients = (torch.autograd.grad(y.sum(), x)[0] for y in (module(x, ids, weights), theirs))
    assert relative_error(*gradients) < 0.03


@each_model
def test_int8_models(device, name):
    model, tokens = small_model(name, device)
    model.set_experts_implementation("eager")
    with torch.no_grad():
        theirs = model(tokens).logits
        ours = ckreg.torch.quantize_experts(model)(tokens).logits
        errors = (ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)
        assert 0 < errors.median() < 0.03  # a token near a tie may go to another expert
        assert model.generate(tokens, max_new_tokens=2, do_sample=False).shape == (2, 11)
        model.set_experts_implementation("eager")
        with pytest.raises(ckreg.ArgumentError, match='only "ckreg" runs'):
            model(tokens)


def test_mistakes():
    module, (x, ids, weights) = experts_module("cpu"), choices("cpu")
    for call, message in [
        (lambda: module(x[None], ids, weights), r"expected \[T,H\]"),
        (lambda: module(x, ids[1:], weights[1:]), r"expected \[T,H\]"),
        (lambda: module(x, weights, ids), "expected integers"),
        (lambda: ckreg.torch.quantize_experts(torch.nn.Linear(2, 2)), "Linear has no experts"),
        (lambda: ckreg.torch.quantize_experts(experts_module("meta")), "on meta"),
    ]:
        with pytest.raises(ckreg.ArgumentError, match=message):
            call()


@pytest.mark.skipif("CKREG_TEST_MODEL" not in os.environ, reason="set CKREG_TEST_MODEL to a model")
def test_a_pretrained_model(device):
    name = os.environ["CKREG_TEST_MODEL"]
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, experts_implementation="eager"
    ).to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer("A matrix is a rectangular array of", return_tensors="pt").to(device)
    text = model.generate(**prompt, max_new_tokens=32, do_sample=False)
    with torch.no_grad():
        theirs = model(text).logits
        model.set_experts_implementation("ckreg")
        assert_close(model(text).logits, theirs, rtol=1e-3, atol=1e-3)
        assert_close(model.generate(**prompt, max_new_tokens=32, do_sample=False), text)
        rounded = ckreg.torch.quantize_experts(model)(text).logits
    agreement = (rounded.argmax(-1) == theirs.argmax(-1)).float().mean().item()
    print(f"{tokenizer.decode(text[0])!r}; int8 agrees on {agreement:.0%} of the next tokens")
    assert agreement > 0.9
