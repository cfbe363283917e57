import re
from collections import OrderedDict

import pytest
import torch
from torch import nn

import graphmod as gm
from graphmod.layers import CAddTable, SelectTable
from tests.diagrams.models import decoder
from tests.diagrams.scene import Scene
from tests.support import seated
from viz import gallery

TIMES, MINUS, SIGMA = "\N{MULTIPLICATION SIGN}", "\N{MINUS SIGN}", "\N{GREEK SMALL LETTER SIGMA}"


def figure(subject, **options):
    return Scene(subject, style="compact", **options)


def test_an_lstm_cell_has_gates_signs_and_a_straight_memory():
    scene = figure(gallery.lstm_cell(), direction="right")
    words = ["x", "h", "c", "from_x", "from_h", "gates", "tanh", "tanh", "h", "c"]
    assert sorted(scene.titles) == sorted([*words, *[SIGMA] * 3, *[TIMES] * 3, "+", "+"])
    assert scene.below("gates") == ["tanh", SIGMA, SIGMA, SIGMA]
    assert scene.between("forget_gate", "kept").lines == ["forget_gate"]
    assert len({round(scene.node(name).centre[1]) for name in ("c", "kept", "next_c", "output c")}) == 1
    left, top, right, bottom = scene.node("kept").bounds
    assert right - left == pytest.approx(bottom - top) and right - left < 22
    assert scene.size[0] < 750 and scene.size[1] < 250


def test_a_transformer_has_its_two_stacks_side_by_side():
    with torch.device("meta"):
        scene = figure(gallery.encoder_decoder(3, 16), direction="up")
    encoder, decoder = scene.boxes
    nodes = sorted(scene.nodes, key=lambda node: -node.top)
    inside = [[node.text for node in nodes if node.lines and box.holds(node)] for box in scene.boxes]
    attend, feed = ["Multi-head attention", "+", "LayerNorm"], ["FeedForward", "+", "LayerNorm"]
    assert inside == [attend + feed, attend + attend + feed] and encoder.lines == decoder.lines == [f"{TIMES} 3"]
    assert encoder.bounds[2] < decoder.bounds[0] and encoder.bounds[1] < decoder.bounds[3]


def test_an_imported_model_shows_its_layers_and_no_bookkeeping():
    scene = figure(decoder())
    attend = ["LayerNorm", "q_proj", "k_proj", "v_proj", "RoPE & Attention", "o_proj", "+"]
    block = [*attend, "LayerNorm", "Linear", "GELU", "Linear", "+"]
    assert sorted(scene.titles) == sorted(["ids", "embed", *block, "head", "output"])
    assert [box.text for box in scene.boxes] == [f"layers {TIMES} 6", "Attention", "mlp"]


def test_an_imported_convolution_takes_in_its_norm_and_activation_and_wrappers_go():
    def unit(width, *more):
        return nn.Sequential(nn.Conv2d(4, width, 3, padding=1), nn.BatchNorm2d(width), *more)

    stages = nn.Sequential(nn.Sequential(unit(4, nn.ReLU()), unit(4, nn.MaxPool2d(2))), unit(8), nn.Tanh())
    graph = gm.from_module(nn.Sequential(OrderedDict(stages=stages, flatten=nn.Flatten())), (torch.zeros(2, 4, 6, 6),))
    scene, conv = figure(graph), f"Conv 3{TIMES}3"
    titles = [f"{conv}, 4 + BN + ReLU", f"{conv}, 4", "BatchNorm", "Max pool", f"{conv}, 8 + BN", "tanh", "Flatten"]
    assert [node.text for node in sorted(scene.nodes, key=lambda node: node.top)][1:-1] == titles
    assert [box.text for box in scene.boxes] == ["stages.0", ""]
    assert figure(graph, depth=9).titles.count("BatchNorm") == 3 and figure(graph, depth=9).boxes[0].text == "stages"


@pytest.mark.parametrize(
    ("make", "label"),
    [
        (lambda x: x >> nn.Sigmoid(), SIGMA),
        (lambda x: (x >> nn.ReLU()).annotate("relu"), "ReLU"),
        (lambda x: x >> nn.Conv2d(4, 8, 3, stride=2), f"Conv 3{TIMES}3, 8, /2"),
        (lambda x: (x >> nn.Conv2d(4, 8, 3)).annotate("stem"), "stem"),
        (lambda x: x >> nn.BatchNorm2d(4), "BatchNorm"),
        (lambda x: (x + x).annotate(label="join"), "join"),
        (lambda x: [x, x] >> CAddTable(), "+"),
        (lambda x: x * 0.5, f"{TIMES} 0.5"),
        (lambda x: 1 - x, f"1 {MINUS}"),
        (lambda x: x / 2, "÷ 2"),
        (lambda x: x - torch.ones(6), f"{MINUS} constant"),
        (lambda x: x * torch.ones(6), TIMES),
        (lambda x: torch.add(x, x, alpha=2), "Add"),
        (lambda x: torch.cat([x, x]), "Concat"),
        (lambda x: [x, x.exp()] >> SelectTable(1) >> nn.Identity(), "exp"),
    ],
)
def test_a_node_has_one_short_label(make, label):
    x = gm.Input((4, 6, 6), name="x")
    scene = figure(gm.Graph(x, make(x)))
    assert [node.lines for node in scene.nodes] == [["x"], [label], ["output"]]
    assert [edge.lines for edge in scene.edges] == [[], []]


def test_what_is_subtracted_is_marked():
    a, b = gm.Input(2, name="a"), gm.Input(2, name="b")
    scene = figure(gm.Graph([a, b], b - a))
    assert (scene.between("a", "sub").lines, scene.between("b", "sub").lines) == ([MINUS], [])


def test_a_run_keeps_its_faults_and_loses_its_dtypes_and_norms():
    scene = figure(gallery.nan_hunt(), view="both")
    words = " ".join(item.text for item in scene.nodes + scene.edges)
    assert "first NaN in backward" in words and "holds NaN" in words and "∂ anchor" in words
    assert not re.search("float32|norm|parameters", words)


def test_a_transfer_outlives_the_plumbing_that_it_went_through():
    x = gm.Input(4, name="x")
    a, b = (x >> nn.Linear(4, 4)).annotate("dense").chunk(2, 1).unpack(2)
    graph = gm.Graph(x, ((a >> nn.Identity()) * b).annotate("product"))
    model = seated(graph, ["cpu", "cpu"], {"dense": (0,), "chunk": (0,), ...: (1,)})
    run = model.run(torch.ones(2, 4))
    assert figure(run).between("chunk", "product").lines == ["send 32 B"]
    assert figure(run).footer[:3] == ["Devices", "cpu #0", "cpu #1"]


@pytest.mark.parametrize(
    ("make", "sign"),
    [
        (lambda a, b: torch.rsub(a, b), MINUS),
        (lambda a, b: torch.sub(b, other=a), MINUS),
        (lambda a, b: b / a, "÷"),
        (lambda a, b: b**a, "^"),
        (lambda a, b: b @ a, "@"),
    ],
)
def test_the_operand_to_the_right_of_a_sign_is_marked(make, sign):
    a, b = gm.Input(2, name="a"), gm.Input(2, name="b")
    scene = figure(gm.Graph([a, b], make(a, b).annotate("output_")))
    assert (scene.between("a", "output_").lines, scene.between("b", "output_").lines) == ([sign], [])


class Formula(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.formula, self.first = formula, nn.Identity()  # A module with no children is not opened.

    def forward(self, a, b, c):
        return self.formula(self.first(a), b, c)


def imported(formula, c=None):
    return figure(gm.from_module(Formula(formula), (torch.ones(2, 2), torch.ones(2, 2), c or torch.ones(2, 2))))


def test_an_imported_difference_has_a_sign_only_if_that_can_be_read():
    scene = imported(lambda a, b, c: (b.t() - a.t(), c))
    assert (scene.between("a", MINUS).lines, scene.between("b", MINUS).lines) == ([MINUS], [])
    scene = imported(lambda a, b, c: a - b - c)
    assert scene.below("c") == ["Sub"] and not any(edge.lines for edge in scene.edges)


def test_a_joined_node_ends_with_its_last_operation():
    assert imported(lambda a, b, c: (a.sigmoid() * b + c) * a).below("c") == [f"{SIGMA} … Mul"]


def test_noise_and_lookups_are_no_bookkeeping():
    def noisy(a, b, c):
        noise = torch.randn(a.shape)
        return a + noise, b * noise, c

    assert "randn" in imported(noisy).titles
    assert imported(lambda a, b, c: (a[c], b), torch.ones(1, dtype=torch.int64)).below("c") == ["Slice"]


def test_an_output_that_reads_no_input_keeps_its_maker():
    assert imported(lambda a, b, c: (a + b + c, torch.zeros(3))).below("zeros") == ["output 1"]


def test_copies_side_by_side_do_not_look_like_a_stack():
    x = gm.Input(4, name="x")
    towers = [x >> nn.Linear(4, 4) for _ in range(9)]
    assert figure(gm.Graph(x, torch.cat(towers, 1))).below("x") == [f"Linear {TIMES} 9 in parallel"]
    assert f"Linear {TIMES} 9" in figure(nn.Sequential(*[nn.Linear(4, 4) for _ in range(9)])).titles


def test_shared_weights_are_marked():
    a, b, twin = gm.Input(4), gm.Input(4), nn.Linear(4, 4)
    scene = figure(gm.Graph([a, b], ((a >> twin) + (b >> twin)) >> nn.Linear(4, 1)))
    marks = sorted(node.lines[1:] for node in scene.nodes if node.lines[0] == "Linear")
    assert marks == [[], ["shared weights"], ["shared weights"]]
    assert [f"Linear {TIMES} 9", "shared weights"] in [node.lines for node in figure(nn.Sequential(*[twin] * 9)).nodes]
