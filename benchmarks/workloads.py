"""The models that the figures are measured on, in plain PyTorch and as graphs."""

import torch
from torch import nn

import graphmod as gm


class ThreeInputs(nn.Module):
    """The README's graph, written by hand. Its inputs are 20, 10 and 10 wide."""

    def __init__(self) -> None:
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(20, 10), nn.Linear(10, 10))
        self.left = nn.Linear(20, 5)
        self.right = nn.Linear(20, 5)

    def forward(self, a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> torch.Tensor:
        left = self.left(torch.cat([self.trunk(a), b], 1))
        right = self.right(torch.cat([b, c], 1))
        return torch.cat([left, right], 1)


def three_inputs_graph(model: ThreeInputs) -> gm.Graph:
    a, b, c = gm.Input(20), gm.Input(10), gm.Input(10)
    trunk = [a, b, c] >> gm.ParallelTable(model.trunk, nn.Identity(), nn.Identity())
    left = trunk >> gm.NarrowTable(0, 2) >> gm.JoinTable(1) >> model.left
    right = trunk >> gm.NarrowTable(1, 2) >> gm.JoinTable(1) >> model.right
    return gm.Graph([a, b, c], [left, right] >> gm.JoinTable(1))


def stack(width: int, layers: int) -> nn.Sequential:
    """`layers` square `Linear`s, each followed by a ReLU."""
    return nn.Sequential(*[module for _ in range(layers) for module in (nn.Linear(width, width), nn.ReLU())])


def as_graph(model: nn.Sequential, shape: int | tuple[int, ...]) -> gm.Graph:
    """A node for each layer."""
    node = x = gm.Input(shape)
    for layer in model:
        node = node >> layer
    return gm.Graph(x, node)


def chain() -> nn.Sequential:
    """200 tiny layers, whose time is all dispatch."""
    return stack(16, 100)


def deep_mlp() -> nn.Sequential:
    """Its memory is weights and optimizer state."""
    return stack(512, 8)


def wide_output() -> nn.Sequential:
    """Its memory is logits and loss: 128 features in, 4,000 classes out."""
    return nn.Sequential(nn.Linear(128, 256), nn.ReLU(), *stack(256, 1), nn.Linear(256, 4000))


def conv_net() -> nn.Sequential:
    """Compute-bound: 32 by 32 colour images in, 10 classes out."""
    layers: list[nn.Module] = []
    for inputs, outputs in ((3, 64), (64, 64), (64, 64), (64, 128), (128, 128)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU()]
    layers.insert(6, nn.MaxPool2d(2))
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))


def dense_head() -> nn.Sequential:
    """A small trunk under 34M dense weights, whose gradients take longer to sum than to compute. Data as `conv_net`."""
    layers: list[nn.Module] = []
    for inputs, outputs, pooled in ((3, 32, True), (32, 64, False), (64, 64, True)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(), *[nn.MaxPool2d(2)] * pooled]
    return nn.Sequential(*layers, nn.Flatten(), *stack(4096, 2), nn.Linear(4096, 10))


class TwoTowers(nn.Module):
    """Two inputs, 1,024 wide, each through four layers of its own, and 10 classes from their product."""

    def __init__(self) -> None:
        super().__init__()
        self.left, self.right, self.head = stack(1024, 4), stack(1024, 4), nn.Linear(1024, 10)

    def forward(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return self.head(self.left(a) * self.right(b))


def two_towers_graph(model: TwoTowers) -> gm.Graph:
    a, b = gm.Input(1024), gm.Input(1024)
    return gm.Graph([a, b], (a >> model.left) * (b >> model.right) >> model.head)


def transformer() -> nn.Sequential:
    """Four encoder layers, 256 wide, that predict one of 1,000 tokens at each position."""
    blocks = [nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0, batch_first=True) for _ in range(4)]
    return nn.Sequential(nn.Embedding(1000, 256), *blocks, nn.Linear(256, 1000))
