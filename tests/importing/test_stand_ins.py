"""Importing without the model's arithmetic: on hollow tensors, with blocks that are alike looked at once."""

import copy
import functools
import gc
import time

import pytest
import torch
import transformers as hf
from torch import nn

import graphmod as gm
from graphmod.importing import hollow
from tests.importing import test_forwards as forwards
from tests.importing.models import gpt2, tokens
from tests.importing.support import assert_same_seeded_call, imported
from tests.support import Function, assert_close, assert_same_state

pytestmark = pytest.mark.usefixtures("float64")
TOTAL = torch.zeros(())


@pytest.fixture
def everything_large(monkeypatch):
    monkeypatch.setattr(hollow, "SMALL", 8)


@pytest.mark.usefixtures("everything_large")
@pytest.mark.parametrize("name", ["assignment", "no_grad", "item", "selection", "packed sequences", "tables"])
def test_a_forward_is_opened_on_hollow_tensors(name):
    model = forwards.Outer(forwards.Model(forwards.OPEN[name]))
    forwards.assert_same_everywhere(*imported(model, torch.randn(3, 5, 4)))


@pytest.mark.usefixtures("everything_large")
@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.a(x) * (1 if type(x.size(0)) is int else 1 + 1e-9),
        lambda m, x: m.a(x) if type(x.size(0)) is int else m.b(x),
        lambda m, x: m.a(x).detach() + x if type(x.size(0)) is int else m.a(x) + x,
        lambda m, x: m.a(x)[:, [0, 1] if type(x.size(0)) is int else [1, 0]],
    ],
)
def test_the_trials_need_no_values_to_find_a_wrong_graph(function):
    with pytest.warns(UserWarning, match="gives other (results|gradients)"):
        gm.from_module(forwards.Model(function), torch.randn(3, 5, 4))


def test_a_model_larger_than_the_host_is_imported_from_the_meta_device():
    config = hf.LlamaConfig(hidden_size=1 << 17, intermediate_size=1 << 19, num_hidden_layers=2, vocab_size=1 << 20)
    with torch.device("meta"):
        model = hf.LlamaForCausalLM(config)
    graph, _ = imported(model, {"input_ids": (words := tokens(2, 6)), "labels": words})
    assert graph.find_module("model.layers.1.mlp.up_proj") is model.model.layers[1].mlp.up_proj
    assert all(tensor.is_meta for tensor in (*graph.parameters(), *graph.buffers()))


def test_what_the_garbage_collector_calls_is_no_part_of_a_forward():
    def timing(phase, info):
        time.perf_counter()

    threshold, model = gc.get_threshold(), forwards.Model(lambda m, x: m.a(x).tanh() + m.b(x))
    gc.callbacks.append(timing), gc.set_threshold(5, 1 << 20)
    try:
        graph = gm.from_module(model, torch.randn(3, 5, 4))
    finally:
        gc.callbacks.remove(timing), gc.set_threshold(*threshold)
    assert not graph.opaque and gc.isenabled()


def test_a_mask_larger_than_the_host_is_never_made():
    def attend(m, x):
        places = torch.arange(x.size(1))
        mask, heads = places[None, None, :, None] >= places[None, None, None, :], m.a(x).unsqueeze(1)
        return nn.functional.scaled_dot_product_attention(heads, heads, heads, mask)

    graph, _ = imported(model := forwards.Model(attend), torch.empty(2, 1 << 20, 4, device="meta"))
    assert_close(graph(x := torch.randn(2, 5, 4)), model(x))


def test_a_graph_from_the_meta_device_runs_once_it_has_weights():
    reference, keywords = gpt2()
    graph, _ = imported(model := copy.deepcopy(reference).to("meta"), keywords(2, 5))
    model.load_state_dict(copy.deepcopy(reference.state_dict()), assign=True)
    model.tie_weights()
    assert_same_seeded_call(graph, reference, extra={"use_cache": False}, **keywords(3, 4))


@pytest.mark.usefixtures("everything_large")
def test_a_model_that_needs_its_true_values_gets_them():
    def forward(self, x):
        assert self.linear(x).square().sum().sqrt().sum() > 0.9
        return self.linear(x)

    assert_same_seeded_call(*imported(Function(forward, linear=nn.Linear(4, 4)), x := torch.randn(30, 4)), x)


@functools.cache
def cached(weight):
    return weight.detach() * 2


class Meddling(nn.Linear):
    def forward(self, x):
        TOTAL.add_(1)
        self.weight.data.mul_(2)
        self.weight.grad, self.weight.note = torch.ones_like(self.weight), "seen"
        self.weight.register_hook(torch.zeros_like)
        self.bias.requires_grad_(False)
        self.bias.data = self.bias.data.half()
        return x @ cached(self.weight)


@pytest.mark.parametrize("limit", [8, hollow.SMALL])
def test_whatever_the_runs_do_to_the_model_is_undone(limit, monkeypatch):
    monkeypatch.setattr(hollow, "SMALL", limit)
    model = nn.Sequential(nn.Linear(4, 4), layer := Meddling(4, 4))
    before, address = copy.deepcopy(model), layer.weight.data_ptr()
    assert not gm.from_module(model, torch.randn(3, 4)).opaque
    assert_same_state(model, before, 0)
    assert layer.bias.requires_grad and layer.weight.data_ptr() == address
    assert layer.weight.grad is None and not vars(layer.weight) and not TOTAL
    layer.weight.sum().backward()
    assert layer.weight.grad.all()
    assert limit > 8 or not cached.cache_info().currsize  # It would hold a tensor with no values.


class Block(nn.Module):
    def __init__(self, number, forward):
        super().__init__()
        self.number, self.function, self.linear = number, forward, nn.Linear(4, 4)

    def forward(self, x):
        return self.function(self, x)


def test_blocks_that_are_alike_are_followed_once():
    def count_runs(depth):
        blocks = [Block(number, lambda m, x: x + m.linear(x)) for number in range(depth)]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                nn.functional, "linear", lambda *args, plain=nn.functional.linear: (next(counter), plain(*args))[1]
            )
            counter = iter(range(1 << 30))
            graph, reference = imported(nn.Sequential(*blocks), torch.randn(3, 4))
        assert len(graph.find_nodes(nn.Linear)) == depth
        assert_same_seeded_call(graph, reference, torch.randn(5, 4))
        return next(counter)

    assert count_runs(12) - count_runs(4) <= 8 * 8


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.linear(x) / (1 + m.number),
        lambda m, x: m.linear(x).sin() if m.number == 3 else m.linear(x),
        lambda m, x: m.linear(x)[:, None] if m.number == 2 else m.linear(x),
        lambda m, x: m.linear(x.mul_(2) if m.number else x.clone()),
    ],
)
def test_blocks_that_only_look_alike_are_told_apart(forward):
    model = nn.Sequential(*[Block(number, forward) for number in range(5)], Block(0, lambda m, x: x.view(*x.shape)))
    assert_same_seeded_call(*imported(model, torch.randn(3, 4)), torch.randn(5, 4))


def continued(self, words):
    first = self.gpt(words[:, :1])
    return self.gpt(words, cache=first.cache).logits


def test_a_cache_inside_a_model_is_dropped_only_if_nothing_uses_it():
    gpt = gpt2()[0].eval()
    assert_same_seeded_call(*imported(Function(lambda m, x: m.gpt(x)[0], gpt=gpt), tokens(2, 5)), tokens(3, 4))
    for forward in (continued, lambda m, x: m.gpt(x, output_hidden_states=True)[2][0]):
        with pytest.warns(UserWarning, match="the model itself"):
            graph = gm.from_module(model := Function(forward, gpt=gpt).eval(), tokens(2, 5))
        assert_close(graph(words := tokens(3, 4)), model(words))


def test_a_private_name_that_pytorch_lacks_is_an_error(monkeypatch):
    monkeypatch.delattr(torch._C, "_is_fwd_grad_enabled")
    with pytest.raises(AttributeError, match="graphmod does not support torch"):
        gm.from_module(nn.Sequential(nn.Linear(4, 4)), torch.randn(3, 4))
