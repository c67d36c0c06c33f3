"""transformers' models, when ExpertParallel holds their experts."""

import copy
import datetime

import pytest

import ckreg

torch = pytest.importorskip("torch", reason="needs torch")
pytest.importorskip("transformers", reason="needs transformers")

from ranks import on_ranks, ranks_on  # noqa: E402
from test_torch_experts import small_model  # noqa: E402
from test_torch_int8_state import adapt, median_error  # noqa: E402
from test_torch_parallel_tools import WHOLE, assert_same, assert_same_gradients  # noqa: E402
from torch import distributed  # noqa: E402
from torch.distributed.checkpoint import state_dict as states  # noqa: E402
from torch.nn.parallel import DistributedDataParallel  # noqa: E402
from torch.testing import assert_close  # noqa: E402

from ckreg.torch import ExpertParallel, dequantize_experts, quantize_experts  # noqa: E402


def shard(model, group=None):
    model = copy.deepcopy(model)
    for layer in model.model.layers:
        layer.mlp.experts = ExpertParallel(layer.mlp.experts, group)
    return model


def save_pretrained_writes_the_whole_model(device, folder):
    for name in "qwen3_moe", "gpt_oss":
        single, _ = small_model(name, device)
        sharded = shard(single)
        sharded.save_pretrained(folder / name, max_shard_size="40KB")
        assert_same(type(single).from_pretrained(folder / name).to(device), single)
        assert_same(sharded, single)


def one_rank_saves_only_what_was_gathered(device, folder):
    single, _ = small_model("qwen3_moe", device)
    group = distributed.new_group()
    sharded = shard(single, group)
    whole = states.get_model_state_dict(sharded, options=WHOLE)
    store = distributed.distributed_c10d._get_process_group_store(group)
    if distributed.get_rank() == 0 and distributed.get_world_size() > 1:
        patience = store.timeout
        store.set_timeout(datetime.timedelta(seconds=1))
        with pytest.raises(ckreg.ArgumentError, match="every rank must call save_pretrained"):
            sharded.save_pretrained(folder)
        store.set_timeout(patience)
        assert not folder.exists()
        sharded.save_pretrained(folder, state_dict=whole)
        assert_same(type(single).from_pretrained(folder).to(device), single)
    distributed.barrier()
    sharded.save_pretrained(folder / "together")
    assert_same(type(single).from_pretrained(folder / "together").to(device), single)


def ddp_trains_with_recomputation(device, folder):
    for use_reentrant in False, True:
        single, tokens = small_model("gpt_oss", device)
        single.set_experts_implementation("eager")
        sharded = shard(single.train())
        sharded.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
        wrapped = DistributedDataParallel(sharded)
        own = tokens.chunk(distributed.get_world_size())[distributed.get_rank()]
        single(tokens, labels=tokens).loss.backward()
        wrapped(own, labels=own).loss.backward()
        assert_same_gradients(single, sharded)


def quantized_experts_are_sharded_before_or_after(device, folder):
    floats, tokens = small_model("gpt_oss", device)
    for options in {}, {"format": "int4", "zeros": True}:
        single = quantize_experts(copy.deepcopy(floats), **options)
        for sharded in shard(single), quantize_experts(shard(floats), **options):
            assert_same(sharded.double().float(), single)
            assert median_error(sharded(tokens).logits, single(tokens).logits) < 2**-7
            for state in floats.state_dict(), shard(floats).state_dict(), single.state_dict():
                for x in sharded.state_dict().values():
                    x.zero_()
                sharded.load_state_dict(state)
                assert_same(DistributedDataParallel(sharded).module, single)
            whole = states.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
            with pytest.raises(ckreg.ArgumentError, match="would be cut to codes"):
                states.set_model_state_dict(sharded, floats.state_dict(), options=whole)
            states.set_model_state_dict(sharded, single.state_dict(), options=whole)
            local = sharded.model.layers[0].mlp.experts.local
            local.load_state_dict(shard(floats).model.layers[0].mlp.experts.local.state_dict())
            assert_close(states.get_model_state_dict(sharded, options=WHOLE), single.state_dict())
        sharded.save_pretrained(folder / "quantized")
        assert_same(type(single).from_pretrained(folder / "quantized").to(device), single)
        assert_same(dequantize_experts(sharded), dequantize_experts(single))


def local_runs_its_own_experts(device, folder):
    single, _ = small_model("qwen3_moe", device)
    single.set_experts_implementation("ckreg")
    whole = single.model.layers[0].mlp.experts
    layer, x = ExpertParallel(whole), torch.randn(5, 32, device=device)
    ids, weights = torch.randint(8, (5, 2), device=device), torch.rand(5, 2, device=device)
    results = layer.local(x, ids, weights), whole(x, ids + layer.share.start, weights)
    assert_close(*results)
    sum(results).sum().backward()
    assert_close(layer.down_proj.grad.to_local(), whole.down_proj.grad[layer.share])


def lora_on_sharded_experts_is_refused(device, folder):
    with pytest.raises(ckreg.ArgumentError, match="which ExpertParallel has sharded"):
        adapt(shard(small_model("qwen3_moe", device)[0]))


CHECKS = [
    save_pretrained_writes_the_whole_model,
    one_rank_saves_only_what_was_gathered,
    ddp_trains_with_recomputation,
    quantized_experts_are_sharded_before_or_after,
    local_runs_its_own_experts,
]


def test_sharded_models(device, tmp_path):
    on_ranks(ranks_on(device), device, tmp_path, *CHECKS)


def test_adapters(tmp_path):
    pytest.importorskip("peft", reason="needs peft")
    on_ranks(1, "cpu", tmp_path, lora_on_sharded_experts_is_refused)
