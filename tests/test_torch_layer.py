"""When a module of experts runs as one `expert_layer`, and that it then means the same."""

import importlib
import re
from pathlib import Path

import pytest

import ckreg

torch = pytest.importorskip("torch", reason="needs torch")
transformers = pytest.importorskip("transformers", reason="needs transformers")

from test_torch_experts import choices, eagerly, experts_module, relative_error  # noqa: E402
from torch.testing import assert_close  # noqa: E402

MODELS = Path(transformers.__file__).with_name("models")
OWN_GATES = sorted(
    path.parent.name
    for path in MODELS.glob("*/modeling_*.py")
    if b"def _apply_gate(" in path.read_bytes()
)


@pytest.fixture
def calls(monkeypatch):
    """The activation of each call."""
    seen, real = [], ckreg.expert_layer

    def noted(*arrays, **options):
        seen.append(options["activation"])
        return real(*arrays, **options)

    monkeypatch.setattr(ckreg, "expert_layer", noted)
    return seen


def experts_of(model):
    """With limits so low that they matter."""
    source = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
    (kind,) = (x for name, x in vars(source).items() if re.fullmatch(r"[A-Z]\w+Experts", name))
    config = transformers.PreTrainedConfig(
        **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 5),
        **dict.fromkeys(["intermediate_size", "moe_intermediate_size"], 24),
        **dict.fromkeys(["swiglu_limit", "mlp_gate_softcap"], 0.75),
        swiglu_limits=[0.75],
        swiglu_alpha=1.702,
        mlp_up_softcap=1.5,
        hidden_size=16,
        hidden_act="silu",
        limit_after_act=True,
    )
    torch.manual_seed(0)
    module = kind(config, *[0] * (model in ("step3p7", "bailing_hybrid")))
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    config._experts_implementation = "ckreg"
    return module.requires_grad_(False)


def assert_like_eager(module, ours=None, dtype=torch.float32):
    inputs = choices("cpu", dtype=dtype)
    with torch.no_grad():
        assert_close((module if ours is None else ours)(*inputs), eagerly(module, *inputs))


@pytest.mark.parametrize("model", [*OWN_GATES, "lfm2_moe", "mixtral"])
def test_every_gate_of_transformers_is_fused(calls, model):
    assert_like_eager(experts_of(model))
    assert len(calls) == 1


@pytest.mark.parametrize("has_gate", [False, True])
@pytest.mark.parametrize("name", ["silu", "relu", "gelu", "gelu_new", "relu2", "quick_gelu"])
def test_activations_are_fused(calls, name, has_gate):
    module = experts_module("cpu", activation=name, has_gate=has_gate, has_bias=True)
    assert_like_eager(module, dtype=torch.float64)
    assert len(calls) == 1


def test_a_changed_limit_is_followed(calls):
    module = experts_of("gpt_oss")
    for module.limit in 0.5, 2, float("inf"), torch.tensor(0.25):
        assert_like_eager(module)
    assert [each[4] for each in calls] == [0.5, 2]


def test_a_gate_that_another_release_defines_otherwise_is_called(monkeypatch, calls):
    module = experts_of("gpt_oss")
    usual = type(module)._apply_gate

    def other(self, x):
        return usual(self, x).clamp(max=0.5)

    other.__module__ = usual.__module__
    monkeypatch.setattr(type(module), "_apply_gate", other)
    assert_like_eager(module)
    assert not calls


def test_a_hook_within_a_models_own_gate_runs(calls):
    module = experts_of("inkling2")
    assert_like_eager(module)
    module.act_fn.up_softcap.register_forward_hook(lambda _, args, result: 2 * result)
    assert_like_eager(module)
    assert len(calls) == 1


@pytest.mark.parametrize("leaf", ["x", "weights", "down_proj_bias"])
def test_any_gradient_takes_the_parts(calls, leaf):
    module = experts_module("cpu", has_bias=True).requires_grad_(False)
    x, ids, weights = (each.detach() for each in choices("cpu"))
    assert not module(x, ids, weights).requires_grad
    wanted = {"x": x, "weights": weights}.get(leaf, module.down_proj_bias).requires_grad_()
    results = module(x, ids, weights), eagerly(module, x, ids, weights)
    assert_close(*(torch.autograd.grad(y.sum(), wanted) for y in results))
    assert len(calls) == 1


def test_autocast_int8_and_narrow_ids(calls):
    module, (x, ids, weights) = experts_of("gpt_oss"), choices("cpu", dtype=torch.float32)
    with torch.no_grad():
        exact = eagerly(module, x, ids, weights)
        with torch.autocast("cpu", torch.bfloat16):
            results = [module(x, ids.byte(), weights)]
        results.append(ckreg.torch.quantize_experts(module)(x, ids.int(), weights))
    assert len(calls) == 2
    for y in results:
        assert y.dtype == torch.float32 and 1e-4 < relative_error(y, exact) < 0.02


@pytest.mark.parametrize("name", ["silu", "quick_gelu"])
def test_torch_compile_takes_it_until_a_gradient_is_needed(calls, name):
    torch.compiler.reset()
    module = experts_module("cpu", activation=name, has_bias=True)
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_like_eager(module, compiled, torch.float64)
    assert compiled(*choices("cpu")).requires_grad
    assert len(calls) == 1


@pytest.mark.parametrize("listed", ["wmma_fixed_nk", "wmma_fixed_nk, vendor"])
def test_a_catalog_without_the_layers_kernels_keeps_the_parts(monkeypatch, write, calls, listed):
    torch.compiler.reset()
    factory = ckreg.Factory(catalog=write(f"instances: [{listed}]"))
    for home in "ckreg", "ckreg._api":
        monkeypatch.setattr(f"{home}.default_factory", lambda: factory)
    module = experts_of("mixtral")
    for ours in module, torch.compile(module, fullgraph=True, backend="aot_eager"):
        assert_like_eager(module, ours)
    assert not calls


def test_a_models_own_gate_compiles():
    torch.compiler.reset()
    module = experts_of("gpt_oss")
    assert_like_eager(module, torch.compile(module, fullgraph=True, backend="aot_eager"))


@pytest.mark.parametrize("strict", [False, True])
def test_a_graph_exported_for_inference_still_trains(strict):
    module, (x, ids, weights) = experts_module("cpu"), choices("cpu")
    with torch.no_grad():
        exported = torch.export.export(module, (x.detach(), ids, weights.detach()), strict=strict)
    results = exported.module()(x, ids, weights), eagerly(module, x, ids, weights)
    assert_close(*(torch.autograd.grad(y.sum(), x) for y in results))


def test_the_profiler_names_it():
    with torch.profiler.profile() as profile:
        assert_like_eager(experts_of("gpt_oss"))
    assert "ckreg::expert_layer" in {event.name for event in profile.events()}
