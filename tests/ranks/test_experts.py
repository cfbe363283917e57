"""Experts on different ranks, against the plain model."""

import copy
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from torch import nn

import graphmod as gm
from graphmod.distributed.sharded_tensor import piece_of
from graphmod.planner.schedule import even_sizes
from tests.layers.test_experts import mixture
from tests.ranks import traffic
from tests.ranks.checks import assert_same_share
from tests.ranks.support import on_ranks
from tests.ranks.test_pretrained_models import SIZES, TOLERANCE, arithmetic, padded
from tests.scheduled import assert_same_call, assert_same_step, place
from tests.support import Function, assert_close, latest_placements, latest_regions
from tests.sweeps import LONG, pairs, some

pytestmark = pytest.mark.usefixtures("float64")


def spread(module, shards=None, microbatches=1, **options):
    workers = tuple(range(dist.get_world_size()))
    seat = {"workers": workers, "sharding": "experts", "shards": shards}
    seats = {name: seat for name, _ in module.named_modules() if name.endswith("experts")} | {...: workers}
    return place(["cpu"] * len(workers), module, seats, microbatches, **options)


def routed(experts):
    """A graph that takes its routing as inputs."""
    inputs = [gm.Input(), gm.Input(), gm.Input()]
    return gm.Graph(inputs, gm.Experts(experts)(*inputs).annotate(name="experts"))


def routing(indices, features=(4,)):
    indices = torch.tensor(indices)
    return torch.randn(len(indices), *features), indices, torch.rand(indices.shape)


def here(module):
    return all(piece_of(each).numel() for each in module.parameters())


def two_mixtures():
    return nn.Sequential(nn.Linear(4, 4), mixture(), nn.Linear(4, 4), mixture(1))


@pytest.mark.parametrize(
    ("ranks", "shards", "microbatches"), [(2, None, 2), *[(2, None, 1), (3, None, 2), (4, 2, 2)] * LONG]
)
def test_training_gives_the_gradients_of_one_device(ranks, shards, microbatches):
    def check():
        net, x = two_mixtures(), torch.randn(9, 3, 4)
        net[1].router.bias.data[4] = -100
        model, twin = spread(net, shards, microbatches, example=(x,), loss=nn.MSELoss())
        optimizers = [torch.optim.AdamW(each.parameters(), 0.1, eps=0.1) for each in (model, twin)]
        with traffic.recorded() as seen:
            for _ in range(2):
                assert_same_step(model, twin, torch.randn_like(x), target=torch.randn_like(x))
                assert net[1].experts[4].weight.grad is None
                for each in optimizers:
                    each.step(), each.zero_grad()
            assert latest_placements(model)["1.experts"] == ranks * microbatches
            for rows in some([1, 9]):
                assert_same_call(model, twin, torch.randn(rows, 2, 4))
        seen.assert_cannot_deadlock()
        assert gm.verify(model, x)
        return [number for number in (0, 1, 3, 4) if here(net[1].experts[number])]

    expected = {2: [[0, 1], [3, 4]], 3: [[0, 1], [3], [4]], 4: [[0, 1], [3, 4]] * 2}
    assert on_ranks(ranks, check) == expected[ranks]


def test_a_rank_computes_only_its_experts_and_may_have_no_token_or_no_expert():
    def check():
        model, twin = spread(routed([nn.Conv1d(2, 3, 2), nn.Conv1d(2, 3, 2)]))
        shares = []
        for indices, features in [([0, 1, 1, 1], (2, 4)), ([1, 1, 1, 1], (2, 4)), ([0, 0, 0, 0], (2, 6))]:
            args = routing([[each] for each in indices], features)
            model.zero_grad(), twin.zero_grad()
            assert_same_call(model, twin, *args)
            with torch.no_grad():
                shares.append(arithmetic(lambda: model(*args)) / arithmetic(lambda: twin(*args)))  # noqa: B023
        return shares

    assert on_ranks(3, check) == [[0.25, 0, 1], [0.75, 1, 0], [0, 0, 0]]


def test_experts_may_be_frozen_tied_constant_or_recomputed():
    def check():
        tied, frozen = nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False)
        graph = routed([tied, nn.Linear(4, 4), frozen, Function(torch.ones_like), tied])
        for recompute in some([True, False]):
            inputs = [gm.Input(), gm.Input(), gm.Input()]
            node = copy.deepcopy(graph.experts)(*inputs).annotate(name="experts").recompute(recompute)
            model, twin = spread(gm.Graph(inputs, node))
            for indices in ([[0, 4], [2, 3], [1, 1]], [[0, 3]] * 3, [[4, 2]] * 3):
                model.zero_grad(), twin.zero_grad()
                assert_same_call(model, twin, *(args := routing(indices)))
                for each in (model, twin):  # Now only weights need gradients.
                    each(*args).sum().backward()
                assert_same_share(model, twin)
            assert latest_placements(model) == {"experts": 3}

    on_ranks(3, check)


@pytest.mark.parametrize(("span", "schedule"), pairs([0, None], ["1f1b", "zero-bubble"]))
def test_experts_may_be_in_a_span_or_have_backward_in_halves(span, schedule):
    def check():
        net, x, seat = (
            nn.Sequential(nn.Linear(4, 4), mixture()),
            torch.randn(4, 2, 4),
            {"workers": (0, 1), "span": span},
        )
        seats, options = {"1.experts": seat | {"sharding": "experts"}, ...: seat}, {"changes": {"schedule": schedule}}
        model, twin = place(["cpu"] * 2, net, seats, 2, example=(x,), loss=nn.MSELoss(), **options)
        assert_same_step(model, twin, x, target=x)
        assert {stage.outline.mesh.span for stage in latest_regions(model)[0].body.stages} == {span}

    on_ranks(2, check)


def by_the_environment(x):
    return x - x.mean(0 if os.environ.get("GRAPHMOD_MIX") else 1, keepdim=True)


def test_an_expert_that_starts_to_mix_its_tokens_gets_all_of_them():
    def check():
        model, twin = spread(routed([nn.Linear(4, 4), Function(by_the_environment)]), microbatches=2)
        for mix in ("", "", "1"):
            os.environ["GRAPHMOD_MIX"] = mix
            assert_same_call(model, twin, *routing([[0, 1]] * 6))
            assert (latest_placements(model)["experts"] == 4) != bool(mix)
        del os.environ["GRAPHMOD_MIX"]

    on_ranks(2, check)


@pytest.mark.parametrize("parallelism", ["sequence", *["tensor"] * LONG])
def test_the_lanes_of_a_group_send_their_own_tokens(parallelism):
    def check():
        x, changes = torch.randn(1, 6, 4), {"degree": 2, "parallelism": parallelism}
        net = nn.Sequential(nn.Linear(4, 4), mixture())
        mixing = gm.MixtureOfExperts(nn.Linear(4, 2), [nn.Linear(4, 4), Function(lambda x: x / len(x))])
        assert_same_call(*spread(mixing, example=(x,), changes=changes), x)
        model, twin = spread(net, example=(x,), changes=changes)
        assert_same_call(model, twin, x)
        with torch.no_grad():
            return arithmetic(lambda: model(x)) / arithmetic(lambda: twin(x))

    assert all(0.2 < share < 0.8 for share in on_ranks(2, check))


def test_dropout_in_an_expert_leaves_the_ranks_generators_alike():
    def check():
        model, _ = spread(routed([nn.Identity(), nn.Dropout()]))
        output = model(torch.ones(8, 64), torch.ones(8, 1, dtype=torch.long), torch.ones(8, 1))
        assert set(output.unique().tolist()) == {0, 2} and len(output.unique(dim=0)) == 8
        return torch.rand(()).item()

    assert len(set(on_ranks(2, check))) == 1


def test_autocast_may_give_each_expert_another_dtype():
    def check():
        model, twin = spread(routed([nn.Linear(4, 4), nn.Sequential(nn.LayerNorm(4))]).float())
        x, indices, weights = routing([[0, 1], [1, 1], [0, 0]])
        results = []
        for each in (model, twin):
            with torch.autocast("cpu", torch.bfloat16):
                results.append(each(x.float(), indices, weights.bfloat16()))
            results[-1].square().sum().backward()
        assert_close(*results, 1e-6)
        assert_same_share(model, twin, 1e-6)

    on_ranks(2, check)


def test_errors_are_raised_on_every_rank_and_lose_nothing():
    def check():
        model, twin = spread(routed([nn.Linear(4, 4), nn.Linear(4, 4)]))
        with pytest.raises(IndexError, match="from 0 to 1"):
            model(*routing([[0], [2]]))
        x, *rest = routing([[0], [0]])
        with pytest.raises(gm.GraphError, match="create_graph=True cannot go through node 'experts'"):
            torch.autograd.grad(model(x.requires_grad_(), *rest).sum(), x, create_graph=True)
        assert_same_call(model, twin, x, *rest)
        with pytest.raises(gm.PlanError, match="found no node that is a layer of several experts"):
            gm.plan(nn.Linear(4, 4), (x,), strategy="expert", costs="estimate")

    on_ranks(2, check)
    with pytest.raises(gm.PlanError, match="Run under launch"):
        gm.plan(mixture(), (torch.randn(4, 4),), devices=["cpu"] * 2, strategy="expert")


def test_whole_experts_beside_gathered_weights_keep_their_missing_gradients():
    def check():
        seat = {"workers": (0, 1), "sharding": "gathered"}
        model, twin = place(["cpu"] * 2, routed([nn.Linear(4, 4) for _ in range(3)]), [seat])
        for indices in ([[0], [1]], [[2], [2]], [[1], [0]]):
            model.zero_grad(), twin.zero_grad()
            assert_same_call(model, twin, *routing(indices))
        assert latest_placements(model) == {"experts": 2}

    on_ranks(2, check)


def test_a_checkpoint_is_resumed_under_another_plan(tmp_path):
    def check():
        x, twin = torch.randn(6, 4), nn.Sequential(nn.Linear(4, 4), mixture())
        blank, theirs = copy.deepcopy(twin), torch.optim.Adam(twin.parameters(), 0.1, eps=0.1)
        for number, strategy in enumerate(["expert", "pipeline", *["expert"] * LONG]):
            model = gm.parallelize(copy.deepcopy(blank), (x,), strategy=strategy, loss=nn.MSELoss(), costs="estimate")
            ours = torch.optim.Adam(model.parameters(), 0.1, eps=0.1)
            if number:
                gm.load_checkpoint(tmp_path, model, ours)
            assert_same_step(model, twin, torch.randn_like(x), target=x)
            for each in (ours, theirs):
                each.step(), each.zero_grad()
            assert_same_share(model, twin)
            gm.save_checkpoint(tmp_path, model, ours)

    on_ranks(2, check)


ROUTED = SIZES | {"num_hidden_layers": 1, "num_key_value_heads": 2, "num_experts_per_tok": 2, "initializer_range": 0.3}
SMALL = {"moe_intermediate_size": 8}
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 4}
MODELS = {
    "Olmoe": {"num_experts": 5, "eos_token_id": 2, "output_router_logits": True},
    "GptOss": {"num_local_experts": 5, "head_dim": 8, "output_router_logits": True},
    "Mixtral": {"num_local_experts": 5, "output_router_logits": True},
    "DeepseekV3": {"n_routed_experts": 5, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0} | SMALL | LATENT,
    "Qwen2Moe": {"num_experts": 5, "shared_expert_intermediate_size": 8} | SMALL,
    "Qwen3Moe": {"num_experts": 5, "head_dim": 8, "output_router_logits": True} | SMALL,
}


def pretrained(name, implementation="eager", **changes):
    """The kernel for grouped products has no float64."""
    config = getattr(hf, f"{name}Config")(**ROUTED | MODELS[name] | changes, experts_implementation=implementation)
    net = getattr(hf, f"{name}ForCausalLM")(config)
    for weight in net.model.layers[0].mlp.parameters():
        nn.init.normal_(weight, std=0.3)
    return net.float() if implementation == "grouped_mm" else net


def assert_same_loss(model, twin, batch, tolerance=TOLERANCE):
    model.zero_grad(), twin.zero_grad()
    (expected := twin(**batch).loss).backward()
    assert_close(model.step(**batch), expected.detach(), tolerance)
    assert_same_share(model, twin, tolerance)


@pytest.mark.parametrize(("name", "implementation"), pairs(some(MODELS, 6), ["batched_mm", "grouped_mm", "eager"]))
def test_hugging_faces_experts_are_spread(name, implementation):
    def check():
        net, batch = pretrained(name, implementation), padded()
        twin = copy.deepcopy(net)
        model = gm.parallelize(net, batch, strategy="expert", microbatches=2, costs="estimate")
        assert "experts spread over 2" in str(model.plan)
        for _ in range(2):
            assert_same_loss(model, twin, padded())
        assert latest_placements(model)["model.layers.0.mlp.experts"] == 4
        return {len(piece_of(each)) for each in net.model.layers[0].mlp.experts.parameters()}

    assert on_ranks(2, check, timeout=240) == [{3}, {2}]


def block(number, implementation):
    """One layer of experts, whose routing is given."""
    layer = pretrained("GptOss", implementation, num_local_experts=number).model.layers[0].mlp.experts
    return gm.Graph(inputs := [gm.Input(), gm.Input(), gm.Input()], gm.apply(layer, *inputs).annotate(name="experts"))


@pytest.mark.parametrize(("ranks", "shards", "number"), [(2, None, 3), *[(3, None, 2), (4, 2, 3)] * LONG])
def test_stacked_experts_are_steady_whichever_ranks_get_tokens(ranks, shards, number):
    def check():
        model, twin = spread(block(number, "eager"), shards)
        for chosen in ([0, 1], [0, 0], [number - 1] * 2, [0, 0], [1, number - 1]):
            model.zero_grad(), twin.zero_grad()
            assert_same_call(model, twin, *(args := routing([chosen] * 4, (16,))))
        assert all(region.body.steady for region in latest_regions(model))
        with torch.no_grad():
            share = arithmetic(lambda: model(*args)) / arithmetic(lambda: twin(*args))
        return len(piece_of(model.module.experts.down_proj)), share

    held, shares = zip(*on_ranks(ranks, check), strict=True)
    assert list(held) == even_sizes(number, shards or ranks) * (ranks // (shards or ranks))
    assert shares == {2: (0.5, 0.5), 3: (0, 1, 0), 4: (0.25,) * 4}[ranks]


@pytest.mark.long
def test_a_mixture_generates_and_is_saved(tmp_path):
    def check():
        net, batch = pretrained("Mixtral", output_router_logits=False).eval(), padded()
        twin = copy.deepcopy(net)
        model = gm.parallelize(net, batch, strategy="expert", costs="estimate")
        assert not LONG or gm.verify(model, **batch)
        del batch["labels"]
        with mock.patch(
            "graphmod.distributed.sharded_tensor._all_gather", side_effect=AssertionError("experts were gathered")
        ):
            assert_close(*[each.generate(**batch, max_new_tokens=3) for each in (model, twin)], 0)
        model.save_pretrained(tmp_path)
        assert_close(hf.MixtralForCausalLM.from_pretrained(tmp_path).state_dict(), twin.state_dict(), 0)

    on_ranks(2, check, timeout=240)
