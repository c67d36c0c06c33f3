"""What saving, loading, casting and other libraries do to int8 experts."""

import copy
import json
import pickle

import pytest
from support import ROOT

import ckreg

torch = pytest.importorskip("torch", reason="needs torch")
transformers = pytest.importorskip("transformers", reason="needs transformers")

from safetensors.torch import load_file, save_file  # noqa: E402
from test_torch_experts import choices, experts_module, relative_error, small_model  # noqa: E402
from torch.testing import assert_close  # noqa: E402

from ckreg.torch import quantize_experts  # noqa: E402

both_layouts = pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])


def scrambled(name):
    """An int8 model that has none of small_model's weights or scales."""
    model, _ = small_model(name, "cpu")
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    return quantize_experts(model)


def median_error(logits, expected):
    """A token near a tie may go to another expert."""
    return ((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).median().item()


def assert_same(model, state):
    assert_close(model.state_dict(), state, rtol=0, atol=0)


@both_layouts
def test_state_dicts_of_the_first_release_load_whole(monkeypatch, name):
    saved, model = torch.load(ROOT / f"tests/fixtures/int8-v1-{name}.pt"), scrambled(name)
    model.load_state_dict(saved["state"])
    assert_same(model, saved["state"])
    with torch.no_grad():
        assert median_error(model(saved["tokens"]).logits, saved["logits"]) < 2**-7
        # That release rounded the routing weights, and each part's result.
        monkeypatch.setattr("ckreg.torch._layer.run", lambda *_: None)
        for layer in model.model.layers:
            layer.mlp.experts.register_forward_pre_hook(lambda _, a: (*a[:2], a[2].bfloat16()))
        assert relative_error(model(saved["tokens"]).logits, saved["logits"]) < 2**-8


@both_layouts
@pytest.mark.parametrize("options", [{}, {"strict": False}, {"assign": True}], ids=str)
def test_float_weights_are_quantized_as_they_load(name, options):
    original, _ = small_model(name, "cpu")
    floats = copy.deepcopy(original.state_dict())
    codes, model = quantize_experts(original).state_dict(), scrambled(name)
    cast_codes = {key: x.float() for key, x in codes.items()}
    for state in floats, model.state_dict() | floats, cast_codes:
        loading, before = copy.deepcopy(model), dict(state)
        assert loading.load_state_dict(state, **options) == ([], [])
        assert_same(loading, codes)
        assert_close(state, before, rtol=0, atol=0)


def test_a_pickled_model_still_quantizes_what_it_loads():
    original, _ = small_model("qwen3_moe", "cpu")
    model = pickle.loads(pickle.dumps(scrambled("qwen3_moe")))
    model.load_state_dict(original.state_dict())
    assert_same(model, quantize_experts(original).state_dict())


def test_codes_without_their_meaning_are_refused():
    module, inputs = quantize_experts(experts_module("cpu")), choices("cpu")
    cast, bare, shifted = (copy.deepcopy(module) for _ in range(3))
    cast.gate_up_proj.data = cast.gate_up_proj.double()
    del bare.down_proj_scale
    torch.nn.utils.parametrize.register_parametrization(shifted, "down_proj", torch.nn.ReLU())
    for call, message in [
        (lambda: cast(*inputs), "has the scales of int8 weights, but is torch.float64"),
        (lambda: bare(*inputs), "has no buffer down_proj_scale"),
        (lambda: shifted(*inputs), "a parametrization cannot change"),
    ]:
        with pytest.raises(ckreg.ArgumentTypeError, match=message):
            call()


def adapt(model, **targets):
    peft = pytest.importorskip("peft", reason="needs peft")
    targets = targets or {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    options = {"r": 4, "init_lora_weights": False, "target_modules": []} | targets
    return peft.get_peft_model(model, peft.LoraConfig(**options))


@both_layouts
def test_lora_applies_and_trains_on_float_experts(name):
    model, tokens = small_model(name, "cpu")
    plain, adapted, results = model(tokens).logits, adapt(model), []
    for implementation in "ckreg", "eager":
        model.set_experts_implementation(implementation)
        output = adapted(tokens, labels=tokens)
        trained = [p for p in adapted.parameters() if p.requires_grad]
        results.append((output.logits, torch.autograd.grad(output.loss, trained)))
    assert relative_error(output.logits, plain) > 0.1
    assert_close(*results, rtol=1e-4, atol=1e-5)


def test_lora_beside_int8_experts_is_saved(tmp_path):
    model, tokens = small_model("qwen3_moe", "cpu")
    fresh = copy.deepcopy(quantize_experts(model))
    adapted = adapt(model, target_modules=["v_proj"])
    adapted.save_pretrained(tmp_path / "by peft")
    fresh.load_adapter(tmp_path / "by peft")
    with torch.no_grad():
        assert_close(fresh(tokens).logits, adapted(tokens).logits)
    fresh.save_pretrained(tmp_path / "by transformers")
    assert_close(*(load_file(path) for path in tmp_path.glob("*/adapter_model.safetensors")))


@pytest.mark.parametrize("has_run", [False, True])  # its first call wraps every module's weights
def test_a_model_that_compressed_tensors_loaded(has_run, tmp_path):
    pytest.importorskip("compressed_tensors", reason="needs compressed-tensors")
    model, tokens = small_model("qwen3_moe", "cpu")
    model.save_pretrained(tmp_path)
    state = load_file(tmp_path / "model.safetensors")
    for key in [key for key in state if key.endswith("_proj.weight")]:
        state[f"{key}_scale"] = scale = state[key].abs().amax(1, keepdim=True) / 448
        state[key] = (state[key] / scale).to(torch.float8_e4m3fn)
    save_file(state, tmp_path / "model.safetensors", {"format": "pt"})
    weights = {"num_bits": 8, "type": "float", "strategy": "channel"}
    method = {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "ignore": ["lm_head"],
        "config_groups": {"all": {"targets": ["Linear"], "weights": weights}},
    }
    config = model.config.to_dict() | {"quantization_config": method}
    (tmp_path / "config.json").write_text(json.dumps(config))

    loaded, twin = (type(model).from_pretrained(tmp_path) for _ in range(2))
    logits = (loaded if has_run else twin)(tokens).logits
    assert median_error(quantize_experts(loaded)(tokens).logits, logits) < 0.03
    assert loaded.model.layers[0].mlp.experts.down_proj.dtype == torch.int8
