import json
import re
from xml.etree import ElementTree

import pytest
import torch
from torch import nn

import graphmod as gm
from graphmod import observers
from graphmod.diagrams.palette import PINK
from tests.diagrams.models import residual
from tests.diagrams.scene import SVG, _item
from tests.support import seated


def red(path):
    items = [
        _item(each) for each in ElementTree.parse(path).iter(f"{SVG}g") if each.get("class") in ("node", "cluster")
    ]
    return {item.tooltip.split(" (")[0]: item.text for item in items if PINK in item.fills}


def around(module):
    x = gm.Input()
    return gm.Graph(x, x >> nn.Linear(4, 4) >> nn.Sequential(nn.Tanh(), module) >> nn.Softplus())


CALLS = {
    "call": lambda graph, x: (graph, lambda: graph(x).sum().backward()),
    "run": lambda graph, x: (graph, lambda: graph.run(x).backward(torch.ones(8, 4))),
    "data": lambda graph, x: (m := gm.parallelize(graph, devices=["cpu", "cpu"]), lambda: m(x).sum().backward()),
    "pipeline": lambda graph, x: (
        m := seated(graph, ["cpu", "cpu"], [(0,), (0,), (1,), (1,)], microbatches=2, loss=nn.MSELoss()),
        lambda: m.step(x, target=x),
    ),
}


@pytest.mark.parametrize("how", CALLS)
def test_a_forward_failure_is_drawn_and_the_error_says_where(how, tmp_path):
    module, call = CALLS[how](around(nn.Linear(5, 4)), torch.randn(8, 4))
    with pytest.raises(RuntimeError, match="shapes") as caught, gm.debug(module, path := tmp_path / "failure.svg"):
        call()
    assert str(path) in caught.value.__notes__[-1] and not observers.active()
    assert list(red(path)) == ["sequential.1"] and re.search("RuntimeError: .*mat1", red(path)["sequential.1"])


class Root(nn.Module):
    def forward(self, x):
        return (x * 0).sqrt()


class Overwrites(nn.Module):
    def forward(self, x):
        return x.exp().add_(1)


@pytest.mark.parametrize("how", CALLS)
@pytest.mark.parametrize(("layer", "error"), [(Overwrites, RuntimeError), (Root, FloatingPointError)])
def test_a_backward_failure_is_drawn_in_the_backward_view(how, layer, error, tmp_path):
    module, call = CALLS[how](around(layer()), torch.randn(8, 4))
    with pytest.raises(error) as caught, gm.debug(module, path := tmp_path / "failure.svg", check_finite=True):
        call()
    assert "in the backward pass of node 'sequential.1'" in "".join(caught.value.__notes__)
    assert list(red(path)) == ["sequential.1"] and "gradOutput" in path.read_text()


def test_a_nan_fails_only_when_asked_to_and_its_copy_is_not_folded_away(tmp_path):
    graph, path = residual(20), tmp_path / "failure.svg"
    graph.dense7.weight.data[0] = torch.nan
    with gm.debug(graph, path):
        graph(torch.randn(2, 4)).sum().backward()
    assert not path.exists()
    with pytest.raises(FloatingPointError, match="the result holds NaN"), gm.debug(graph, path, check_finite=True):
        graph(torch.randn(2, 4))
    assert list(red(path)) == ["dense7"]


@pytest.mark.parametrize("how", CALLS)
def test_a_flawed_result_is_reported_with_what_the_node_received(how, tmp_path):
    x = gm.Input(4)
    module, call = CALLS[how](gm.Graph(x, (-x.exp()).log().tanh()), torch.randn(8, 4))
    with pytest.raises(FloatingPointError) as caught, gm.debug(module, tmp_path / "failure.dot", check_finite=True):
        call()
    assert re.match(r"in node 'log' .*\n  received: float32\[[48], 4\] on cpu$", caught.value.__notes__[0])


def test_it_changes_no_result_and_ends_with_its_block(tmp_path):
    graph, x = residual(3), torch.randn(5, 4)
    expected = torch.autograd.grad(graph(x).sum(), [*graph.parameters()])
    with gm.debug(graph, tmp_path / "failure.svg", check_finite=True):
        output = graph(x)
        assert all(
            map(torch.equal, torch.autograd.grad(output.sum(), [*graph.parameters()], retain_graph=True), expected)
        )
    output.backward(torch.full_like(output, torch.nan))


def test_a_graph_inside_a_plain_module_is_found(tmp_path):
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.graph = around(nn.Linear(5, 4))

        def forward(self, x):
            return self.graph(x)

    with pytest.raises(RuntimeError), gm.debug(module := Wrapper(), tmp_path / "failure.svg"):
        module(torch.randn(2, 4))
    assert list(red(tmp_path / "failure.svg")) == ["sequential.1"]


def test_a_wrong_input_and_a_failing_loss_are_drawn_too(tmp_path):
    model, path = gm.parallelize(residual(1), devices=["cpu"], loss=nn.CrossEntropyLoss()), tmp_path / "failure.svg"
    with pytest.raises(gm.GraphError), gm.debug(model, path):
        model(torch.ones(2, 5))
    assert list(red(path)) == ["x"]
    with pytest.raises(IndexError), gm.debug(model, path):
        model.step(torch.ones(2, 4), target=torch.tensor([9, 9]))
    assert "Target 9" in red(path)["output"]


def test_other_errors_pass_untouched(tmp_path):
    x = gm.Input()
    other = gm.Graph(x, x >> nn.Linear(5, 4))
    for failing in (lambda: 1 / 0, lambda: other(torch.randn(2, 4))):
        with pytest.raises((ZeroDivisionError, RuntimeError)), gm.debug(around(nn.ReLU()), tmp_path / "failure.svg"):
            failing()
    assert not list(tmp_path.iterdir())


def test_a_bad_path_is_refused_at_once_and_a_lost_folder_does_not_hide_the_error(tmp_path):
    graph = around(nn.Linear(5, 4))
    with pytest.raises(FileNotFoundError), gm.debug(graph, tmp_path / "folder" / "failure.svg"):
        pytest.fail("it began")
    (tmp_path / "folder").mkdir()
    with (
        pytest.raises(RuntimeError, match="could not be written"),
        gm.debug(graph, tmp_path / "folder" / "failure.svg"),
    ):
        (tmp_path / "folder").rmdir()
        graph(torch.randn(2, 4))


@pytest.mark.parametrize("how", CALLS)
def test_nodes_have_their_names_in_a_profile(how, tmp_path):
    x = gm.Input(4)
    graph = gm.Graph(
        x, (x >> nn.Linear(4, 4)).annotate('my "layer"\n') >> nn.Sequential(nn.Tanh(), nn.ReLU()) >> nn.ELU()
    )
    _, call = CALLS[how](graph, torch.randn(8, 4))
    call()
    everywhere = torch.profiler._ExperimentalConfig(profile_all_threads=True)
    with torch.profiler.profile(experimental_config=everywhere if how == "pipeline" else None) as profile:
        call()
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    names = {event.get("name") for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]}
    assert {"my 'layer'/n", "sequential.0", "sequential.1", "elu"} <= names
    assert any(
        event.name == "sequential.0" and event.cpu_children[0].name == "aten::tanh"
        for event in profile.events()
        if event.cpu_children
    )
