"""Plans on meshes of several axes: which is chosen, what it says of itself, and that it runs as plain PyTorch would."""

import copy
import dataclasses
import functools
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional

import graphmod as gm
from graphmod.costs import groups, survey
from graphmod.planner.hardware import Cluster
from tests import sweeps
from tests.ranks.checks import assert_same_share
from tests.ranks.support import on_ranks
from tests.support import Function, assert_close, assert_same_state

FAST = {"flops": 6e14, "memory_bandwidth": 2.5e12, "link_bandwidth": 3.5e11, "network_bandwidth": 4e10}
GLOO = gm.Hardware(
    devices=2, kind="cpu", ranks=True, flops=6e10, memory_bandwidth=1e10, link_bandwidth=1.5e9, link_latency=2e-4
)


def attend(fused):
    query, key, value = (each.transpose(1, 2) for each in fused.unflatten(-1, (3, 8, -1)).unbind(2))
    return functional.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2)


def transformer(width, layers):
    hidden = x = gm.Input()
    for _ in range(layers):
        hidden = hidden + (
            hidden >> nn.LayerNorm(width) >> nn.Linear(width, 3 * width) >> attend >> nn.Linear(width, width)
        )
        mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        hidden = hidden + (hidden >> mlp)
    return gm.Graph(x, hidden)


def planned(width, layers, rows, tokens, hardware, **options):
    with torch.device("meta"):
        graph, example = transformer(width, layers), (torch.empty(rows, tokens, width),)
    return gm.plan(graph, example, loss=nn.MSELoss(), hardware=hardware, **options)


def cluster(devices=16, **changes):
    return gm.Hardware(**{"devices": devices, "machines": devices // 4, "network_adapters": 4} | FAST | changes)


def peak(plan):
    return max(each.peak_bytes for each in plan.forecasts)


def sent(plan, kind):
    return sum(each.bytes for each in plan.transfers if each.kind == kind)


@functools.cache
def on_four_axes():
    return planned(2048, 2, 16, 1024, cluster(), mesh={"pipeline": 2, "replicate": 2, "shard": 2, "tensor+sequence": 2})


def test_one_long_row_goes_to_the_leanest_of_the_fast_groups():
    plan, alone = (planned(256, 2, 1, 1024, GLOO, strategy=each) for each in ("auto", "single"))
    assert plan.mesh == {"tensor+sequence": 2} and plan.scheduled
    assert plan.step_time < 0.7 * alone.step_time and peak(plan) < 0.6 * peak(alone)
    assert {"tensor", "sequence", "single"} <= {each.strategy for each in plan.alternatives}


def test_what_cannot_gain_from_groups_is_never_divided(monkeypatch):
    monkeypatch.setattr(groups.Divider, "__call__", None)
    assert planned(16, 2, 1, 16, GLOO).strategy == "single"
    assert planned(64, 2, 256, 256, GLOO).strategy == "data"


def test_a_mesh_is_laid_out_from_its_outermost_axis():
    plan = on_four_axes()
    assert plan.mesh == {"pipeline": 2, "replicate": 2, "shard": 2, "tensor+sequence": 2}
    assert {node.workers for node in plan.nodes} == {tuple(range(8)), tuple(range(8, 16))}
    shards = {node.layer.split()[0]: node.shards for node in plan.nodes if node.sharding}
    assert shards == {"Linear": 2, "LayerNorm": 4}  # What a group does not slice is sharded over its workers too.
    assert gm.Plan.from_json(plan.to_json()) == plan


def test_a_printed_plan_has_its_mesh_its_placements_and_its_collectives():
    lines = [" ".join(line.split()) for line in str(on_four_axes()).splitlines()]
    assert "Mesh: pipeline 2 x replicate 2 x shard 2 x tensor+sequence 2." in lines
    for words in (
        "weight Shard(0)",
        "weight Shard(1)",
        "value Shard(1)",
        "all-gather weights of",
        "reduce gradients of",
    ):
        assert any(words in line for line in lines), words
    assert sum("values in the groups of" in line for line in lines) >= 2


def test_the_bytes_of_collectives_are_megatrons_and_those_of_sharded_weights():
    plan = planned(64, 1, 8, 32, cluster(8), mesh={"shard": 2, "tensor": 4})
    assert sent(plan, "all-reduce") == 2 * 2 * (2 * 3 * 8 * 32 * 64 * 4)  # Two in each pass, of two rounds.
    plan = planned(64, 1, 8, 32, cluster(8), mesh={"replicate": 2, "shard": 4})
    weights = sum(each.nbytes for each in transformer(64, 1).parameters())
    assert (sent(plan, "unshard"), sent(plan, "reduce-shard")) == (2 * 6 * weights, 6 * weights)
    assert sent(plan, "reduce") == 2 * weights


def test_axes_that_are_left_out_are_chosen_to_fit():
    roomy = planned(4096, 2, 8, 2048, cluster(8), mesh={"tensor": 2, "pipeline": 1, "shard": 1})
    assert roomy.mesh == {"replicate": 4, "tensor": 2}
    tight = planned(4096, 2, 8, 2048, cluster(8, memory=0.6 * peak(roomy)), mesh={"tensor": 2, "pipeline": 1})
    assert tight.degree == 2 and tight.mesh["shard"] > 1 and peak(tight) < 0.6 * peak(roomy)


def test_shards_stay_inside_a_machine_where_the_network_is_slow():
    mesh, options = {"pipeline": 1, "tensor": 1, "sequence": 1, "tensor+sequence": 1}, {"network_adapters": 1}
    plan = planned(4096, 4, 16, 512, cluster(memory=8e9, network_bandwidth=5e9, **options), mesh=mesh)
    assert plan.mesh == {"replicate": 4, "shard": 4}


def test_sharded_weights_go_with_as_little_recomputation_as_fits():
    sharded = functools.partial(planned, 512, 8, 4, 4096, cluster(4, ranks=True, flops=1e13), strategy="sharded")
    free = sharded()
    assert free.strategy == "sharded" and free.mesh == {"shard": 4}
    counts = []
    for share in (0.9, 0.6):
        plan = sharded(memory=share * peak(free))
        counts.append(sum(node.span is not None for node in plan.nodes))
        assert any(node.span is not None and node.sharding for node in plan.nodes) and peak(plan) < share * peak(free)
    assert 0 < counts[0] < counts[1] < len(free.nodes) - 8


def test_gathers_wait_only_for_what_computing_does_not_hide():
    def waiting(tokens):
        hardware = cluster(4, ranks=True, flops=1e12, link_bandwidth=1e9)
        plan = planned(512, 8, 4, tokens, hardware, strategy="sharded")
        on_links = (sent(plan, "unshard") + sent(plan, "reduce-shard")) / 4 / 1e9
        return (plan.step_time - plan.forecasts[0].busy) / on_links

    assert waiting(8192) < 0.3 < 0.6 < waiting(8)


def test_the_blocks_of_an_imported_model_are_traced_once():
    class Block(nn.Linear):
        def forward(self, x):
            return super().forward(x.sin() * 2).cos() + x

    def traces(blocks):
        model = nn.Sequential(
            *[Function(lambda x: x.tanh().relu() + 1) if at % 2 else Block(4, 4) for at in range(blocks)]
        )
        graph = gm.from_module(model, example := (torch.randn(2, 4),))
        with mock.patch.object(survey, "trace_step", wraps=survey.trace_step) as traced:
            gm.plan(graph, example, hardware=GLOO, strategy="data")
        return traced.call_count

    assert traces(4) == traces(10)


def test_collectives_side_by_side_share_a_machines_adapters():
    def seconds(adapters, workers, beside):
        hardware = gm.Hardware(devices=16, machines=2, network_adapters=adapters, network_latency=0, **FAST)
        return Cluster(hardware, ("cuda",) * 16, (None,) * 16, True).collective(workers, 4e10, beside)

    assert seconds(1, range(16), 1) == pytest.approx(15 / 16) == 8 * seconds(8, range(16), 1)
    assert seconds(8, (0, 8), 8) == pytest.approx(1 / 2) == seconds(1, (0, 8), 8) / 8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mesh": (2, 2)}, "is a dict of axes"),
        ({"mesh": {"data": 2}}, "unknown axis 'data'"),
        ({"mesh": {"shard": -1}}, "at least 1, not -1. Leave an axis out"),
        ({"mesh": {"tensor": 2, "sequence": 2}}, "one kind of group"),
        ({"mesh": {"tensor": 3}}, "does not divide the plan's 4 devices"),
        ({"mesh": {"shard": 2}, "strategy": "data"}, "Give only one"),
        ({"mesh": {"pipeline": 1, "replicate": 1, "shard": 1, "tensor": 2}}, "do not make up 4 devices"),
        ({"strategy": "sharded"}, "out 4 ways, and the example has 2 rows"),
        ({"strategy": "sharded", "hardware": gm.Hardware(devices=4)}, "only across ranks"),
        ({"strategy": "tensor", "hardware": gm.Hardware(devices=4), "microbatches": 2}, "take no micro-batches"),
        ({"mesh": {"tensor": 4}, "memory": 100}, "no plan on the mesh tensor 4 that fits"),
    ],
)
def test_a_mesh_that_cannot_be_had_is_refused(options, message):
    with pytest.raises(gm.PlanError, match=message):
        planned(32, 1, 2, 8, **{"hardware": cluster(4, ranks=True)} | options)


def test_groups_say_what_they_cannot_divide():
    options = {"hardware": GLOO, "strategy": "tensor"}
    with pytest.raises(gm.PlanError, match="groups can divide nothing here"):
        gm.plan(nn.Sequential(nn.Tanh()), (torch.empty(4, 8),), **options)
    with pytest.raises(gm.PlanError, match="no example shows the shapes"):
        gm.plan(nn.Sequential(Function(torch.tanh)), **options)
    mostly = nn.Sequential(nn.Linear(8, 64), nn.GRU(64, 512, batch_first=True))
    assert "Groups cannot divide" in str(gm.plan(mostly, (torch.empty(4, 32, 8),), **options))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"degree": 0}, "groups of 0 workers"),
        ({"degree": 3}, "no groups of 3"),
        ({"parallelism": None}, "have the parallelism None"),
        ({"degree": 1, "slices": ()}, "have the parallelism 'tensor\\+sequence'"),
        ({"ranks": False}, "only a plan for several processes"),
    ],
)
def test_a_plan_whose_groups_contradict_it_is_damaged(changes, message):
    with pytest.raises(gm.PlanError, match=message):
        gm.Plan.from_json(dataclasses.replace(on_four_axes(), **changes).to_json())


def _stepped(**options):
    torch.manual_seed(0)
    graph, (x, y) = transformer(16, 2).double(), torch.randn(2, 4, 6, 16, dtype=torch.float64)
    reference = copy.deepcopy(graph)
    model = gm.parallelize(graph, (x,), loss=nn.MSELoss(), costs="estimate", **options)
    (loss := functional.mse_loss(reference(x), y)).backward()
    assert_close(model.step(x, target=y), loss.detach())
    return model, reference


def _step_on_ranks(mesh):
    model, reference = _stepped(mesh=mesh)
    assert_same_share(model, reference)
    return model.plan.mesh, model.code


MESHES = [{"shard": 2, "tensor+sequence": 2}, {"pipeline": 2, "tensor": 2}, {"replicate": 2, "shard": 2}]
MORE = [{"shard": 2, "sequence": 2}, {"replicate": 2, "tensor": 2}, {"pipeline": 2, "shard": 2}, {"sequence": 4}]


@pytest.mark.parametrize("mesh", MESHES + MORE * sweeps.LONG, ids=str)
def test_a_planned_mesh_gives_one_devices_step(mesh):
    for found, code in on_ranks(4, _step_on_ranks, mesh):
        assert found == mesh and ("unshard" in code) == ("shard" in mesh)


def test_planned_groups_run_in_one_process(devices):
    model, reference = _stepped(mesh={"replicate": 2, "tensor+sequence": 2}, devices=[*devices, *devices][:4])
    assert model.plan.degree == 2 and not model.plan.slices and sent(model.plan, "broadcast")
    assert_same_state(model, reference)
