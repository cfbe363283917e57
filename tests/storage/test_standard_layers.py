"""Every layer of `torch.nn` loads as it is."""

import inspect

import pytest
import torch
from torch import nn

from graphmod.storage import load, save
from tests.storage.support import assert_same, graph_of, rewrite, round_trip

pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor", "ignore::FutureWarning")

SMALL = {"d_model": 4, "nhead": 2, "dim_feedforward": 4, "num_encoder_layers": 1, "num_decoder_layers": 1}
SPECIAL = {
    "AdaptiveLogSoftmaxWithLoss": lambda kind: kind(8, 6, [2]),
    "ModuleDict": lambda kind: kind({"a": nn.ReLU(), "b": None}),
    "ParameterDict": lambda kind: kind({"a": torch.ones(1), "b": "text"}),
    "ParameterList": lambda kind: kind([torch.ones(1), 3]),
    "RNNBase": lambda kind: kind("GRU", 2, 2),
    "RNNCellBase": lambda kind: kind(2, 2, True, 1),
    "TransformerDecoder": lambda kind: kind(nn.TransformerDecoderLayer(4, 2, 4), 2),
    "TransformerEncoder": lambda kind: kind(nn.TransformerEncoderLayer(4, 2, 4), 2),
    "Transformer": lambda kind: kind(**SMALL),
    "Unflatten": lambda kind: kind(1, (2, 2)),
    **dict.fromkeys(["RNN", "LSTM", "GRU"], lambda kind: kind(2, 2)),
    **dict.fromkeys(["FractionalMaxPool2d", "FractionalMaxPool3d"], lambda kind: kind(2, 2)),
}
NAMES = [
    name for name in nn.modules.__all__ if issubclass(getattr(nn, name), nn.Module) and not name.startswith("Lazy")
]


def make(name):
    kind = getattr(nn, name)
    if name in SPECIAL:
        return SPECIAL[name](kind)
    formals = list(inspect.signature(kind.__init__).parameters.values())[1:]
    return kind(*[2 for each in formals if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD])


def settings(module):
    caches = ("_parameters", "_buffers", "_modules", "_flat_weights", "_flat_weight_refs")
    return [(type(each), {k: v for k, v in vars(each).items() if k not in caches}) for each in module.modules()]


@pytest.mark.parametrize("name", NAMES)
def test_a_layer_has_the_same_settings_and_weights(name, path):
    loaded = round_trip(graph := graph_of(make(name)), path)
    assert settings(loaded.it) == settings(graph.it)
    torch.testing.assert_close(loaded.state_dict(), graph.state_dict(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("layer", "shapes"),
    [
        (lambda: nn.LSTM(4, 3, 2, bidirectional=True, proj_size=2, dropout=0.5), [(5, 2, 4)]),
        (lambda: nn.RNN(4, 3, nonlinearity="relu", bias=False), [(5, 2, 4)]),
        (lambda: nn.GRUCell(4, 3), [(2, 4), (2, 3)]),
        (lambda: nn.Transformer(**SMALL, activation="gelu"), [(3, 2, 4), (5, 2, 4)]),
        (lambda: nn.TransformerEncoderLayer(4, 2, 4, activation=nn.SiLU(), batch_first=True).eval(), [(3, 2, 4)]),
        (lambda: nn.MultiheadAttention(4, 2, kdim=3, vdim=3, add_bias_kv=True), [(3, 2, 4), (5, 2, 3), (5, 2, 3)]),
        (
            lambda: nn.Sequential(nn.Conv2d(2, 3, 3, padding="same", padding_mode="reflect"), nn.BatchNorm2d(3)),
            [(2, 2, 5, 5)],
        ),
        (lambda: nn.CrossEntropyLoss(torch.rand(4), label_smoothing=0.1), [(3, 4), (3, 4)]),
        (lambda: nn.TripletMarginWithDistanceLoss(), [(3, 4)] * 3),
    ],
)
def test_a_layer_computes_the_same(layer, shapes, path):
    graph = graph_of(layer(), len(shapes))
    assert_same(round_trip(graph, path), graph, *map(torch.randn, shapes))


def test_a_setting_that_an_earlier_pytorch_lacked_gets_its_default(path):
    def forget(document):
        del document["modules"][0]["attributes"]["approximate"], document["modules"][1]["attributes"]["padding_mode"]

    save(graph := graph_of(nn.Sequential(nn.GELU(), nn.Conv1d(2, 2, 1))), path)
    rewrite(path, forget)
    assert_same(load(path), graph, torch.randn(1, 2, 3))
