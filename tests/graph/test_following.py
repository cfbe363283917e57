"""What is taken from a node while declaring follows edits, casts and modes, or the edit is refused."""

import copy
import functools
import math
import pickle
import types

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional

import graphmod as gm
from tests.ranks.support import on_ranks
from tests.support import assert_close


def declared(function):
    x = gm.Input(4, name="x")
    return gm.Graph(x, function((x >> nn.Linear(4, 8)).annotate("h")))


def unpacked(h):
    _, width = h.shape
    assert width > 1 and isinstance(width, int)
    half = width // 2
    return h.reshape(-1, 2, half) / width


def unused_size(h):
    rows, width = h.shape  # noqa: RUF059
    return h.reshape(rows, -1)


def scaled(h, width):
    return h * (1 / width**0.5)


FOLLOWED = {
    "reshape": lambda h: h.reshape(-1, h.shape[1]),
    "size": lambda h: h[:, : h.size(1) // 2],
    "scale": lambda h: h / h.shape[-1] ** 0.5,
    "star": lambda h: h.flatten().view(-1, *h.shape[1:]),
    "whole": lambda h: torch.reshape(h.flatten(), h.shape),
    "joined": lambda h: h.flatten().view((-1, 1) + h.shape[1:]),  # noqa: RUF005
    "product": lambda h: h.flatten().view(-1, math.prod(h.shape[1:])) / h.shape[1:].numel(),
    "keyword": lambda h: h.narrow(dim=h.ndim - 1, start=1, length=h.shape[1] - 2),
    "clamped": lambda h: h[:, : max(h.shape[1] // 2, 1)],
    "helper": lambda h: scaled(h, h.shape[1]),
    "unpacked": unpacked,
    "unused": unused_size,
}


def stored(graph, folder):
    gm.save(graph, folder / "graph.safetensors")
    return gm.load(folder / "graph.safetensors")


@pytest.mark.parametrize("name", FOLLOWED)
def test_a_size_follows_edits(name, tmp_path):
    function, wider, x = FOLLOWED[name], nn.Linear(4, 32), torch.randn(6, 4)
    graph = declared(function)
    assert_close(graph(x), function(graph.h(x)))
    for each in (graph, stored(graph, tmp_path), pickle.loads(pickle.dumps(graph)), graph.subgraph()):
        assert_close(each.replace("h", wider)(x), function(wider(x)))
        assert_close(each.insert("h", pad := nn.ZeroPad1d(2))(x), function(pad(each.h(x))))
        assert_close(each.remove("h")(x), function(x))
        assert_close(each.replace("h", wider).replace("h", each.h)(x), each(x))
    graph.h = wider
    for each in (graph, stored(graph, tmp_path)):
        assert_close(each(x), function(wider(x)))


def test_a_size_follows_into_another_rank_and_into_the_unknown():
    graph, x = declared(lambda h: h.softmax(h.ndim - 1) / h.shape[-1]), torch.randn(6, 4)
    assert_close(graph.insert("h", nn.Unflatten(1, (4, 2)))(x), graph.h(x).view(6, 4, 2).softmax(2) / 2)
    assert_close(graph.replace("h", lambda x: x[:, x[0] > -9])(x), x.softmax(1) / 4)
    assert_close(graph.subgraph(inputs="h")(graph.h(x)), graph(x))


def test_a_size_is_an_int_and_makes_no_node():
    x = gm.Input(4)
    width = x.shape[1]
    layer = nn.Linear(width, 2 * width)
    graph = gm.Graph(x, (x.reshape(-1, width // 1) >> layer) // 2)
    assert isinstance(width, int) and list(range(width)) == [0, 1, 2, 3] and {4: "four"}[width] == "four"
    assert type(layer.in_features) is type(layer.out_features) is type(copy.deepcopy(width)) is int
    assert f"{width} {width:02d} {x.shape}" == "4 04 (batch, 4)"
    assert list(graph.find_nodes()) == ["input", "reshape", "linear", "floordiv"]


def also_in_a_loop(h):
    width = h.shape[1]
    total = h.reshape(-1, width)[:, 0]
    for column in range(1, width):
        total = total + h[:, column]
    return total


def closed_over(h):
    width = h.shape[1]
    return gm.apply(lambda h: h.reshape(-1, width), h)


ESCAPED = {
    "sqrt": lambda h: h / math.sqrt(h.shape[1]),
    "log": lambda h: h / math.log(h.size(1)),
    "numpy": lambda h: h / numpy.sqrt(h.shape[1]),
    "int": lambda h: h[:, : int(h.shape[1] / 2)],
    "float first": lambda h: h * (1.0 / h.shape[1]),
    "tensor": lambda h: h / torch.tensor(h.shape[1]),
    "branch": lambda h: h.relu() if h.shape[1] > 16 else h.tanh(),
    "module": lambda h: h.unsqueeze(1) >> nn.AvgPool1d(h.shape[1]),
    "loop": also_in_a_loop,
    "closure": closed_over,
}


@pytest.mark.parametrize("name", ESCAPED)
def test_an_edit_of_a_size_that_escaped_is_refused(name, tmp_path):
    graph, x = declared(ESCAPED[name]), torch.randn(6, 4)
    copies = [] if name == "closure" else [stored(graph, tmp_path), pickle.loads(pickle.dumps(graph))]
    for each in (graph, graph.replace("h", copy.deepcopy(graph.h)), graph.subgraph(), *copies):
        assert_close(each(x), graph(x))
        with pytest.raises(gm.GraphError, match=r"'h'.* another shape, and test_following.py:\d+ took a plain value"):
            each.replace("h", nn.Linear(4, 32))
        assert each.subgraph(outputs="h").replace("h", nn.Linear(4, 32))(x).shape == (6, 32)
    graph.h = nn.Linear(4, 32)
    with pytest.raises(gm.GraphError, match="took a plain value"):
        graph(x)


def test_a_size_in_a_module_is_forgotten_with_it():
    graph = declared(lambda h: (h >> nn.Linear(h.shape[1], 2)).annotate("head"))
    assert graph.replace("head", nn.Tanh()).replace("h", nn.Linear(4, 3))(torch.ones(2, 4)).shape == (2, 3)


def cast(value, dtype):
    return value.softmax(1, dtype=torch.float32).to(dtype)


def by_variable(h):
    dtype = h.dtype
    mask = (h > 0).to(dtype)
    return mask, h.to(torch.float32)


def by_table(h):
    options, settings = dict(dtype=h.dtype), types.SimpleNamespace()  # noqa: C408
    settings.kind = h.dtype
    first, second = h.dtype, {"dtype": h.dtype}
    same = first
    return [(h > 0).to(**options), (h > 0).to(settings.kind), (h > 0).type(same), (h > 0).to(**second)]


def by_setting(h, fixed=torch.float32):
    mask = (h > 0).to(h.dtype)
    return mask.to(fixed), torch.sum(mask, 1, dtype=fixed)


CASTS = {
    "table": by_table,
    "setting": by_setting,
    "returned": lambda h: (h > 0).to((lambda: h.dtype)()),
    "keyword": lambda h: torch.ones((h.shape[0], 2), dtype=h.dtype),
    "chained": lambda h: [h.to(torch.float32).sum(1, dtype=h.dtype), h.to(h.dtype).sum(1, dtype=torch.float32)],
    "helper": lambda h: cast(h, h.dtype),
    "variable": by_variable,
}


@pytest.mark.parametrize("name", CASTS)
def test_a_dtype_follows_casts(name, tmp_path):
    function, x = CASTS[name], torch.randn(6, 4, dtype=torch.float64)
    graph = declared(lambda h: [h, function(h)])
    edited = graph.replace("h", copy.deepcopy(graph.h))
    for each in (stored(graph, tmp_path), pickle.loads(pickle.dumps(graph)), edited, graph):
        torch.testing.assert_close(each.double()(x)[1], function(each.h(x)))


def test_formulas_hold_under_plans_and_export(workers):
    def function(h):
        return functional.dropout(h * (h > 0).to(h.dtype) / h.shape[1]).tanh()

    graph = declared(lambda h: function(h) >> nn.Linear(8, 2)).eval()
    x = torch.randn(6, 4)
    with torch.no_grad():
        expected = graph.linear((graph.h(x).relu() / 8).tanh())
    assert_close(torch.export.export(graph, (x,), strict=True).module()(x), expected, 1e-6)
    for strategy in ("data", "pipeline"):
        model = gm.parallelize(copy.deepcopy(graph), (x,), devices=workers(2), strategy=strategy, costs="estimate")
        assert_close(model(x).cpu(), expected, 1e-6)
        assert not torch.allclose(model.train()(x).cpu(), expected)
        assert_close(model.eval().double()(x.double()).cpu(), expected.double(), 1e-6)
        if strategy == "data":
            assert all(len(node.workers) == 2 for node in model.plan.nodes)


def test_formulas_hold_across_ranks():
    def check():
        graph = declared(lambda h: functional.dropout(h.tanh() >> nn.Linear(8, 8)).to(h.dtype) / h.shape[1])
        twin, x = copy.deepcopy(graph).double().eval(), torch.randn(6, 4, dtype=torch.float64)
        model = gm.parallelize(graph, (x.float(),), strategy="pipeline", costs="estimate").double()
        assert len({node.workers for node in model.plan.nodes}) == 2
        assert not model(x).all()
        assert_close(model.eval()(x), twin(x))

    on_ranks(2, check)


def test_a_plan_need_not_list_the_step_that_takes_a_dtype(workers):
    graph, x = declared(lambda h: (h.tanh() >> nn.Linear(8, 8)).to(h.dtype)), torch.randn(6, 4)
    earlier = declared(lambda h: (h.tanh() >> nn.Linear(8, 8)).to(torch.float32))
    expected, plan = graph(x), gm.plan(earlier, (x,), devices=workers(2), strategy="pipeline", costs="estimate")
    assert_close(gm.parallelize(graph, plan=plan)(x), expected, 1e-6)


def attention(h, **options):
    return functional.scaled_dot_product_attention(h, h, h, **options)


RANDOM = {
    "dropout": lambda h: functional.dropout(h),
    "with a rate": lambda h: functional.dropout(h, 0.4, inplace=False),
    "from a dict": lambda h, options={"p": 0.4}: functional.dropout(h, **options),
    "applied": lambda h: h >> functional.dropout,
    "partial": lambda h: h >> functools.partial(functional.dropout, p=0.4),
    "1d": lambda h: functional.dropout1d(h),
    "2d": lambda h: functional.dropout2d(h[..., None]),
    "3d": lambda h: functional.dropout3d(h[..., None, None]),
    "alpha": lambda h: functional.alpha_dropout(h),
    "feature alpha": lambda h: functional.feature_alpha_dropout(h),
    "rrelu": lambda h: functional.rrelu(h),
    "attention": lambda h: attention(h, dropout_p=0.5),
}


def draws(graph):
    x = torch.linspace(-1, 1, 96).view(8, 4, 3)
    return not torch.equal(graph(x), graph(x))


@pytest.mark.parametrize("name", RANDOM)
def test_dropout_follows_the_mode(name, tmp_path):
    graph = gm.Graph(x := gm.Input((4, 3)), RANDOM[name](x))
    nested = gm.Graph(x, graph(x))
    for each in (graph, nested, stored(graph, tmp_path), pickle.loads(pickle.dumps(graph)), graph.subgraph()):
        assert draws(each.train()) and not draws(each.eval()) and draws(each.train())
    assert not graph.state_dict() and not list(graph.children())


EXPLICIT = {
    "keyword": lambda h, on: functional.dropout(h, training=on),
    "position": lambda h, on: functional.dropout(h, 0.5, on),
    "dict": lambda h, on: functional.dropout(h, **{"training": on}),
    "list": lambda h, on: (lambda *args: functional.dropout(*args))(h, 0.5, on),
    "partial": lambda h, on: functools.partial(functional.dropout, training=on)(h),
    "applied": lambda h, on: gm.apply(functional.dropout, h, training=on),
    "alpha": lambda h, on: functional.alpha_dropout(h, 0.5, training=on),
}


@pytest.mark.parametrize("name", EXPLICIT)
@pytest.mark.parametrize("on", [True, False])
def test_an_explicit_mode_means_what_it_says(name, on):
    graph = gm.Graph(x := gm.Input((4, 3)), EXPLICIT[name](x, on))
    assert draws(graph.train()) is draws(graph.eval()) is on


def test_a_weight_that_a_function_only_closes_over_is_refused():
    x, scale, layer = gm.Input(4), nn.Parameter(torch.ones(4)), nn.Linear(4, 4)
    table = {"layer": layer}
    for function in (lambda h: h * scale, lambda h: layer(h), lambda h: h @ table["layer"].weight):
        with pytest.raises(gm.GraphError, match=r"closes over the parameter `(scale|layer\.|table\.weight)"):
            gm.Graph(x, x >> function)
        with pytest.raises(gm.GraphError, match="closes over"):
            declared(torch.tanh).replace("h", function)
    assert len(list(gm.Graph(x, x >> layer >> (lambda h: h @ layer.weight)).parameters())) == 2
    assert not list(gm.Graph(x, x >> (lambda h: h * layer.in_features)).parameters())
    scale.requires_grad_(False)
    assert_close(gm.Graph(x, x >> (lambda h: h * scale))(torch.ones(1, 4)), torch.ones(1, 4))


def test_a_module_may_close_over_its_own_weights():
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.tensor(2.0))
            self.graph = gm.Graph(x := gm.Input(4), x >> (lambda h: h * self.scale))

    (outer := Outer()).graph(torch.ones(1, 4)).sum().backward()
    assert outer.scale.grad == 4
    twin = copy.deepcopy(outer)
    twin.graph(torch.ones(2, 4)).sum().backward()
    assert outer.scale.grad == 4 and twin.scale.grad == 8


TIED = nn.Linear(4, 4)


def test_a_copy_never_uses_the_originals_weights_through_a_closure(tmp_path):
    x, layer, batch = gm.Input(4), nn.Linear(4, 4), torch.randn(3, 4)

    def decode(h):
        return h @ layer.weight

    graph = gm.Graph(x, x >> layer >> (lambda h: decode(h)))
    twin, expected = copy.deepcopy(graph), graph(batch)
    nn.init.zeros_(layer.weight)
    assert_close(twin(batch), expected)
    assert not graph(batch).any()
    with pytest.raises(gm.GraphError, match=r"closes over the graph's weight `layer\.weight`"):
        gm.save(gm.Graph(x, x >> layer >> decode), tmp_path / "graph", custom=[decode])
    with pytest.raises(gm.GraphError, match=r"would go on using the original's `TIED\.weight`"):
        copy.deepcopy(gm.Graph(x, x >> TIED >> (lambda h: h @ TIED.weight)))
