import itertools

import pytest
import torch
from torch import nn

import graphmod as gm
from tests.diagrams.models import decoder, nested, unrolled
from tests.diagrams.scene import Scene
from tests.sweeps import LONG
from viz import gallery

LOOKS = list(itertools.product(["forward", "backward", "both"], ["detailed", "compact"], ["down", "right", "up"]))


def distance(point, bounds):
    left, top, right, bottom = bounds
    return max(left - point[0], point[0] - right, top - point[1], point[1] - bottom)


def assert_tidy(scene):
    assert scene.overlaps() == [] and scene.merged() == []
    nodes = {node.id: node for node in scene.nodes}
    for edge in scene.edges:  # An arrow's head lies between its line and the node.
        upper, lower = (nodes[name] for name in edge.id.split("->"))
        assert distance(edge.outline[0], upper.bounds) < 15 > distance(edge.outline[-1], lower.bounds)
    boxes = [box for box in scene.boxes if box.outline]
    for one, other in itertools.combinations(boxes, 2):
        (a, b, c, d), (e, f, g, h) = one.bounds, other.bounds
        assert one.holds(other) or other.holds(one) or c <= e or g <= a or d <= f or h <= b


@pytest.mark.parametrize("seed", range(72 if LONG else 4))
def test_random_nested_graphs_are_tidy_and_fit(seed):
    view, style, direction = LOOKS[7 * seed % len(LOOKS)]
    scene = Scene(nested(seed), view=view, style=style, direction=direction)
    assert_tidy(scene)
    assert max(scene.size) <= 1600


@pytest.mark.parametrize("style", ["detailed", "compact"])
def test_edges_into_a_box_stay_apart(style):
    assert_tidy(Scene(decoder(), style=style, depth=9))


@pytest.mark.parametrize(("direction", "axis", "way"), [("down", 1, 1), ("right", 0, 1), ("up", 1, -1)])
def test_the_forward_pass_goes_one_way_and_the_two_views_line_up(direction, axis, way):
    scene = Scene(gallery.three_inputs(), view="both", direction=direction, depth=9)
    nodes = {node.id: node for node in scene.nodes}
    for edge in scene.edges:
        upper, lower = (nodes[name].centre[axis] for name in edge.id.split("->"))
        assert way * (lower - upper) > 0
    forward, backward = ([n for n in scene.nodes if n.id[0] == view and n.lines != ["Σ"]] for view in "fb")
    assert [node.centre[axis] for node in forward] == pytest.approx([node.centre[axis] for node in backward], abs=0.6)
    assert max(node.centre[1 - axis] for node in forward) < min(node.centre[1 - axis] for node in backward)


def test_a_box_spans_the_same_rows_in_both_views():
    boxes = Scene(decoder(), view="both", depth=9).boxes
    forward, backward = (
        [box.bounds[1::2] for box in boxes if box.id.startswith(f"cluster_{v}") and box.outline] for v in "fb"
    )
    assert len(forward) > 2 and forward == backward


def test_the_main_way_is_straight_and_nothing_crosses_that_need_not():
    scene = Scene(decoder(), style="compact")
    spine = ["ids", "embed", "layers.0.norm1", "layers.0.norm2", "layers.0.mlp.1", "head"]
    assert len({round(scene.node(name).centre[0]) for name in spine}) == 1
    scene = Scene(gallery.three_inputs(), view="backward")
    across = [scene.node(name).centre[0] for name in ("a", "b", "c")]
    assert across == sorted(across) and scene.node("left").centre[0] < scene.node("right").centre[0]


def test_a_node_that_feeds_its_own_next_copy_has_a_loop():
    x, hidden, cell, results = gm.Input(3), gm.Input(4), nn.GRUCell(3, 4), []
    start = hidden
    for _ in range(12):
        results.append(hidden := gm.apply(cell, x, hidden))
    for options in ({}, {"direction": "right"}, {"style": "compact"}):
        scene = Scene(gm.Graph([x, start], torch.stack(results)), **options)
        assert any(len(set(edge.id.split("->"))) == 1 for edge in scene.edges)
        assert_tidy(scene)
    assert_tidy(Scene(unrolled(10), style="compact", view="both"))
