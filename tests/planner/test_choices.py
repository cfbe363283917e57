"""Which plan is chosen, for hardware that is only described, and how it explains itself."""

import copy
import itertools
import os
import subprocess
import sys

import pytest
import torch
from torch import nn

import graphmod as gm
from tests.planner import models
from tests.ranks.support import fake_ranks
from tests.support import Function, assert_same_call
from tests.sweeps import some

GIB = 1 << 30
# Two processes on one machine's CPU.
GLOO = gm.Hardware(devices=2, kind="cpu", ranks=True, flops=6e10, memory_bandwidth=1e10, link_bandwidth=1e9)


def meta(*shape, dtype=None):
    return torch.empty(shape, dtype=dtype, device="meta")


def chain(width, depth):
    with torch.device("meta"):
        return nn.Sequential(*[each for _ in range(depth) for each in (nn.Linear(width, width), nn.ReLU())])


def meshes(plan):
    return {node.name: node.workers for node in plan.nodes}


def dense_head(middle=nn.ReLU, width=4096):
    with torch.device("meta"):
        trunk = nn.Conv2d(3, 64, 3, padding=1), middle(), nn.Conv2d(64, 64, 3, padding=1), nn.MaxPool2d(4)
        head = nn.Linear(4096, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10)
        return nn.Sequential(*trunk, nn.Flatten(), *head)


def test_a_tiny_model_keeps_one_device_and_says_why(workers):
    module = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2))
    model = gm.parallelize(module, (torch.randn(16, 8),), devices=workers(4), loss=nn.CrossEntropyLoss())
    assert model.plan.strategy == "single" and set(meshes(model.plan).values()) == {(0,)}
    assert len({weight.device for weight in model.parameters()}) == 1
    assert "too small to pay for transfers" in str(model.plan)
    assert {"data", "model", "pipeline"} <= {each.strategy for each in model.plan.alternatives}
    assert all(each.step_time > model.plan.step_time for each in model.plan.alternatives)


def test_much_work_on_few_weights_is_split():
    plan = gm.plan(chain(1024, 4), (meta(1 << 17, 1024),), hardware=gm.Hardware(devices=4), loss=nn.MSELoss())
    assert plan.strategy == "data" and plan.devices == ("cuda:0", "cuda:1", "cuda:2", "cuda:3")
    assert {each.kind for each in plan.transfers} == {"scatter", "broadcast", "reduce"}


def test_a_slow_link_turns_data_parallelism_into_a_pipeline():
    def chosen(bandwidth):
        hardware = gm.Hardware(devices=4, ranks=True, link_bandwidth=bandwidth)
        return gm.plan(chain(2048, 32), (meta(8192, 2048),), hardware=hardware, loss=nn.MSELoss())

    assert set(meshes(chosen(3e11)).values()) == {(0, 1, 2, 3)}
    slow = chosen(1e9)
    assert slow.strategy == "pipeline" and slow.microbatches > 4


def test_replicas_stay_within_a_machine_and_stages_cross_the_network():
    hardware = gm.Hardware(devices=8, machines=2, link_bandwidth=2e11, network_bandwidth=3e9)
    plan = gm.plan(chain(4096, 8), (meta(8192, 4096),), hardware=hardware, loss=nn.MSELoss())
    assert plan.ranks and plan.strategy == "mixed" and len(set(meshes(plan).values())) > 1
    assert all(max(mesh) < 4 or min(mesh) >= 4 for mesh in meshes(plan).values())
    assert max(map(len, meshes(plan).values())) > 1


def test_a_dense_head_is_sharded_under_a_split_trunk():
    plan = gm.plan(dense_head(), (meta(32, 3, 32, 32),), hardware=GLOO, loss=nn.CrossEntropyLoss())
    assert [node.name for node in plan.nodes if node.sharding in ("columns", "rows")] == ["5", "7"]
    assert set(meshes(plan).values()) == {(0, 1)}
    data = next(each for each in plan.alternatives if each.strategy == "data")
    assert data.step_time > 1.7 * plan.step_time


def test_in_one_process_a_dense_head_stays_whole_under_a_split_trunk():
    hardware = gm.Hardware(devices=4, flops=1e11, link_bandwidth=1e9)
    module = dense_head(lambda: nn.BatchNorm2d(64))
    plan = gm.plan(module, (meta(32, 3, 32, 32),), hardware=hardware, loss=nn.CrossEntropyLoss())
    assert plan.strategy == "mixed" and len(meshes(plan)["2"]) > 1 and len(meshes(plan)["5"]) == 1


def test_branches_run_side_by_side():
    x = hidden = gm.Input(2048)
    for _ in range(3):
        hidden = (hidden >> chain(2048, 2)) + (hidden >> chain(2048, 2))
    graph, options = gm.Graph(x, hidden), {"hardware": gm.Hardware(devices=2, link_bandwidth=2e11)}
    plan, alone = (gm.plan(graph, (meta(4096, 2048),), strategy=each, **options) for each in ("model", "single"))
    assert plan.step_time < 0.6 * alone.step_time
    forward = [each for each in plan.timeline if each.kind == "forward"]
    assert any(a.worker != b.worker and a.start < b.start < a.stop for a, b in itertools.permutations(forward, 2))


def test_a_pipeline_alternates_and_its_bubble_shrinks_with_more_micro_batches():
    hardware = gm.Hardware(devices=4, flops=1e11, link_bandwidth=1e12, memory_bandwidth=1e13)
    module, options = chain(2048, 4), {"hardware": hardware, "loss": nn.MSELoss(), "schedule": "1f1b"}
    alone = gm.plan(module, (meta(1024, 2048).requires_grad_(),), strategy="single", **options).step_time
    for number in (2, 8):
        plan = gm.plan(
            module, (meta(1024, 2048).requires_grad_(),), strategy="pipeline", microbatches=number, **options
        )
        assert plan.step_time == pytest.approx(alone / 4 * (number + 3) / number, rel=0.02)
    last = [each.kind[0] for each in plan.timeline if each.worker == 3 and each.kind in ("forward", "backward")]
    assert "".join(last) == "fb" * 8


def test_a_skip_goes_straight_to_its_reader():
    x = gm.Input(512)
    first = (x >> nn.Linear(512, 512)).annotate("first")
    last = (first >> nn.Linear(512, 512) >> nn.Linear(512, 512) >> nn.Linear(512, 512)).annotate("last")
    graph = gm.Graph(x, (last + first).annotate("sum"))
    plan = gm.plan(graph, (meta(64, 512),), hardware=gm.Hardware(devices=4), strategy="pipeline")
    routes = [(each.sources, each.targets, each.bytes) for each in plan.transfers if each.value == "first"]
    assert routes == [((0,), (1,), 64 * 512 * 4), ((0,), (3,), 64 * 512 * 4)]


@pytest.mark.parametrize("strategy", ["model", "pipeline"])
@pytest.mark.parametrize("known", [True, False])
def test_a_named_strategy_shares_the_weights_among_all_devices(strategy, known):
    plan = gm.plan(chain(4, 4), (meta(8, 4),) if known else None, hardware=gm.Hardware(devices=4), strategy=strategy)
    assert plan.strategy == strategy and (plan.microbatches > 1) == (strategy == "pipeline")
    assert [device for _, device in plan.owners] == list(plan.devices)
    assert (plan.step_time is not None) == known


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("strategy", ["auto", "single", "data", "model", "pipeline"])
def test_pins_and_tables_hold_under_every_strategy(strategy, sim):
    x = gm.Input(3)
    table = (x >> nn.Linear(3, 3) >> gm.DataParallelTable(nn.Linear(3, 3), sim.DEVICES[1:3])).annotate("table")
    graph = gm.Graph(x, (table >> nn.Linear(3, 3)).annotate("pinned").on("sim:0") >> nn.Tanh() >> nn.Linear(3, 2))
    reference = copy.deepcopy(
        nn.Sequential(graph.linear, graph.table.module, graph.pinned, nn.Tanh(), [*graph.children()][-1])
    )
    model = gm.parallelize(graph, (batch := torch.randn(8, 3),), devices=sim.DEVICES, strategy=strategy)
    assert meshes(model.plan)["table.module"] == (1, 2) and meshes(model.plan)["pinned"] == (0,)
    assert str(graph.pinned.weight.device) == "sim:0" and str(graph.table.module.weight.device) in sim.DEVICES[1:3]
    torch.testing.assert_close(model(batch).cpu(), reference(batch))


def test_pins_may_name_devices_that_are_only_described():
    x = gm.Input(3)
    graph = gm.Graph(x, (x >> nn.Linear(3, 3)).annotate("far").on("cuda:5") >> nn.Linear(3, 3))
    assert meshes(gm.plan(graph, hardware=gm.Hardware(devices=8)))["far"] == (5,)
    with pytest.raises(gm.PlanError, match=r"node 'far' .* not among the plan's devices"):
        gm.plan(graph, hardware=gm.Hardware(devices=4))


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("strategy", ["model", "pipeline"])
def test_nodes_that_share_state_share_a_worker(strategy, workers):
    def make():
        box = {}

        def put(x):
            box["scale"] = x.sum()
            return x

        layers = [nn.Linear(3, 3) for _ in range(4)]
        return nn.Sequential(Function(put), *layers, Function(lambda x: x * box["scale"]))

    module, reference = make(), make()
    reference.load_state_dict(module.state_dict())
    model = gm.parallelize(module, (x := torch.randn(8, 3),), devices=workers(2), strategy=strategy)
    assert meshes(model.plan)["0"] == meshes(model.plan)["5"]
    assert_same_call(model, reference, x)


def test_a_model_of_a_terabyte_is_planned_on_the_meta_device():
    module, hardware = chain(32768, 64), gm.Hardware(devices=32, memory=80 * GIB, machines=4)
    plan = gm.plan(module, (meta(1024, 32768),), hardware=hardware, loss=nn.MSELoss())
    peaks = [forecast.peak_bytes for forecast in plan.forecasts]
    assert sum(peaks) > 1024 * GIB and max(peaks) < 80 * GIB
    with pytest.raises(gm.PlanError, match="more devices"):
        gm.plan(module, (meta(1024, 32768),), hardware=gm.Hardware(devices=8, memory=80 * GIB))


def test_a_layer_larger_than_a_device_needs_ranks():
    module, example = nn.Embedding(1 << 24, 256, device="meta"), (meta(64, 8, dtype=torch.long),)
    with pytest.raises(gm.PlanError, match=r"(?s)64.0 GiB with state.*graphmod.launch"):
        gm.plan(module, example, hardware=gm.Hardware(devices=8, memory=24 * GIB))
    plan = gm.plan(module, example, hardware=gm.Hardware(devices=8, memory=24 * GIB, ranks=True))
    assert plan.nodes[0].sharding in ("columns", "rows") and len(plan.nodes[0].workers) >= 4


def test_data_parallel_weights_are_sharded_only_when_memory_calls_for_it():
    with torch.device("meta"):
        module = nn.Sequential(*[nn.Conv1d(1024, 1024, 3, padding=1) for _ in range(16)])  # 768 MiB with state.

    def shardings(memory):
        hardware = gm.Hardware(devices=8, ranks=True, memory=memory)
        return {
            node.sharding for node in gm.plan(module, (meta(8, 1024, 4),), strategy="data", hardware=hardware).nodes
        }

    assert shardings(2 * GIB) == {None} and shardings(GIB * 3 // 4) == {None, "gathered"}
    assert shardings(GIB // 5) == {"gathered"}


@pytest.mark.parametrize("size", some([1024, 64]))
def test_a_plan_for_many_ranks_stays_short(size):
    """The fake process group sends nothing, so this shows only that a plan is made."""
    with fake_ranks(size):
        plan = gm.plan(chain(2048, 24), (meta(64 * size, 2048),), loss=nn.MSELoss(), memory=GIB, costs="estimate")
    assert plan.ranks and len(plan.devices) == len(plan.forecasts) == size
    assert max(forecast.peak_bytes for forecast in plan.forecasts) < GIB
    assert len(str(plan).splitlines()) < 120 and gm.Plan.from_json(plan.to_json()) == plan


def test_the_printed_plan_has_every_part_and_survives_json():
    module, inputs, _, loss = models.deep_mlp()
    plan = gm.plan(module, inputs, hardware=gm.Hardware(devices=4, memory=14 << 20), loss=loss)
    for part in ("fastest that fits", "Predicted step", "of 14.0 MiB", "0 ... 3 (4)", "3 to 4", "64.0 KiB", "needs 4"):
        assert part in str(plan)
    assert gm.Plan.from_json(plan.to_json()) == plan
    assert max(each.stop for each in plan.timeline) == pytest.approx(plan.step_time, rel=0.01)


def test_a_plan_for_another_graph_is_refused_by_name():
    plan = gm.plan(nn.Sequential(nn.Linear(4, 4), nn.ReLU()), devices=["cpu", "cpu"], strategy="model")
    for other, message in ((nn.Linear(4, 5), "module '0' is Linear 4 -> 4"), (nn.Linear(4, 4), "module '1' is ReLU")):
        with pytest.raises(gm.PlanError, match=f"another graph: {message}"):
            gm.parallelize(nn.Sequential(other, nn.Tanh()), plan=plan)


SCRIPT = """
import graphmod as gm
from tests.planner import models
module, inputs, _, loss = models.residual()
for ranks in (False, True):
    print(gm.plan(module, inputs, hardware=gm.Hardware(devices=4, memory=2 << 20, ranks=ranks), loss=loss).to_json())
"""


def test_another_process_makes_the_same_plan(capsys):
    exec(SCRIPT, {})
    environment = os.environ | {"PYTHONHASHSEED": "7", "PYTHONPATH": os.pathsep.join(sys.path)}
    other = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, check=True, capture_output=True, text=True)
    assert other.stdout == capsys.readouterr().out


@pytest.mark.parametrize("strategy", ["auto", "single", "data", "model", "pipeline"])
@pytest.mark.parametrize("rows", [0, 1])
@pytest.mark.parametrize("module", [nn.Identity(), nn.Sequential(nn.Linear(2, 2), nn.ReLU())], ids=["nothing", "layer"])
def test_an_empty_graph_or_batch_has_a_plan(module, rows, strategy):
    model = gm.parallelize(module, (torch.ones(rows, 2),), devices=["cpu"] * 3, strategy=strategy)
    assert gm.Plan.from_json(model.plan.to_json()) == model.plan and str(model.plan)
    torch.testing.assert_close(model(x := torch.randn(5, 2)), module(x))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": 0}, "`devices` must be a whole number"),
        ({"devices": 2, "memory": "8GB"}, "`memory` must be"),
        ({"devices": 2, "flops": float("nan")}, "`flops` must be"),
        ({"devices": 2, "link_latency": -1}, "`link_latency` must be"),
        ({"devices": 6, "machines": 4}, "evenly"),
        ({"devices": 2, "kind": "cuda:0"}, "`kind`"),
    ],
)
def test_bad_hardware_is_refused(options, message):
    with pytest.raises(gm.PlanError, match=message):
        gm.Hardware(**options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hardware": 8}, "graphmod.Hardware"),
        ({"hardware": gm.Hardware(devices=3), "devices": ["cpu"] * 2}, "describes 3 devices"),
        ({"hardware": gm.Hardware(devices=3), "costs": "measure"}, "cannot be combined"),
        ({"hardware": gm.Hardware(devices=3, kind="gpu")}, "no type of device"),
        ({"costs": "guess"}, "'estimate' or 'measure'"),
        ({"microbatches": 2.5}, "whole number"),
        ({"memory": True}, "number of bytes"),
        ({"optimizer": torch.optim.SGD([nn.Parameter(torch.ones(1))])}, "not an instance of SGD"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(gm.PlanError, match=message):
        gm.plan(nn.Linear(2, 2), **options)
