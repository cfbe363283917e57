import pytest
import torch
from torch import nn

import graphmod as gm
from graphmod import layers
from graphmod.diagrams import inference
from graphmod.diagrams.palette import lighter
from tests.diagrams.scene import Scene, names
from viz.gallery import lstm_cell, three_inputs


def chain(first, **modules):
    node = first.annotate("x")
    for name, module in modules.items():
        node = (node >> module).annotate(name)
    return gm.Graph(first, node)


def test_nodes_show_name_layer_arguments_and_parameters():
    scene = Scene(
        chain(gm.Input((3, 8, 8)), conv=nn.Conv2d(3, 4, 3, stride=2), norm=nn.BatchNorm2d(4), drop=nn.Dropout())
    )
    assert scene.node("conv").lines == ["conv", "Conv2d 3 → 4, 3x3, stride 2x2", "112 parameters"]
    assert scene.node("norm").lines == ["norm", "BatchNorm2d(4)", "8 parameters"]
    assert scene.node("drop").lines == ["drop", "Dropout(p=0.5)"]
    assert scene.between("x", "conv").text == "float32[batch, 3, 8, 8]"
    assert scene.between("drop", "output").text == "float32[batch, 4, 3, 3]"


def test_functions_show_the_arguments_that_are_no_nodes():
    x = gm.Input(6)
    sliced, flipped = x[:, 1:3], 1 - x
    scaled = flipped * nn.Parameter(torch.ones(6))
    gm.name_nodes(locals())
    scene = Scene(gm.Graph(x, [sliced, scaled]))
    assert scene.node("sliced").lines[1] == "getitem([:, 1:3])"
    assert scene.node("flipped").lines[1] == "sub(1, _)"
    assert scene.node("scaled").lines[1:] == ["mul(weight)", "6 parameters"]


def test_each_entry_of_a_table_is_followed_and_numbered():
    scene = Scene(three_inputs())
    assert scene.below("trunk.module.0.1") == ["narrow_table"]
    assert scene.below("trunk.module.1") == ["narrow_table", "narrow_table_1"]
    assert scene.between("trunk.module.2", "narrow_table_1").text == "2: float32[batch, 10]"
    assert scene.between("narrow_table", "join_table").lines == ["0: float32[batch, 10]", "1: float32[batch, 10]"]
    assert scene.between("right", "joined").text == "1: float32[batch, 5]"


def test_results_and_keywords_are_labelled_by_their_keys():
    scene = Scene(lstm_cell())
    assert scene.below("next_c") == ["output c", "tanh"]
    assert scene.between("gates", "g").text == "2: float32[batch, 64]"
    assert scene.footer == ["LSTM cell"]
    x, y = gm.Input(2, name="x"), gm.Input(2, name="y")
    scene = Scene(gm.Graph([x, y], torch.sub(x, other=y)))
    assert scene.between("y", "sub").text == "other: float32[batch, 2]"


@pytest.mark.parametrize(
    ("depth", "boxes", "closed", "parameters"),
    [
        (0, 0, "trunk", 320),
        (1, 1, "trunk.module", 320),
        (2, 2, "trunk.module.0", 320),
        (None, 3, "trunk.module.0.0", 210),
    ],
)
def test_depth_opens_that_many_levels(depth, boxes, closed, parameters):
    scene = Scene(three_inputs(), depth=depth)
    assert len(scene.boxes) == boxes
    assert f"{parameters} parameters" in scene.node(closed).lines
    assert "split over cpu, cpu" in (scene.box("trunk") if boxes else scene.node("trunk")).lines
    assert scene.between("a", closed).text.endswith("float32[batch, 20]")


def test_what_reads_a_box_is_set_below_it():
    scene = Scene(three_inputs())
    assert scene.node("narrow_table_1").top > scene.node("trunk.module.0.1").bottom


def test_a_nested_graph_is_a_box_with_its_shapes():
    inner = chain(gm.Input(), dense=nn.Linear(4, 2))
    scene = Scene(chain(gm.Input(4), block=inner))
    assert scene.box("block").lines == ["block", "Graph"]
    assert scene.between("block.x", "block.dense").text == "float32[batch, 4]"


def test_a_container_shows_its_own_work():
    scene = Scene(chain(gm.Input(4), both=layers.Concat(1, nn.Linear(4, 2), nn.Linear(4, 3))))
    assert scene.between("both.1", "both.cat").text == "1: float32[batch, 3]"
    assert scene.between("both.cat", "output").text == "float32[batch, 5]"


def test_shared_weights_are_marked_on_each_user():
    first, tied = nn.Linear(3, 3), nn.Linear(3, 3)
    tied.weight = first.weight
    scene = Scene(chain(gm.Input(3), one=first, two=tied, other=nn.Linear(3, 3)))
    assert "shares some weights with two" in scene.node("one").lines
    assert "shares some weights with one" in scene.node("two").lines
    assert "shares" not in scene.node("other").text
    assert "shares weights with one" in Scene(chain(gm.Input(3), one=first, two=first)).node("two").lines


def test_marks_annotations_and_the_declaring_line():
    x = gm.Input(3)
    node = (x >> nn.Linear(3, 3)).on("cuda:7").recompute().annotate("n", "my words", fillcolor="gold")
    scene = Scene(gm.Graph(x, node))
    assert {"pinned to cuda:7", "recomputed in backward", "my words"} <= set(scene.node("n").lines)
    assert "gold" in scene.node("n").fills
    assert scene.node("n").tooltip == f"n (test_forward.py:{node._site.line})"
    assert "tests/diagrams" not in scene.drawing.source


def test_an_input_with_no_dtype_takes_the_one_that_it_must_have():
    assert Scene(chain(gm.Input(3), dense=nn.Linear(3, 3)).double()).between("x", "dense").text == "float64[batch, 3]"
    assert Scene(chain(gm.Input(3), embed=nn.Embedding(9, 2))).between("x", "embed").text == "int64[batch, 3]"


def test_a_run_shows_measured_shapes_also_inside_containers():
    graph = chain(gm.Input(), stack=nn.Sequential(nn.Linear(3, 4), nn.ReLU()), found=torch.nonzero)
    run = graph.run(torch.randn(7, 3))
    assert Scene(graph).between("x", "stack.0").text == ""
    scene = Scene(run)
    assert scene.between("stack.0", "stack.1").lines == ["float32[7, 4]", f"norm {run.value('stack.0').norm():.3g}"]
    assert scene.between("found", "output").text == f"int64[{len(run.output)}, 2]"


def test_alike_modules_are_tried_once_and_unlike_ones_apart(monkeypatch):
    class Head(nn.Module):
        def __init__(self, *widths):
            super().__init__()
            self.widths = list(widths)

        def forward(self, x):
            return x[:, : sum(self.widths)]

    x, tried, infer = gm.Input(8), [], inference.infer
    graph = gm.Graph(x, [x >> Head(1, width) for width in (2, 2, 3, 2)])
    monkeypatch.setattr(inference, "infer", lambda *call: tried.append(call) or infer(*call))
    scene = Scene(graph)
    forms = [scene.between(name, f"output {k}").text for k, name in enumerate(["head", "head_1", "head_2", "head_3"])]
    assert forms == [f"float32[batch, {width}]" for width in (3, 3, 4, 3)] and len(tried) == 2


def test_plain_modules():
    assert Scene(nn.Sequential(nn.Linear(2, 3), nn.ReLU())).titles == ["input", "0", "1", "output"]
    scene = Scene(nn.Bilinear(2, 3, 4))
    assert scene.below("input2") == ["bilinear"]
    assert "28 parameters" in scene.node("bilinear").lines
    assert "split over cpu, cpu" in Scene(gm.DataParallelTable(nn.Linear(2, 2), ["cpu", "cpu"])).boxes[0].lines


@pytest.mark.parametrize("kind", ["model", "plan", "run"])
def test_where_each_node_runs(kind, workers):
    first, second = workers(2)
    graph = chain(gm.Input(3), dense=nn.Linear(3, 3), mix=nn.Softmax(0))
    model = gm.parallelize(graph, (torch.randn(7, 3),), devices=[first, second], strategy="data")
    subject = {"model": lambda: model, "plan": lambda: model.plan, "run": lambda: model.run(torch.randn(7, 3))}[kind]()
    scene = Scene(subject)
    (first, second), dense, mix = names([first, second]), scene.node("dense"), scene.node("mix")
    assert dense.lines[-2:] == [f"{first}: 4 rows", f"{second}: 3 rows"]
    assert f"whole, as it {model.plan.nodes[1].reason}" in mix.text
    assert mix.lines[-1] == first
    assert dense.fills[-2] != dense.fills[-1] and lighter(dense.fills[-2]) in mix.fills
    assert scene.footer == ["Devices", first, second]
    assert scene.below("x") == ["dense"]


def test_a_run_of_a_plain_module_under_a_plan():
    model = gm.parallelize(nn.Linear(3, 2), (torch.randn(4, 3),), devices=["cpu", "cpu"], strategy="data")
    scene = Scene(model.run(torch.randn(6, 3)))
    assert scene.node("linear").lines[-2:] == ["cpu #0: 3 rows", "cpu #1: 3 rows"]
    assert scene.between("linear", "output").lines[::2] == ["float32[6, 2]", "gather 48 B"]
    assert scene.footer == ["Devices", "cpu #0", "cpu #1"]


def test_the_layers_of_a_recomputed_node_run_where_it_does():
    x = gm.Input(3)
    graph = gm.Graph(x, (x >> nn.Sequential(nn.Linear(3, 3), nn.Tanh())).recompute().annotate("block"))
    scene = Scene(gm.parallelize(graph, devices=["cpu", "cpu"]))
    assert "recomputed in backward" in scene.box("block").text
    assert scene.box("block").lines[-2:] == ["cpu #0: 4 rows", "cpu #1: 4 rows"]


def test_a_plan_read_from_json_has_its_boxes_and_edges():
    plan = gm.Plan.from_json(gm.plan(three_inputs(), devices=["cpu", "cpu"]).to_json())
    scene = Scene(plan)
    assert [box.lines[0] for box in scene.boxes] == ["data-parallel", "trunk.module.0"]
    assert scene.below("b") == ["join_table", "join_table_1"]
    assert scene.below("joined") == ["output"]
    closed = Scene(plan, depth=0)
    assert (closed.below("a"), closed.below("trunk.module.0")) == (["trunk.module.0"], ["join_table"])


def test_an_imported_model_has_boxes_for_its_modules():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.dense = nn.LayerNorm(4), nn.Linear(4, 4)

        def forward(self, x):
            return x + self.dense(self.norm(x))

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks, self.head = nn.ModuleList(Block() for _ in range(6)), nn.Linear(4, 1)

        def forward(self, x):
            for block in self.blocks:
                x = block(x)
            return self.head(x)

    graph = gm.from_module(Model(), (x := torch.randn(3, 4),))
    scene = Scene(graph.run(x))
    assert scene.box("blocks.0").lines[:2] == ["0…5", "\N{MULTIPLICATION SIGN} 6 in a row"]
    assert scene.node("blocks.0.dense").lines[0] == "dense" and scene.box("blocks").holds(scene.box("blocks.0"))
    assert "168 parameters" in Scene(graph, depth=0).node("blocks").lines


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.both, self.head = nn.Linear(4, 12), nn.Linear(6, 2)

    def forward(self, x):
        value, gate = self.both(x).chunk(2, -1)
        return self.head((value.tanh() * gate).view(x.size(0), -1))


def test_an_imported_graph_has_the_shapes_of_its_example_in_its_present_dtype():
    graph = gm.from_module(Gated(), torch.randn(3, 4))
    assert Scene(graph).between("x", "both").lines == ["float32[3, 4]"]
    edited = graph.double().replace("head", nn.Linear(6, 5).double())
    assert Scene(edited).between("head", "output").lines == ["float64[3, 5]"] and "?" not in gm.summary(edited)


def test_an_imported_module_that_branches_on_its_data_has_a_shape_too():
    class Picky(nn.Module):
        def forward(self, x):
            return x[:, : int(x.max())]

    graph = gm.from_module(nn.Sequential(Picky(), nn.Tanh()), torch.full((3, 4), 2.0), depth=1)
    assert Scene(graph).between("1", "output").lines == ["float32[3, 2]"]


def test_an_imported_graph_has_no_edge_to_what_reads_only_a_size_or_another_entry():
    graph = gm.from_module(Gated(), torch.randn(3, 4))
    assert Scene(graph).below("x") == ["both"]
    assert "no gradient" not in gm.draw(graph, view="backward").source


def test_an_imported_graph_shows_the_scatter_that_only_a_hidden_check_reads_first():
    graph = gm.from_module(Gated(), x := torch.randn(4, 4))
    model = gm.parallelize(graph, (x,), devices=["cpu", "cpu"], strategy="data")
    assert Scene(model).between("x", "both").lines == ["float32[4, 4]", "scatter 64 B"]


def test_an_edge_from_a_closed_box_of_dotted_names_has_no_place():
    graph = gm.from_module(nn.Sequential(Gated(), nn.Tanh()), torch.randn(3, 4))
    assert Scene(graph, depth=0).between("0", "1").lines == ["float32[3, 2]"]


def test_edges_from_one_residual_block_to_the_next_do_not_cross():
    def block():
        x = gm.Input(4)
        return gm.Graph(x, x + (x >> nn.Linear(4, 4) >> nn.Tanh()))

    scene = Scene(chain(gm.Input(4), upper=block(), lower=block()))
    one, other = (scene.between("upper.add", f"lower.{name}").outline for name in ("linear", "add"))
    heights = scene.box("upper").bounds[3], scene.box("lower").bounds[1]
    places = [[min(edge, key=lambda point: abs(point[1] - y))[0] for edge in (one, other)] for y in heights]
    assert len({a < b for a, b in places}) == 1


def test_a_plan_keeps_apart_the_steps_that_have_one_name():
    graph = chain(gm.Input((2, 3)), both=layers.Parallel(1, 1, nn.Linear(3, 2), nn.Linear(3, 2)))
    scene = Scene(gm.plan(graph, devices=["cpu"]))
    assert [title for title in scene.titles if title.startswith("output")] == ["output"]
    assert scene.below("both.0") == scene.below("both.1") == ["cat"]
