"""What a layer of experts costs, and when its experts are spread."""

import pytest
import torch
import transformers as hf
from torch import nn

import graphmod as gm
from tests.diagrams.scene import Scene
from tests.planner.test_choices import GIB, meta
from tests.sweeps import LONG, some

ONLY_ARITHMETIC = gm.Hardware(devices=1, flops=1e9, memory_bandwidth=1e18)


def listed(number=8, top_k=2):
    with torch.device("meta"):
        experts = [nn.Sequential(nn.Linear(512, 3072), nn.GELU(), nn.Linear(3072, 512)) for _ in range(number)]
        return gm.MixtureOfExperts(nn.Linear(512, number), experts, top_k)


def stacked(number=8, top_k=2):
    config = hf.MixtralConfig(
        hidden_size=512, intermediate_size=2048, num_local_experts=number, experts_implementation="grouped_mm"
    )
    with torch.device("meta"):
        router, layer = nn.Linear(512, number), hf.models.mixtral.modeling_mixtral.MixtralExperts(config)
    x = gm.Input()
    logits = (tokens := x.flatten(0, 1)) >> router
    weights, indices = logits.topk(top_k).unpack(2)
    return gm.Graph(x, gm.apply(layer, tokens, indices, weights).annotate("experts"))


@pytest.mark.parametrize("make", [listed, stacked])
@pytest.mark.parametrize("top_k", some([3, 1]))
def test_each_token_costs_its_top_experts(make, top_k):
    plan = gm.plan(make(top_k=top_k), (meta(8, 64, 512),), hardware=ONLY_ARITHMETIC, optimizer=None)
    assert plan.step_time == pytest.approx(8 * 64 * top_k * 2 * (2 * 512 * 3072) / 1e9, rel=0.01)


@pytest.mark.parametrize("make", [listed, stacked])
def test_large_experts_are_spread_and_the_plan_shows_it(make):
    module, hardware = make(7), gm.Hardware(devices=4, ranks=True, link_bandwidth=1e11)
    plan = gm.plan(module, (meta(8, 64, 512),), hardware=hardware)
    assert (plan.nodes[-1].sharding, plan.nodes[-1].shards) == ("experts", 4)
    assert "experts spread over 4" in str(plan) and gm.Plan.from_json(plan.to_json()) == plan
    weights = sum(each.nbytes for each in module.parameters())
    assert max(size for _, size in plan.owned_bytes) == pytest.approx(4 * weights * 2 / 7, rel=0.01)
    (exchange,) = [each for each in plan.transfers if (each.kind, each.value) == ("exchange", "experts")]
    assert exchange.bytes == 2 * 2 * (8 * 64 * 512 * 4) * 3 / 4  # Both ways, for two experts, unless they are local.
    lines = [line for node in Scene(plan).nodes for line in node.lines]
    assert "experts on different workers" in lines and "all-to-all 3.0 MiB" in lines


def test_more_ranks_than_experts_hold_copies_which_sum_their_gradients():
    plan = gm.plan(listed(3), (meta(8, 64, 512),), hardware=gm.Hardware(devices=4, ranks=True), strategy="expert")
    assert (plan.strategy, plan.nodes[-1].shards) == ("expert", 2)
    (exchange,) = [each for each in plan.transfers if (each.kind, each.value) == ("exchange", "experts")]
    assert exchange.bytes == 2 * 2 * (8 * 64 * 512 * 4) / 2


def test_mixtral_is_planned_on_the_meta_device():
    layers = 32 if LONG else 2
    with torch.device("meta"):
        net = hf.MixtralForCausalLM(hf.MixtralConfig(num_hidden_layers=layers, use_cache=False)).bfloat16()
    tokens, hardware = torch.zeros(8, 1024, dtype=torch.long), gm.Hardware(devices=8, memory=80 * GIB, ranks=True)
    plan = gm.plan(net, {"input_ids": tokens, "labels": tokens}, hardware=hardware, strategy="expert")
    assert sum(node.sharding == "experts" for node in plan.nodes) == layers
    assert not any("guess" in note for note in plan.notes)
