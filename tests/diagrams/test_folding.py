import re

import pytest
import torch
from torch import nn

import graphmod as gm
from graphmod.diagrams import subjects
from graphmod.diagrams.backward import Backward
from graphmod.diagrams.closing import collapse, limit_depth
from graphmod.diagrams.forward import Forward
from graphmod.diagrams.repeats import fold_repeats
from tests.diagrams.models import residual, tangle, unrolled
from tests.diagrams.scene import Scene
from tests.support import seated
from tests.sweeps import some
from viz.gallery import transformer

TIMES = "\N{MULTIPLICATION SIGN}"


def counts(scene):
    return sorted(
        int(line.split()[1].replace(",", ""))
        for item in scene.nodes + scene.boxes
        for line in item.lines
        if line[0] == TIMES
    )


def test_a_cell_that_is_unrolled_is_drawn_once_with_its_loop():
    scene = Scene(unrolled(100))
    assert sorted(scene.titles) == ["add", "getitem", "linear", "linear_1", "output", "stack", "start", "tanh", "x"]
    assert scene.boxes[0].lines == [f"{TIMES} 100 in a row", "sharing their weights"]
    assert scene.node("getitem").lines[1] == "getitem([:, 0…99])"
    assert scene.between("linear_1", "tanh").lines == ["to the next copy", "float32[batch, 4]"]
    assert scene.between("tanh", "stack").text == "0…99: float32[batch, 4]"
    assert scene.node("tanh").tooltip.endswith("99 more up to tanh_99")
    assert scene.overlaps() == []


def test_its_backward_sums_what_all_steps_read_and_what_goes_two_ways():
    scene = Scene(unrolled(100), view="backward")
    assert (scene.below("x"), scene.below("start"), scene.below("tanh")) == (["Σ"], ["linear_1"], ["Σ"])
    assert sorted(node.tooltip for node in scene.nodes if node.lines == ["Σ"]) == [
        "the sum of 100 gradients of x",
        "the sum of 2 gradients of tanh … tanh_99",
    ]
    assert scene.overlaps() == []


def test_twelve_layers_are_one_card_with_their_parameters():
    graph = transformer(width=16)
    each = sum(weight.numel() for weight in graph.layer0.parameters())
    assert Scene(graph).node("layer0").lines == [
        "layer0…11",
        "TransformerEncoderLayer(16, heads=8)",
        f"{TIMES} 12 in a row",
        f"{12 * each:,} parameters in all",
        f"{each:,} parameters each",
    ]
    assert len(Scene(graph, fold=False).nodes) == 12 + 4


def test_a_closed_repeat_counts_one_copy_and_spans_the_norms_of_all():
    run = (graph := residual(10)).run(torch.randn(3, 4))
    run.backward(torch.ones(3, 4))
    diagram = fold_repeats(subjects.read(run, None, gradients=True))
    diagram.parts = collapse(limit_depth(diagram.parts, 0))
    lines = [line.text for view in (Forward, Backward) for line in view(diagram).picture.cards[1].lines]
    norms = [float(getattr(graph, f"dense{index}").bias.grad.norm()) for index in range(10)]
    assert {"200 parameters in all", "20 parameters each", "Linear, tanh, add"} <= set(lines)
    assert f"∂ dense0.bias [4], norm {min(norms):.3g} … {max(norms):.3g}" in lines


def test_repeats_within_repeats():
    x = hidden = gm.Input(4)
    for _ in range(5):
        hidden = hidden >> residual(6) >> nn.LayerNorm(4)
    scene = Scene(gm.Graph(x, hidden))
    assert counts(scene) == [5, 6] and len(scene.nodes) == 7
    assert scene.overlaps() == []


def test_copies_side_by_side_and_many_inputs():
    inputs = [gm.Input(3) for _ in range(20)]
    scene = Scene(gm.Graph(inputs, torch.cat([each >> nn.Linear(3, 2) for each in inputs], 1)))
    assert scene.titles == ["input … input_19", "linear … linear_19", "cat", "output"]
    assert f"{TIMES} 20" in scene.nodes[1].lines


@pytest.mark.parametrize("change", ["width", "name", "wiring", "frozen", "pin"])
def test_a_copy_that_differs_is_kept_apart(change):
    nodes = [gm.Input(4)]
    for index in range(21):
        odd = index == 10
        dense = nn.Linear(4, 4, bias=not (odd and change == "width")).requires_grad_(not (odd and change == "frozen"))
        hidden = (nodes[-1] >> dense).annotate("bottleneck" if odd and change == "name" else f"dense{index}")
        hidden = hidden.on("cpu") if odd and change == "pin" else hidden
        nodes.append(hidden + nodes[-1] if not odd or change != "wiring" else hidden + hidden)
    scene = Scene(gm.Graph(nodes[0], nodes[-1]))
    odd = scene.node("bottleneck" if change == "name" else "dense10")
    assert len(counts(scene)) == 2 and not any(box.holds(odd) for box in scene.boxes)


def test_small_graphs_stay_as_they_are():
    assert counts(Scene(nn.Sequential(*[layer for _ in range(4) for layer in (nn.Linear(2, 2), nn.ReLU())]))) == []


def test_copies_are_counted_for_each_device():
    seats = {f"layer{index}": (0,) if index < 5 else (1,) for index in range(12)} | {"embedding": (0,), ...: (1,)}
    scene = Scene(seated(transformer(width=16), ["cpu", "cpu"], seats))
    assert [(node.lines[0], node.lines[-1]) for node in scene.nodes[2:4]] == [
        ("layer0…4", "cpu #0"),
        ("layer5…11", "cpu #1"),
    ]


def test_a_run_gives_the_range_of_the_copies_norms():
    run = residual(10).run(torch.randn(3, 4))
    norms = [float(run.value(f"dense{index}").norm()) for index in range(10)]
    assert Scene(run).between("dense0", "tanh").lines[1] == f"norm {min(norms):.3g} … {max(norms):.3g}"


@pytest.mark.parametrize("seed", range(12))
def test_every_node_is_drawn_or_counted(seed):
    generator, nodes = torch.Generator().manual_seed(seed), [gm.Input(name="x")]

    def pick(limit):
        return int(torch.randint(limit, (), generator=generator))

    for _ in range(4):
        motif = [(pick(3), 1 + pick(3)) for _ in range(1 + pick(4))]
        for kind, back in motif * (1 + pick(12)):
            nodes.append([nodes[-1].tanh(), nodes[-1] + nodes[-min(back, len(nodes))], nodes[-1] * nodes[0]][kind])
    for view in ("forward", "backward"):
        scene = Scene(gm.Graph(nodes[0], nodes[-1]), view=view)
        more = [int(found[1]) for node in scene.nodes if (found := re.search(r"and (\d+) more", node.tooltip))]
        assert len([title for title in scene.titles if title != "Σ"]) + sum(more) == len(nodes) + 1


@pytest.mark.parametrize("reach", some([5000, 5]))
def test_five_thousand_nodes_that_do_not_repeat_are_grouped(reach):
    scene = Scene(tangle(5000, reach))
    sizes = [re.fullmatch(r"([\d,]+) nodes", node.lines[1]) for node in scene.nodes[1:-1]]
    assert len(sizes) <= 21 and sum(int(size[1].replace(",", "")) for size in sizes) == 5000


def test_boxes_close_before_nodes_are_grouped():
    x = hidden = gm.Input()
    for index in range(15):
        hidden = (hidden >> tangle(30, 3, seed=index)).annotate(f"part{index}")
    assert Scene(gm.Graph(x, hidden)).titles == ["input", *[f"part{index}" for index in range(15)], "output"]
