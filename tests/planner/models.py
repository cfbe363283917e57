"""Models with an example, a target and a loss, whose memory lies in different places."""

import torch
from torch import nn

import graphmod as gm


def deep_mlp():
    layers = [layer for _ in range(8) for layer in (nn.Linear(512, 512), nn.ReLU())]
    return nn.Sequential(*layers), (torch.randn(32, 512),), torch.randn(32, 512), nn.MSELoss()


def wide_output():
    layers = nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1000)
    return nn.Sequential(*layers), (torch.randn(512, 32),), torch.randint(1000, (512,)), nn.CrossEntropyLoss()


def tall_mlp():
    layers = [layer for _ in range(16) for layer in (nn.Linear(32, 32), nn.GELU())]
    return nn.Sequential(*layers), (torch.randn(2048, 32),), torch.randn(2048, 32), nn.MSELoss()


def _classifier(block):
    layers = [*block(3, 16), *block(16, 16), nn.MaxPool2d(2), *block(16, 32), *block(32, 32)]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))
    return model, (torch.randn(32, 3, 16, 16),), torch.randint(10, (32,)), nn.CrossEntropyLoss()


def conv_net():
    return _classifier(lambda a, b: [nn.Conv2d(a, b, 3, padding=1), nn.ReLU()])


def normed_conv_net():
    return _classifier(lambda a, b: [nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU(inplace=True)])


def transformer():
    blocks = [nn.TransformerEncoderLayer(64, 4, 128, batch_first=True) for _ in range(4)]
    model = nn.Sequential(nn.Embedding(200, 64), *blocks, nn.Linear(64, 200), nn.Flatten(0, 1))
    return model, (torch.randint(200, (32, 24)),), torch.randint(200, (32 * 24,)), nn.CrossEntropyLoss()


def two_towers():
    def tower():
        return nn.Sequential(*[layer for _ in range(3) for layer in (nn.Linear(256, 256), nn.Tanh())])

    a, b = gm.Input(256), gm.Input(256)
    both = [(a >> tower()).annotate("left"), (b >> tower()).annotate("right")] >> gm.JoinTable(1)
    graph = gm.Graph([a, b], both >> nn.Linear(512, 8))
    return graph, (torch.randn(256, 256), torch.randn(256, 256)), torch.randint(8, (256,)), nn.CrossEntropyLoss()


def residual():
    x = hidden = gm.Input(96)
    for _ in range(6):
        hidden = hidden + (hidden >> nn.LayerNorm(96) >> nn.Linear(96, 192) >> nn.GELU() >> nn.Linear(192, 96))
    return gm.Graph(x, hidden), (torch.randn(512, 96),), torch.randn(512, 96), nn.MSELoss()


def tied():
    embedding, head = nn.Embedding(2000, 64), nn.Linear(64, 2000, bias=False)
    head.weight = embedding.weight
    model = nn.Sequential(embedding, *[nn.Linear(64, 64) for _ in range(4)], head)
    return model, (torch.randint(2000, (32,)),), torch.randint(2000, (32,)), nn.CrossEntropyLoss()


def u_net():
    def block(inputs, outputs):
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(2, outputs), nn.SiLU())

    x = gm.Input((3, 16, 16))
    skip = x >> block(3, 8)
    deep = skip >> nn.MaxPool2d(2) >> block(8, 16) >> block(16, 16) >> nn.Upsample(scale_factor=2)
    graph = gm.Graph(x, torch.cat([skip, deep], 1) >> block(24, 8) >> nn.Conv2d(8, 1, 1))
    return graph, (torch.randn(16, 3, 16, 16),), torch.rand(16, 1, 16, 16), nn.BCEWithLogitsLoss()


ALL = (deep_mlp, wide_output, tall_mlp, conv_net, normed_conv_net, transformer, two_towers, residual, tied, u_net)
