"""Hugging Face models, given straight to `parallelize`, against the plain model."""

import copy

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from torch.utils.flop_counter import FlopCounterMode

import graphmod as gm
from graphmod.distributed.sharded_tensor import ShardedTensor
from tests.ranks.checks import assert_same_share
from tests.ranks.support import on_ranks
from tests.support import assert_close, latest_regions
from tests.sweeps import some

pytestmark = pytest.mark.usefixtures("float64")

SIZES = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
TOLERANCE = 1e-5  # They compute norms, angles and losses in float32.


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, num_key_value_heads=1, pad_token_id=0, initializer_range=0.3))


def bloom():
    return hf.BloomForCausalLM(hf.BloomConfig(vocab_size=40, hidden_size=16, n_layer=2, n_head=2))


def mixtral():
    experts = {"num_local_experts": 4, "output_router_logits": True, "experts_implementation": "eager"}
    return hf.MixtralForCausalLM(hf.MixtralConfig(**SIZES, num_key_value_heads=2, **experts))


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    return hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=40, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    )


def padded(rows=6, length=7):
    tokens, mask = torch.randint(3, 40, (rows, length)), torch.ones(rows, length, dtype=torch.long)
    mask[1, :3] = 0
    return hf.BatchEncoding(
        {"input_ids": tokens * mask, "attention_mask": mask, "labels": tokens.where(mask > 0, -100)}
    )


def assert_same_step(model, twin, batch):
    (expected := twin(**batch).loss).backward()
    assert_close(model.step(**batch), expected.detach(), TOLERANCE)
    assert_same_share(model, twin, TOLERANCE)


def arithmetic(call):
    with FlopCounterMode(display=False) as counter:
        call()
    return counter.get_total_flops()


@pytest.mark.parametrize("make", some([bloom, mixtral]))
@pytest.mark.long
def test_each_rank_does_half_of_the_arithmetic(make):
    def check():
        net, batch = make(), padded()
        twin = copy.deepcopy(net)
        model = gm.parallelize(net, batch, strategy="data", costs="estimate")
        assert_same_step(model, twin, batch)
        return arithmetic(lambda: model.step(**batch)) / arithmetic(lambda: twin(**batch).loss.backward())

    assert all(0.4 < share < 0.6 for share in on_ranks(2, check, timeout=240))


def test_a_pipeline_trains_takes_other_calls_generates_and_saves(tmp_path):
    def check():
        net, batch = llama(), padded()
        twin = copy.deepcopy(net)
        model = gm.parallelize(net, batch, strategy="pipeline", microbatches=2, costs="estimate")
        assert model.config is net.config and {node.workers for node in model.plan.nodes} == {(0,), (1,)}
        assert_same_step(model, twin, batch)
        assert model._own_executor().latest.streamed
        prompt = {key: each for key, each in padded(4, 5).items() if key != "labels"}
        assert_close(model(**prompt).logits, twin(**prompt).logits, TOLERANCE)
        assert len(latest_regions(model)[0].body.stages) > 1

        model.eval(), twin.eval()
        for options in ({}, {"cache_implementation": "static"}, {"num_beams": 2}, {"do_sample": True}):
            results = []
            for each in (model, twin):
                torch.manual_seed(1)
                results.append(each.generate(**prompt, max_new_tokens=4, return_dict_in_generate=True, **options))
            assert_close(results[0].sequences, results[1].sequences, 0)
        weights = [layer.self_attn.k_proj.weight for layer in net.model.layers]
        assert all(isinstance(each, ShardedTensor) for each in weights)
        model.save_pretrained(tmp_path)
        assert_close(hf.LlamaForCausalLM.from_pretrained(tmp_path).state_dict(), twin.state_dict(), 0)
        here = [each.sharding.ranks == (dist.get_rank(),) for each in weights]
        return here, [not layer.keys.is_meta for layer in results[0].past_key_values.layers]

    for here, cached in on_ranks(2, check, timeout=240):
        assert here == cached and any(here)


def decodes_by_hand(strategy):
    net, tokens, seen = llama().eval(), padded()["input_ids"], []
    net.set_attn_implementation("eager")
    twin = copy.deepcopy(net)
    model = gm.parallelize(net, (tokens,), devices=["cpu", "cpu"], strategy=strategy, costs="estimate")
    for each, inner in ((model, net), (twin, twin)):
        with torch.no_grad():
            for cache in (hf.DynamicCache(), each(tokens, use_cache=True).past_key_values):
                for place in range(2):
                    seen += [each(tokens[:, place, None], past_key_values=cache).logits, cache.get_seq_length()]
        inner.model.layers[1].mlp.up_proj.register_forward_hook(lambda layer, _, output, log=seen: log.append(output))
        options = {"output_attentions": True, "return_dict_in_generate": True, "max_new_tokens": 2}
        seen.append(each.generate(tokens, **options).attentions)
    assert_close(seen[: len(seen) // 2], seen[len(seen) // 2 :], TOLERANCE)


def test_a_cache_that_is_passed_by_hand_and_hooks_inside_layers():
    decodes_by_hand("data")
    on_ranks(2, decodes_by_hand, "model", timeout=240)


@pytest.mark.long
def test_an_encoder_decoder_generates_in_stages():
    def check():
        net, batch = t5().eval(), padded()
        twin = copy.deepcopy(net)
        model = gm.parallelize(net, batch, strategy="model", costs="estimate")
        assert_same_step(model, twin, batch)
        del batch["labels"]
        assert_close(*[each.generate(**batch, max_new_tokens=3, num_beams=2) for each in (model, twin)], 0)

    on_ranks(2, check, timeout=240)


def test_in_one_process_the_cache_is_beside_its_layers(devices):
    net, batch = llama().eval(), padded()
    twin = copy.deepcopy(net)
    model = gm.parallelize(net, batch, devices=devices[:2], strategy="model")
    del batch["labels"]
    ours, theirs = (each.generate(**batch, max_new_tokens=3, return_dict_in_generate=True) for each in (model, twin))
    assert_close(ours.sequences, theirs.sequences, 0)
    homes = [layer.self_attn.v_proj.weight.device for layer in net.model.layers]
    assert [layer.values.device for layer in ours.past_key_values.layers] == homes
