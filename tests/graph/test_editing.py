"""Looking up and editing by name."""

import pytest
import torch
from torch import nn

import graphmod as gm
from tests.support import assert_close

pytestmark = pytest.mark.usefixtures("float64")


@pytest.fixture
def parts():
    return {name: nn.Linear(3, 3) for name in ("stem", "first", "second", "head")}


@pytest.fixture
def graph(parts):
    """stem -> block(first -> tanh -> second, with a skip) -> tail(sigmoid, head)."""
    inner = gm.Input(3, name="x")
    hidden = ((inner >> parts["first"]).annotate("first") >> nn.Tanh()).annotate("hidden")
    block = gm.Graph(inner, (hidden >> parts["second"]).annotate("second") + inner)
    x = gm.Input(3, name="x")
    stem = (x >> parts["stem"]).annotate("stem", description="the stem")
    return gm.Graph(x, (block(stem).annotate("block") >> nn.Sequential(nn.Sigmoid(), parts["head"])).annotate("tail"))


def by_hand(parts, x, stem=None, inner=torch.tanh, tail=torch.sigmoid):
    x = (stem or parts["stem"])(x)
    return parts["head"](tail(parts["second"](inner(parts["first"](x))) + x))


def test_nodes_and_modules_are_found_by_name_and_kind(graph, parts):
    assert graph.find_module("block.second") is parts["second"] and graph.find_module("tail.1") is parts["head"]
    assert graph.find_node("block.hidden").shape == (None, 3)
    assert graph.find_module(graph.find_node("block.first")) is parts["first"]
    assert list(graph.find_nodes(nn.Linear)) == ["stem", "block.first", "block.second"]
    with pytest.raises(gm.GraphError, match=r"no node is named 'block\.hiden'.*'block\.hidden'"):
        graph.find_node("block.hiden")
    with pytest.raises(gm.GraphError, match="calls no module"):
        graph.find_module("block.add")
    with pytest.raises(gm.GraphError, match="not in this graph"):
        graph.find_module(gm.Input())


def test_a_sub_graph_cut_inside_a_nested_graph_shares_its_weights(graph, parts):
    x = torch.randn(4, 3)
    front = graph.subgraph(outputs="block.hidden")
    assert_close(front(x), parts["first"](parts["stem"](x)).tanh())
    assert set(front.parameters()) == {*parts["stem"].parameters(), *parts["first"].parameters()}
    back = graph.subgraph(["block.hidden", "stem"])
    assert_close(back(front(x), stem=parts["stem"](x)), graph(x))
    middle = graph.subgraph("block.x", {"both": ["block.first", "block"]})
    assert_close(middle(x), {"both": [parts["first"](x), graph.block(x)]})
    with pytest.raises(gm.GraphError, match="need node 'x'"):
        graph.subgraph("block.hidden")


@pytest.mark.parametrize(
    ("edit", "changes"),
    [
        (lambda graph: graph.replace("stem", nn.Softplus()), {"stem": nn.Softplus()}),
        (lambda graph: graph.replace("block.hidden", torch.sin), {"inner": torch.sin}),
        (lambda graph: graph.replace("tail.0", nn.Tanh()), {"tail": torch.tanh}),
        (lambda graph: graph.insert("block.hidden", torch.exp), {"inner": lambda x: x.tanh().exp()}),
        (lambda graph: graph.insert("tail.0", nn.Tanh()), {"tail": lambda x: x.sigmoid().tanh()}),
        (lambda graph: graph.remove("stem"), {"stem": nn.Identity()}),
        (lambda graph: graph.remove("block.hidden"), {"inner": nn.Identity()}),
        (lambda graph: graph.remove("tail.0"), {"tail": nn.Identity()}),
    ],
)
def test_an_edit_gives_a_new_graph_on_the_same_weights(edit, changes, graph, parts):
    x, keys = torch.randn(4, 3), list(graph.state_dict())
    edited = edit(graph.eval())
    assert_close(edited(x), by_hand(parts, x, **changes))
    assert_close(graph(x), by_hand(parts, x))
    assert set(edited.parameters()) <= set(graph.parameters()) and not edited.training
    assert list(edited.state_dict()) == [key for key in keys if "stem" not in changes or "stem" not in key]


def test_an_inserted_node_serves_every_reader_and_takes_no_other_nodes_name():
    x = gm.Input(2)
    graph = gm.Graph(x, [x >> nn.Linear(2, 2), x])
    edited = graph.insert(x, new := nn.Linear(2, 2))
    assert edited.linear is graph.linear and edited.linear_1 is new
    assert_close(edited(value := torch.randn(3, 2)), graph(new(value)))


def test_a_graph_inside_a_table_can_be_edited(graph, parts, devices):
    x = gm.Input(3)
    outer = gm.Graph(x, (x >> gm.DataParallelTable(graph, devices)).annotate("table"))
    value = torch.randn(4, 3)
    outer(value)
    assert_close(outer.remove("table.module.block.hidden")(value), by_hand(parts, value, inner=nn.Identity()))
    assert_close(outer(value), by_hand(parts, value))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda graph: graph.replace("block.first", nn.Linear(3, 4)), "node 'second' .* cannot take its input"),
        (lambda graph: graph.replace("x", nn.Tanh()), "is an input"),
        (lambda graph: graph.remove("block.add"), "2 operands"),
        (lambda graph: graph.insert("stem", nn.Tanh(), name="tail"), "two nodes are named 'tail'"),
        (lambda graph: graph.replace("stem", None), "a module or a function"),
    ],
)
def test_an_edit_that_cannot_work_is_refused(edit, message, graph):
    with pytest.raises(gm.GraphError, match=message):
        edit(graph)


def test_a_new_graph_can_be_built_on_nodes_that_were_looked_up(graph, parts):
    head = nn.Linear(3, 1)
    transfer = gm.Graph(graph.find_node("x"), graph.find_node("block.hidden") >> head)
    assert_close(transfer(x := torch.randn(4, 3)), head(parts["first"](parts["stem"](x)).tanh()))


def test_an_edit_that_would_lose_a_graphs_hook_is_refused(graph):
    graph.block.register_forward_hook(lambda *call: call[2] * 2)
    for edit in (lambda: graph.remove("block.hidden"), lambda: graph.subgraph(outputs="block.hidden")):
        with pytest.raises(gm.GraphError, match="would lose them"):
            edit()
    assert graph.remove("stem").block is graph.block
