"""Placements within groups, and each pass's collectives. The expected bytes are those of ring algorithms."""

import pytest
import torch
from torch import nn

import graphmod as gm
from graphmod.text import format_bytes
from tests.diagrams.scene import Scene
from tests.ranks.support import on_ranks
from viz.gallery import gated_mlp

NAMES = ("all-gather", "all-reduce", "all-to-all", "reduce-scatter", "broadcast", "reduce")
ROWS, WIDTH = 4, 16
VALUE, WEIGHT, NORM = ROWS * 256 * WIDTH * 4, 4 * WIDTH * WIDTH * 4, WIDTH * 4  # Bytes.


def planned(mesh, devices, layers=2):
    graph, hardware = gated_mlp(layers, WIDTH), gm.Hardware(devices=devices, ranks=True)
    return graph, gm.plan(graph, (torch.empty(ROWS, 256, WIDTH),), loss=nn.MSELoss(), hardware=hardware, mesh=mesh)


def collectives(scene, name):
    return sorted(line for line in scene.node(name).lines if line.split()[0] in NAMES)


def said(sizes):
    return sorted(f"{name} {format_bytes(size)}" for name, size in sizes.items())


CASES = {  # For the nodes `norm` and `down`, forward and backward.
    "data": (
        {"replicate": 4},
        [{}, {}, {"all-reduce grads": 6 * NORM}, {"all-reduce grads": 6 * WEIGHT}],
    ),
    "sharded": (
        {"shard": 4},
        [
            {"all-gather weights": 3 * NORM},
            {"all-gather weights": 3 * WEIGHT},
            {"all-gather weights": 3 * NORM, "reduce-scatter grads": 3 * NORM},
            {"all-gather weights": 3 * WEIGHT, "reduce-scatter grads": 3 * WEIGHT},
        ],
    ),
    "tensor": (
        {"tensor": 4},
        [{}, {"all-reduce": 6 * VALUE}, {"all-reduce grads": 6 * NORM}, {"all-reduce": 6 * VALUE}],
    ),
    "data and tensor+sequence": (
        {"replicate": 2, "tensor+sequence": 2},
        [
            {"all-gather": VALUE},
            {"reduce-scatter": VALUE},
            {"reduce-scatter": VALUE, "all-reduce grads": 6 * NORM},
            {"all-gather": VALUE, "all-reduce grads": 2 * WEIGHT},
        ],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_each_pass_has_its_own_collectives(case):
    mesh, expected = CASES[case]
    graph, plan = planned(mesh, 4, layers=3)
    for subject, options in ((graph, {"plan": plan}), (gm.Plan.from_json(plan.to_json()), {})):
        for style in ("detailed", "compact"):
            scenes = [Scene(subject, view=view, style=style, fold=False, **options) for view in ("forward", "backward")]
            found = [collectives(scene, name) for scene in scenes for name in ("1.norm", "1.down")]
            assert found == list(map(said, expected))


def test_values_and_weights_show_their_placements():
    graph, plan = planned({"replicate": 2, "tensor+sequence": 2}, 4)
    for subject, options in ((graph, {"plan": plan}), (plan, {})):
        forward, backward = (Scene(subject, view=view, **options) for view in ("forward", "backward"))
        ends = [("0.norm", "0.up"), ("0.up", "0.mul"), ("0.down", "0.add")]
        assert [forward.between(*pair).lines[1] for pair in ends] == ["Replicate", "Shard(2)", "Shard(1)"]
        assert [backward.between(*pair).lines[1] for pair in ends[1:]] == ["Shard(2)", "Shard(1)"]
        words = {line for edge in backward.edges for line in edge.lines}
        assert "Partial" in words and "Replicate" not in words
        assert forward.boxes[0].lines == [
            "data- and tensor+sequence-parallel",
            "ranks 0-1: 2 rows",
            "ranks 2-3: 2 rows",
        ]
        assert "Mesh: replicate 2 x tensor+sequence 2." in forward.footer
    scene = Scene(graph, plan=plan)
    assert "weight: Shard(0)" in scene.node("0.up").lines and "weight: Shard(1)" in scene.node("0.down").lines
    assert Scene(graph, plan=plan, style="compact", fold=False).between("0.down", "0.add").lines == ["Shard(1)"]


def test_a_repeated_block_gives_totals_and_says_so():
    graph, plan = planned({"tensor": 4}, 4, layers=5)
    scene = Scene(graph, plan=plan)
    assert collectives(scene, "0.down") == said({"all-reduce": 5 * 6 * VALUE}) and "totals" in scene.footer[-1]
    closed = Scene(graph, plan=plan, depth=0).node("0")
    assert said({"all-reduce": 6 * VALUE})[0] in closed.lines and "Shard" not in closed.text


def test_a_pipeline_of_groups_has_its_sends_and_its_collectives():
    graph, plan = planned({"pipeline": 2, "tensor": 2}, 4)
    for view in ("forward", "backward"):
        scene = Scene(graph, plan=plan, view=view)
        assert [collectives(scene, f"{layer}.down") for layer in (0, 1)] == [said({"all-reduce": 2 * VALUE})] * 2
        assert any(line.startswith("send") for edge in scene.edges for line in edge.lines)


def test_a_run_shows_the_collectives_that_its_code_makes_at_its_own_size():
    model = gm.parallelize(gated_mlp(1, WIDTH), (torch.randn(1, 256, WIDTH),), devices=["cpu"] * 2, strategy="tensor")
    run = model.run(torch.randn(ROWS, 256, WIDTH))
    lines = [line for node in Scene(run).nodes for line in node.lines]
    for name in ("all-gather", "all-reduce", "reduce-scatter"):
        assert sum(line.startswith(name) for line in lines) == run.code.count(f"{name.replace('-', '_')}(")
    assert said({"all-reduce": 2 * VALUE})[0] in Scene(run).node("0.down").lines


def test_a_run_on_ranks_shows_how_they_hold_its_weights():
    def draw_it():
        example = (torch.randn(2, 256, WIDTH),)
        model = gm.parallelize(gated_mlp(1, WIDTH), example, strategy="sharded", costs="estimate")
        run = model.run(torch.randn(ROWS, 256, WIDTH))
        return [collectives(Scene(run, view=view), "0.down") for view in ("forward", "backward")]

    expected = [{"all-gather weights": WEIGHT}, {"all-gather weights": WEIGHT, "reduce-scatter grads": WEIGHT}]
    assert on_ranks(2, draw_it) == [list(map(said, expected))] * 2


@pytest.mark.parametrize("ranks", [False, True])
@pytest.mark.parametrize("mixed", [False, True])
def test_a_replicated_value_is_gathered_once(ranks, mixed):
    x = gm.Input((256, WIDTH))
    hidden = (x >> nn.Linear(WIDTH, 4 * WIDTH) >> nn.ReLU() >> nn.Linear(4 * WIDTH, WIDTH)).annotate("down")
    graph = gm.Graph(x, hidden - hidden.mean(0) if mixed else hidden)  # That mixes rows, and so runs whole.
    hardware, mesh = gm.Hardware(devices=4, ranks=ranks), {"replicate": 2, "tensor": 2}
    plan = gm.plan(graph, (torch.empty(ROWS, 256, WIDTH),), hardware=hardware, mesh=mesh)
    gathers = [line for edge in Scene(graph, plan=plan).edges for line in edge.lines if line.startswith("gather")]
    assert gathers and set(gathers) == set(said({"gather": VALUE}))
