"""Models with quantized weights, against the same weights expanded."""

import copy
import inspect
import json
import pickle
import shutil
import subprocess
import sys

import pytest
from support import ROOT

import ckreg

torch = pytest.importorskip("torch", reason="needs torch")
transformers = pytest.importorskip("transformers", reason="needs transformers")

from safetensors.torch import load_file, save_file  # noqa: E402
from test_torch_experts import (  # noqa: E402
    choices,
    eagerly,
    experts_module,
    relative_error,
    small_model,
)
from test_torch_int8_state import adapt, assert_same, median_error  # noqa: E402
from torch.testing import assert_close  # noqa: E402

from ckreg.torch import convert, dequantize_experts, quantize_experts  # noqa: E402

FORMATS = {
    "int8": {"format": "int8"},
    "fp8": {"format": "fp8"},
    "mxfp4": {"format": "mxfp4"},
    "int4": {"format": "int4", "block": (1, 32), "zeros": True},
}
each_format = pytest.mark.parametrize("options", FORMATS.values(), ids=FORMATS)
# Each format once, with both layouts of the experts among them.
each_pair = pytest.mark.parametrize(
    ("name", "format"),
    [("gpt_oss", "int8"), ("qwen3_moe", "fp8"), ("gpt_oss", "mxfp4"), ("mixtral", "int4")],
)
ROUNDED = 2**-6  # tokens are rounded to bfloat16 before each product, and after it
FIXTURE = ROOT / "tests/fixtures/quantized-v1"


def expanded(model):
    return dequantize_experts(copy.deepcopy(model))


def tied_model(name, device="cpu"):
    model, tokens = small_model(name, device)
    model.config.tie_word_embeddings = True
    return type(model)(model.config).to(device).eval(), tokens


@each_format
@pytest.mark.parametrize("flags", [{}, {"is_transposed": True, "has_bias": True}], ids=["nk", "kn"])
def test_experts_mean_what_quantize_gives(device, monkeypatch, options, flags):
    floats = experts_module(device, dtype=torch.float32, **flags)
    module = quantize_experts(copy.deepcopy(floats), **options)
    plain, as_nk = expanded(module), lambda w: w.mT if flags else w
    assert type(plain) is type(floats) and plain.state_dict().keys() == floats.state_dict().keys()
    for name in "gate_up_proj", "down_proj":
        meaning = ckreg.quantize(as_nk(getattr(floats, name)), **options).dequantize()
        assert torch.equal(as_nk(getattr(plain, name)), meaning)

    x, ids, weights = choices(device, 40, range(-1, 6), torch.float32)
    ours, theirs = module(x, ids, weights), eagerly(plain, x, ids, weights)
    assert relative_error(ours, theirs) < ROUNDED
    gradients = (torch.autograd.grad(y.sum(), [x, weights]) for y in (ours, theirs))
    assert max(map(relative_error, *gradients)) < ROUNDED
    monkeypatch.setattr("ckreg.torch._experts.run", None)  # so it is one call of the layer
    with torch.no_grad():
        assert relative_error(module(x, ids, weights), theirs) < ROUNDED


@pytest.mark.parametrize("activations", ["fp8", "int8"])
def test_tokens_are_rounded_only_if_asked(device, monkeypatch, activations):
    seen, real = [], ckreg.expert_layer
    monkeypatch.setattr(
        ckreg, "expert_layer", lambda *a, **k: seen.append(k["activations"]) or real(*a, **k)
    )
    module, inputs = (
        experts_module(device, dtype=torch.bfloat16),
        choices(device, dtype=torch.bfloat16),
    )
    with torch.no_grad():
        exact = quantize_experts(module, activations)(*inputs)
        assert (
            relative_error(quantize_experts(module, activations, activations)(*inputs), exact) < 0.1
        )
    assert seen == [None, activations]


@each_format
def test_a_linear_layer_and_its_derivatives(device, monkeypatch, options):
    monkeypatch.setattr("ckreg.torch._product._TILE", 1)
    torch.manual_seed(0)
    layer = convert(torch.nn.Linear(300, 130, device=device), **options)
    plain, x = expanded(layer), torch.randn(2, 3, 300, device=device, requires_grad=True)
    assert torch.equal(layer.weight, plain.weight) and type(plain) is torch.nn.Linear
    assert repr(layer.weight[1]) == repr(plain.weight.data[1])
    assert layer.weight.tolist() == layer.weight.cpu().numpy().tolist() == plain.weight.tolist()
    widths, real = [], ckreg.Quantized.dequantize
    monkeypatch.setattr(
        ckreg.Quantized, "dequantize", lambda q: widths.append(q.shape[1]) or real(q)
    )

    def derivatives(f):
        first, bias = torch.autograd.grad(f(x).square().sum(), [x, f.bias], create_graph=True)
        second = torch.autograd.grad(first.square().sum(), x)[0]
        return (
            f(x),
            f(x[0, 0]),
            first,
            bias,
            second,
            torch.vmap(f)(x),
            *torch.func.jvp(f, (x,), (x,)),
        )

    for ours, theirs in zip(derivatives(layer), derivatives(plain), strict=True):
        assert ours.shape == theirs.shape and relative_error(ours, theirs) < ROUNDED
    assert set(widths) == {128, 44}
    assert layer(x[:0]).shape == (0, 3, 130)


@pytest.mark.parametrize("format", ["fp8", "int4"])
def test_experts_under_a_transform(format):
    module = quantize_experts(experts_module("cpu", dtype=torch.float32, has_bias=True), format)
    plain, (x, ids, weights) = expanded(module), choices("cpu", 3, dtype=torch.float32)
    for transform in torch.func.jacrev, torch.func.jacfwd:
        ours, theirs = (
            transform(
                lambda x, bias, m=m: torch.func.functional_call(
                    m, {"down_proj_bias": bias}, (x, ids, weights)
                ),
                (0, 1),
            )(x, m.down_proj_bias)
            for m in (module, plain)
        )
        assert max(map(relative_error, ours, theirs)) < ROUNDED


@each_pair
def test_convert(device, name, format):
    model, tokens = tied_model(name, device)
    before = copy.deepcopy(model.state_dict())
    assert convert(model, **FORMATS[format]) is model
    model.tie_weights()
    after = model.state_dict()
    exact = {key for key in before if key in after and torch.equal(before[key], after[key])}
    assert {k for k in before if k not in exact} == {
        k for k in before if k.endswith(("_proj", "_proj.weight", "lm_head.weight"))
    }
    assert "lm_head.weight" not in after
    with torch.no_grad():
        assert median_error(model(tokens).logits, expanded(model)(tokens).logits) < ROUNDED


def test_convert_without_a_format_changes_no_weight_and_trains():
    plain, tokens = small_model("gpt_oss", "cpu")
    plain.set_experts_implementation("eager")
    model = convert(copy.deepcopy(plain))
    assert_same(model, plain.state_dict())
    with torch.profiler.profile() as profile:
        losses = [each(tokens, labels=tokens).loss for each in (model, plain)]
    assert sum(event.name == "ckreg::contract" for event in profile.events()) == 9
    assert_close(
        *(
            torch.autograd.grad(y, list(m.parameters()))
            for y, m in zip(losses, (model, plain), strict=True)
        )
    )


def test_a_router_that_is_a_linear_layer_stays_exact():
    layers = {name: torch.nn.Linear(8, 4) for name in ("gate", "router", "gate_proj")}
    model = convert(torch.nn.ModuleDict(layers | {"odd": torch.nn.Linear(7, 4)}), "int4")
    assert [key for key in model.state_dict() if "codes" in key] == ["gate_proj.weight_codes"]


def test_a_layer_that_accelerate_has_hooked_is_not_expanded(monkeypatch):
    hooks = pytest.importorskip("accelerate.hooks", reason="needs accelerate")
    layer, x = hooks.add_hook_to_module(torch.nn.Linear(8, 4), hooks.ModelHook()), torch.randn(8)
    expected = layer(x)
    monkeypatch.setattr(ckreg.Quantized, "dequantize", None)
    assert relative_error(convert(layer, "int8")(x), expected) < ROUNDED


@each_pair
def test_casts_moves_and_copies_keep_every_bit(device, name, format):
    model, tokens = small_model(name, "cpu")
    convert(model.bfloat16(), **FORMATS[format])
    held = {
        k: x
        for k, x in copy.deepcopy(model.state_dict()).items()
        if "_scale" in k or x.itemsize == 1
    }
    with torch.no_grad():
        model(tokens)
        logits = model.to(device)(tokens := tokens.to(device)).logits
        for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
            assert torch.equal(twin(tokens).logits, logits)
        for cast in model.half, model.double, lambda: model.to(torch.float32):
            state = cast().state_dict()
            assert_close({key: state[key].cpu() for key in held}, held, rtol=0, atol=0)
            assert model.lm_head.weight.dtype == model.dtype == model(tokens).logits.dtype
            assert {p.dtype for p in expanded(model).parameters()} == {model.dtype}


@each_pair
def test_state_dicts(name, format):
    floats, tokens = small_model(name, "cpu")
    codes = convert(copy.deepcopy(floats), **FORMATS[format])
    for state in codes.state_dict(), floats.state_dict():
        for assign in False, True:
            model = copy.deepcopy(codes)
            for x in model.state_dict().values():
                x.zero_()
            model(tokens)
            model.load_state_dict(state, assign=assign)
            assert_same(model, codes.state_dict())
            assert torch.equal(model(tokens).logits, codes(tokens).logits)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"format": "mxfp4"}, "not of this model's"), (FORMATS["int4"], "agree on zeros")],
)
def test_another_formats_state_dict_is_refused(options, message):
    kinds = options, {"format": "int4", "block": (1, 32)}
    first, second = (convert(torch.nn.Linear(64, 2), **each) for each in kinds)
    for model, other in (first, second), (second, first):
        with pytest.raises(ckreg.ArgumentError, match=message):
            model.load_state_dict(other.state_dict(), strict=False)


def test_a_call_follows_tensors_that_were_replaced():
    layer, x = convert(torch.nn.Linear(64, 2, bias=False), "int4"), torch.randn(64)
    y = layer(x)
    layer.weight_scale = 2 * layer.weight_scale
    assert torch.equal(layer(x), 2 * y)
    layer.weight_codes.data = layer.weight_codes.flip(0)
    layer.weight_scale.data = layer.weight_scale.flip(0)
    assert torch.equal(layer(x), 2 * y.flip(0))
    layer.weight_scale.untyped_storage().resize_(0)
    with pytest.raises(ckreg.ArgumentError):
        layer(x)


@each_pair
@torch.no_grad()
def test_save_pretrained_then_from_pretrained(device, name, format, tmp_path):
    model, tokens = tied_model(name, device)
    floats = {key: x.clone() for key, x in model.state_dict().items()}
    convert(model, activations="int8", **FORMATS[format]).save_pretrained(
        tmp_path, max_shard_size="20KB"
    )
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values())
    assert_same(loaded.to(device), model.state_dict())
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)
    assert loaded.model.layers[0].mlp.experts._activations == "int8"
    assert_same(
        transformers.AutoModel.from_pretrained(tmp_path).to(device), model.model.state_dict()
    )

    # What is saved as floats needs no ckreg.
    model.save_pretrained(tmp_path / "given", state_dict=floats)
    dequantize_experts(loaded).save_pretrained(tmp_path / "expanded")
    for folder in "given", "expanded":
        assert "ckreg" not in (tmp_path / folder / "config.json").read_text()
    assert_same(type(model).from_pretrained(tmp_path / "expanded").to(device), loaded.state_dict())


def test_the_first_saved_form_loads(tmp_path):
    """It has a weight in each format."""
    model, saved = (
        transformers.AutoModelForCausalLM.from_pretrained(FIXTURE),
        load_file(FIXTURE / "run.safetensors"),
    )
    assert_same(model, load_file(FIXTURE / "model.safetensors"))
    assert median_error(model(saved["tokens"]).logits, saved["logits"]) < ROUNDED
    model.save_pretrained(tmp_path)
    then, now = (json.loads((folder / "config.json").read_text()) for folder in (FIXTURE, tmp_path))
    assert now["quantization_config"] == then["quantization_config"]


def test_a_checkpoint_that_cannot_be_run_is_refused(tmp_path):
    load = transformers.AutoModelForCausalLM.from_pretrained
    with pytest.raises(ckreg.ArgumentError, match='only "ckreg" runs'):
        load(FIXTURE, experts_implementation="eager")

    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    state = load_file(FIXTURE / "model.safetensors")
    del state["lm_head.weight_scale"]
    save_file(state, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(ckreg.ArgumentError, match=r"lacks a tensor of lm_head\.weight"):
        load(tmp_path)

    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(ckreg.ArgumentError, match="upgrade ckreg"):
        load(tmp_path)


def test_in_a_process_that_has_not_registered(tmp_path):
    module = quantize_experts(small_model("qwen3_moe", "cpu")[0])
    torch.save(module, tmp_path / "model.pt")
    program = f"""
import pytest, torch, transformers
with pytest.raises(ValueError, match="ckreg"):
    transformers.AutoModelForCausalLM.from_pretrained({str(FIXTURE)!r})
torch.load({str(tmp_path / "model.pt")!r}, weights_only=False)(torch.tensor([[1]]))
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@each_pair
def test_lora_trains_and_merges(name, format):
    model, tokens = small_model(name, "cpu")
    convert(model, **FORMATS[format])
    targets = {
        "target_modules": ["v_proj"],
        "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
    }
    bare, plain, results = model(tokens).logits, expanded(model), []
    for base in model, plain:
        torch.manual_seed(1)
        adapted = adapt(base, lora_alpha=2, **targets)
        output = adapted(tokens, labels=tokens)
        trained = [p for p in adapted.parameters() if p.requires_grad]
        results.append((adapted, output.logits, torch.autograd.grad(output.loss, trained)))
    (ours, logits, gradients), (theirs, expected, exact) = results
    assert median_error(logits, expected) < ROUNDED < median_error(logits, bare) / 4
    assert len(gradients) == 12 and max(map(relative_error, gradients, exact)) < 4 * ROUNDED
    with ours.disable_adapter():
        assert median_error(ours(tokens).logits, bare) < ROUNDED
    with torch.no_grad():
        assert median_error(pickle.loads(pickle.dumps(ours))(tokens).logits, expected) < ROUNDED
    assert_same(dequantize_experts(ours.merge_and_unload()), theirs.merge_and_unload().state_dict())


def test_an_adapter_that_came_first_is_kept_and_saved(tmp_path):
    model, tokens = small_model("qwen3_moe", "cpu")
    fresh, adapted = convert(copy.deepcopy(model), "int8"), adapt(model)
    logits = adapted(tokens).logits
    assert median_error(convert(adapted, "int8")(tokens).logits, logits) < 0.03
    adapted.save_pretrained(tmp_path)
    fresh.load_adapter(tmp_path)
    assert_close(fresh(tokens).logits, adapted(tokens).logits)


@torch.no_grad()
def test_compiled_with_a_static_cache(device):
    torch.compiler.reset()
    model, tokens = small_model("qwen3_moe", device)
    convert(model.model, "int4")
    convert(model)  # the head stays in floats
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    cache = {name: transformers.StaticCache(model.config, max_cache_len=16)}
    step = torch.compile(model, fullgraph=True, backend="aot_eager")
    expected = model(tokens).logits
    model(tokens[:, :6], **cache)
    for at, stance in (6, "default"), (7, "default"), (8, "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            logits = step(tokens[:, at : at + 1], **cache).logits
        assert median_error(logits[:, 0], expected[:, at]) < ROUNDED


def test_compiled_training_through_quantized_weights(device):
    torch.compiler.reset()
    module = quantize_experts(experts_module(device, dtype=torch.float32, has_bias=True), "int4")
    x, ids, weights = choices(device, dtype=torch.float32)
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    ours, theirs = (
        torch.autograd.grad(each(x, ids, weights).sum(), [x, each.down_proj_bias])
        for each in (compiled, expanded(module))
    )
    assert max(map(relative_error, ours, theirs)) < ROUNDED


def test_compiled_code_may_read_a_weight():
    torch.compiler.reset()
    layer, x = convert(torch.nn.Linear(8, 4), "int4"), torch.randn(8)
    read = torch.compile(lambda x: layer.weight @ x, fullgraph=True, backend="aot_eager")
    assert_close(read(x), expanded(layer).weight @ x)


@pytest.mark.gpu
@each_format
@torch.no_grad()
def test_in_a_cuda_graph(options):
    module = quantize_experts(experts_module("cuda", dtype=torch.bfloat16), **options)
    layer = convert(torch.nn.Linear(16, 8, device="cuda", dtype=torch.bfloat16), **options)
    x, ids, weights = choices("cuda", dtype=torch.bfloat16)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        layer(module(x, ids, weights))
    with torch.cuda.graph(graph, stream=stream):
        captured = layer(module(x, ids, weights))
    ids.copy_(torch.randint_like(ids, 3))
    graph.replay()
    assert torch.equal(captured, layer(module(x, ids, weights)))


def test_mistakes_change_nothing():
    module, layer = experts_module("cpu"), convert(torch.nn.Linear(4, 2), "int8")
    odd, wide, int4 = (experts_module("cpu") for _ in range(3))
    quantize_experts(int4, "int4")
    odd.down_proj = torch.nn.Parameter(odd.down_proj[..., 1:])
    for call, message in [
        (lambda: quantize_experts(module, "int3"), "int3"),
        (lambda: quantize_experts(module, "int4", block=(1, 48)), "48"),
        (lambda: quantize_experts(module, "int4", block=(1, 16)), "a model in int4"),  # a whole row
        (lambda: quantize_experts(int4, "int4", zeros=True), "int4 already"),
        (lambda: quantize_experts(convert(wide, "fp8"), "fp8", block=(1, 128)), "fp8 already"),
        (lambda: quantize_experts(module, "fp8", "int4"), "activations is 'int4'"),
        (lambda: quantize_experts(odd, "int4"), "down_proj of Experts has 23 inputs"),
        (lambda: quantize_experts(quantize_experts(experts_module("cpu")), "fp8"), "int8 already"),
        (lambda: convert(module, activations="fp8"), "need a format"),
        (lambda: convert(torch.nn.ReLU()), "no experts and no linear layers"),
        (lambda: convert("a name"), "model is a str"),
        (lambda: convert(torch.nn.Linear(2, 2, device="meta"), "int8"), "on meta"),
        (lambda: layer(torch.ones(3)), r"expected \[...,4\]"),
        (lambda: layer(torch.ones(4, dtype=torch.int8)), "expected floating point"),
        (lambda: layer.weight.data.add_(1), "call dequantize_experts first"),
        (lambda: layer.weight[0].zero_(), "call dequantize_experts first"),
        (lambda: setattr(layer.weight, "data", torch.ones(2, 4)), "call dequantize_experts first"),
        (
            lambda: setattr(layer, "weight", torch.nn.Parameter(torch.ones(2, 4))),
            "dequantize_experts",
        ),
    ]:
        with pytest.raises(ckreg.ArgumentError, match=message):
            call()
    assert module.gate_up_proj.dtype == odd.gate_up_proj.dtype == torch.float64
