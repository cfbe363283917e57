"""`Run`: gradInputs and the values and gradients of nodes."""

import pytest
import torch
from torch import nn

import graphmod as gm
from tests.support import assert_close

pytestmark = pytest.mark.usefixtures("float64")


def test_grad_inputs_are_nested_like_inputs_with_zeros_and_nones():
    table, index = gm.Input(), gm.Input()
    graph = gm.Graph([table, index], table["used"][0][index] * 2)
    inputs = {"used": [torch.randn(3), torch.randn(2)], "flag": True}, torch.tensor([0, 0])
    with torch.no_grad():
        run = graph.run(*inputs)
    expected = {"used": [torch.tensor([4.0, 0, 0]), torch.zeros(2)], "flag": None}, None
    assert_close(run.backward(torch.ones(2)), expected)
    assert not inputs[0]["used"][0].requires_grad


def test_one_tensor_given_twice_gets_two_gradients():
    a, b = gm.Input(), gm.Input()
    x = torch.ones(2, requires_grad=True)
    assert_close(gm.Graph([a, b], a * 2 + b * 3).run(x, x).backward(torch.ones(2)), (x * 2, x * 3))
    assert x.grad is None


def test_a_node_that_passes_its_input_on_has_a_gradient_of_its_own():
    x = gm.Input(name="x")
    same = (x >> nn.Identity()).annotate("same")
    run = gm.Graph(x, same * 2 + x * 3).run(torch.ones(1))
    for _ in range(2):
        run.backward(torch.ones(1), retain_graph=True)
        assert (run.grad("same").item(), run.grad("x").item()) == (2, 5)


def test_grad_output_may_leave_outputs_out():
    x = gm.Input()
    run = gm.Graph(x, {"a": x * 2, "b": x * 3, "c": x.argmax()}).run(torch.ones(2))
    assert_close(run.backward({"b": torch.ones(2)}), (torch.full((2,), 3.0),))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda run: run.backward(), "needs a grad_output"),
        (lambda run: run.backward(torch.ones(2)), "grad_output does not match"),
        (lambda run: run.backward([torch.ones(2), torch.ones(3)]), r"grad_output\[1\] does not match"),
        (lambda run: run.grad("exp"), "call run.backward"),
        (lambda run: run.value("exq"), "no node is named 'exq'.*'exp'"),
        (lambda run: run.value(gm.Input()), "not in this graph"),
    ],
)
def test_a_wrong_use_is_refused_and_the_run_stays_usable(use, message):
    x = gm.Input()
    run = gm.Graph(x, [x.exp(), x]).run(torch.zeros(2))
    with pytest.raises(gm.GraphError, match=message):
        use(run)
    assert_close(run.backward([torch.ones(2)] * 2), (torch.full((2,), 2.0),))
