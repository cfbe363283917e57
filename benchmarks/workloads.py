"""The models that the figures are measured on, in plain PyTorch and as graphs."""

import torch
from torch import nn
from torch.nn import functional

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


def _normed_conv(inputs: int, outputs: int, size: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False), nn.BatchNorm2d(outputs)]


class Bottleneck(nn.Module):
    """ResNet's residual block: down to `width` channels, a 3 by 3 convolution, and up to four times as many."""

    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        outputs = 4 * width
        narrow, mix = _normed_conv(inputs, width, 1), _normed_conv(width, width, 3, stride)
        widen = _normed_conv(width, outputs, 1)
        self.main = nn.Sequential(*narrow, nn.ReLU(inplace=True), *mix, nn.ReLU(inplace=True), *widen)
        keeps_shape = stride == 1 and inputs == outputs
        self.skip = nn.Identity() if keeps_shape else nn.Sequential(*_normed_conv(inputs, outputs, 1, stride))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.main(x) + self.skip(x))


def resnet50(width: int = 64, classes: int = 1000) -> nn.Sequential:
    """ResNet-50, with its 53 BatchNorms. At width 2, on 32 by 32 images, nearly all of its time is the host's."""
    net = nn.Sequential(*_normed_conv(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, stride=2, padding=1))
    channels = width
    for scale, blocks, stride in ((1, 3, 1), (2, 4, 2), (4, 6, 2), (8, 3, 2)):
        net.append(Bottleneck(channels, scale * width, stride))
        channels = 4 * scale * width
        net.extend(Bottleneck(channels, scale * width, 1) for _ in range(blocks - 1))
    return net.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)])


class DecoderBlock(nn.Module):
    """Causal self-attention and then an MLP, each normalised before and added to its input after."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.drop = nn.Dropout(dropout)
        self.norm1 = nn.LayerNorm(width)
        self.norm2 = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        packed = self.qkv(self.norm1(x))
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in packed.chunk(3, -1))
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.drop(self.out(attended.transpose(1, 2).flatten(2)))
        return x + self.drop(self.mlp(self.norm2(x)))


class GPT(nn.Module):
    """GPT-2 small, with its embedding tied to its head. At width 24, nearly all of its time is the host's."""

    def __init__(
        self, width: int = 768, layers: int = 12, heads: int = 12, words: int = 50304, dropout: float = 0.1
    ) -> None:
        super().__init__()
        self.tokens = nn.Embedding(words, width)
        self.positions = nn.Embedding(1024, width)
        self.blocks = nn.Sequential(*(DecoderBlock(width, heads, dropout) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, words, bias=False)
        self.tokens.weight = self.head.weight

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        embedded = self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))
        return self.head(self.norm(self.blocks(embedded)))


def token_loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """The mean cross-entropy over every position of every row."""
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


class Towers(nn.Module):
    """`count` branches of four layers, side by side. Input [32, 64], 10 classes."""

    def __init__(self, count: int = 16, width: int = 64) -> None:
        super().__init__()
        self.towers = nn.ModuleList(nn.Sequential() for _ in range(count))
        for tower in self.towers:
            for _ in range(4):
                tower.extend([nn.Linear(width, width), nn.ReLU()])
        self.head = nn.Linear(count * width, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(torch.cat([tower(x) for tower in self.towers], 1))


class CharRNN(nn.Module):
    """Two layers of an LSTM cell that is written out, unrolled over `steps` tokens of 64."""

    def __init__(self, width: int = 128, steps: int = 50) -> None:
        super().__init__()
        self.width, self.steps = width, steps
        self.embed = nn.Embedding(64, width)
        self.from_input = nn.ModuleList([nn.Linear(width, 4 * width), nn.Linear(width, 4 * width)])
        self.from_state = nn.ModuleList([nn.Linear(width, 4 * width), nn.Linear(width, 4 * width)])
        self.head = nn.Linear(width, 64)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        embedded = self.embed(ids)
        start = embedded.new_zeros(ids.shape[0], self.width)
        hidden, cells, outputs = [start, start], [start, start], []
        for step in range(self.steps):
            x = embedded[:, step]
            for layer in range(2):
                gates = self.from_input[layer](x) + self.from_state[layer](hidden[layer])
                write, keep, read, new = gates.chunk(4, 1)
                cells[layer] = keep.sigmoid() * cells[layer] + write.sigmoid() * new.tanh()
                x = hidden[layer] = read.sigmoid() * cells[layer].tanh()
            outputs.append(x)
        return self.head(torch.stack(outputs, 1))


class InceptionBlock(nn.Module):
    """Four branches: a 1x1 convolution alone, before one or two of 3x3, and after pooling."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.branches = nn.ModuleList([nn.Sequential(), nn.Sequential(), nn.Sequential(), nn.Sequential()])
        self.branches[3].append(nn.AvgPool2d(3, 1, 1))
        for branch, sizes in zip(self.branches, [(1,), (1, 3), (1, 3, 3), (1,)], strict=True):
            for size in sizes:
                convolution = nn.Conv2d(4 * width if size == 1 else width, width, size, padding=size // 2, bias=False)
                branch.extend([convolution, nn.BatchNorm2d(width), nn.ReLU()])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([branch(x) for branch in self.branches], 1)


def inception(width: int = 32) -> nn.Sequential:
    """Nine blocks, with pooling after every third. Input [32, 3, 32, 32], 10 classes."""
    net = nn.Sequential(nn.Conv2d(3, 4 * width, 3, padding=1))
    for _ in range(3):
        net.extend([InceptionBlock(width), InceptionBlock(width), InceptionBlock(width), nn.AvgPool2d(2)])
    return net.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4 * width, 10)])
