"""Declaring: nodes that act like tensors, their shapes, and the errors at the declaring line."""

import inspect
import threading

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import graphmod as gm
from tests.support import Function, assert_close, forward_backward

pytestmark = pytest.mark.usefixtures("float64")
CONSTANT = torch.arange(4.0, dtype=torch.float64)

EXPRESSIONS = {
    "arithmetic": lambda a, b: (a + b - 1) * (2 * a) / (3 + b**2) + 1 / (2 + abs(-a)) + 2**b,
    "floor and modulo": lambda a, b: (a.detach() * 5 // 2) + b % 2,
    "matmul": lambda a, b: a @ b.T @ a,
    "comparisons": lambda a, b: a * ((a > b) & ~(b <= 0) | (a == b) ^ (a != 1)),
    "functions": lambda a, b: torch.cat([a, torch.sigmoid(b)], 1) + torch.cat((b, a), dim=-1),
    "functional": lambda a, b: F.leaky_relu(a, negative_slope=0.3) + F.softmax(b, dim=1) + F.mse_loss(a, b),
    "methods": lambda a, b: a.relu().sum(1, keepdim=True) * b.clamp(min=0).to(torch.float64),
    "indexing": lambda a, b: a[:, 1:3] + b[..., None, 0] + a[0, :2] + b[:, [0, 3]],
    "indexing by a node": lambda a, b: a[b > 0].sum() + CONSTANT[b.argmax(1)],
    "several outputs": lambda a, b: [a.max(1).values, torch.sort(b)[1], a.chunk(2, 1)[1], b.max(1).indices],
    "dicts": lambda a, b: {"sum": a + b, "rest": {"a": a, "both": (a, b, a)}},
    "tensor on the left": lambda a, b: CONSTANT * a + CONSTANT.add(b) - torch.maximum(CONSTANT, b),
    "free sizes": lambda a, b: a.reshape(a.shape[0], 2, -1).flatten(1) / b.size(0) + b.view(*b.shape),
    "a factory of the batch's size": lambda a, b: a + b.new_ones(a.shape[0], 1) + torch.ones((b.shape[0], 4)),
    "dtype and device": lambda a, b: a.float().to(b.dtype).to(b.device),
    "in place": lambda a, b: (a * 2).add_(b).relu_(),
    "einsum": lambda a, b: torch.einsum("bi,bj->bij", a, b),
    "special constants": lambda a, b: a.masked_fill(b > 9, float("-inf")).clamp(max=float("inf")) * (1 + 2j),
}


@pytest.mark.parametrize("shape", [None, 4])
@pytest.mark.parametrize("name", EXPRESSIONS)
def test_nodes_act_like_tensors(name, shape, devices):
    expression = EXPRESSIONS[name]
    if shape is None and name == "free sizes":
        expression = lambda a, b: a.reshape(a.shape[0], 2, -1).flatten(1) / b.size(0) + b.view(b.shape)  # noqa: E731
    a, b = gm.Input(shape), gm.Input(shape)
    graph = gm.Graph([a, b], expression(a, b))
    for place in (lambda: graph, lambda: gm.parallelize(graph, devices=devices, strategy="data")):
        model = place()
        for rows in (1, 4, 7):
            inputs = torch.randn(rows, 4), torch.randn(rows, 4)
            ours, theirs = (forward_backward(each, inputs, {}) for each in (model, expression))
            assert_close(ours, theirs)


def test_a_parameter_operand_is_trained_and_a_tensor_operand_moves_with_the_graph():
    x, scale = gm.Input(4), nn.Parameter(torch.full((4,), 2.0))
    graph = gm.Graph(x, (scale * x).annotate("scaled") + CONSTANT)
    assert list(graph.state_dict()) == ["scaled_weight", "add_constant"]
    graph(torch.ones(3, 4)).sum().backward()
    assert_close(scale.grad, torch.full((4,), 3.0))
    assert_close(graph.float()(torch.ones(1, 4).float()), (2 + CONSTANT)[None].float())


def test_a_module_takes_keywords_and_a_bound_method_brings_its_module():
    attention, x = nn.MultiheadAttention(4, 2, batch_first=True), gm.Input((None, 4))
    output, weights = gm.apply(attention, x, key=x, value=x, need_weights=True).unpack(2)
    graph = gm.Graph(x, [gm.apply(attention.out_proj.forward, output), weights])
    batch = torch.randn(2, 3, 4)
    expected = attention(batch, batch, batch)
    assert_close(graph(batch), [attention.out_proj(expected[0]), expected[1]])
    assert len(list(graph.parameters())) == 4


def test_a_loss_is_a_node():
    x, target = gm.Input(3), gm.Input((), dtype=torch.int64)
    graph = gm.Graph([x, target], gm.apply(nn.CrossEntropyLoss(), x, target))
    inputs = torch.randn(5, 3), torch.randint(3, (5,))
    grad_x, grad_target = graph.run(*inputs).backward()
    assert_close(grad_x, torch.func.grad(F.cross_entropy)(*inputs))
    assert grad_target is None


def test_declare_makes_any_module_call_a_node_and_leaves_nothing_patched():
    before, layer = dict(vars(nn.Module)), nn.Bilinear(2, 2, 1)
    with pytest.raises(ZeroDivisionError), gm.declare():
        with gm.declare():
            x = gm.Input(2)
        y = nn.Tanh()(layer(x, input2=x))
        packed = [x, y] >> nn.Identity()
        assert isinstance(nn.Tanh()(torch.ones(1)), torch.Tensor)
        _ = 1 / 0
    assert dict(vars(nn.Module)) == before
    batch = torch.randn(3, 2)
    assert_close(gm.Graph(x, packed)(batch), [batch, layer(batch, batch).tanh()])


def test_blocks_that_overlap_in_two_threads_unpatch_when_the_last_ends():
    before, inside, done = nn.Module.__call__, threading.Event(), threading.Event()

    def other():
        with gm.declare():
            inside.set()
            done.wait(10)

    thread = threading.Thread(target=other)
    with gm.declare():
        thread.start()
        inside.wait(10)
    assert nn.Module.__call__ is not before
    done.set()
    thread.join()
    assert nn.Module.__call__ is before


@pytest.mark.parametrize("shape", [None, (2, 2)])
@pytest.mark.parametrize(
    "call",
    [nn.Linear(2, 2), nn.Dropout(), nn.LSTM(2, 2), nn.BatchNorm1d(2), Function(lambda x: x + 1), nn.Tanh().forward],
    ids=["linear", "dropout", "lstm", "batch norm", "user's", "forward"],
)
def test_a_module_is_never_traced_in_silence(call, shape):
    with pytest.raises(gm.GraphError, match=r"node >> module.*gm\.apply.*gm\.declare"):
        call(gm.Input(shape))


def test_a_graph_may_be_declared_inside_a_forward():
    def build_and_call(batch):
        x = gm.Input(2)
        return gm.Graph(x, x.exp() + 1)(batch)

    assert_close(Function(build_and_call)(torch.zeros(1, 2)), torch.full((1, 2), 2.0))


@pytest.mark.parametrize(
    "use", [bool, len, int, float, range, list, lambda x: x.item(), lambda x: 1 in x, lambda x: x and 1]
)
def test_asking_a_node_for_its_value_is_a_clear_error(use):
    with pytest.raises(gm.GraphError, match="node 'x'"):
        use(gm.Input(3, name="x"))


def test_an_in_place_statement_is_not_dropped_in_silence():
    x = gm.Input(3)
    y = x * 2
    y.relu_()
    with pytest.raises(gm.GraphError, match=r"in-place call at test_nodes\.py"):
        gm.Graph(x, y)
    with pytest.raises(gm.GraphError, match="cannot be assigned into"):
        y[:, 0] = 1


# Shapes


def test_nodes_know_their_shapes_with_free_sizes_left_free():
    tokens = gm.Input((None,), dtype=torch.int64)
    words = tokens >> nn.Embedding(9, 6)
    sequence, (hidden, _) = words >> nn.LSTM(6, 5, 2, batch_first=True, bidirectional=True)
    assert (words.shape, words.dtype) == ((None, None, 6), torch.float64)
    assert sequence.shape == (None, None, 10) and sequence.shape[-1] == 10 and hidden.shape == (4, None, 5)
    assert repr(sequence.spec) == "float64[batch, ?, 10]"
    assert sequence.mean(1).argmax(1).spec.shape == (None,) and sequence.ndim == 3
    assert sequence[:, :5].shape == (None, None, 10)  # A sequence may be shorter than 5.
    assert gm.Input((None, 3), batch_dim=1).spec.shape == (None, None, 3)
    assert gm.Input((2, 3), batch_dim=None).shape == (2, 3)


def test_an_input_without_a_dtype_suits_any_layer():
    assert (gm.Input(5) >> nn.Embedding(9, 2)).shape == (None, 5, 2)
    assert (gm.Input(5) >> nn.Linear(5, 2).float() >> nn.Linear(2, 1).float()).shape == (None, 1)
    assert (gm.Input(5) >> nn.Linear(5, 2, dtype=torch.complex64)).dtype == torch.complex64


def test_lazy_modules_get_their_widths():
    x = gm.Input((3, 8, 8))
    block = Function(lambda self, x: self.norm(self.conv(x)), conv=nn.LazyConv2d(4, 3), norm=nn.LazyBatchNorm2d())
    graph = gm.Graph(x, x >> block >> nn.Flatten() >> nn.LazyLinear(2))
    assert [tuple(each.shape) for each in graph.parameters()] == [(4, 3, 3, 3), (4,), (4,), (4,), (2, 144), (2,)]
    assert type(graph.linear) is nn.Linear and block.norm.num_batches_tracked == 0
    assert graph(torch.randn(2, 3, 8, 8)).shape == (2, 2)


def test_a_lazy_module_takes_no_width_from_a_free_size():
    x = gm.Input((None,))
    graph = gm.Graph(x, x >> nn.LazyLinear(2))
    assert graph(torch.randn(3, 7)).shape == (3, 2) and graph.linear.in_features == 7


def test_declaring_changes_no_state_and_draws_no_random_number():
    def count(self, x):
        self.calls += 1
        self.log.append(x)
        self.total.add_(1)
        return x + torch.randn_like(x) + torch.rand(3)

    counter, norm, fired = Function(count, calls=0, log=[], total=torch.zeros(1)), nn.BatchNorm1d(3), []
    norm.register_forward_hook(lambda *_: fired.append(1))
    state, before = torch.get_rng_state(), {name: each.clone() for name, each in norm.state_dict().items()}
    assert (gm.Input(3) >> norm >> nn.Dropout() >> counter).shape == (None, 3)
    assert torch.equal(torch.get_rng_state(), state)
    assert_close(dict(norm.state_dict()), before)
    assert (counter.calls, counter.log, counter.total.item(), fired) == (0, [], 0, [])


def test_declaring_allocates_no_activation(sim):
    layer = nn.Linear(4, 4).to("sim:0")
    sim.reset()
    before = sim.peaks()
    node = gm.Input((1 << 20, 1 << 20, 4)) >> layer >> Function(lambda x: x + torch.ones(x.shape, device="sim:0"))
    assert node.shape == (None, 1 << 20, 1 << 20, 4) and sim.peaks() == before


def refuse(x):
    raise RuntimeError("only with real data")


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[x > 0],
        lambda x: x if x.sum() > 0 else -x,
        lambda x: torch.from_numpy(x.numpy()),
        lambda x: x.unique(),
        lambda x: x.view(7, -1),
        refuse,
    ],
    ids=["mask", "branch", "numpy", "unique", "one batch size only", "user's error"],
)
def test_a_shape_that_cannot_be_inferred_is_unknown(function):
    node = gm.Input(3) >> Function(function)
    assert node.spec is None and (node >> nn.Linear(5, 5)).spec is None


# Errors


def test_a_wrong_shape_fails_at_the_declaring_line():
    joined = ([gm.Input(20), gm.Input(10)] >> gm.JoinTable(1)).annotate("join_1")
    line = inspect.currentframe().f_lineno
    with pytest.raises(gm.GraphError) as caught:
        joined >> nn.Linear(20, 5)
    assert str(caught.value) == (
        f"node 'linear' (Linear 20 -> 5, test_nodes.py:{line + 2}) cannot take its input.\n"
        "  expected: last dimension 20\n"
        f"  received: float64[batch, 30] from 'join_1' (test_nodes.py:{line - 1})\n"
        "  Change in_features to 30, or use nn.LazyLinear(5)."
    )


def nested(width):
    x = gm.Input(width, name="inner")
    return gm.Graph(x, x.relu())


MISTAKES = {
    "channels": (lambda: gm.Input((4, 8, 8)) >> nn.Conv2d(3, 2, 3), "3 channels in dimension 1"),
    "features": (lambda: gm.Input((4, None)) >> nn.BatchNorm1d(3), "num_features to 4"),
    "rnn": (lambda: gm.Input((None, 4)) >> nn.GRU(3, 2), "input_size to 4"),
    "inside a Sequential": (lambda: gm.Input(4) >> nn.Sequential(nn.Linear(4, 3), nn.Linear(2, 1)), "layer '1'"),
    "inside a user's module": (lambda: gm.Input(4) >> Function(lambda x: x @ torch.ones(3, 3)), r"\[batch, 4\]"),
    "broadcast": (lambda: gm.Input(4) + gm.Input(3), r"\[batch, 3\]"),
    "join": (lambda: [gm.Input((2, 3)), gm.Input((2, 4))] >> gm.JoinTable(1), "JoinTable"),
    "dimension": (lambda: gm.Input(4).sum(2), "out of range"),
    "index": (lambda: gm.Input(4)[:, 4], "out of"),
    "table index": (lambda: gm.Input(4).chunk(2, 1)[2], "no entry 2 in a table of 2"),
    "table index, no shapes": (lambda: [gm.Input(), gm.Input()] >> gm.SelectTable(2), "SelectTable"),
    "window": (lambda: [gm.Input(), gm.Input()] >> gm.NarrowTable(1, 2), "NarrowTable"),
    "unpack": (lambda: gm.Input(4).chunk(2, 1).unpack(3), "3 entries"),
    "unpack, no shapes": (lambda: ([gm.Input(), gm.Input()] >> gm.MapTable(nn.Tanh())).unpack(3), "3 entries"),
    "unpack of a tensor": (lambda: gm.Input(4).unpack(2), "expected a table"),
    "nested graph": (lambda: nested(3)(gm.Input(4)), "'inner'"),
    "nested graph's arity": (lambda: nested(None)(gm.Input(), gm.Input()), "takes 1 input"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_mistakes_name_their_cause_and_line(name):
    declare, cause = MISTAKES[name]
    with pytest.raises(gm.GraphError, match=cause) as caught:
        declare()
    assert f"test_nodes.py:{declare.__code__.co_firstlineno}" in str(caught.value)


@pytest.mark.parametrize(
    "declare",
    [
        lambda: gm.Input(-1),
        lambda: gm.Input("3"),
        lambda: gm.Input(3, dtype="float"),
        lambda: gm.Input(3, batch_dim=2),
        lambda: gm.Input(name=""),
        lambda: gm.Input() >> nn.ReLU,
        lambda: gm.Input() >> "relu",
        lambda: gm.apply(torch.relu, torch.ones(1)),
        lambda: gm.Graph([], gm.Input()),
        lambda: gm.Graph(x := gm.Input(), [x, 3]),
        lambda: gm.Graph([x := gm.Input(), x], x),
        lambda: gm.Graph(y := gm.Input() + 1, y),
        lambda: gm.DataParallelTable(torch.relu),
    ],
)
def test_bad_arguments_are_refused(declare):
    with pytest.raises(gm.GraphError):
        declare()


def test_an_undeclared_input_is_named_with_its_line():
    a, b = gm.Input(name="a"), gm.Input(name="b")
    line = inspect.currentframe().f_lineno - 1
    with pytest.raises(gm.GraphError, match=rf"need node 'b' \(Input, test_nodes.py:{line}\)"):
        gm.Graph(a, a + b)
    with pytest.raises(gm.GraphError, match=rf"node 'b' \(Input, test_nodes.py:{line}\) is unused"):
        gm.Graph([a, b], a + 1)
    with pytest.raises(gm.GraphError, match="two nodes are named 'a'"):
        gm.Graph(a, a.exp().annotate("a"))


def test_nodes_are_named_after_variables():
    x = gm.Input(2)
    hidden = x >> nn.Linear(2, 2)
    kept = (hidden >> nn.Linear(2, 2)).annotate("head")
    gm.name_nodes(locals())
    assert list(gm.Graph(x, kept).find_nodes()) == ["x", "hidden", "head"]


def test_a_size_that_only_looks_fixed_at_small_lengths_is_free():
    frames = gm.Input((1, None)) >> nn.Conv1d(1, 2, 400, 160, 200)
    assert frames.shape == (None, 2, None) and frames[:, :, ::128].shape == (None, 2, None)
    a, b = gm.Input((None, 4)), gm.Input((None, 4))
    assert b[:, a.shape[1] :].shape == (None, None, 4) and a.shape != a[:, 1:].shape
    assert (frames.flatten(1) >> nn.LazyLinear(3)).spec is None
    assert a.view(a.shape[0], a.shape[1] // 13, 13, 4).spec is None


@pytest.mark.parametrize(
    "statement", [lambda y: y[:, 0].zero_(), lambda y: F.relu(y, inplace=True), lambda y: y.data.clamp_(0, 1)]
)
def test_an_in_place_statement_through_a_view_is_not_dropped_either(statement):
    x = gm.Input(3)
    statement(y := x * 2)
    with pytest.raises(gm.GraphError, match="in-place call"):
        gm.Graph(x, y)


def test_a_value_computed_from_a_parameter_must_be_a_node():
    x, log_scale = gm.Input(2), nn.Parameter(torch.zeros(2))
    with pytest.raises(gm.GraphError, match=r"gm\.apply\(torch\.exp, parameter\)"):
        x * log_scale.exp()
    graph = gm.Graph(x, x * gm.apply(torch.exp, log_scale))
    for _ in range(2):
        graph(torch.ones(3, 2)).sum().backward()
    assert_close(log_scale.grad, torch.full((2,), 6.0))


def test_a_modules_buffer_stays_that_buffer_as_an_operand():
    x, norm = gm.Input(2), nn.BatchNorm1d(2, momentum=1.0)
    graph = gm.Graph(x, (x >> norm) * 0 + norm.running_mean).float()
    assert_close(graph(batch := torch.randn(4, 2).float())[0], batch.mean(0), 1e-6)
