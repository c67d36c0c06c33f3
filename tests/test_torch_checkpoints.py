"""Checkpoints that other libraries have quantized, against those libraries' own expansion."""

import json
import re
from types import SimpleNamespace

import pytest

import ckreg

torch = pytest.importorskip("torch", reason="needs torch")
transformers = pytest.importorskip("transformers", reason="needs transformers")

from safetensors.torch import load_file, save_file  # noqa: E402
from test_torch_experts import MODELS, SIZES  # noqa: E402
from test_torch_int8_state import assert_same, median_error  # noqa: E402
from test_torch_quantized import ROUNDED, expanded  # noqa: E402
from transformers.integrations.finegrained_fp8 import Fp8Quantize  # noqa: E402

from ckreg.torch import from_awq, from_gptq  # noqa: E402

load = transformers.AutoModelForCausalLM.from_pretrained
WIDE = {"hidden_size": 256, "intermediate_size": 128, "head_dim": 64, "num_hidden_layers": 1}
OTHERS = {
    "qwen3_moe": {"num_experts": 11, "moe_intermediate_size": 128},
    "deepseek_v3": {
        "num_hidden_layers": 2,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 128,
        **dict.fromkeys(["q_lora_rank", "kv_lora_rank"], 128),
        **dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"], 64),
        "n_routed_experts": 4,
        "n_group": 1,
        "topk_group": 1,
    },
}
TOKENS = torch.arange(18).view(2, 9)


def write(folder, name, method, quantize, stacked=False, **sizes):
    """A small model, with `quantize(key, weight)` in the place of each tensor that it takes."""
    pytest.importorskip("transformers", "5.27")
    pytest.importorskip("accelerate", reason="transformers needs accelerate for these")
    torch.manual_seed(0)
    sizes = SIZES | WIDE | (MODELS | OTHERS)[name] | sizes
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(name, **sizes)
    )
    for key, parameter in model.named_parameters():
        if ".mlp." in key:
            torch.nn.init.normal_(parameter, std=0.1)
    model.save_pretrained(folder, save_original_format=not stacked)
    state = {}
    for key, x in load_file(folder / "model.safetensors").items():
        is_weight = re.search(r"(_proj|_proj\.weight|\.w[123]\.weight)$", key)
        state |= (is_weight and quantize(key, x)) or {key: x}
    save_file(
        {k: x.contiguous() for k, x in state.items()},
        folder / "model.safetensors",
        {"format": "pt"},
    )
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": method}
    (folder / "config.json").write_text(json.dumps(config))
    return state


def experts_bytes(state):
    return sum(x.nbytes for key, x in state.items() if ".experts." in key and "shape" not in key)


@torch.no_grad()
def assert_runs_as_stored(folder, device, reference, growth=1.0, error=ROUNDED):
    model, report = load(folder, experts_implementation="ckreg", output_loading_info=True)
    assert not any(report.values())
    stored = experts_bytes(load_file(folder / "model.safetensors"))
    assert experts_bytes(model.state_dict()) <= growth * stored
    assert_same(expanded(model), reference.state_dict())
    logits = model.to(device)(TOKENS.to(device)).logits
    assert median_error(logits.cpu(), reference(TOKENS).logits) < error

    model.save_pretrained(folder / "again")
    assert torch.equal(load(folder / "again").to(device)(TOKENS.to(device)).logits, logits)
    return model


def fp8(**options):
    config = transformers.FineGrainedFP8Config(**options)
    step = Fp8Quantize(SimpleNamespace(quantization_config=config))
    return config.to_dict(), lambda key, x: step.convert({key: x})


def fp8_expanded(folder):
    return load(folder, quantization_config=transformers.FineGrainedFP8Config(dequantize=True))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3_moe", {}),
        ("deepseek_v3", {"scale_fmt": "ue8m0"}),
        ("mixtral", {"weight_block_size": None, "activation_scheme": "static"}),
    ],
)
def test_fp8(device, tmp_path, name, options):
    write(tmp_path, name, *fp8(**options))
    is_dynamic = name != "mixtral"
    error = 0.1 if is_dynamic else ROUNDED  # fp8 tokens have three bits after the point
    model = assert_runs_as_stored(tmp_path, device, fp8_expanded(tmp_path), 1.001, error)
    layer = model.model.layers[-1]
    assert layer.mlp.experts._activations == ("fp8" if is_dynamic else None)
    assert layer.self_attn.o_proj.weight_codes.itemsize == 1


def test_fp8_experts_that_are_stored_stacked(tmp_path):
    write(tmp_path / "apart", "qwen3_moe", *fp8())
    write(tmp_path, "qwen3_moe", *fp8(), stacked=True)
    assert_runs_as_stored(tmp_path, "cpu", fp8_expanded(tmp_path / "apart"), error=0.1)


def test_fp8_whose_gate_ends_within_a_block(tmp_path):
    (method, quantize), floats = fp8(), {}

    def padded(key, x):
        whole = torch.nn.functional.pad(x, (0, -x.shape[1] % 128, 0, -x.shape[0] % 128))
        (_, codes), (scale_key, scales) = quantize(key, whole).items()
        codes = codes[: x.shape[0], : x.shape[1]]
        floats[key] = codes.float() * scales.kron(torch.ones(128, 128))[: len(x), : x.shape[1]]
        return {key: codes, scale_key: scales}

    write(tmp_path, "qwen3_moe", method, padded, moe_intermediate_size=192)
    write(
        tmp_path / "floats",
        "qwen3_moe",
        None,
        lambda k, _: {k: floats[k]},
        moe_intermediate_size=192,
    )
    assert_runs_as_stored(tmp_path, "cpu", load(tmp_path / "floats"), 1.03, 0.1)


def test_fp8_in_other_blocks_is_expanded_with_a_warning(tmp_path):
    write(tmp_path, "mixtral", *fp8(weight_block_size=(1, 32)))
    with pytest.warns(UserWarning, match="no format for these experts"):
        model = load(tmp_path, experts_implementation="ckreg")
    assert_same(model, fp8_expanded(tmp_path).state_dict())


def test_fp8_without_its_scales_is_refused(tmp_path):
    method, quantize = fp8()
    write(tmp_path, "mixtral", method, lambda key, x: {key: quantize(key, x)[key]})
    with pytest.raises(RuntimeError, match="conversion"):
        load(tmp_path, experts_implementation="ckreg")


def mx(x):
    formats = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor", reason="needs torchao")
    scales, codes = formats.to_mx(x.contiguous(), torch.float4_e2m1fn_x2, 32)
    return codes.view(torch.uint8), scales.view(torch.uint8).view(*x.shape[:-1], -1)


def test_mxfp4(device, tmp_path):
    def quantize(key, x):
        if ".experts." in key:
            codes, scales = mx(x.mT)
            return {f"{key}_blocks": codes.unflatten(-1, (-1, 16)), f"{key}_scales": scales}

    write(tmp_path, "gpt_oss", {"quant_method": "mxfp4"}, quantize, hidden_size=160)
    expanding = transformers.Mxfp4Config(dequantize=True)
    assert_runs_as_stored(tmp_path, device, load(tmp_path, quantization_config=expanding))


def test_fp4_experts_in_an_fp8_checkpoint(tmp_path):
    method, usual = fp8(activation_scheme="static")

    def quantize(key, x):
        if ".experts." not in key:
            return usual(key, x)
        codes, scales = mx(x)
        return {key: codes.view(torch.int8), f"{key}_scale_inv": scales.view(torch.float8_e8m0fnu)}

    write(tmp_path, "mixtral", method, quantize)
    assert_runs_as_stored(tmp_path, "cpu", fp8_expanded(tmp_path))


@pytest.mark.parametrize(
    ("weights", "growth"),
    [
        ({"strategy": "group", "group_size": 32}, 1),
        ({"strategy": "group", "group_size": 128, "symmetric": False}, 1.01),
        ({"strategy": "channel"}, 1.03),
    ],
    ids=["32", "zeros", "channel"],
)
def test_compressed_tensors_int4(device, tmp_path, weights, growth):
    pytest.importorskip("compressed_tensors", reason="needs compressed-tensors")
    from compressed_tensors import quantization as library
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = library.QuantizationScheme(targets=["Linear"], weights={"num_bits": 4, **weights})
    method = library.QuantizationConfig(
        config_groups={"all": scheme},
        format="pack-quantized",
        quantization_status="compressed",
        ignore=["lm_head"],
    ).model_dump(mode="json")
    compressor, floats = BaseCompressor.get_value_from_registry("pack-quantized"), {}

    def quantize(key, x):
        floats[key] = x
        if "layers.1.mlp" in key:  # one that the recipe left out
            return None
        groups = x.unflatten(1, (-1, weights.get("group_size", x.shape[1])))
        scale, zero = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights)
        state = {"weight": x, "weight_scale": scale, "weight_zero_point": zero}
        state = compressor.compress(state, scheme)
        floats[key] = compressor.decompress(state, scheme)["weight"]
        return {key.removesuffix("weight") + name: x for name, x in state.items()}

    write(tmp_path, "qwen3_moe", method, quantize, num_hidden_layers=2)
    write(tmp_path / "floats", "qwen3_moe", None, lambda k, _: {k: floats[k]}, num_hidden_layers=2)
    assert_runs_as_stored(tmp_path, device, load(tmp_path / "floats"), growth)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there transformers has kernels of its own")
def test_transformers_still_expands_when_ckreg_is_not_chosen_or_that_is_asked(tmp_path):
    write(tmp_path, "mixtral", *fp8())
    floats = fp8_expanded(tmp_path).state_dict()
    expanding = {"quantization_config": transformers.FineGrainedFP8Config(dequantize=True)}
    for implementation, options in (None, {}), ("eager", {}), ("ckreg", expanding):
        assert_same(load(tmp_path, experts_implementation=implementation, **options), floats)


def words(codes, order=range(8)):
    """Eight codes of the last axis to each, from the lowest bits up."""
    eights = codes.long().unflatten(-1, (-1, 8))
    return sum(eights[..., column] << 4 * place for place, column in enumerate(order)).int()


@pytest.mark.parametrize("group", [32, 128, 96, 256, -1])
def test_gptq_and_awq(device, group):
    torch.manual_seed(0)
    k, n = 352, 16
    g_idx = torch.arange(k, device=device) // (k if group < 0 else group)
    codes, zeros = (torch.randint(16, (2, rows, n), device=device) for rows in (k, g_idx[-1] + 1))
    scales, awq = torch.rand(zeros.shape, device=device).half(), [0, 2, 4, 6, 1, 3, 5, 7]
    for q in (
        from_gptq(words(codes.mT).mT, scales, words((zeros - 1) % 16), g_idx, group_size=group),
        from_gptq(words(codes.mT).mT, scales, words(zeros), group_size=group, v2=True),
        from_awq(words(codes, awq), scales, words(zeros, awq), group_size=group),
    ):
        assert torch.equal(q.dequantize().mT, (codes - zeros[:, g_idx]) * scales[:, g_idx].float())
        assert q.values.is_contiguous()


def test_packings_that_ckreg_cannot_take():
    qweight, qzeros = (torch.zeros(shape, dtype=torch.int32) for shape in [(12, 8), (2, 1)])
    scales, scattered = torch.ones(2, 8), torch.arange(96) % 2
    for call, message in [
        (lambda: from_gptq(qweight, scales, qzeros, scattered, group_size=64), "desc_act"),
        (lambda: from_gptq(qweight, scales, qzeros, group_size=48), "multiple of 32"),
        (lambda: from_gptq(qweight, scales, qzeros, group_size=32), r"expected \[3, 8\]"),
        (lambda: from_gptq(qweight, scales, qzeros, group_size=0), "positive"),
        (lambda: from_awq(qweight, scales, qzeros, group_size=64), "scales has shape"),
        (lambda: from_awq(scales, scales, qzeros, group_size=64), "qweight must be"),
    ]:
        with pytest.raises(ckreg.ArgumentError, match=message):
            call()
