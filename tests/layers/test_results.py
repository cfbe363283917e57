"""Each layer computes what plain PyTorch does: alone, in a graph, compiled and split over devices."""

import copy
import pickle

import pytest
import torch

import graphmod as gm
from graphmod import layers
from tests.layers.samples import SAMPLES
from tests.lua.loader import assert_close, flat, nested

every_sample = pytest.mark.parametrize("name", SAMPLES)


def results(function, weights, x):
    """The output, and the gradients of input and weights."""
    x = nested(lambda tensor: tensor.clone().requires_grad_(), x)
    output = function(x)
    loss = sum(tensor.abs().sin().sum().cpu() for tensor in flat(output))
    grads = torch.autograd.grad(loss, [*flat(x), *weights.parameters()], materialize_grads=True)
    return nested(lambda tensor: tensor.detach().cpu(), [output, list(grads)])


def prepare(name, dtype=torch.float64):
    layer, x = SAMPLES[name].build(dtype)
    return layer, x, results(lambda x: SAMPLES[name].plain(layer, x), layer, x)


def graph_of(layer):
    node = gm.Input()
    return gm.Graph(node, layer(node))


def test_every_layer_is_exported_and_has_a_sample():
    elsewhere = {gm.Experts, gm.MixtureOfExperts}  # In test_experts.py.
    assert {type(sample.make()) for sample in SAMPLES.values()} | elsewhere == {
        getattr(gm, name) for name in layers.__all__
    }


@every_sample
def test_layer_matches_pytorch(name):
    layer, x, expected = prepare(name)
    assert_close(results(layer, layer, x), expected)


@pytest.mark.parametrize("name", [name for name, sample in SAMPLES.items() if sample.takes_complex])
def test_layer_matches_pytorch_on_complex_values(name):
    layer, x, expected = prepare(name, torch.complex128)
    assert_close(results(layer, layer, x), expected)


@every_sample
def test_layer_matches_pytorch_in_a_graph(name):
    layer, x, expected = prepare(name)
    assert_close(results(graph_of(layer), layer, x), expected)


@every_sample
def test_layer_compiles_as_one_graph(name):
    layer, x, expected = prepare(name)
    torch.compiler.reset()
    assert_close(results(torch.compile(layer, fullgraph=True, backend="eager"), layer, x), expected)


@every_sample
def test_layer_compiles_for_any_batch_size(name):
    layer, x, _ = prepare(name)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="eager")
    for rows in (x, nested(lambda tensor: tensor[:6].clone(), x)):
        torch.testing.assert_close(compiled(rows), SAMPLES[name].plain(layer, rows))


@every_sample
def test_layer_stays_split_under_the_data_strategy(name, devices):
    layer, x, expected = prepare(name)
    model = gm.parallelize(graph_of(layer), (x,), devices=devices, strategy="data")
    assert_close(results(model, layer, x), expected)
    assert [node for node in model.plan.nodes if node.placement != "split"] == []


@every_sample
def test_layer_takes_tuples_and_dicts_and_leaves_them_unchanged(name):
    layer, x, (expected, _) = prepare(name)
    before = copy.deepcopy(x)
    for table in (tuple(x), {f"key{-i}": item for i, item in enumerate(x)}) if isinstance(x, list) else (x,):
        assert_close(layer(table), expected)
        assert_close(graph_of(layer)(table), expected)
    assert_close(x, before)


@every_sample
def test_layer_survives_pickling(name):
    layer, x, (expected, _) = prepare(name)
    assert_close(pickle.loads(pickle.dumps(layer))(x), expected)


@every_sample
def test_declared_node_knows_its_shape(name, float64):
    layer, x, (expected, _) = prepare(name)
    node = layer(nested(lambda tensor: gm.Input(tuple(tensor.shape[1:])), x))
    assert nested(lambda spec: spec.shape, node.spec) == nested(lambda tensor: (None, *tensor.shape[1:]), expected)
