import re

import pytest
import torch
from torch import nn

import graphmod as gm
from benchmarks.workloads import GPT, CharRNN, token_loss
from tests.diagrams.models import decoder, residual
from tests.diagrams.scene import Scene
from tests.diagrams.test_layout import assert_tidy
from tests.support import seated
from tests.sweeps import some

TIMES = "\N{MULTIPLICATION SIGN}"


def widening(layers):
    return nn.Sequential(*[nn.Linear(width, width + 1) for width in range(1, layers + 1)])


def staged(graph, example, starts):
    """A stage begins at each of these nodes."""
    stage, seats = 0, {}
    for node in gm.plan(graph, example, devices=["cpu"]).nodes:
        seats[node.name] = (stage := stage + (node.name in starts),)
    return seated(graph, ["cpu"] * (len(starts) + 1), seats, example=example)


@pytest.fixture(scope="module")
def pipeline():
    starts = ["layers.0.norm2", "layers.3.norm1", "layers.5.norm1"]
    return staged(decoder(), (torch.zeros(4, 5, dtype=torch.int64),), starts)


@pytest.mark.parametrize("direction", some(["down", "right", "up"], 3))
def test_a_long_chain_goes_on_in_columns(direction):
    scene = Scene(widening(26), direction=direction)
    assert max(scene.size) <= 1600 and len(scene.nodes) == 28 and len(scene.edges) == 27
    assert_tidy(scene)
    assert max(Scene(widening(26), direction=direction, depth=1).size) > 1600


@pytest.mark.parametrize("style", ["detailed", "compact"])
def test_a_block_is_opened_once_however_stages_cut_its_copies(pipeline, style):
    scene = Scene(pipeline, style=style)
    assert max(scene.size) <= 1600 and scene.titles.count("q_proj") == 1
    assert scene.node("layers.1.attention.q_proj")  # The first copy that lies in one stage.
    assert_tidy(scene)


def test_the_closed_copies_keep_their_devices_and_transfers(pipeline):
    scene = Scene(pipeline.run(torch.zeros(4, 5, dtype=torch.int64)))
    assert scene.node("layers.0").lines[-2:] == ["cpu #0", "cpu #1"]
    assert {f"{TIMES} 2 in a row", "cpu #2"} <= set(scene.node("layers.3").lines)
    assert scene.between("layers.3", "layers.5").lines[-1] == "send 640 B"
    assert (
        scene.node("layers.5").lines[2]
        == f"{sum(each.name.startswith('layers.5.') for each in pipeline.plan.nodes)} nodes"
    )
    assert Scene(pipeline, depth=9).titles.count("q_proj") == 4


def test_copies_that_have_no_box_of_their_own_are_closed_too():
    scene = Scene(staged(residual(12), (torch.zeros(2, 4),), ["dense4", "dense8"]))
    assert [title for title in scene.titles if title.startswith("tanh")] == ["tanh"]
    assert sum(f"{TIMES} 4 in a row" in item.lines for item in scene.nodes + scene.boxes) == 3


def test_many_stages_are_closed_together():
    x = hidden = gm.Input(4)
    for index in range(64):
        hidden = (hidden >> widening(3).insert(0, nn.Linear(4, 1))).annotate(f"block{index}")
    scene = Scene(
        staged(gm.Graph(x, hidden), (torch.zeros(2, 4),), [f"block{index}.0" for index in range(1, 64)]), view="both"
    )
    assert max(scene.size) <= 1600 and scene.titles.count("3") == 2
    assert any(re.fullmatch(r"workers \d+-\d+", node.lines[-1]) for node in scene.nodes)


def test_the_boxes_around_a_fault_open_first():
    net = nn.Sequential(*[nn.Sequential(*widening(10 + index), nn.Linear(11 + index, 1)) for index in range(12)])
    with torch.no_grad():
        net[7][3].weight.fill_(torch.nan)
    x = gm.Input(1)
    scene = Scene(gm.Graph(x, (x >> net).annotate("net")).run(torch.ones(2, 1)))
    assert max(scene.size) <= 1600 and "first NaN in forward" in scene.node("net.7.3").text
    assert re.fullmatch(r"\d+ nodes", scene.node("net.0").lines[2])


def test_an_imported_model_loses_its_bookkeeping_before_its_layers():
    everything, scene = Scene(decoder(), depth=9), Scene(decoder(), view="both")
    assert "flatten" in everything.titles and "flatten" not in scene.titles and "o_proj" in scene.titles
    assert "left out" in scene.footer[-1] and max(scene.size) <= 1600


def test_shapes_that_repeat_go_before_a_box_closes():
    net = nn.Sequential(*[layer for linear in widening(27) for layer in (linear, nn.Tanh())])
    scene = Scene(gm.Graph(x := gm.Input(1), (x >> net).annotate("net")), view="both")
    assert scene.footer == ["A shape is given only where it changes."] and max(scene.size) <= 1600
    edges = {edge.tooltip: edge.lines for edge in scene.edges}
    assert edges["0 → 1"] == edges["1 → 0"] == ["float32[batch, 2]"] and edges["1 → 2"] == []


def test_a_picture_that_is_a_little_too_long_is_squeezed_into_one_column():
    layers = next(count for count in range(15, 30) if Scene(widening(count), depth=1).size[1] > 1600)
    scene = Scene(widening(layers))
    assert scene.size[1] <= 1600 and len({round(node.centre[0]) for node in scene.nodes}) == 1
    assert_tidy(scene)


@pytest.mark.parametrize("strategy", some(["pipeline", "data", "tensor"], 2))
def test_both_passes_of_a_gpts_plan_show_one_block_on_about_a_page(strategy):
    with torch.device("meta"):
        net, ids = GPT(), torch.zeros(32, 512, dtype=torch.int64)
    net = gm.from_module(net, (ids,))
    plan = gm.plan(net, (ids,), loss=token_loss, hardware=gm.Hardware(devices=4, ranks=True), strategy=strategy)
    scene = Scene(net, plan=plan, view="both")
    assert max(scene.size) <= 1760 and scene.titles.count("qkv") == 2


def test_an_unrolled_cell_shows_its_inside():
    scene = Scene(gm.from_module(CharRNN(16, 6), (torch.zeros(3, 6, dtype=torch.int64),)))
    assert max(scene.size) <= 1920 and any("to the next copy" in edge.lines for edge in scene.edges)
