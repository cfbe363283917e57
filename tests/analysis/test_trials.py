"""Whatever a trial run does to a model is wholly undone, so that the first real call does all of it."""

import copy
import functools
import random
import weakref

import pytest
import torch
from torch import nn

import graphmod as gm
from tests.support import Function, assert_close

pytestmark = pytest.mark.usefixtures("float64")

DONE = weakref.WeakSet()


def double(layer):
    layer.register_forward_hook(lambda layer, args, kwargs, output: output * 2, with_kwargs=True)


def by_a_flag(self):
    if not getattr(self, "ready", False):
        self.ready = True
        double(self.layer)


def by_a_weak_set(self):
    if self.layer not in DONE:
        DONE.add(self.layer)
        double(self.layer)


@functools.cache
def by_a_cache(self):
    double(self.layer)


def by_a_flag_on_a_weight(self):
    if not hasattr(self.layer.weight, "ready"):
        self.layer.weight.ready = True
        self.layer.bias.data.fill_(3)


def by_a_parametrization(self):
    if not nn.utils.parametrize.is_parametrized(self.layer):
        nn.utils.parametrize.register_parametrization(self.layer, "bias", nn.Tanh(), unsafe=True)


def by_a_transient_buffer(self):
    if not hasattr(self, "table"):
        self.register_buffer("table", torch.ones(3), persistent=False)


SETUPS = [by_a_flag, by_a_weak_set, by_a_cache, by_a_flag_on_a_weight, by_a_parametrization, by_a_transient_buffer]


def machinery(module):
    tables = [value for each in module.modules() for value in vars(each).values() if isinstance(value, dict | set)]
    return list(map(len, tables)), [type(each) for each in module.modules()], [vars(w) for w in module.parameters()]


@pytest.mark.parametrize("setup", SETUPS)
def test_a_module_that_sets_itself_up_does_so_once(setup):
    net = Function(lambda self, x: setup(self) or self.layer(x), layer=nn.Linear(3, 3))
    twin, x = copy.deepcopy(net), torch.randn(6, 3)
    model = gm.parallelize(net, (x,), devices=["cpu", "cpu"], strategy="data")
    assert machinery(net) == machinery(twin)
    for _ in range(3):
        assert_close(model(x), twin(x))
    assert_close(net(x), twin(x))
    assert_close(net.state_dict(), twin.state_dict())


def test_hidden_states_come_once_each():
    from transformers import GPT2Config, GPT2Model

    net = GPT2Model(GPT2Config(vocab_size=9, n_embd=8, n_layer=2, n_head=2, use_cache=False)).eval()
    twin, tokens, keywords = copy.deepcopy(net), torch.randint(9, (4, 5)), {"output_hidden_states": True}
    model = gm.parallelize(net, (tokens,), example_kwargs=keywords, devices=["cpu", "cpu"], strategy="data")
    for each in (model, model, net):
        assert_close(each(tokens, **keywords).hidden_states, twin(tokens, **keywords).hidden_states)


def test_a_recomputed_node_draws_the_same_from_python():
    x = gm.Input(3)
    graph = gm.Graph(x, gm.apply(lambda x: (x * random.random()).square(), x).recompute())
    given = torch.ones(2, 3, requires_grad=True)
    (output := graph(given)).sum().backward()
    assert_close(given.grad, 2 * output.detach())
