import dataclasses

import pytest
import torch
from torch import nn

import graphmod as gm
from graphmod.diagrams.palette import WORKERS, lighter
from graphmod.planner.report import format_seconds
from graphmod.text import format_bytes
from tests.diagrams.scene import Scene, names
from tests.ranks.support import on_ranks
from tests.support import seated
from tests.sweeps import pairs
from viz.gallery import transformer, u_net

MOVES = ("scatter", "gather", "send", "broadcast", "reduce", "exchange")


def moves(scene):
    return sorted(line for item in scene.nodes + scene.edges for line in item.lines if line.split()[0] in MOVES)


def mlp():
    x = gm.Input(4, name="x")
    one = x >> nn.Linear(4, 8)
    two = one.tanh()
    three = two >> nn.Linear(8, 2)
    four = three.softmax(1)
    gm.name_nodes(locals())
    return gm.Graph(x, four)


@pytest.fixture(scope="module")
def pipeline():
    with torch.device("meta"):
        graph, tokens = transformer(8, 64), torch.empty(32, 256, dtype=torch.int64)
    hardware = gm.Hardware(devices=4, memory=2**30)
    return gm.plan(graph, (tokens,), hardware=hardware, strategy="pipeline", microbatches=4, loss=nn.MSELoss())


@pytest.mark.parametrize(("strategy", "alone"), pairs(["data", "model", "pipeline"], [True, False]))
def test_every_transfer_of_a_plan_is_shown_and_mirrored(strategy, alone):
    with torch.device("meta"):
        graph, images = u_net(), torch.empty(16, 3, 256, 256)
    plan = gm.plan(graph, (images,), hardware=gm.Hardware(devices=4), strategy=strategy, loss=nn.CrossEntropyLoss())
    subject, options = (plan, {}) if alone else (graph, {"plan": plan})
    transfers = [each for each in plan.transfers if alone or each.value != "target"]
    mirrored = {"scatter": "gather", "gather": "scatter"}
    forward = [f"{each.kind} {format_bytes(each.bytes)}" for each in transfers if each.kind != "reduce"]
    returned = [each for each in transfers if each.kind != "broadcast" and each.value != "target"]  # It is an integer.
    backward = [f"{mirrored.get(each.kind, each.kind)} {format_bytes(each.bytes)}" for each in returned]
    scene = Scene(subject, **options)
    assert forward and moves(scene) == sorted(forward)
    assert moves(Scene(subject, view="backward", **options)) == sorted(backward)
    assert scene.overlaps() == []


@pytest.mark.parametrize(("strategy", "kinds"), [("data", {"scatter", "broadcast", "gather"}), ("pipeline", {"send"})])
def test_workers_of_one_device_show_their_transfers(strategy, kinds):
    model = gm.parallelize(mlp(), (torch.randn(6, 4),), devices=["cpu", "cpu"], strategy=strategy)
    for subject in (model, model.plan):
        assert kinds <= {line.split()[0] for line in moves(Scene(subject))}


def test_a_plan_shows_its_shapes_and_where_no_gradient_flows():
    tokens = gm.Input(name="tokens")
    rows = tokens >> nn.Embedding(9, 4)
    cut = rows.detach()
    head = cut >> nn.Linear(4, 2)
    gm.name_nodes(locals())
    model = gm.parallelize(gm.Graph(tokens, [rows, head]), (torch.zeros(6, dtype=torch.int64),), devices=["cpu"])
    for subject in (model, model.plan):
        scene = Scene(subject, view="backward")
        assert scene.between("rows", "gradOutput 0").lines == ["float32[6, 4]"]
        assert "(integer)" in scene.between("tokens", "rows").text and "(detached)" in scene.between("rows", "cut").text


def test_a_run_shows_its_regions_devices_and_what_it_moved(workers):
    devices = workers(4)
    model = seated(mlp(), devices, [(0, 1), (0, 1), (2,), (3,)], microbatches=2)
    run, (a, b, c, d) = model.run(torch.randn(10, 4)), names(devices)
    run.backward(torch.randn(10, 2))
    scene = Scene(run)
    (region,) = scene.boxes
    assert region.lines == ["data-parallel", f"{a}: 6 rows", f"{b}: 4 rows"]
    assert [node.lines[0] for node in scene.nodes if region.holds(node)] == ["one", "two"]
    assert (scene.node("three").lines[-1], scene.node("four").lines[-1]) == (c, d)
    assert lighter(WORKERS[2]) in scene.node("three").fills and scene.footer[:5] == ["Devices", a, b, c, d]
    ends = [("x", "one"), ("two", "three"), ("three", "four")]
    assert [scene.between(*pair).lines[-1] for pair in ends] == ["scatter 160 B", "gather 320 B", "send 80 B"]
    assert "broadcast 160 B" in scene.node("one").lines

    scene, pieces = Scene(run, view="backward"), run.grad_shards("two")
    assert [scene.between(*pair).lines[-1] for pair in ends] == ["gather 160 B", "scatter 320 B", "send 80 B"]
    assert "reduce 160 B" in scene.node("one").lines
    assert scene.node("two").lines[-2:] == [
        f"{b}: [4, 8]",
        f"norm {torch.cat([each.cpu() for each in pieces[1::2]]).norm():.3g}",
    ]


def test_a_closed_box_tells_what_moves_inside_it():
    x = gm.Input(4)
    graph = gm.Graph(x, (x >> nn.Sequential(nn.Linear(4, 8), nn.Tanh())).annotate("block"))
    lines = Scene(seated(graph, ["cpu", "cpu"], [(0,), (1,)]).run(torch.randn(2, 4)), depth=0).node("block").lines
    assert lines == ["block", "Sequential", "Linear, Tanh", "40 parameters", "send 64 B", "cpu #0", "cpu #1"]


def test_many_ranks_are_named_together_and_sharding_is_marked():
    plan = gm.plan(mlp(), (torch.empty(130, 4),), hardware=gm.Hardware(devices=64, machines=8), strategy="data")
    nodes = (dataclasses.replace(plan.nodes[0], sharding="columns", span=0), *plan.nodes[1:])
    scene = Scene(dataclasses.replace(plan, nodes=nodes))
    assert scene.boxes[0].lines == ["data-parallel", "ranks 0-63: 2 or 3 rows each"]
    assert {"weights sharded by columns", "recomputed in backward"} <= set(scene.node("one").lines)
    assert scene.footer[1].startswith("rank 0 (cuda") and scene.footer[-1] == "49 more"


def test_a_plan_for_another_graph_is_refused(pipeline):
    with pytest.raises(gm.PlanError, match="another graph"):
        gm.draw(mlp(), plan=pipeline)


def test_the_timeline_has_each_pass_where_the_plan_puts_it(pipeline):
    scene = Scene(pipeline, view="timeline")
    lanes = sorted((node.bounds for node in scene.nodes if node.tooltip == "idle"), key=lambda bounds: bounds[1])
    assert len(lanes) == 4
    for activity in (each for each in pipeline.timeline if each.kind in ("forward", "backward")):
        left, top, right, bottom = lanes[activity.worker]
        x = left + (right - left) * (activity.start + activity.stop) / 2 / pipeline.step_time
        words = f"{activity.kind} of micro-batch {activity.microbatch}"
        bars = [node.bounds for node in scene.nodes if (node.tooltip or "").startswith(words)]
        assert any(a - 0.5 <= x <= c + 0.5 and b < (top + bottom) / 2 < d for a, b, c, d in bars)
    words = [node.text for node in scene.nodes]
    assert {"F0", "B3", *pipeline.devices} <= set(words)
    assert any(f"4 micro-batches: a step of {format_seconds(pipeline.step_time)}" in each for each in words)
    for forecast in pipeline.forecasts:
        assert {
            f"{format_bytes(forecast.peak_bytes)} of 1.0 GiB",
            f"{1 - forecast.busy / pipeline.step_time:.0%}",
        } <= set(words)


@pytest.mark.parametrize("schedule", ["interleaved", "zero-bubble"])
def test_the_timeline_shows_chunks_and_weight_halves_and_fits_a_page(schedule):
    with torch.device("meta"):
        graph, tokens = transformer(16), torch.empty(64, 256, dtype=torch.int64)
    options = {"strategy": "pipeline", "microbatches": 8, "loss": nn.MSELoss(), "schedule": schedule}
    scene = Scene(plan := gm.plan(graph, (tokens,), hardware=gm.Hardware(devices=4), **options), view="timeline")
    bars = [node for node in scene.nodes if "of micro-batch 3" in (node.tooltip or "")]
    marked = {bar.tooltip for bar in bars if bar.bounds[3] - bar.bounds[1] < 3}
    assert marked and marked == {b.tooltip for b in bars if "in chunk" in b.tooltip and "transfer" not in b.tooltip}
    halves = {bar.tooltip for bar in bars if bar.tooltip.startswith("backward for weights")}
    assert len(halves) == len({(a.worker, a.chunk) for a in plan.timeline if a.kind == "weights"})
    assert bool(halves) == (schedule == "zero-bubble") and max(scene.size) <= 1600
    assert any(f"({schedule})" in node.text for node in scene.nodes)


def test_many_workers_that_do_the_same_share_a_row_of_the_timeline():
    with torch.device("meta"):
        graph, tokens = transformer(4, 64), torch.empty(64, 256, dtype=torch.int64)
    hardware = gm.Hardware(devices=16, ranks=True)
    plan = gm.plan(graph, (tokens,), loss=nn.MSELoss(), hardware=hardware, mesh={"pipeline": 2, "replicate": 8})
    words = [node.text for node in Scene(plan, view="timeline").nodes]
    assert [each for each in words if each.startswith("rank")] == ["ranks 0-7", "ranks 8-15"]
    assert "Mesh: pipeline 2 x replicate 8" in words


@pytest.mark.parametrize("suffix", ["svg", "png", "pdf", "dot", "html"])
def test_the_timeline_comes_in_every_format_without_a_warning(pipeline, tmp_path, suffix, capfd):
    gm.draw(pipeline, first := tmp_path / f"a.{suffix}", view="timeline")
    gm.draw(gm.Plan.from_json(pipeline.to_json()), second := tmp_path / f"b.{suffix}", view="timeline")
    assert first.read_bytes() == second.read_bytes() and "Warning" not in capfd.readouterr().err


def test_a_plan_without_shapes_has_no_timeline():
    x = gm.Input()
    with pytest.raises(ValueError, match=r"Give gm\.plan an example"):
        gm.draw(gm.plan(gm.Graph(x, x.relu()), devices=["cpu"]), view="timeline")


def test_ranks_draw_the_whole_run_together():
    def draw_it():
        torch.manual_seed(0)
        graph, x = mlp(), torch.randn(6, 4)
        expected = float(graph.run(x).value("three").norm())
        model = seated(graph, "auto", [(0, 1), (0, 1), (1,), (1,)], example=(x,))
        run = model.run(x)
        before = Scene(run, view="backward")
        run.backward(torch.randn(6, 2))
        scene = Scene(run)
        assert not any(edge.dashed for edge in before.edges + Scene(run, view="backward").edges)
        assert scene.boxes[0].lines == ["data-parallel", "rank 0: 3 rows", "rank 1: 3 rows"]
        assert scene.node("three").lines[-2:] == Scene(model).node("three").lines[-2:] == ["18 parameters", "rank 1"]
        return scene.between("three", "four").lines[1] == f"norm {expected:.3g}"

    assert on_ranks(2, draw_it) == [True, True]


def test_the_timeline_says_when_its_bars_are_longer_than_the_work(pipeline):
    def explains(share):
        passes = [each for each in pipeline.timeline if each.kind not in ("transfer", "reduce")]
        forecasts = [
            dataclasses.replace(each, busy=share * sum(a.stop - a.start for a in passes if a.worker == each.worker))
            for each in pipeline.forecasts
        ]
        scene = Scene(dataclasses.replace(pipeline, forecasts=tuple(forecasts)), view="timeline")
        return any("waits within bars" in node.text for node in scene.nodes)

    assert explains(0.5) and not explains(1)
