"""`Experts` and `MixtureOfExperts` in one process, against a loop over the tokens."""

import copy

import pytest
import torch
from torch import nn

import graphmod as gm
from tests.support import Function, assert_close, assert_same_call, forward_backward, gradients, latest_placements

pytestmark = pytest.mark.usefixtures("float64")


def unalike(width=4):
    return [
        nn.Linear(width, width),
        nn.Sequential(nn.ReLU(inplace=True), nn.Linear(width, 7), nn.Tanh(), nn.Linear(7, width)),
        nn.Identity(),
        Function(lambda self, x: self.layer(x.view(len(x), -1)).sin(), layer=nn.Linear(width, width)),
        nn.Linear(width, width, bias=False),
    ]


def token_by_token(self, x, indices, weights):
    rows = zip(x.flatten(0, indices.dim() - 2), indices.flatten(0, -2), weights.flatten(0, -2), strict=True)
    sums = [
        sum(weight * self.experts[number](token[None].clone())[0] for number, weight in zip(*choices, strict=True))
        for token, *choices in rows
    ]
    return torch.stack(sums).unflatten(0, indices.shape[:-1])


def mixture(top_k=2, **options):
    return gm.MixtureOfExperts(nn.Linear(4, 5), unalike(), top_k, **options)


@pytest.mark.parametrize("tokens", [(6,), (2, 3)])
def test_each_token_gets_its_experts_and_an_idle_one_no_gradient(tokens):
    layer = gm.Experts(unalike())
    plain = Function(token_by_token, experts=nn.ModuleList(copy.deepcopy(list(layer))))
    args = (torch.randn(*tokens, 4), torch.randint(4, (*tokens, 3)), torch.rand(*tokens, 3))
    assert_close(forward_backward(layer, args, {}), forward_backward(plain, args, {}))
    assert_close(gradients(layer), gradients(plain.experts))
    assert layer[4].weight.grad is None


def test_tokens_may_be_images_or_words_one_or_none():
    images = gm.Experts([nn.Conv2d(2, 3, 3), nn.Conv2d(2, 3, 5, padding=1)])
    x, indices, weights = torch.randn(4, 2, 5, 5), torch.randint(2, (4, 2)), torch.rand(4, 2)
    expected = token_by_token(Function(None, experts=images), x, indices, weights)
    assert_close(images(x, indices, weights), expected)
    assert_close(images(x[0], indices[0], weights[0]), expected[0])
    assert images(x[:0], indices[:0], weights[:0]).shape == (0, 3, 3, 3)
    words, x = gm.Experts([nn.Embedding(9, 3), nn.Embedding(9, 3)]), torch.randint(9, (4,))
    assert_close(words(x, indices, weights), token_by_token(Function(None, experts=words), x, indices, weights))


@pytest.mark.parametrize("top_k", [1, 3])
def test_a_mixture_weighs_its_top_experts_by_their_probabilities(top_k):
    layer, x = mixture(top_k, with_logits=True), torch.randn(2, 3, 4)
    weights, indices = layer.router(x).softmax(-1).topk(top_k)
    weights = weights / weights.sum(-1, keepdim=True) if top_k > 1 else weights
    assert_close(layer(x), [token_by_token(layer, x, indices, weights), layer.router(x)])


def test_a_mixture_opens_in_graphs_and_imported_models_and_is_saved(tmp_path):
    standard = gm.MixtureOfExperts(nn.Linear(4, 3), [nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)])
    graph, x = gm.Graph(given := gm.Input((4,)), standard(given).annotate(name="moe")), torch.randn(6, 4)
    names = [node.name for node in gm.plan(graph, (x,), devices=["cpu"] * 2, strategy="data").nodes]
    assert names == ["moe.router", "moe.indices", "moe.weights", "moe.experts"]
    gm.save(graph, tmp_path / "moe")
    assert_close([graph(x), gm.load(tmp_path / "moe")(x)], [standard(x)] * 2)
    assert "Experts" in gm.draw(graph).source
    net = Function(lambda self, x: x + self.moe(x.tanh()), moe=mixture())
    twin, imported = copy.deepcopy(net), gm.from_module(net, (x,))
    assert not imported.opaque
    assert_same_call(imported, twin, torch.randn(3, 4))


@pytest.mark.parametrize("options", [{"strategy": "data"}, {"strategy": "pipeline", "microbatches": 3}])
def test_its_batch_is_split(devices, options):
    net = nn.Sequential(nn.Linear(4, 4), mixture(), nn.Linear(4, 2))
    net[1].router.bias.data[4] = -100
    twin, x = copy.deepcopy(net), torch.randn(6, 3, 4)
    model = gm.parallelize(net, (x,), devices=devices[:2], **options)
    assert_same_call(model, twin, x)
    assert latest_placements(model)["1.experts"] == options.get("microbatches", 2)


MIXING = {
    "centres": lambda: Function(lambda x: x - x.mean(0)),
    "normalises": lambda: nn.BatchNorm1d(4),
    "divides by the count": lambda: Function(lambda x: x / len(x)),
    "branches on the count": lambda: Function(lambda x: x * 2 if len(x) > 3 else x),
}


@pytest.mark.parametrize("kind", MIXING)
def test_an_expert_that_mixes_its_tokens_is_given_all_of_them(kind):
    layer = gm.Experts([nn.Linear(4, 4), MIXING[kind]()])
    twin, args = copy.deepcopy(layer), (torch.randn(10, 4), torch.arange(10)[:, None] % 2, torch.rand(10, 1))
    with pytest.warns(UserWarning, match="nothing to split"):
        assert_same_call(gm.DataParallelTable(layer, ["cpu"] * 2), gm.DataParallelTable(twin, ["cpu"]), *args)


X, INDICES, WEIGHTS = torch.ones(3, 4), torch.tensor([[0], [1], [0]]), torch.ones(3, 1)
TWO = [nn.Tanh(), nn.Tanh()]


@pytest.mark.parametrize(
    ("action", "kind", "message"),
    [
        (lambda: gm.Experts([]), ValueError, "at least one"),
        (lambda: gm.Experts(nn.Tanh()), TypeError, "a list of modules"),
        (lambda: gm.Experts([torch.tanh]), TypeError, "holds modules"),
        (lambda: gm.MixtureOfExperts(nn.Tanh(), TWO, 3), ValueError, "from 1 to its 2 experts"),
        (lambda: gm.MixtureOfExperts(nn.Tanh(), TWO)(X), ValueError, "a logit for each of 2 experts"),
        (lambda: gm.Experts(TWO)(X, WEIGHTS, INDICES), TypeError, "integer indices"),
        (lambda: gm.Experts(TWO)(X[:2], INDICES, WEIGHTS), ValueError, r"received shapes \[2, 4\], \[3, 1\]"),
        (lambda: gm.Experts(TWO)(X, INDICES + 1, WEIGHTS), IndexError, "from 0 to 1"),
        (lambda: gm.Experts(TWO)(X, INDICES - 1, WEIGHTS), IndexError, "from 0 to 1"),
        (lambda: gm.Experts([nn.Tanh(), nn.AvgPool1d(2)])(X, INDICES, WEIGHTS), ValueError, "one shape"),
        (lambda: gm.Experts([nn.Tanh(), nn.Flatten(0)])(X, INDICES, WEIGHTS), ValueError, "a row for each"),
    ],
)
def test_wrong_use_is_explained(action, kind, message):
    with pytest.raises(kind, match=message):
        action()
