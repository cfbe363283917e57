import pytest
import torch
from torch import nn

import graphmod as gm
from graphmod import layers
from tests.diagrams.scene import Scene, names
from viz.gallery import three_inputs


def backward(subject, **options):
    return Scene(subject, view="backward", **options)


def norm(tensor):
    return f"norm {tensor.cpu().norm():.3g}"


def at_stage(graph, stage, *inputs):
    if stage == "graph":
        return graph
    run = graph.run(*inputs)
    if stage == "after":
        run.backward(torch.ones_like(run.output))
    return run


STAGES = pytest.mark.parametrize("stage", ["graph", "before", "after"])


def test_grad_output_goes_in_and_each_grad_input_comes_out():
    scene = backward(three_inputs())
    assert {"gradOutput", "gradInput a", "gradInput b", "gradInput c"} <= set(scene.titles)
    assert scene.between("joined", "gradOutput").text == "float32[batch, 10]"
    assert scene.between("gradInput a", "trunk.module.0.0").text == "float32[batch, 20]"
    assert scene.node("left").lines[2:] == ["∂ weight [5, 20]", "∂ bias [5]"]
    edges = [line for line in scene.drawing.source.splitlines() if " -> " in line]
    assert edges and all("dir=back" in edge for edge in edges)


@pytest.mark.parametrize(("depth", "maker"), [(None, "trunk.module.1"), (0, "trunk")])
def test_only_the_entry_that_is_read_twice_has_a_sum(depth, maker):
    scene = backward(three_inputs(), depth=depth)
    assert scene.titles.count("Σ") == 1
    assert "Σ" in scene.below(maker)
    assert scene.below("Σ") == ["narrow_table", "narrow_table_1"]


def test_one_node_that_reads_a_value_twice_gives_two_terms():
    x = gm.Input(2, name="x")
    scene = backward(gm.Graph(x, x * x))
    assert scene.below("x") == ["Σ"]
    assert scene.between("Σ", "mul").lines == ["float32[batch, 2]"] * 2


@STAGES
def test_a_detached_use_gets_no_gradient_and_needs_no_sum(stage):
    x = gm.Input(2)
    teacher = x >> nn.Linear(2, 2)
    target = teacher.detach()
    error = x - target
    gm.name_nodes(locals())
    scene = backward(at_stage(gm.Graph(x, error), stage, torch.randn(3, 2)))
    assert "Σ" not in scene.titles
    assert scene.between("target", "error").text == "1: no gradient (detached)"
    assert scene.between("teacher", "target").text == "no gradient (detached)"
    assert scene.between("x", "teacher").dashed and not scene.between("x", "error").dashed
    assert "no gradient reaches 6 parameters" in scene.node("teacher").lines


@STAGES
def test_integers_and_frozen_weights_get_none(stage):
    ids = gm.Input(3, dtype=torch.int64)
    embed = ids >> nn.Embedding(5, 2).requires_grad_(False)
    first = embed.tanh() >> nn.Linear(2, 2)
    second = first >> nn.Linear(2, 2).requires_grad_(False)
    gm.name_nodes(locals())
    scene = backward(at_stage(gm.Graph(ids, second), stage, torch.zeros(4, 3, dtype=torch.int64)))
    assert scene.node("ids").lines == ["gradInput ids", "None"]
    assert scene.between("ids", "embed").text == "no gradient (integer)"
    assert scene.between("embed", "tanh").text == scene.between("tanh", "first").text == "no gradient (frozen)"
    assert "no gradient for weight, bias (frozen)" in scene.node("second").lines
    assert not scene.between("first", "second").dashed


@STAGES
def test_a_detach_inside_a_function_is_found(stage):
    x, y = gm.Input(2, name="x"), gm.Input(2, name="y")
    graph = gm.Graph([x, y], gm.apply(lambda a, b: a * b.detach(), x, y).annotate("f"))
    scene = backward(at_stage(graph, stage, torch.randn(3, 2), torch.randn(3, 2)))
    assert not scene.between("x", "f").dashed
    assert scene.between("y", "f").text == "1: no gradient (detached)"
    assert scene.node("y").lines == ["gradInput y", "zeros"]


def test_stops_are_found_without_shapes():
    x = gm.Input(name="x")
    scene = backward(gm.Graph(x, [x.detach(), x.argmax(1), x.relu()]))
    assert scene.between("x", "detach").text == "no gradient (detached)"
    assert scene.between("x", "argmax").text == "no gradient (result is integer)"
    assert not scene.between("x", "relu").dashed


def test_the_gradient_passes_through_a_recurrent_layer():
    x = gm.Input((5, 2), name="x")
    scene = backward(gm.Graph(x, (x >> nn.LSTM(2, 3, num_layers=2, batch_first=True)).annotate("lstm")[0]))
    assert scene.between("x", "lstm").text == "float32[batch, 5, 2]"
    assert "∂ 180 parameters" in scene.node("lstm").lines


def test_an_output_that_was_given_no_gradient():
    x = gm.Input(2, name="x")
    run = gm.Graph(x, [x.sin(), x.cos()]).run(torch.randn(3, 2))
    run.backward([torch.ones(3, 2), None])
    scene = backward(run)
    assert scene.between("cos", "gradOutput 1").text == "no gradient (none arrives)"
    assert "Σ" not in scene.titles


def test_a_run_shows_the_norms_and_each_devices_piece(workers):
    devices, x, y = workers(2), gm.Input(3, name="x"), gm.Input(2, name="y")
    dense = nn.Linear(3, 2)
    trunk = ([x, y] >> gm.DataParallelTable(layers.ParallelTable(dense, nn.Identity()), devices)).annotate("trunk")
    inputs, grad = [torch.randn(5, 3), torch.randn(5, 2)], torch.randn(5, 4)
    run = gm.Graph([x, y], trunk >> layers.JoinTable(1)).run(*inputs)
    assert "norm" not in backward(run).drawing.source
    run.backward(grad)

    scene, grad_x = backward(run), grad[:, :2] @ dense.weight.detach().cpu()
    assert scene.between("join_table", "gradOutput").lines == ["float32[5, 4]", norm(grad)]
    assert scene.between("x", "trunk.module.0").lines == ["float32[5, 3]", norm(grad_x), "gather 60 B"]
    assert f"∂ weight [2, 3], {norm(grad[:, :2].T @ inputs[0])}" in scene.node("trunk.module.0").lines
    for name, whole in [("x", grad_x), ("y", grad[:, 2:]), ("trunk.module.0", grad[:, :2])]:
        pairs = zip(names(devices), whole.split([3, 2]), strict=True)
        assert scene.node(name).lines[-4:] == [s for d, p in pairs for s in (f"{d}: {list(p.shape)}", norm(p))]


def test_sparse_complex_and_nan_gradients():
    ids, z = gm.Input(dtype=torch.int64), gm.Input(name="z")
    graph = gm.Graph([ids, z], [(ids >> nn.Embedding(4, 4, sparse=True)).annotate("embed"), z.exp()])
    run = graph.run(torch.tensor([1, 1]), torch.full([2], complex("nan")))
    run.backward([torch.ones(2, 4), torch.ones(2, dtype=torch.complex64)])
    scene = backward(run)
    assert "∂ weight [4, 4], norm 4" in scene.node("embed").lines
    assert scene.between("z", "exp").lines == ["complex64[2]", "holds NaN"]


def test_a_plan_has_a_backward_view():
    scene = backward(gm.plan(three_inputs(), devices=["cpu", "cpu"], strategy="data"))
    assert scene.below("b") == ["Σ"]
    assert not any(edge.dashed for edge in scene.edges)


def test_a_sum_of_reads_inside_and_outside_a_box_is_in_the_box():
    x = gm.Input(2)
    shared = x.tanh().annotate("shared")
    inner, y = gm.Graph(x, [shared, shared.sin()]), gm.Input(2)
    first, second = (y >> inner).annotate("inner").unpack(2)
    scene = backward(gm.Graph(y, first * second))
    assert scene.below("inner.shared") == ["Σ"] and scene.box("inner").holds(scene.node("Σ"))


def test_both_holds_the_two_views():
    graph = three_inputs()
    both = Scene(graph, view="both")
    assert sorted(both.titles) == sorted(Scene(graph).titles + backward(graph).titles)
    assert {"Forward", "Backward"} <= {box.text for box in both.boxes}
