import pytest
import torch
from torch import nn

import graphmod as gm
from graphmod.diagrams.palette import PINK
from tests.diagrams.models import residual
from tests.diagrams.scene import Scene
from tests.support import seated
from viz.gallery import nan_hunt


def marked(subject, **options):
    scene = Scene(subject, **options)
    items = [item for item in scene.nodes + scene.boxes if PINK in item.fills]
    return {item.tooltip.split(" (")[0]: item.text[item.text.index("first ") :] for item in items}


def differentiated(graph, *inputs):
    run = graph.run(*inputs)
    run.backward(torch.ones_like(run.output))
    return run


def test_a_sound_run_has_no_mark():
    run = differentiated(residual(2), torch.randn(3, 4))
    assert marked(run, view="both") == {} and "NaN" not in gm.draw(run, view="both").source


def test_the_first_nan_is_found_inside_a_container():
    x = gm.Input(2)
    stack = (x >> nn.Sequential(nn.Tanh(), nn.Threshold(5, float("nan")), nn.Linear(2, 2))).annotate("stack")
    run = gm.Graph(x, stack).run(torch.randn(3, 2))
    assert marked(run) == {"stack.1": "first NaN in forward"}
    assert Scene(run).between("stack.2", "output").lines == ["float32[3, 2]", "holds NaN"]
    assert "stack.1: first NaN in forward" in Scene(run, depth=0).node("stack").text
    assert "first NaN in forward" in gm.summary(run)


def test_a_recomputed_node_is_blamed_as_a_whole():
    x = gm.Input(2)
    stack = (x >> nn.Sequential(nn.Threshold(50, float("nan")), nn.Tanh())).recompute().annotate("stack")
    assert list(marked(gm.Graph(x, stack).run(torch.randn(3, 2)))) == ["stack"]


def test_an_input_or_a_weight_can_be_the_cause():
    graph = residual(20)
    assert marked(graph.run(torch.full((1, 4), torch.nan))) == {"x": "first NaN in forward"}
    graph.dense11.bias.data[0] = torch.nan
    assert marked(graph.run(torch.randn(3, 4))) == {"dense11": "first NaN in forward, from its bias"}


def test_an_infinity_does_not_hide_the_nan_that_follows():
    x = gm.Input(2)
    masked = x.masked_fill(x < 100, -torch.inf)
    run = gm.Graph(x, masked.softmax(1)).run(torch.randn(3, 2))
    assert marked(run) == {"masked_fill": "first infinity in forward", "softmax": "first NaN in forward"}


def test_a_flaw_of_the_backward_pass_names_its_cause_in_the_forward_pass():
    graph = residual(3)
    graph.dense1.weight.data[0, 0] = torch.nan
    found = marked(differentiated(graph, torch.randn(3, 4)), view="backward")
    assert found == {"tanh_2": "first NaN in backward, after the NaN in forward at dense1"}


def test_a_fault_of_the_backward_pass_alone():
    run = nan_hunt()
    assert marked(run, view="backward") == {"distance": "first infinity in backward", "square": "first NaN in backward"}
    assert marked(run) == {} and "first infinity in backward" in Scene(run).node("distance").lines


def test_the_terms_of_a_sum_are_narrowed_down_to_those_that_can_spoil_it():
    x, zeros = gm.Input(2), torch.zeros(3, 2)
    assert list(marked(differentiated(gm.Graph(x, x + x.sqrt()), zeros), view="backward")) == ["sqrt"]
    found = marked(differentiated(gm.Graph(x, x.sin() + x.sqrt()), zeros), view="backward")
    assert found["sqrt"] == "first infinity in backward: here or in sin" and len(found) == 2


def test_a_bad_grad_output_is_the_cause():
    run = residual(2).run(torch.randn(3, 4))
    run.backward(torch.full((3, 4), torch.nan))
    assert marked(run, view="backward") == {"output": "first NaN in backward"}


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 1e30), (torch.float32, 1e-30), (torch.float16, 6e4)])
def test_norms_neither_overflow_nor_vanish(dtype, size):
    x = gm.Input(name="x")
    scene = Scene(gm.Graph(x, -x).run(torch.full((4,), size, dtype=dtype)))
    assert scene.between("x", "neg").lines[1] == f"norm {2 * size:.3g}"


def test_one_bad_row_in_one_micro_batch_is_found(workers):
    x, rows = gm.Input(2), torch.rand(12, 2) + 1
    rows[10, 0] = -1
    graph = gm.Graph(x, x.log() >> nn.Linear(2, 2))
    model = seated(graph, workers(3), [(0, 1), (2,)], microbatches=2)
    assert list(marked(model.run(rows))) == ["log"]
